"""Several labels for a row, from a delimited cell or from columns of 0 and 1."""

import json
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf.errors import BadInputError
from task.data.nested import as_cell, labels_in
from task.data.signature import key
from task.data.spellings import FALSE, TRUE, same_number
from task.readers.tables.classes import MAX_CLASSES, Coded, refuse_twins
from task.readers.tables.sheet import Sheet, first, is_among

MAX_ROWS_BY_LABELS = 2**30


def read_label_sets(sheets: Sequence[Sheet], titles: Sequence[str]) -> Coded:
    """Return each set of labels that occurs, as a cell, and a code for each row."""
    rows = [_flagged(s, titles) if len(titles) > 1 else _listed(s, titles[0]) for s in sheets]
    cells = sorted(set().union(*rows))
    names = sorted({name for cell in cells for name in json.loads(cell)})
    where = f"column '{titles[0]}'" + (", ..." if len(titles) > 1 else "")
    if len(names) > MAX_CLASSES or len(names) * sum(map(len, sheets)) > MAX_ROWS_BY_LABELS:
        raise BadInputError(
            f"{where} has {len(names):,} labels; the limits are {MAX_CLASSES:,}, and "
            f"{MAX_ROWS_BY_LABELS:,} for labels times rows"
        )
    refuse_twins(names, where)
    if unused := [title for title in titles if title not in names and len(titles) > 1]:
        sheets[0].notes.append(f"No row has the labels {', '.join(unused[:10])}")
    codes = {cell: code for code, cell in enumerate(cells)}
    return cells, [np.array([codes[cell] for cell in own], np.int64) for own in rows]


def _listed(sheet: Sheet, title: str) -> list[str]:
    if pa.types.is_nested((column := sheet.column(title)).type):
        texts = [json.dumps(value or [], default=str) for value in column.to_pylist()]
    else:
        sheet.refuse_errors(title)
        texts = sheet.texts(title).to_pylist()
    found = {text: labels_in(text) for text in texts}
    is_numbered = any(name.isdecimal() for names in found.values() for name in names)
    for text, names in found.items():
        if text and text.lower() in sheet.reading.marks.labels:
            problem = "is missing; a row with no label has an empty cell"
        elif is_numbered and len(names) == 1 and re.fullmatch(r"\d+\.\d+", text):
            problem = "has a fraction, as when a spreadsheet reads 4,27 as one; separate with ;"
        else:
            continue
        raise sheet.fault(texts.index(text), f"column '{title}' {problem}", text)
    cells = {text: as_cell(names) for text, names in found.items()}
    return [cells[text] for text in texts]


def _flagged(sheet: Sheet, titles: Sequence[str]) -> list[str]:
    flags = []
    for title in titles:
        column = pc.dictionary_encode(sheet.texts(title))
        words = [same_number(key(cell)) for cell in column.dictionary.to_pylist()]
        meant = pa.array(words, pa.large_string()).take(column.indices)
        if (place := first(pc.invert(is_among(meant, TRUE + FALSE)))) is not None:
            raise sheet.fault(place, f"column '{title}' must be 0 or 1", column[place].as_py())
        flags.append(np.asarray(is_among(meant, TRUE)))
    sets, codes = np.unique(np.array(flags).T, axis=0, return_inverse=True)
    cells = [as_cell([titles[n] for n in np.flatnonzero(row).tolist()]) for row in sets]
    return [cells[code] for code in codes]
