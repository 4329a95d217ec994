"""The version of each kind of stored file, and the settings that an earlier version lacks."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from conf.errors import BadInputError

RUN, SWEEP, CHOICE, COMPARISON, FEDERATION, LEDGER = 3, 3, 2, 1, 2, 2

ADDED_IN_3: dict[str, Any] = {
    "personal.checked": False,
    "strategy.absent": 1e-8,
    "strategy.safeguard": False,
}
"""Settings that run format 2 lacks, with the values that it stands for. Every new one goes here."""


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


def settings_of_format_2(jobs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return what makes these jobs, each by dotted key, behave as the runs of format 2 did."""
    return {
        key: value
        for job in jobs
        for key, value in ADDED_IN_3.items()
        if job.get(key, value) != value
    }
