"""Work out which files, or which hub data set, `task.path` means."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from conf import schema
from conf.errors import BadInputError

MAX_FILE_BYTES = 2 * 2**30
MAX_IMAGE_FILES = 2_000_000
CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")

# Each task's hub id and subset.
HUB: dict[str, tuple[str, str | None]] = {
    "ag_news": ("fancyzhx/ag_news", None),
    "mnist": ("ylecun/mnist", None),
    "fashion_mnist": ("zalando-datasets/fashion_mnist", None),
    "emnist": ("tanganke/emnist_letters", None),
    "svhn": ("ufldl-stanford/svhn", "cropped_digits"),
    "cifar10": ("uoft-cs/cifar10", None),
    "cifar100": ("uoft-cs/cifar100", None),
    "cifar100_c": ("uoft-cs/cifar100", None),
}
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
STATISTICAL = {
    ".sav": "sav",
    ".zsav": "sav",
    ".por": "por",
    ".dta": "dta",
    ".sas7bdat": "sas7bdat",
    ".xpt": "xport",
}
"""SPSS, Stata and SAS, each with pyreadstat's name for it."""
_PART = re.compile(r"part[-_.]\d.*\.parquet", re.IGNORECASE)
_SHARD = r"([-_]\d+(-of-\d+)?(-[0-9a-f]{8,})?)?"
_TEXT = r"\.(csv|tsv|txt|jsonl|ndjson|json)"
_TABLE = rf"{_SHARD}({_TEXT}|\.parquet|\.xlsx)"
_OTHER_TABLE = rf"{_SHARD}({_TEXT}\.gz|\.(xlsm|xlsb|xls|ods|z?sav|por|dta|sas7bdat|xpt))"
_IDX = r"[-_](images|labels)[-.]idx\d-ubyte(\.gz)?"
_PATTERNS = {
    "train": re.compile(f"train{_TABLE}|(.*-)?train{_IDX}", re.IGNORECASE),
    "test": re.compile(f"test{_TABLE}|(.*-)?(test|t10k){_IDX}", re.IGNORECASE),
}
# These count only where there is none of those, so that an archive beside its contents is spare.
_OTHER_PATTERNS = {split: re.compile(split + _OTHER_TABLE, re.IGNORECASE) for split in _PATTERNS}
_SPLIT_LIKE = re.compile("train|test|val|dev", re.IGNORECASE)


@dataclass(frozen=True)
class Sources:
    files: dict[str, list[Path]] = field(default_factory=dict)
    """By split."""
    hub: tuple[str, str | None] | None = None
    class_roots: dict[str, Path] = field(default_factory=dict)
    """For images in class folders: the folder above those, by split."""
    unused: list[Path] = field(default_factory=list)
    """Files beside them that a user might take for part of the data."""

    @property
    def is_class_folders(self) -> bool:
        return bool(self.class_roots)


def find_sources(task: schema.Task) -> Sources:
    if task.path is None:
        return Sources(hub=HUB.get(task.name))
    path = Path(task.path)
    if schema.is_hub_id(task.path) and not isinstance(task, schema.Digits):
        return Sources(hub=(task.path, getattr(task, "subset", None)))
    if not path.exists():
        raise BadInputError(
            f"{path} does not exist; the data must be a file, or a folder with train.* and test.*"
        )
    if not path.is_dir():
        return Sources({"train": [checked(path)]})
    entries = _visible(path)
    files = {
        split: _matching(entries, pattern) or _matching(entries, _OTHER_PATTERNS[split])
        for split, pattern in _PATTERNS.items()
    }
    if not any(files.values()) and (parts := _parquet_parts(entries)):
        return Sources({"train": parts}, unused=[p for p in entries if _is_spare(p)])
    if not files["train"] and isinstance(task, schema.Image):
        return _class_folders(path)
    for split, found in files.items():
        if not found:
            raise BadInputError(
                f"{path} has no {split}.* file; it needs train.* and test.*, or parts such as "
                f"{split}-0.*, or only part-*.parquet. For a folder with a file from each site, "
                "use task.sites"
            )
        if len({p.suffix.lower() for p in found}) > 1:
            names = " and ".join(p.name for p in found[:2])
            raise BadInputError(f"{path} has both {names}; keep one format")
    used = {file for found in files.values() for file in found}
    return Sources(
        files, unused=[p for p in entries if _SPLIT_LIKE.match(p.name) and p not in used]
    )


def _matching(entries: list[Path], pattern: re.Pattern[str]) -> list[Path]:
    return [checked(p) for p in entries if pattern.fullmatch(p.name) and p.is_file()]


def _parquet_parts(entries: list[Path]) -> list[Path]:
    """Spark and Dask write one table as many files, of which some may have no rows."""
    if not (parts := _matching(entries, _PART)):
        return []
    import pyarrow.parquet  # slow to import

    def has_rows(path: Path) -> bool:
        try:
            return bool(pyarrow.parquet.read_metadata(path).num_rows)
        except pyarrow.ArrowException as error:
            raise BadInputError(f"{path} is not a readable .parquet file: {error}") from None

    return sorted(filter(has_rows, parts), key=lambda path: (len(path.name), path.name))


def _is_spare(path: Path) -> bool:
    return not (_PART.fullmatch(path.name) or path.name.startswith("_"))


def format_of(path: Path) -> str:
    """Return the suffix that tells what a file holds, which for a.csv.gz is .csv."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def checked(path: Path) -> Path:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadInputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB a file")
    return path


def files_below(folder: Path) -> list[Path]:
    """Return every file below `folder` in order, but for what operating systems leave there."""
    files: list[Path] = []
    for entry in _visible(folder):
        files += files_below(entry) if entry.is_dir() else [entry]
        if len(files) > MAX_IMAGE_FILES:
            raise BadInputError(f"{folder} is over the limit of {MAX_IMAGE_FILES:,} files")
    return files


def _class_folders(path: Path) -> Sources:
    folders = {entry.name.lower(): entry for entry in _visible(path) if entry.is_dir()}
    roots = {"train": path}
    if "train" in folders and any(entry.is_dir() for entry in _visible(folders["train"])):
        roots = {split: folders.pop(split) for split in ("train", "test") if split in folders}
        for extra in folders.values():
            raise BadInputError(f"{extra} would go unused; move its images into train or test")
    files = {split: files_below(root) for split, root in roots.items()}
    for split, root in roots.items():
        if not files[split]:
            raise BadInputError(f"{root} has no images; it needs one folder of them for each class")
        for loose in (file for file in files[split] if file.parent == root):
            raise BadInputError(f"{loose} is in no class folder")
        below = {
            tuple(p.relative_to(root).parts[:2]) for p in files[split] if p.parent.parent != root
        }
        for name, count in Counter(inner for _, inner in below).most_common(1):
            if count > 1:
                raise BadInputError(
                    f"several folders in {root} hold a '{name}', so the classes are unclear; "
                    "use CLASS/image, or train/CLASS/image with test/CLASS/image"
                )
    return Sources(files, class_roots=roots)


def _visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in CLUTTER]
