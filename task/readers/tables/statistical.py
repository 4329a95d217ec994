"""SPSS, Stata and SAS files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyreadstat

from conf.errors import BadInputError
from conf.validation import listed
from task.data.signature import key
from task.readers.locations import STATISTICAL
from task.readers.tables.sheet import Reading, Sheet, as_text, check_width, make_sheet


def read_statistical(path: Path, reading: Reading) -> Sheet:
    """What the file declares missing is empty. Value labels replace a column's codes if every code
    has one, since a measurement may have labels for a few values."""
    read = getattr(pyreadstat, f"read_{STATISTICAL[path.suffix.lower()]}")
    options = {"encoding": reading.encoding} if reading.encoding else {}
    try:
        columns, meta = read(str(path), output_format="dict", **options)
    except (
        pyreadstat.ReadstatError,
        pyreadstat.PyreadstatError,
        ValueError,
        OverflowError,
    ) as error:
        raise BadInputError(f"{path} is not a readable {path.suffix} file: {error}") from None
    check_width(path, titles := [*columns])
    arrays, labelled, partly = [], {}, []
    for title in titles:
        values = columns.pop(title)
        arrays.append(codes := pa.array(values, from_pandas=True))
        if labels := meta.variable_value_labels.get(title):
            names = _names(values, labels)
            labelled[key(title)] = codes, names
            found = set(codes.drop_null().unique().to_pylist()) - {""}
            if found <= labels.keys():
                arrays[-1] = names
            elif known := sorted(found & labels.keys()):
                partly.append(f"{title} ({as_text(known[0])} is {labels[known[0]][:40]!r})")
    sheet = make_sheet(
        path, titles, arrays, np.arange(meta.number_rows or len(arrays[0])) + 1, reading
    )
    if partly and not reading.is_new:
        sheet.notes.append(
            f"Only some codes have value labels, so they stay as codes, in {listed(partly, 5)}. If "
            "one means that the value is missing, say so in task.harmonize"
        )
    return replace(sheet, labelled=labelled)


def _names(values: Any, labels: dict[Any, str]) -> Any:
    return pa.array([as_text(labels.get(value, value)) for value in values], pa.large_string())
