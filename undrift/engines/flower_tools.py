"""What it takes to drive Flower's own programs from this environment."""

import contextlib
import os
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import tomli_w

from conf.errors import RunFailedError
from task.files import write_atomically
from undrift.engines.processes import supervised

START_SECONDS = 60
LOG_LINES = 15

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def flower_environment(flower_home: Path) -> dict[str, str]:
    # Flower starts its helpers by name, so this environment's must come first on the path.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return {**os.environ, **QUIET, "PATH": path, "FLWR_HOME": str(flower_home)}


def write_app(folder: Path, run_config: Mapping[str, str | int]) -> None:
    """Write a Flower app that holds no code, and so runs the Undrift that is installed."""
    components = {"serverapp": "server_app.app:app", "clientapp": "client_app.app:app"}
    project = {
        "project": {
            "name": "undrift",
            "version": "1.0.0",
            "description": "Runs the installed Undrift",
            "license": "Apache-2.0",
            "dependencies": [],
        },
        "tool": {
            "flwr": {
                "app": {"publisher": "undrift", "components": components, "config": run_config}
            }
        },
    }
    write_atomically(folder / "pyproject.toml", tomli_w.dumps(project))


def write_connection(flower_home: Path, connection: Mapping[str, str | bool]) -> None:
    """Make `connection` the default of the `flwr` command."""
    text = tomli_w.dumps({"superlink": {"default": "undrift", "undrift": connection}})
    write_atomically(flower_home / "config.toml", text)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for_port(port: int, still_starting: Callable[[], bool] = lambda: True) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while not is_listening(port):
        if time.monotonic() > deadline or not still_starting():
            return False
        time.sleep(0.1)
    return True


@contextlib.contextmanager
def superlink(
    command: Sequence[str],
    port: int,
    connection: Mapping[str, str | bool],
    scratch: Path,
    env: Mapping[str, str],
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a SuperLink that opens `port` during the block, as the default of `flwr` in `scratch`."""
    write_connection(scratch / "flwr", connection)
    log = scratch / "flower.log"
    with supervised(command, log, env) as process:
        if not wait_for_port(port, lambda: process.poll() is None):
            raise RunFailedError(f"the SuperLink did not start:\n{last_lines(log)}")
        yield process


def last_lines(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-LOG_LINES:])
