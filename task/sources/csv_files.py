"""Find and read the headerless CSV files that `task.path` names."""

import tempfile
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
    """Return the rows that hold anything, as stripped text. `layout` names the columns."""
    import datasets  # slow to import, and not needed once the cache is filled

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    # One spare column shows a row that is too long, which pandas would otherwise shift.
    names = [str(column) for column in range(columns + 1)]
    features = datasets.Features(dict.fromkeys(names, datasets.Value("string")))
    expected = f"{columns} comma-separated columns ({layout})"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            table = datasets.Dataset.from_csv(
                str(path),
                features=features,
                cache_dir=scratch,
                column_names=names,
                keep_default_na=False,
                skip_blank_lines=False,
                index_col=False,
            ).to_dict()
    except (datasets.exceptions.DatasetGenerationError, ValueError) as error:
        cause = str(error.__cause__ or error).strip()
        raise BadInputError(f"{path} is not UTF-8 text with {expected}: {cause}") from None

    rows = []
    for number, texts in enumerate(zip(*table.values(), strict=True), start=1):
        *cells, spare = [(text or "").strip() for text in texts]
        row = Row(path, number, cells)
        if spare:
            raise row.fault(f"expected {expected}, but there are more")
        if any(cells) and not any(cells[1:]):
            raise row.fault(f"expected {expected}, but there is one")
        if any(cells):
            rows.append(row)
    if not rows:
        raise BadInputError(f"{path} has no rows")
    return rows
