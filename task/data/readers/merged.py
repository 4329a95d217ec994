"""A workbook's merged cells, of which only the first holds the value that all of them show."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from task.data.readers.sheet import as_text

Range = tuple[tuple[int, int], tuple[int, int]]
"""The row and column of the first cell, and of the last."""
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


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


def ods_ranges(path: Path, name: str) -> list[Range]:
    """Calamine does not give these."""
    with zipfile.ZipFile(path) as book:
        content = book.read("content.xml")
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
