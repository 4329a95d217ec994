"""Replace the start scripts of an older federation, which ran Flower's stock programs.

Keys, numbers, state and the settings in node.toml stay as they are.
"""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import tomli_w

from conf.errors import BadInputError, RunFailedError
from task.files import write_atomically
from undrift.deploy import scripts

log = logging.getLogger("undrift")

KEPT_SCRIPT = "start-before-upgrade.sh"
_STOCK_SERVER, _STOCK_NODE = "flower-superlink", "flower-supernode"


def migrate_server(folder: Path) -> None:
    """Format 1's server takes runs from anyone who reaches its port."""
    if _STOCK_SERVER not in _text(folder / "start.sh"):
        return
    with _stopping_stock_parent(folder):
        _replace_script(folder, scripts.SERVER_COMMAND)
    log.warning(
        "Migrated %s. If its server is running, restart it: until then it takes runs from anyone",
        folder,
    )


def migrate_site(folder: Path) -> None:
    """An older site's node.toml names no server. One whose operator chose a stock node does."""
    config = _text(folder / "node.toml")
    if re.search(r"(?m)^\s*server\s*=", config):
        return
    # The kept script, if an earlier try was killed between the two files.
    script = _text(folder / "start.sh") + _text(folder / KEPT_SCRIPT)
    if _STOCK_NODE not in script:
        return
    if not (found := re.search(r"--superlink[= ]+['\"]?([\w.:-]+)", script)):
        raise BadInputError(f'add server = "HOST:PORT" to {folder / "node.toml"}')
    _replace_script(folder, scripts.NODE_COMMAND)
    config = f"{tomli_w.dumps({'server': found[1]})}{config.rstrip()}\n{scripts.POLICY}"
    with _migrating(folder):
        write_atomically(folder / "node.toml", config.encode(errors="surrogateescape"))
    log.warning("Migrated %s to a node that keeps a policy. Restart it if it is running", folder)


@contextlib.contextmanager
def _stopping_stock_parent(folder: Path) -> Iterator[None]:
    """Format 1's script starts `deploy register`, and then becomes Flower's stock server.

    That takes seconds to import what it needs, so its child can stop it before it opens a port.
    """
    parent = psutil.Process().parent()
    if not (parent and _is_stock_server(parent)):
        yield
        return
    parent.suspend()  # killed only afterwards, since systemd then ends this process too
    try:
        yield
        log.warning("Migrated %s. Start it again", folder / "start.sh")
    finally:
        parent.kill()
    raise RunFailedError("its old server was stopped, since it would take runs from anyone")


def _is_stock_server(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(Path(word).name == _STOCK_SERVER for word in process.cmdline()[:2])
    return False


def _replace_script(folder: Path, command: str) -> None:
    with _migrating(folder):
        if not (folder / KEPT_SCRIPT).exists():  # for its operator's edits, and not to be run
            shutil.copyfile(folder / "start.sh", folder / KEPT_SCRIPT)
        write_atomically(folder / "start.sh", scripts.start_script(command), scripts.EXECUTABLE)


@contextlib.contextmanager
def _migrating(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(
            f"{folder} is of an older format, and cannot be migrated ({error.strerror}); "
            "run this command once as its owner"
        ) from None


def _text(path: Path) -> str:
    with _migrating(path.parent):
        return path.read_text("utf-8-sig", "surrogateescape") if path.exists() else ""
