"""The files of one run. docs/reference/run-folder.md describes the format."""

import contextlib
import functools
import hmac
import itertools
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml
from filelock import FileLock, Timeout

from conf import formats, migrations
from conf.errors import BadInputError
from conf.schema import Config, Privacy
from conf.validation import validate
from server_app.nodes.participants import Participants
from server_app.storage.checkpoint import load_checkpoint
from server_app.storage.progress import Progress
from task.documents import read_document, stamped, verified, write_document
from task.export import INITIAL, TOKENIZER, read_tokenizer, unreadable
from task.files import (
    KEY_BYTES,
    KEY_FILE,
    DamagedError,
    checksum,
    remove_partial_files,
    sync,
    write_atomically,
)

log = logging.getLogger("undrift")

Status = Literal["completed", "failed", "interrupted"]

_PACKAGES = ("undrift", "flwr", "torch", "numpy", "transformers", "datasets", "hydra-core")
_LOG_CHECKSUM = "log_checksum"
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


def folder_for(config: Config) -> str:
    """Return where a run is written: its `out`, or else a new folder."""
    return config.out or str(new_folder(config.strategy_title))


@dataclass(frozen=True)
class StoredRun:
    config: Config
    participants: Participants
    run_id: str
    tokenizer: str | None
    own_code: str = ""
    """A digest of the user's modules when the run began."""
    privacy_key: bytes = field(default=b"", repr=False)
    first_format: int = formats.RUN
    """The format that it began in. A resume writes the newest."""
    key_digest: str = ""
    """Of the privacy key that it last ran with. Formats 1 and 2 have none."""
    why_not_resumable: str = ""
    federation: str = ""
    """The folder of the deployment that it last ran on, if `undrift deploy` ran it."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.privacy_key = self.path / KEY_FILE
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
            if is_new and {*os.listdir(self.path)} <= {
                ".lock",
                INITIAL,
            }:  # bad input leaves nothing behind
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def begin(self, run: StoredRun, progress: Progress) -> None:
        """Start the run, or take it up again at `progress`."""
        remove_partial_files(self.path)
        self._summary.unlink(missing_ok=True)
        self.write_participants(run.participants)
        if run.tokenizer:
            write_atomically(self.path / TOKENIZER, run.tokenizer)
        if run.privacy_key:
            write_atomically(self.privacy_key, run.privacy_key, mode=0o600)
        header = {
            "first_format": run.first_format,
            "run_id": run.run_id,
            "data_fingerprint": run.participants.fingerprint,
            "own_code": run.own_code,
            "versions": _versions(),
        } | ({"key_digest": _digest(run.privacy_key)} if run.privacy_key else {})
        if run.federation:
            header["federation"] = run.federation
        settings = run.config.model_dump() | {"resume": None}
        # Written after partition.json: a folder with a config.yaml can always be resumed.
        content = stamped(settings | header, formats.RUN)
        text = yaml.dump(content, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)
        self._keep_metrics(progress)

    def key_for(self, privacy: Privacy, digest: str = "") -> bytes:
        """Return the secret behind private noise and cohorts: the folder's, or a new one."""
        if not privacy.is_noised:
            return b""
        if not self.privacy_key.exists():
            if self.holds_run():
                log.warning("%s is gone, so the next rounds get other noise", self.privacy_key)
            return os.urandom(KEY_BYTES)
        key = self.privacy_key.read_bytes()
        if digest not in ("", _digest(key)):
            raise DamagedError(
                f"{self.privacy_key} is damaged: it is not the run's key. Restore it, or move it "
                "away to go on with other noise"
            )
        if len(key) < KEY_BYTES:
            raise BadInputError(f"{self.privacy_key} must hold at least {KEY_BYTES} secret bytes")
        return key

    def write_participants(self, participants: Participants) -> None:
        content = stamped(participants.model_dump(), formats.RUN)
        text = json.dumps(content, separators=(",", ":"), ensure_ascii=False)
        write_atomically(self.path / "partition.json", text + "\n")

    def read(self) -> StoredRun:
        if not self.holds_run():
            raise BadInputError(f"{self.path} holds no run: it has no config.yaml")
        try:
            path = self.path / "config.yaml"
            stored = verified(path, yaml.load(path.read_bytes(), yaml.CSafeLoader), formats.RUN)
            first_format = int(stored.pop("first_format", stored.pop("format_version")))
            run_id, own_code = str(stored.pop("run_id")), str(stored.pop("own_code", ""))
            del stored["data_fingerprint"], stored["versions"]
            key_digest, federation = (str(stored.pop(k, "")) for k in ("key_digest", "federation"))
            participants = Participants.model_validate(self._document("partition.json"))
            tokenizer = read_tokenizer(self.path, participants.signature)
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise unreadable(self.path, error) from None
        config = validate(Config, stored)
        obstacle = migrations.why_not_resumable(stored)
        return StoredRun(
            config,
            participants,
            run_id,
            tokenizer,
            own_code,
            b"",
            first_format,
            key_digest,
            obstacle,
            federation,
        )

    def _document(self, name: str) -> dict[str, Any]:
        content = read_document(self.path / name, formats.RUN)
        content.pop("format_version", None)
        return content

    def log_round(self, record: dict[str, Any], progress: Progress) -> None:
        line = (json.dumps(record, allow_nan=False) + "\n").encode()
        with self._metrics.open("ab") as file:
            file.write(line)
            file.flush()
            sync(file.fileno())
        progress.logged = (progress.logged or 0) + 1
        progress.log_checksum = _with_line(progress.log_checksum, line)

    def check_log(self, progress: Progress) -> None:
        """Refuse a log that lacks, or has altered, a round that the checkpoint holds."""
        if progress.round and not self._metrics.exists():
            log.warning(
                "%s is gone, so it will begin at round %d", self._metrics, progress.round + 1
            )
            progress.logged, progress.log_checksum = 0, ""
            return
        count = progress.round if progress.logged is None else progress.logged
        lines = self._metrics.read_bytes().splitlines(keepends=True)[:count] if count else []
        found = _of_lines(lines)
        if progress.logged is None and [*map(_round_of, lines)] == list(range(1, count + 1)):
            progress.logged, progress.log_checksum = count, found
        if progress.logged is None or found != progress.log_checksum:
            raise DamagedError(
                f"{self._metrics} is damaged: it is not the log of the {progress.round} rounds in "
                "the checkpoint. Restore it, or move it away to go on without their lines"
            )

    def metrics(self) -> list[dict[str, Any]]:
        """Return the whole lines: a run that is going, or was killed, may have begun another."""
        written = self._stored_summary().get(_LOG_CHECKSUM)
        text = self._metrics.read_bytes() if self._metrics.exists() else b""
        if text and written and written != _of_lines(text.splitlines(keepends=True)):
            raise DamagedError(
                f"{self._metrics} is damaged: it is not the log that the run ended with. "
                "Restore it, or move it away"
            )
        return [self._parsed(line) for line in text.split(b"\n")[:-1]]

    def summary(self) -> dict[str, Any] | None:
        return {k: v for k, v in self._stored_summary().items() if k != _LOG_CHECKSUM} or None

    def _stored_summary(self) -> dict[str, Any]:
        try:
            return self._document(self._summary.name)
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _parsed(self, text: bytes) -> dict[str, Any]:
        try:
            return {**json.loads(text)}
        except (ValueError, TypeError) as error:
            raise unreadable(self.path, error) from None

    def finish(
        self, status: Status, reason: str | None = None, best: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Summarise the checkpoint, which is whole even if the round in memory is not."""
        checkpoint = load_checkpoint(self.checkpoint)
        progress = checkpoint.progress if checkpoint else Progress()
        self._keep_metrics(progress)
        summary = {
            "status": status,
            "reason": reason,
            "rounds": progress.round,
            "has_global_model": progress.has_global_model,
            "has_own_models": progress.has_own_models,
            "metric": progress.metric,
            "lower_is_better": progress.lower_is_better,
            **dict.fromkeys(("test_accuracy", "test_f1", "personal_accuracy", "weights_sha256")),
            **({} if progress.epsilon is None else {"epsilon": progress.epsilon}),
            **({"virtual_seconds": progress.virtual_seconds} if progress.virtual_seconds else {}),
            **({"scores_outside_epsilon": True} if progress.has_exact_scores else {}),
            **progress.scores,
            "best": best or progress.best_model or None,
            **progress.add_traffic(progress.closing_traffic),
        }
        if checkpoint and progress.has_global_model and not summary["weights_sha256"]:
            summary["weights_sha256"] = checkpoint.weights.sha256()
        write_document(self._summary, summary | {_LOG_CHECKSUM: progress.log_checksum}, formats.RUN)
        return summary

    def _keep_metrics(self, progress: Progress) -> None:
        """Cut off a line that is ahead of the checkpoint. This needs no free disk space."""
        rounds = progress.round if progress.logged is None else progress.logged
        with self._metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, itertools.islice(file, rounds))))


def _with_line(earlier: str, line: bytes) -> str:
    return checksum({"line": np.frombuffer(line, np.uint8)}, earlier)


def _of_lines(lines: list[bytes]) -> str:
    return functools.reduce(_with_line, lines, "")


def _round_of(line: bytes) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return json.loads(line)["round"] if line.endswith(b"\n") else None
    return None


@functools.cache
def _digest(key: bytes) -> str:
    """It tells nothing of the key, or of anything else that is drawn from it."""
    return hmac.digest(key, b"key digest", "sha256")[:16].hex()


@functools.cache
def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
