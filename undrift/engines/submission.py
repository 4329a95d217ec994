"""Submit a config to a SuperLink of ours with `flwr run`, and follow it to its true end."""

import contextlib
import json
import logging
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from server_app.loop import resume_command
from server_app.storage.run_folder import RunFolder, Status, folder_for
from undrift.engines.flower_tools import last_lines, write_app
from undrift.engines.own_code import copy_own_files
from undrift.engines.processes import supervised

log = logging.getLogger("undrift")

POLL_SECONDS = 0.1


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    # Under /tmp because Ray's sockets need a short path.
    return tempfile.TemporaryDirectory(prefix="undrift-", dir="/tmp")


@contextlib.contextmanager
def summarised(config: Config) -> Iterator[RunFolder]:
    """Give a run its folder, and write the summary that a killed ServerApp could not."""
    folder = RunFolder(folder_for(config))
    try:
        yield folder
    except KeyboardInterrupt:
        _close(folder, "interrupted", None)
        if folder.holds_run():
            log.warning("Interrupted. To go on: %s", resume_command(folder))
        raise
    except RunFailedError as error:
        _close(folder, "failed", str(error))
        raise


def submit(
    config: Config,
    scratch: Path,
    env: Mapping[str, str],
    needed: Sequence[subprocess.Popen[bytes]],
    options: Sequence[str] = (),
) -> None:
    """Return when the run completes, or raise why it or a `needed` process ended."""
    relay, flower_log = scratch / "relay", scratch / "flower.log"
    relay.write_bytes(b"")
    write_app(scratch / "app", {"config": config.model_dump_json(), "relay": str(relay)})
    copy_own_files(config, scratch / "app")
    with supervised(["flwr", "run", "app", "--stream", *options], flower_log, env) as stream:
        if not _follow(relay, [*needed, stream]):
            raise RunFailedError(f"Flower ended the run:\n{last_lines(flower_log)}")


def _follow(relay: Path, processes: list[subprocess.Popen[bytes]]) -> bool:
    """Repeat the ServerApp's log and its verdict, as `flwr run` exits with 0 whatever happens."""
    pending = b""
    with relay.open("rb") as file:
        while True:
            alive = all(process.poll() is None for process in processes)
            *lines, pending = (pending + file.read()).split(b"\n")
            for entry in map(json.loads, lines):
                status = entry["exit_status"]
                if status is None:
                    log.log(entry["level"], entry["text"])
                elif status == 0:
                    return True
                else:
                    kind = BadInputError if status == BadInputError.exit_status else RunFailedError
                    raise kind(entry["text"])
            if not alive:
                return False
            time.sleep(POLL_SECONDS)


def _close(folder: RunFolder, status: Status, reason: str | None) -> None:
    if folder.holds_run() and folder.summary() is None:
        # The folder may be another process's, or the disk full. Neither may hide the cause.
        with contextlib.suppress(BadInputError, OSError), folder.locked():
            folder.finish(status, reason)
