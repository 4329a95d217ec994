"""Files with named columns (CSV, TSV, xlsx, JSON Lines, Parquet) and hub data sets, as one type."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import python_calamine

from conf.errors import BadInputError
from task.data.readers.locations import Sources
from task.data.readers.rows import HEAD_ROWS, Row, delimited_rows, fault, find_delimiter, text_lines
from task.data.signature import key

MAX_COLUMNS = 20_000
CHUNK_CELLS = 500_000


class _NotTheDataError(BadInputError):
    """A sheet is empty or lacks a wanted column, as a workbook's other sheets may."""


@dataclass(frozen=True)
class Sheet:
    source: str
    columns: dict[str, Any]
    """Arrow arrays by `key`."""
    numbers: np.ndarray
    """Each row's number in its file."""
    delimiter: str = ""

    def column(self, title: str) -> Any:
        if key(title) not in self.columns:
            raise _missing(self.source, title, self.columns)
        return self.columns[key(title)]

    def texts(self, title: str) -> Any:
        """Return a column as stripped text, with '' for an empty cell."""
        column = self.column(title)
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        except pa.ArrowException:
            raise BadInputError(
                f"{self.source}: column '{title}' holds {column.type}, not numbers or text"
            ) from None

    def fault(self, place: int, problem: str, cell: str | None = None) -> BadInputError:
        return fault(self.source, int(self.numbers[place]), problem, cell)


def read_sheets(sources: Sources, wanted: Sequence[str]) -> dict[str, list[Sheet]]:
    """Return each split's sheets. The `wanted` columns show which row is the header."""
    if sources.hub:
        return _download(*sources.hub)
    return {split: [read_sheet(p, wanted) for p in paths] for split, paths in sources.files.items()}


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    try:
        match path.suffix.lower():
            case ".parquet":
                return _from_arrow(str(path), pyarrow.parquet.ParquetFile(path).read())
            case ".jsonl" | ".ndjson" | ".json":
                return _read_json_lines(path)
            case ".xlsx" | ".xls" | ".ods":
                return _read_workbook(path, wanted)
            case _:
                return _read_delimited(path, wanted)
    except (pa.ArrowException, python_calamine.CalamineError) as error:
        raise BadInputError(f"{path} is not a readable {path.suffix} file: {error}") from None


def read_new_sheet(source: Any, wanted: Sequence[str]) -> Sheet:
    """Read rows to predict, whose answers are matched to them by position."""
    if not isinstance(path := source, Path):
        return _from_arrow("the data frame", pa.table(source))
    sheet = read_sheet(path, wanted)
    if skipped := int(sheet.numbers[-1] - sheet.numbers[0]) + 1 - len(sheet.numbers):
        logging.getLogger("undrift").warning("%s: %d empty rows get no answer", path, skipped)
    return sheet


def _download(hub_id: str, subset: str | None) -> dict[str, list[Sheet]]:
    import datasets  # slow to import, and not needed for local files

    try:
        splits = datasets.load_dataset(hub_id, subset)
        tables = {n: splits[n].with_format("arrow")[:] for n in ("train", "test") if n in splits}
        return {"train": [_from_arrow(f"{hub_id} (train)", tables.pop("train"))]} | {
            name: [_from_arrow(f"{hub_id} ({name})", table)] for name, table in tables.items()
        }
    except Exception as error:  # the hub's client has no one base class for its failures
        layout = "train.parquet and test.parquet"
        if hub_id.endswith("ag_news"):
            layout = "train.csv and test.csv (class, title, description)"
        raise BadInputError(
            f"cannot load {hub_id} from the Hugging Face hub ({type(error).__name__}), and no file "
            f"has that name. Put its {layout} in a folder, and pass task.path=FOLDER"
        ) from None


def _from_arrow(source: str, table: Any) -> Sheet:
    # pandas saves a filtered frame's row numbers under this name.
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    return _sheet(source, table.column_names, table.columns, np.arange(len(table)) + 1)


def _read_delimited(path: Path, wanted: Sequence[str]) -> Sheet:
    delimiter = find_delimiter(path, lambda cells: (_likeness(cells, wanted), len(cells)))
    return _from_rows(path, delimited_rows(path, delimiter), wanted, delimiter)


def _likeness(cells: Sequence[str], wanted: Sequence[str]) -> tuple[int, bool]:
    """Rank a row as the header: by the wanted names in it, then by being more than a title."""
    return len({*map(key, wanted)} & {*map(key, cells)}), sum(map(bool, cells)) > 1


