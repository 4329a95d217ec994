"""Commands that cannot outlive us, along with everything that they start.

Each runs below a keeper, which is this file run as a script. The keeper kills the whole tree
once its standard input closes, and the system closes it even when we die of SIGKILL.
"""

import contextlib
import select
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

POLL_SECONDS = 0.5


@contextlib.contextmanager
def supervised(
    command: Sequence[str], log: Path, env: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in the folder of `log` for the length of the block."""
    with log.open("ab") as output:
        keeper = subprocess.Popen(
            [sys.executable, "-P", __file__, *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env=env,
            start_new_session=True,  # Ctrl-C is ours to handle
        )
    try:
        yield keeper
    finally:
        keeper.communicate()


def _keep(command: Sequence[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # Remembered as they appear, since an orphan can no longer be traced to us.
    tree: set[psutil.Process] = set()
    while child.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
        tree = {p for p in tree if p.is_running()} | {*psutil.Process().children(recursive=True)}
    # Frozen first, so that none can start another while the rest are killed.
    frozen: set[psutil.Process] = set()
    while running := (tree | {*psutil.Process().children(recursive=True)}) - frozen:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= running
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    status = child.wait()
    psutil.wait_procs(list(frozen), timeout=1)
    return status


if __name__ == "__main__":
    sys.exit(_keep(sys.argv[1:]))
