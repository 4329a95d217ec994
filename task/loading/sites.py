"""`task.sites`: which files or folders are sites, and what each is called."""

import logging
from collections.abc import Sequence
from pathlib import Path

from conf.errors import BadInputError
from conf.schema import MAX_SITES
from conf.validation import listed
from task.loading.data import once
from task.readers.locations import CLUTTER

_PAPERS = (".md", ".rst", ".pdf", ".doc", ".docx", ".html", ".names", ".py", ".ipynb", ".r")
_PAPER_NAMES = ("readme", "license", "licence", "codebook", "citation")
_PACKED = (".gz", ".bz2", ".xz", ".zst")


def site_paths(given: str | Sequence[str]) -> dict[str, Path]:
    """Return each site's data by its name, in the order of the names, which numbers the sites."""
    return once(("sites", None), (given, Path.cwd()), lambda: _listed(given))  # each site asks


def _listed(given: str | Sequence[str]) -> dict[str, Path]:
    sites: dict[str, Path] = {}
    for path in _matches(given):
        if not _is_paper(path) and sites.setdefault(name := _name(path), path) != path:
            raise BadInputError(
                f"task.sites: {sites[name]} and {path} would both be the site '{name}'; rename one"
            )
    if not 0 < len(sites) <= MAX_SITES:
        raise BadInputError(
            f"task.sites={given} finds {len(sites):,} sites; there must be 1 to {MAX_SITES:,}"
        )
    if {"train", "test"} <= {name.lower() for name in sites}:
        raise BadInputError(
            "task.sites finds train and test, which are parts of one data set; use task.path"
        )
    return dict(sorted(sites.items()))


def tell_of_papers(given: str | Sequence[str]) -> None:
    if papers := [path.name for path in _matches(given) if _is_paper(path)]:
        logging.getLogger("undrift").info("Not taken for sites: %s", listed(papers))


def _matches(given: str | Sequence[str]) -> list[Path]:
    if not isinstance(given, str):
        return [path for entry in given for path in _expanded(Path(entry))]
    return _expanded(Path(given, "*") if Path(given).is_dir() else Path(given))


def _expanded(path: Path) -> list[Path]:
    if path.exists():
        return [path]
    root = next(parent for parent in path.parents if parent.exists())  # whose name is no pattern
    try:
        found = sorted(root.glob(str(path.relative_to(root))))
    except ValueError as error:
        raise BadInputError(f"task.sites: {error}") from None
    # Excel keeps a ~$ file beside a workbook that is open.
    found = [
        p for p in found if not p.name.startswith((".", "~$")) and p.name.lower() not in CLUTTER
    ]
    if not found:
        raise BadInputError(f"task.sites finds nothing at {path}")
    return found


def _is_paper(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() in _PAPERS or path.stem.lower() in _PAPER_NAMES)


def _name(path: Path) -> str:
    if path.is_dir():
        return path.name.removesuffix(".parquet")
    return (path.with_suffix("") if path.suffix.lower() in _PACKED else path).stem
