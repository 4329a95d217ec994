"""The version of each kind of stored file. `conf.migrations` reads the earlier ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conf.errors import BadInputError

RUN, SWEEP, CHOICE, COMPARISON, FEDERATION, LEDGER = 3, 3, 2, 1, 3, 2
DESCRIPTION = 1
VALIDATION = 1
REGRESSION = 1


class NewerFormatError(BadInputError):
    """A later release wrote the file."""


def check_format(path: Path, stored: Mapping[str, Any], newest: int) -> None:
    """A file that names no version is of the first."""
    version = stored.get("format_version", 1)
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r} is no format_version")
    if version > newest:
        raise NewerFormatError(
            f"{path} has format {version}, and this Undrift reads up to {newest}; "
            "open it with the newer Undrift that wrote it"
        )
