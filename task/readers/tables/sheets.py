"""Read files with named columns, hub data sets and data frames, all as sheets."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from conf.errors import BadInputError
from task import mapped
from task.data.signature import key
from task.readers.locations import STATISTICAL, WORKBOOKS, Sources, format_of
from task.readers.tables.decoding import read_utf8
from task.readers.tables.delimited import read_delimited
from task.readers.tables.rows import lines_of
from task.readers.tables.sheet import Reading, Sheet, as_text, check_width, fault, make_sheet
from task.readers.tables.spilling import spilled_batches
from task.readers.tables.workbooks import read_workbook

_NOT_TEXT = (".parquet", *WORKBOOKS)

Sheets = Mapping[str, Sequence[Sheet]]
"""By split."""


def read_sheets(sources: Sources, reading: Reading) -> dict[str, list[Sheet]]:
    if sources.hub:
        return _download(*sources.hub, reading)
    sheets = {s: [read_sheet(p, reading) for p in paths] for s, paths in sources.files.items()}
    if reading.encoding and (suffix := format_of(sources.files["train"][0])) in _NOT_TEXT:
        sheets["train"][0].notes.append(f"task.encoding has no effect on a {suffix} file")
    return sheets


def read_sheet(source: Any, reading: Reading) -> Sheet:
    """`source` is a path, a pandas DataFrame or a pyarrow Table."""
    if isinstance(source, pa.Table):
        return _from_arrow("the table", source, reading)
    if not isinstance(source, Path):
        return _from_frame(source, reading)
    suffix = format_of(source)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(source, reading)
    if suffix in WORKBOOKS:
        return read_workbook(source, reading)
    if source.suffix.lower() in STATISTICAL:
        from task.readers.tables.statistical import read_statistical  # slow to import

        return _named(read_statistical(source, reading))
    if suffix != ".parquet":
        return read_delimited(source, reading)
    try:
        return _from_arrow(str(source), _read_parquet(source), reading)
    except pa.ArrowException as error:
        raise BadInputError(f"{source} is not a readable {suffix} file: {error}") from None


def _read_parquet(path: Path) -> Any:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20)
    names = file.schema_arrow.names
    size = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
    size = max(size, 8 * file.metadata.num_rows * len(names))
    if size <= mapped.LARGE_BYTES:
        return file.read()
    batches = file.iter_batches(mapped.BLOCK_BYTES * file.metadata.num_rows // size + 1)
    return pa.Table.from_batches(spilled_batches(batches))


def every(sheets: Sheets) -> list[Sheet]:
    return [sheet for parts in sheets.values() for sheet in parts]


def notes_of(sheets: Sheets) -> list[str]:
    notes = []
    for split, parts in sheets.items():
        for number, sheet in enumerate(parts, start=1):
            name = f"{split} file {number}" if len(parts) > 1 else f"{split} file"
            where = f" ({name})" if len(every(sheets)) > 1 else ""
            notes += [note + where for note in dict.fromkeys(sheet.notes)]
    return notes


def _download(hub_id: str, subset: str | None, reading: Reading) -> dict[str, list[Sheet]]:
    import datasets  # slow to import, and not needed for local files

    try:
        splits = datasets.load_dataset(hub_id, subset)
        names = ["train", *(["test"] if "test" in splits else [])]
        tables = {name: splits[name].with_format("arrow")[:] for name in names}
    except Exception as error:  # the hub's client has no one base class for its failures
        layout = "train.parquet and test.parquet"
        if hub_id.endswith("ag_news"):
            layout = "train.csv and test.csv (class, title, description)"
        raise BadInputError(
            f"cannot load {hub_id} from the Hugging Face hub ({type(error).__name__}), and no file "
            f"has that name. Put its {layout} in a folder, and pass task.path=FOLDER"
        ) from None
    return {n: [_from_arrow(f"{hub_id} ({n})", table, reading)] for n, table in tables.items()}


def _from_arrow(source: str, table: Any, reading: Reading) -> Sheet:
    # pandas saves a filtered frame's row numbers under this name.
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    numbers = np.arange(len(table)) + 1
    return _named(make_sheet(source, table.column_names, table.columns, numbers, reading))


def _named(sheet: Sheet) -> Sheet:
    if sheet.reading.columns and not sheet.reading.is_new:
        sheet.notes.append("task.columns has no effect, since this format names its own columns")
    return sheet


def _from_frame(frame: Any, reading: Reading) -> Sheet:
    import pandas  # slow to import

    if not isinstance(frame, pandas.DataFrame):
        raise BadInputError(
            f"new rows must be a path, a DataFrame or a pyarrow Table, not {type(frame).__name__}"
        )
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    titles = [*map(str, frame.columns)]
    if titles == [*map(str, range(len(reading.columns or ())))]:  # as read from no header
        titles = list(reading.columns or ())
    arrays, typed = [], []
    for _, column in frame.items():
        try:
            array, flags = pa.array(column, from_pandas=True), np.zeros(len(frame), bool)
        except (pa.ArrowException, OverflowError):  # numbers among text
            array, flags = _as_texts(column.astype(object).where(column.notna(), None))
        arrays.append(array)
        typed.append(flags)
    numbers = np.arange(len(frame)) + 1
    return make_sheet("the data frame", titles, arrays, numbers, reading, typed=typed)


def _as_texts(values: Iterable[object]) -> tuple[Any, np.ndarray]:
    """Return values as text, and which of them are numbers that may have a decimal point."""
    values = list(values)
    flags = np.array([isinstance(value, float) for value in values], bool)
    return pa.array([*map(as_text, values)], pa.large_string()), flags


def _read_json(path: Path, reading: Reading) -> Sheet:
    """Read an object on each line, or one list of objects."""
    text, notes = read_utf8(path, reading.encoding)
    records: dict[int, Any] = {}
    if re.match(rb"\s*\[", text):
        try:
            records = dict(enumerate(json.loads(bytes(text)), start=1))
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{path} is not readable JSON: {error}") from None
    else:
        for number, line in enumerate(lines_of(text), start=1):
            try:
                if line.strip():
                    records[number] = json.loads(line)
            except (ValueError, RecursionError):
                raise fault(path, number, "each line must be one JSON object") from None
    for number in (n for n, record in records.items() if not isinstance(record, dict)):
        raise fault(path, number, "each row must be one JSON object")
    spellings: dict[str, list[str]] = {}
    for title in dict.fromkeys(title for record in records.values() for title in record):
        spellings.setdefault(key(title), []).append(title)
    check_width(path, list(spellings))
    try:
        columns = [_as_texts(_values(records.values(), titles)) for titles in spellings.values()]
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadInputError(f"{path} has {half}, which is half of a character; remove it") from None
    arrays, typed = [array for array, _ in columns], [flags for _, flags in columns]
    titles = [titles[0] for titles in spellings.values()]
    sheet = make_sheet(path, titles, arrays, np.array(list(records)), reading, typed=typed)
    sheet.notes.extend(notes)
    return _named(sheet)


def _values(records: Iterable[dict[str, Any]], titles: list[str]) -> list[object]:
    """Return one column, whose name the records may spell in several ways."""
    if len(titles) == 1:
        return [record.get(titles[0]) for record in records]
    return [next((r[title] for title in reversed(r) if title in titles), None) for r in records]
