"""Excel and OpenDocument workbooks."""

import itertools
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow.compute as pc
import python_calamine

from conf.errors import BadInputError
from conf.validation import counted
from task.data.signature import key
from task.readers.locations import MAX_FILE_BYTES
from task.readers.tables import merged
from task.readers.tables.footers import MOST_ROWS, footer_length, footer_note
from task.readers.tables.grids import Grid
from task.readers.tables.headers import Header, find_header, likeness
from task.readers.tables.marks import NOT_COMPUTED
from task.readers.tables.rows import HEAD_ROWS, Row
from task.readers.tables.sheet import Reading, Sheet, as_text

_WITH_XML = (".xlsx", ".xlsm")


@dataclass(frozen=True)
class _Page:
    name: str
    lines: list[list[Any]]
    head: list[Row]
    ranges: list[merged.Range] | None
    """Of merged cells. None where calamine does not give them."""

    def titles(self, reading: Reading) -> set[str]:
        row = max(self.head, key=lambda row: likeness(row.cells, reading.sought))
        return {*map(key, row.filled())}

    def lists(self, titles: set[str]) -> bool:
        """Whether one of its columns holds most of these names, as a codebook's does."""
        columns = zip(*self.lines[: HEAD_ROWS * len(titles)], strict=True)
        found = (len(titles & {key(as_text(cell)) for cell in column}) for column in columns)
        return max(found) > max(1, len(titles) / 2)


