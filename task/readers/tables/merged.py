"""A workbook's merged cells, of which only the first holds the value that all of them show."""

import io
import posixpath
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from task.readers.tables.sheet import as_text

Range = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of the first cell, and of the last."""
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_SHEET, _MERGED_CELLS = 0x9C, 0xB0
"""The records that [MS-XLSB] calls BrtBundleSh and BrtMergeCell."""


def join_header(lines: list[list[Any]], ranges: Sequence[Range], row: int) -> range:
    """Name each column in the header's `row`, and return the rows that merged cells join to it."""
    own = [(a, b) for a, b in ranges if a[0] <= row <= b[0] and a[1] < len(lines[row])]
    rows = range(min([row, *(a[0] for a, _ in own)]), max([row, *(b[0] for _, b in own)]) + 1)
    for (top, left), (bottom, right) in own:
        title = as_text(lines[top][left])
        lines[row][left] = title
        if left < right and bottom + 1 in rows[: len(lines) - rows.start]:
            for column, part in list(enumerate(lines[bottom + 1]))[left : right + 1]:
                if as_text(part):  # as systolic and diastolic are under one heading
                    lines[row][column] = f"{title} {as_text(part)}"
    return rows


def fill(lines: list[list[Any]], ranges: Sequence[Range], above: int, titles: list[str]) -> int:
    """Give each named column's cells below the header their range's value, and count them."""
    count = 0
    for (top, left), (bottom, right) in ranges:
        if not (above <= top < len(lines) and left < len(lines[top]) and as_text(lines[top][left])):
            continue
        places = [place for place in range(left, min(right + 1, len(titles))) if titles[place]]
        # A row with nothing else in it is no example: the range only makes the first one taller.
        for line in (line for line in lines[top + 1 : bottom + 1] if any(map(as_text, line))):
            for place in places:
                line[place], count = lines[top][left], count + 1
        for place in (place for place in places if place > left):
            lines[top][place], count = lines[top][left], count + 1
    return count


def ranges_in(path: Path, name: str) -> list[Range]:
    """Return a sheet's ranges in an .ods or .xlsb file, for which calamine gives none."""
    with zipfile.ZipFile(path) as book:
        if "content.xml" in book.namelist():
            return _ods_ranges(book.read("content.xml"), name)
        return _xlsb_ranges(book, name)


def _xlsb_ranges(book: zipfile.ZipFile, name: str) -> list[Range]:
    named = (_sheet_names(record) for record in _records(book.read("xl/workbook.bin"), _SHEET))
    link = next(link for link, title in named if title == name)
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.bin.rels"))
    target = next(str(e.get("Target")) for e in links if e.get("Id") == link)
    content = book.read(posixpath.join("/xl", target).lstrip("/"))
    if b"\xb0\x01\x10" not in content:  # how such a record begins; reading them all is slow
        return []
    bounds = (struct.unpack("<4I", record) for record in _records(content, _MERGED_CELLS))
    return [((top, left), (bottom, right)) for top, bottom, left, right in bounds]


def _records(content: bytes, wanted: int) -> Iterator[bytes]:
    """A record is its type, its size and its bytes. Those numbers have seven bits to a byte."""
    stream = io.BytesIO(content)

    def number() -> int:
        value = shift = 0
        while (byte := int.from_bytes(stream.read(1))) > 127:
            value, shift = value | (byte - 128) << shift, shift + 7
        return value | byte << shift

    while stream.tell() < len(content):
        kind, record = number(), stream.read(number())
        if kind == wanted:
            yield record


def _sheet_names(record: bytes) -> tuple[str, str]:
    """Return the link to its part, and its title. Each follows its length, in UTF-16."""
    end = 12 + 2 * int.from_bytes(record[8:12], "little")
    return record[12:end].decode("utf-16-le"), record[end + 4 :].decode("utf-16-le")


def _ods_ranges(content: bytes, name: str) -> list[Range]:
    if b"-spanned=" not in content:
        return []
    tables = ElementTree.fromstring(content).iter(f"{_TABLE}table")
    return [*_spans(next(table for table in tables if table.get(f"{_TABLE}name") == name))]


def _spans(table: ElementTree.Element) -> Iterator[Range]:
    def count(element: ElementTree.Element, what: str) -> int:
        given = element.get(f"{_TABLE}number-{what}", "")
        return int(given) if given.isdecimal() else 1

    row = 0
    for line in table.iter(f"{_TABLE}table-row"):
        column = 0
        for cell in line:
            rows, columns = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if rows * columns > 1:
                yield (row, column), (row + rows - 1, column + columns - 1)
            column += count(cell, "columns-repeated")
        row += count(line, "rows-repeated")
