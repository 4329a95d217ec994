"""Named columns of cells, whatever kind of file they came from, and how they are to be read."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from conf import schema
from conf.errors import BadInputError
from task import mapped
from task.data.signature import key
from task.readers.tables import marks
from task.readers.tables.marks import Marks
from task.readers.tables.spilling import spilled

MAX_COLUMNS = 20_000
TOTAL = (
    r"(?i)^((grand |sub-? ?)?totals?|sum|summe|somme|gesamt|insgesamt|totaal|totale|average|mean)"
    r"\b[ :.(\d)]*$"
)


@dataclass(frozen=True)
class Reading:
    """What the settings say about a file."""

    wanted: Sequence[str] = ()
    """Columns whose names show which row is the header."""
    labels: Sequence[str] = ()
    columns: Sequence[str] | None = None
    encoding: str | None = None
    marks: Marks = field(default_factory=Marks)
    decimal: str = "auto"
    is_new: bool = False
    """Whether these are rows to predict, of which even an empty one keeps its place."""
    rules: schema.Rules = field(default_factory=schema.Rules)

    @property
    def sought(self) -> list[str]:
        """The `wanted` columns under every name that the file may have for them."""
        return [name for title in self.wanted for name in self.rules.sources_of(title)]

    @property
    def label(self) -> str:
        return self.labels[0] if self.labels else ""

    @classmethod
    def of(cls, task: schema.Task, wanted: Sequence[str], is_new: bool = False) -> Self:
        given = getattr(task, "missing", None)
        return cls(
            wanted,
            getattr(task, "labels", ()),
            getattr(task, "columns", None),
            getattr(task, "encoding", None),
            Marks() if given is None else Marks.given(given),
            getattr(task, "decimal", "auto"),
            is_new,
            schema.rules_of(task),
        )


@dataclass(frozen=True)
class Sheet:
    source: str
    columns: dict[str, Any]
    """Arrow arrays by `key`."""
    numbers: np.ndarray
    """Each row's number in its file."""
    reading: Reading = field(default_factory=Reading)
    titles: dict[str, str] = field(default_factory=dict)
    """Each column's name as it is typed."""
    delimiter: str = ""
    typed: dict[str, np.ndarray] = field(default_factory=dict)
    """In columns of text: which cells the file stores as numbers, and so have a decimal point."""
    notes: list[str] = field(default_factory=list)
    """Guesses and doubts. They do not name the file, since the cache outlives its name."""
    scales: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """From `task.harmonize`: what each row's number is multiplied by, and what is then added."""
    no_outcome: dict[str, int] = field(default_factory=dict)
    """The rows that were left out for having none, by site."""
    unlabelled: np.ndarray | None = None
    """The `numbers` of those that are still there instead; see `Examples.is_unlabelled`."""
    as_written: dict[str, dict[str, int]] = field(default_factory=dict)
    """See `Corpus.as_written`."""
    labelled: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """Columns with value labels: their codes, and their names."""
    parsed: dict[object, Any] = field(default_factory=dict, repr=False)
    """What has been made of its columns, and can be made again."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_large(self) -> bool:
        """Whether only one column at a time should be in memory."""
        return 8 * len(self) * len(self.columns) > mapped.LARGE_BYTES

    def select(self, rows: np.ndarray) -> Self:
        columns = spilled(column.take(rows) for column in self.columns.values())
        return replace(
            self,
            columns=dict(zip(self.columns, columns, strict=True)),
            parsed={},
            numbers=self.numbers[rows],
            labelled={n: (a.take(rows), b.take(rows)) for n, (a, b) in self.labelled.items()},
            typed={name: flags[rows] for name, flags in self.typed.items()},
            scales={name: (times[rows], plus[rows]) for name, (times, plus) in self.scales.items()},
        )

    def column(self, title: str) -> Any:
        if key(title) not in self.columns:
            raise no_column(self.source, title, self.columns)
        if self.is_large:
            mapped.release()  # of the column before
        return self.columns[key(title)]

    def texts(self, title: str) -> Any:
        """Return a column as stripped text, with '' for an empty cell."""
        column = self.column(title)
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if self.delimiter:  # which is so already
            return column
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            return pc.utf8_trim_whitespace(column.cast(pa.large_string()).fill_null(""))
        except pa.ArrowException:
            raise BadInputError(
                f"{self.source}: column '{title}' holds {column.type}, not numbers or text"
            ) from None

    def refuse_errors(self, title: str, errors: Sequence[str] = marks.SPREADSHEET_ERRORS) -> None:
        """Refuse what a spreadsheet shows where a formula has failed."""
        errors = [error for error in errors if error.lower() not in self.reading.marks.names]
        cells = self.texts(title)
        if (place := first(is_among(cells, errors))) is None:
            return
        if (cell := cells[place].as_py()) == marks.NOT_COMPUTED:
            problem = "a formula with no stored value; open the file in a spreadsheet, and save it"
        else:
            problem = f"the error {cell}; mend the cell, or list it in task.missing"
        raise self.fault(place, f"column '{title}' has {problem}")

    def fault(self, place: int, problem: str, cell: str | None = None) -> BadInputError:
        error = fault(self.source, int(self.numbers[place]), problem, cell)
        if is_total(column[place].as_py() for column in self.columns.values()):
            error.add_note("it looks like a row of totals, which should be removed")
        return error


def make_sheet(
    source: object,
    titles: Sequence[str],
    arrays: Sequence[Any],
    numbers: np.ndarray,
    reading: Reading,
    delimiter: str = "",
    typed: Sequence[np.ndarray] = (),
) -> Sheet:
    if not len(numbers):
        raise BadInputError(f"{source} has no rows")
    sheet = Sheet(str(source), {}, numbers, reading, delimiter=delimiter)
    for place, (title, array) in enumerate(zip(titles, arrays, strict=True)):
        if key(title) in sheet.columns:
            error = BadInputError(f"{source} has two columns named alike")
            error.add_note(f"found {title[:40]!r}")  # with no header, this is a row's cell
            raise error
        if key(title) or pc.any(pc.not_equal(array.cast(pa.large_string()), "")).as_py():
            name = key(title) or f"unnamed_{place + 1}"
            sheet.columns[name], sheet.titles[name] = array, title.strip() or name
            if typed:
                sheet.typed[name] = typed[place]
    return sheet


def as_text(value: object) -> str:
    if isinstance(value, float) and (value != value or value.is_integer()):
        return "" if value != value else str(int(value))
    return "" if value is None else str(value).strip()


def is_total(cells: Iterable[object]) -> bool:
    return any(isinstance(cell, str) and re.match(TOTAL, cell) for cell in cells)


def is_among(cells: Any, values: Iterable[str]) -> Any:
    return pc.is_in(cells, pa.array(values, pa.large_string()))


def first(flags: Any) -> int | None:
    """Return the place of the first true flag in an Arrow array."""
    place = pc.index(flags, True).as_py()
    return None if place < 0 else place


def check_width(source: object, titles: Sequence[str]) -> None:
    if len(titles) > MAX_COLUMNS:
        raise BadInputError(f"{source} is over the limit of {MAX_COLUMNS:,} columns")


def fault(source: object, number: int, problem: str, cell: str | None = None) -> BadInputError:
    error = BadInputError(f"{source}, row {number}: {problem}")
    if cell is not None:
        error.add_note(f"found {cell[:40]!r}")
    return error


def no_column(
    source: object, title: str, present: Iterable[str], advice: str = ""
) -> BadInputError:
    error = BadInputError(f"{source} has no column '{title}'{advice}")
    # A note, since in a file with no header these are a row's cells.
    error.add_note("it has " + ", ".join(name[:40] for name in itertools.islice(present, 50)))
    return error