def read_workbook(path: Path, reading: Reading) -> Sheet:
    try:
        return _read(path, reading)
    except (python_calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise BadInputError(
            f"{path} is not a readable {path.suffix} file ({error}). Programs often export text "
            "or HTML under that name; open it in a spreadsheet program, and save it as .xlsx"
        ) from None


def _read(path: Path, reading: Reading) -> Sheet:
    if is_zip := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as book:
            if sum(part.file_size for part in book.infolist()) > MAX_FILE_BYTES:
                raise BadInputError(
                    f"{path} unpacks to over the limit of {MAX_FILE_BYTES >> 30} GiB"
                )
    pages = _pages(path)
    shows_errors = is_zip and path.suffix.lower() in _WITH_XML
    found = {p.name: _sheet(path, p, reading, shows_errors) for p in _data_pages(pages, reading)}
    if len(found) > 1:
        raise BadInputError(f"{path} has data on sheets {' and '.join(found)}; keep one")
    [(name, sheet)] = found.items()
    if len(pages) > 1:
        sheet.notes.append(f"Of the workbook's sheets, only '{name}' is read")
    return sheet


def _sheet(path: Path, page: _Page, reading: Reading, shows_errors: bool) -> Sheet:
    ranges = merged.ranges_in(path, page.name) if page.ranges is None else page.ranges
    header, lines = _header(path, page, ranges, reading), page.lines
    if shows_errors:
        for (row, column), error in _errors(path, page.name).items():
            lines.extend([""] * len(lines[0]) for _ in range(row + 1 - len(lines)))
            if column < len(lines[row]):
                lines[row][column] = error
    while not any(map(as_text, lines[-1])):
        lines.pop()
    above = header.last.number if header.last else 0
    last = [[*map(as_text, line)] for line in lines[above:][-MOST_ROWS:]]
    if length := footer_length(last, len(header.titles)):
        header.notes.append(footer_note(last[-length:]))
        del lines[-length:]
    filled = merged.fill(lines, ranges, above, header.titles)
    grid = Grid.of_rows(itertools.islice(_rows(path, lines), above, None), header)
    typed = [
        np.array([type(line[place]) is float for line in lines[above:]], bool)
        for place in range(len(header.titles))
    ]
    sheet = grid.sheet(path, header, reading, typed=typed)
    if filled:
        sheet.notes.append(f"Merged cells give their value to {counted(filled, 'more cell')}")
    if not shows_errors and any(pc.any(pc.equal(c, "")).as_py() for c in sheet.columns.values()):
        sheet.notes.append(
            f"In {path.suffix} files an error such as #DIV/0! reads as an empty cell; "
            "to have it named, save the file as .xlsx"
        )
    return sheet


def _header(path: Path, page: _Page, ranges: list[merged.Range], reading: Reading) -> Header:
    """Merged cells may make it several rows high."""
    row = max(page.head, key=lambda row: likeness(row.cells, reading.sought)).number - 1
    has_names = likeness([*map(as_text, page.lines[row])], reading.sought)[0]
    if not has_names or len(rows := merged.join_header(page.lines, ranges, row)) == 1:
        return find_header(path, page.head, reading)
    header = Row(path, rows.stop, [*map(as_text, page.lines[row])])
    others = [other for other in page.head if other.number - 1 not in rows]
    return find_header(path, sorted([header, *others], key=lambda row: row.number), reading)


def _rows(path: Path, lines: list[list[Any]]) -> Iterator[Row]:
    return (Row(path, n, [*map(as_text, line)]) for n, line in enumerate(lines, start=1))


def _pages(path: Path) -> list[_Page]:
    book, pages = python_calamine.CalamineWorkbook.from_path(path), []
    for name in book.sheet_names:
        page = book.get_sheet_by_name(name)
        lines: Any = page.to_python(skip_empty_area=False)
        filled = (row for row in _rows(path, lines) if any(row.cells))
        if head := list(itertools.islice(filled, HEAD_ROWS)):
            pages.append(_Page(name, lines, head, page.merged_cell_ranges))
    if not pages:
        raise BadInputError(f"{path} has no rows")
    return pages


def _data_pages(pages: list[_Page], reading: Reading) -> list[_Page]:
    """Return the sheets that have the wanted columns, and do not just describe another."""
    if len(pages) == 1:
        return pages
    wanted = {*map(key, reading.sought)}

    def fit(page: _Page) -> tuple[int, bool, bool]:
        titles = page.titles(reading)
        has_rows = any(len(row.filled()) > 1 for row in page.head[1:])
        if reading.columns:
            return 1, 0 <= len(reading.columns) - len(page.lines[0]) <= reading.is_new, has_rows
        return len(wanted & titles), len(page.head) > 1, has_rows

    def is_codebook(page: _Page) -> bool:
        described = [other.titles(reading) for other in pages if other is not page]
        if reading.columns:
            described = [{*map(key, reading.columns)}]
        return any(page.lists(titles) for titles in described if titles & wanted)

    pages = [page for page in pages if not is_codebook(page)] or pages
    best = max(map(fit, pages))
    return [page for page in pages if fit(page) == best]


def _errors(path: Path, name: str) -> dict[tuple[int, int], str]:
    """Find errors and formulas with no stored value, which calamine gives as empty cells."""
    with zipfile.ZipFile(path) as book:
        index = ElementTree.fromstring(book.read("xl/workbook.xml"))
        entry = next(e for e in index.iterfind(".//{*}sheet") if e.get("name") == name)
        link = next(value for label, value in entry.items() if label.endswith("}id"))
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        target = next(str(e.get("Target")) for e in links if e.get("Id") == link)
        part = posixpath.join("/xl", target).lstrip("/")
        if not re.search(rb"""t=["']e["']|[<:]f[ >/]""", book.read(part)):
            return {}
        errors, formulas = {}, {}
        for row, column, cell in _cells(book.open(part)):
            value, kind = cell.findtext("{*}v"), cell.get("t")
            if kind == "e":
                errors[row, column] = value or NOT_COMPUTED
            elif cell.find("{*}f") is not None:
                formulas[row, column] = "text" if kind in ("str", "inlineStr") else value
    # Some programs store 0 for every formula, and ask the spreadsheet to compute them on opening.
    is_asked = any(e.get("fullCalcOnLoad") in ("1", "true") for e in index.iterfind("{*}calcPr"))
    is_blank = is_asked and set(formulas.values()) == {"0"}
    return errors | {at: NOT_COMPUTED for at, value in formulas.items() if is_blank or not value}


def _cells(file: Any) -> Iterator[tuple[int, int, ElementTree.Element]]:
    row = -1
    for _, element in ElementTree.iterparse(file):
        if element.tag.endswith("}row"):
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                letters = cell.get("r", "").rstrip("0123456789")
                given = sum((ord(c) - ord("@")) * 26**n for n, c in enumerate(letters[::-1]))
                column = given - 1 if letters else column + 1
                yield row, column, cell
            element.clear()
