"""A site's ledger: a line of JSON for each noisy release, written before it is computed."""

import datetime
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock

from conf.errors import BadInputError
from conf.schema import Count, Positive, Settings, Share
from strategies.parts.accountant import Releases, epsilon_of
from task.files import DamagedError

LEDGER = "ledger.jsonl"

Kind = Literal["steps", "scores"]


class Entry(Settings):
    time: str = ""
    run: str
    round: int
    kind: Kind
    rate: Share
    noise: Positive
    times: Count
    id: str
    """A digest of its secret. A simulation that repeats a release exactly tells nothing new."""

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
        found = []
        for number, line in enumerate(self._whole_lines().splitlines(), 1):
            try:
                found += [Entry.model_validate_json(line)] if line.strip() else []
            except ValueError:
                raise DamagedError(
                    f"line {number} of its {self.path.name} is damaged; restore the file"
                ) from None
        return [entry for entry in found if run in (None, entry.run)]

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
            if any(earlier.id == entry.id for earlier in self.entries()):
                return
            if reason := self.shortfall([entry.releases]):
                raise SpentError(f"round {entry.round} {reason}")
            whole = self._whole_lines()
            with self.path.open("ab") as file:
                file.truncate(file.tell() if whole.endswith(b"}") else len(whole))
                line = entry.model_copy(update={"time": now}).model_dump_json().encode()
                file.write(b"\n" * whole.endswith(b"}") + line + b"\n")
                file.flush()
                os.fsync(file.fileno())

    def _whole_lines(self) -> bytes:
        """A line that was cut short as it was written stands for nothing that left."""
        text = self.path.read_bytes() if self.path.exists() else b""
        return text if text.endswith(b"}") else text[: text.rfind(b"\n") + 1]
