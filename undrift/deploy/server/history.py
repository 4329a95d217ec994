"""The record of `deploy run`s in a federation's logs/, which the other commands read."""

import contextlib
import fcntl
import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from conf.errors import BadInputError, UndriftError
from task.files import write_json
from undrift.deploy.permissions import PRIVATE_FOLDER

log = logging.getLogger("undrift")

POLL_SECONDS = 0.2


class RunHistory:
    def __init__(self, federation: Path) -> None:
        self._folder = federation / "logs"
        self._lock, self._stop = self._folder / "run.lock", self._folder / "stop"

    @contextlib.contextmanager
    def recording(self, facts: dict[str, Any]) -> Iterator[Callable[[str], object]]:
        """Be the federation's one run during the block. Yields a way to add a line to its log."""
        with contextlib.ExitStack() as stack:
            try:
                self._folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
                self._hold(stack.enter_context(self._lock.open("a")))
                number = int(path.stem[4:]) + 1 if (path := self._newest()) else 1
                entry = self._folder / f"run-{number:05}.json"
                handler = logging.FileHandler(entry.with_suffix(".log"), encoding="utf-8")
            except OSError as error:
                raise BadInputError(f"cannot write to {self._folder}: {error.strerror}") from None
            handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
            log.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(log.removeHandler, handler)
            stack.enter_context(self._obeying_stop())
            self._entry, self._facts = entry, facts
            started = time.strftime("%Y-%m-%d %H:%M:%S")
            self.amend({"started": started, "reason": None, "status": "running"})
            end = {"status": "interrupted"}

            def note(text: str) -> object:
                return handler.handle(logging.makeLogRecord({"msg": text}))

            try:
                yield note
                end = {"status": "completed"}
            except Exception as error:
                reason = str(error) if isinstance(error, UndriftError) else repr(error)
                end = {"status": "failed", "reason": reason}
                note(f"error: {reason}")
                raise
            finally:
                self.amend(end)

    def amend(self, facts: Mapping[str, Any]) -> None:
        """Change the record of the run that is being recorded."""
        self._facts = {**self._facts, **facts}
        write_json(self._entry, self._facts)

    def last(self) -> dict[str, Any] | None:
        """A run that was killed has left "running" behind, and counts as interrupted."""
        if not (path := self._newest()):
            return None
        is_running, entry = self.is_running(), json.loads(path.read_bytes())
        if entry["status"] == "running" and not is_running:
            entry["status"] = "interrupted"
        return entry | {"log": str(path.with_suffix(".log"))}

    def is_running(self) -> bool:
        try:
            with self._lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def ask_to_stop(self) -> None:
        """By a file and not a signal, since the run may be in another container."""
        try:
            self._stop.touch()
        except OSError as error:
            raise BadInputError(f"cannot write to {self._folder}: {error.strerror}") from None

    def _newest(self) -> Path | None:
        return max(self._folder.glob(f"run-{'[0-9]' * 5}.json"), default=None)

    def _hold(self, file: Any) -> None:
        for _ in range(5):  # `is_running` holds it for an instant
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
        raise BadInputError("a run is going on this federation; wait, or `undrift deploy stop` it")

    @contextlib.contextmanager
    def _obeying_stop(self) -> Iterator[None]:
        ended, runner = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not ended.wait(POLL_SECONDS):
                if self._stop.exists():
                    signal.pthread_kill(runner, signal.SIGTERM)
                    return

        self._stop.unlink(missing_ok=True)
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
