"""The files of one run. docs/run-folder.md describes the format."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import yaml
from filelock import FileLock, Timeout

from conf.errors import BadInputError
from conf.schema import Config
from conf.validation import validate
from server_app.nodes.roster import Roster
from server_app.storage.checkpoint import Progress, load_checkpoint
from strategies.parts.privacy import KEY_BYTES
from task.export import FORMAT_VERSION, TOKENIZER, check_format, unreadable
from task.files import remove_partial_files, write_atomically, write_json

Status = Literal["completed", "failed", "interrupted"]

_PACKAGES = ("undrift", "flwr", "torch", "numpy", "transformers", "datasets", "hydra-core")
_RUN_FILES = (
    "config.yaml",
    "metrics.jsonl",
    "summary.json",
    "model.safetensors",
    "checkpoint.safetensors",
)


def new_folder(label: str) -> Path:
    """Name a folder under runs/ that no other run has."""
    return Path(
        "runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{label}-{secrets.token_hex(2)}"
    ).resolve()


@dataclass(frozen=True)
class StoredRun:
    config: Config
    roster: Roster
    run_id: str
    tokenizer: str | None
    own_code: str = ""
    """A digest of the user's modules when the run began."""
    privacy_key: bytes = field(default=b"", repr=False)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.privacy_key = self.path / "privacy.key"
        self._metrics, self._summary = self.path / "metrics.jsonl", self.path / "summary.json"

    def holds_run(self) -> bool:
        return (self.path / "config.yaml").is_file()

    def refuse_if_taken(self) -> None:
        if any((self.path / name).exists() for name in _RUN_FILES):
            raise BadInputError(
                f"{self.path} already holds a run; choose another out, or resume that run"
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer. The system frees the lock when a process dies."""
        lock, is_new = FileLock(self.path / ".lock", blocking=False), not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise BadInputError(f"another process is writing {self.path}") from None
        except OSError as error:
            raise BadInputError(f"cannot write to {self.path}: {error.strerror}") from None
        try:
            yield
        finally:
            if is_new and os.listdir(self.path) == [".lock"]:  # bad input leaves nothing behind
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def begin(self, run: StoredRun, last_round: int) -> None:
        """Start the run, or take it up again after `last_round`."""
        remove_partial_files(self.path)
        self._summary.unlink(missing_ok=True)
        self.write_roster(run.roster)
        if run.tokenizer:
            write_atomically(self.path / TOKENIZER, run.tokenizer)
        if run.privacy_key:
            write_atomically(self.privacy_key, run.privacy_key, mode=0o600)
        header = {
            "format_version": FORMAT_VERSION,
            "run_id": run.run_id,
            "data_fingerprint": run.roster.fingerprint,
            "own_code": run.own_code,
            "versions": _versions(),
        }
        settings = run.config.model_dump() | {"resume": None}
        # Written after the roster: a folder with a config.yaml can always be resumed.
        text = yaml.safe_dump(settings | header, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)
        self._keep_metrics(last_round)

    def key_for(self, config: Config) -> bytes:
        """Return the secret behind private noise and cohorts: the folder's, or a new one."""
        if config.privacy.noise is None:
            return b""
        key = self.privacy_key.read_bytes() if self.privacy_key.exists() else os.urandom(KEY_BYTES)
        if len(key) < KEY_BYTES:
            raise BadInputError(f"{self.privacy_key} must hold at least {KEY_BYTES} secret bytes")
        return key

    def write_roster(self, roster: Roster) -> None:
        write_atomically(self.path / "partition.json", roster.model_dump_json() + "\n")

    def read(self) -> StoredRun:
        if not self.holds_run():
            raise BadInputError(f"{self.path} holds no run: it has no config.yaml")
        try:
            stored = yaml.safe_load((self.path / "config.yaml").read_bytes())
            check_format(self.path, stored.pop("format_version"))
            run_id, own_code = str(stored.pop("run_id")), str(stored.pop("own_code", ""))
            del stored["data_fingerprint"], stored["versions"]
            roster = Roster.model_validate_json((self.path / "partition.json").read_bytes())
            is_text = bool(roster.signature.encoding)
            tokenizer = (self.path / TOKENIZER).read_text("utf-8") if is_text else None
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise unreadable(self.path, error) from None
        return StoredRun(validate(Config, stored), roster, run_id, tokenizer, own_code)

    def log_round(self, record: dict[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines: a run that is going, or was killed, may have begun another."""
        text = self._metrics.read_bytes() if self._metrics.exists() else b""
        return [self._parsed(line) for line in text.split(b"\n")[:-1]]

    def summary(self) -> dict[str, Any] | None:
        return self._parsed(self._summary.read_bytes()) if self._summary.exists() else None

    def _parsed(self, text: bytes) -> dict[str, Any]:
        try:
            return {**json.loads(text)}
        except (ValueError, TypeError) as error:
            raise unreadable(self.path, error) from None

    def finish(self, status: Status, reason: str | None = None) -> dict[str, Any]:
        """Summarise the checkpoint, which is whole even if the round in memory is not."""
        checkpoint = load_checkpoint(self.checkpoint)
        progress = checkpoint.progress if checkpoint else Progress()
        self._keep_metrics(progress.round)
        summary = {
            "status": status,
            "reason": reason,
            "rounds": progress.round,
            "has_global_model": progress.has_global_model,
            "has_own_models": progress.has_own_models,
            **dict.fromkeys(("test_accuracy", "test_f1", "personal_accuracy", "weights_sha256")),
            **({} if progress.epsilon is None else {"epsilon": progress.epsilon}),
            **progress.scores,
            **progress.totals,
        }
        if checkpoint and progress.has_global_model:
            summary["weights_sha256"] = checkpoint.weights.sha256()
        write_json(self._summary, summary)
        return summary

    def _keep_metrics(self, rounds: int) -> None:
        """Cut off a line that is ahead of the checkpoint. This needs no free disk space."""
        with self._metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, itertools.islice(file, rounds))))


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
