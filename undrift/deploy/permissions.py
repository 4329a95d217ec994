"""Keep a site's files from the machine's other accounts, and its service from its own unit."""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("undrift")

PRIVATE_FOLDER = 0o700
SYSTEM_UNITS = Path("/etc/systemd/system")
_OTHERS = 0o077


@contextlib.contextmanager
def private_files(folder: Path, state: Path) -> Iterator[None]:
    """Close what a site has written so far, and whatever this process writes in the block."""
    # `state` may be a folder that other programs share, so only its runs are ours.
    runs = state.glob("[0-9a-f]" * 16)
    for path in (folder, *folder.glob("*.jsonl"), *runs):
        try:
            if (mode := path.stat().st_mode) & _OTHERS:
                path.chmod(mode & ~_OTHERS)
        except OSError as error:
            log.warning("Other accounts may be able to read %s: %s", path, error.strerror)
    before = os.umask(_OTHERS)
    try:
        yield
    finally:
        os.umask(before)


def warn_of_linked_unit(folder: Path) -> None:
    """A service that can rewrite its unit can become root."""
    for own in folder.glob("undrift-*.service"):
        installed = SYSTEM_UNITS / own.name
        if installed.is_symlink() and installed.resolve() == own.resolve():
            log.warning(
                "This service can rewrite its own unit, and so become root. Read the unit, and "
                "then: sudo rm %s && %s",
                shlex.quote(str(installed)),
                install_command(own),
            )


def install_command(unit: Path) -> str:
    copy = shlex.join(["sudo", "install", "-o", "root", "-m", "644", str(unit), f"{SYSTEM_UNITS}/"])
    return f"{copy} && sudo systemctl reenable {shlex.quote(unit.name)}"
