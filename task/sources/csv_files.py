"""Find and read the headerless CSV files that `task.path` names."""

import csv
from dataclasses import dataclass
from pathlib import Path

from conf.errors import BadInputError

MAX_FILE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Row:
    path: Path
    number: int
    cells: list[str]

    def fault(self, problem: str, cell: str | None = None) -> BadInputError:
        error = BadInputError(f"{self.path}, row {self.number}: {problem}")
        if cell is not None:
            error.add_note(f"found {cell[:40]!r}")
        return error


def find_files(location: str) -> dict[str, Path]:
    """Return one file as the training split, or a folder's train.csv and test.csv."""
    path = Path(location)
    if not path.exists():
        raise BadInputError(
            f"{path} does not exist; the data must be a CSV file, "
            "or a folder with train.csv and test.csv"
        )
    files = {"train": path}
    if path.is_dir():
        files = {split: path / f"{split}.csv" for split in ("train", "test")}
    for file in files.values():
        if not file.is_file():
            raise BadInputError(f"{file} is missing; the folder needs train.csv and test.csv")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BadInputError(f"{file} is over the limit of {MAX_FILE_BYTES >> 30} GiB a file")
    return files


def read_rows(path: Path, columns: int, layout: str) -> list[Row]:
    """Return the rows that hold anything, as stripped text. `layout` names the columns.

    Not through `datasets`, whose CSV reader drops or shifts the cells of a row that is too long.
    """
    rows = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True)
        try:
            for number, texts in enumerate(reader, start=1):
                cells = [text.strip() for text in texts]
                row = Row(path, number, cells[:columns])
                if any(cells) and (len(cells) < columns or any(cells[columns:])):
                    raise row.fault(
                        f"expected {columns} comma-separated columns ({layout}), not {len(cells)}"
                    )
                if any(cells):
                    rows.append(row)
        except UnicodeDecodeError:
            raise BadInputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except csv.Error as error:
            raise BadInputError(
                f"{path}, line {reader.line_num}: not comma-separated values ({error})"
            ) from None
    if not rows:
        raise BadInputError(f"{path} has no rows")
    return rows