def _read_workbook(path: Path, wanted: Sequence[str]) -> Sheet:
    book, found, faults = python_calamine.CalamineWorkbook.from_path(path), {}, []
    for name in book.sheet_names:
        lines = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        rows = (Row(path, n, [*map(_as_text, line)]) for n, line in enumerate(lines, start=1))
        try:
            found[name] = _from_rows(path, (row for row in rows if any(row.cells)), wanted, "")
        except _NotTheDataError as error:
            faults.append(error)
    if len(found) > 1:
        raise BadInputError(f"{path} has data on sheets {' and '.join(found)}; keep one")
    if not found:
        raise faults[0]
    return found.popitem()[1]


def _read_json_lines(path: Path) -> Sheet:
    records = {}
    for number, line in enumerate(text_lines(path), start=1):
        try:
            if line.strip():
                records[number] = {key(k): _as_text(v) for k, v in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError):
            raise fault(path, number, "each line must be one JSON object") from None
    titles = list(dict.fromkeys(title for record in records.values() for title in record))
    _check_width(path, titles)
    columns = [
        pa.array([r.get(t, "") for r in records.values()], pa.large_string()) for t in titles
    ]
    return _sheet(str(path), titles, columns, np.array(list(records)))


def _as_text(value: object) -> str:
    if isinstance(value, float) and (value != value or value.is_integer()):
        return "" if value != value else str(int(value))
    return "" if value is None else str(value).strip()


def _from_rows(path: Path, rows: Iterator[Row], wanted: Sequence[str], delimiter: str) -> Sheet:
    head = list(itertools.islice(rows, HEAD_ROWS))
    if not head:
        raise _NotTheDataError(f"{path} has no rows")
    header = max(head, key=lambda row: _likeness(row.cells, wanted))
    if wanted and not _likeness(header.cells, wanted)[0]:
        raise _missing(path, wanted[0], filter(None, header.cells))
    _check_width(path, header.cells)
    for above in head[: head.index(header)]:
        if sum(map(bool, above.cells)) >= max(2, sum(map(bool, header.cells))):
            raise above.fault(f"this looks like data, but the header is in row {header.number}")

    width = len(header.cells)
    named = max(place for place, title in enumerate(header.cells, start=1) if title)
    body, numbers = itertools.chain(head[head.index(header) + 1 :], rows), []
    chunks: list[list[Any]] = [[] for _ in range(width)]
    while chunk := list(itertools.islice(body, CHUNK_CELLS // width + 1)):
        for row in chunk:
            if len(row.cells) < named or any(row.cells[width:]):
                raise row.fault(f"it has {len(row.cells)} cells, but the header has {width}")
            if row.cells == header.cells:
                raise row.fault("it repeats the header")
            row.cells.extend([""] * (width - len(row.cells)))
        numbers += [row.number for row in chunk]
        for column, cells in zip(
            chunks, zip(*(row.cells for row in chunk), strict=False), strict=False
        ):
            column.append(pa.array(cells, pa.large_string()))
    columns = [pa.chunked_array(column, pa.large_string()) for column in chunks]
    return _sheet(str(path), header.cells, columns, np.array(numbers), delimiter)


def _sheet(
    source: str,
    titles: Sequence[str],
    arrays: Sequence[Any],
    numbers: np.ndarray,
    delimiter: str = "",
) -> Sheet:
    if not len(numbers):
        raise _NotTheDataError(f"{source} has no rows")
    columns = {}
    for place, (title, array) in enumerate(zip(titles, arrays, strict=True), start=1):
        if key(title) in columns:
            raise BadInputError(f"{source} has two columns named '{title}'")
        if key(title) or pc.any(pc.not_equal(array.cast(pa.large_string()), "")).as_py():
            columns[key(title) or f"unnamed_{place}"] = array
    return Sheet(source, columns, numbers, delimiter)


def _check_width(path: Path, titles: Sequence[str]) -> None:
    if len(titles) > MAX_COLUMNS:
        raise BadInputError(f"{path} is over the limit of {MAX_COLUMNS:,} columns")


def _missing(source: object, title: str, present: Iterable[str]) -> BadInputError:
    error = _NotTheDataError(f"{source} has no column '{title}'")
    # A note, since in a file with no header these are a row's cells.
    error.add_note("it has " + ", ".join(name[:40] for name in itertools.islice(present, 50)))
    return error
