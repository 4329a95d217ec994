"""A site's ledger: a line of JSON for each noisy release, written before it is computed."""

import contextlib
import datetime
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import Field

from conf import formats
from conf.errors import BadInputError
from conf.schema import Count, Positive, Settings, Share
from strategies.privacy.accountant import Releases, epsilon_of
from task.documents import read_document, write_document
from task.files import DamagedError, checksum

LEDGER = "ledger.jsonl"

Kind = Literal["steps", "scores"]


class Entry(Settings):
    format_version: Annotated[int, Field(ge=1, le=formats.LEDGER)] = 1
    time: str = ""
    run: str
    round: int
    kind: Kind
    rate: Share
    noise: Positive
    times: Count
    id: str
    """A digest of its secret. A simulation that repeats a release exactly tells nothing new."""
    checksum: str = ""
    """Of all lines up to here, even those of format 1, which have none. It comes last."""

    @property
    def releases(self) -> Releases:
        return Releases(self.rate, self.noise, self.times)


class SpentError(BadInputError):
    """The site's lifetime budget does not allow a release."""


@dataclass(frozen=True)
class Ledger:
    """Lines are only ever added, whatever becomes of the reply or the run."""

    path: Path
    max_epsilon: float | None = None
    delta: float = 1e-5

    def entries(self, run: str | None = None) -> list[Entry]:
        return [entry for entry in self._read()[0] if run in (None, entry.run)]

    def epsilon(self, more: Iterable[Releases] = ()) -> float:
        """Over every run, and these further releases."""
        return epsilon_of([*(entry.releases for entry in self.entries()), *more], self.delta)

    def shortfall(self, more: Iterable[Releases]) -> str | None:
        """Say why these releases would pass the budget, if they would."""
        if not self.max_epsilon or (total := self.epsilon(more)) <= self.max_epsilon:
            return None
        return (
            f"would take its epsilon from {self.epsilon():.4g} to {total:.4g}, "
            f"past its lifetime budget of {self.max_epsilon:g}"
        )

    def charge(self, entry: Entry) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with FileLock(self.path.with_suffix(".lock")):
            entries, chain = self._read()
            if any(earlier.id == entry.id for earlier in entries):
                self._note_length(len(entries))  # a kill may have come just before this
                return
            if reason := self.shortfall([entry.releases]):
                raise SpentError(f"round {entry.round} {reason}")
            whole = self._whole_lines()
            entry = entry.model_copy(update={"format_version": formats.LEDGER, "time": now})
            chain = _with_line(chain, entry.model_dump_json().encode())
            line = entry.model_copy(update={"checksum": chain}).model_dump_json().encode()
            with self.path.open("ab") as file:
                file.truncate(file.tell() if whole.endswith(b"}") else len(whole))
                file.write(b"\n" * whole.endswith(b"}") + line + b"\n")
                file.flush()
                os.fsync(file.fileno())
            self._note_length(len(entries) + 1)

    @property
    def _length_file(self) -> Path:
        return self.path.with_suffix(".length.json")

    def _note_length(self, lines: int) -> None:
        """This follows the line, so that neither a kill nor a reader finds the ledger shorter."""
        write_document(self._length_file, {"lines": lines}, formats.LEDGER)

    def _noted_length(self) -> int:
        try:
            return int(read_document(self._length_file, formats.LEDGER)["lines"])
        except FileNotFoundError:  # as in format 1
            return 0

    def _read(self) -> tuple[list[Entry], str]:
        """Return the entries, and the checksum of them all."""
        entries, chain, least = [], "", self._noted_length()
        for number, line in enumerate(self._whole_lines().splitlines(), 1):
            if not line.strip():
                continue
            chain = _with_line(chain, line)
            try:
                entries.append(entry := Entry.model_validate_json(line))
                if entry.checksum != (chain if entry.format_version > 1 else ""):
                    raise ValueError
            except ValueError:
                with contextlib.suppress(TypeError, ValueError):
                    formats.check_format(Path(self.path.name), {**json.loads(line)}, formats.LEDGER)
                raise DamagedError(
                    f"line {number} of its {self.path.name} is damaged, or one before it is; "
                    "restore the file"
                ) from None
        if len(entries) < least:
            raise DamagedError(
                f"its {self.path.name} has only {len(entries)} of the {least} lines that were "
                "written, so it would count too little of the budget; restore the file"
            )
        return entries, chain

    def _whole_lines(self) -> bytes:
        """A line that was cut short as it was written stands for nothing that left."""
        text = self.path.read_bytes() if self.path.exists() else b""
        whole, end, rest = text.rpartition(b"\n")
        return text if b"}" in rest else whole + end


def _with_line(earlier: str, line: bytes) -> str:
    return checksum({}, earlier + line.partition(b',"checksum":')[0].strip().decode("latin-1"))
