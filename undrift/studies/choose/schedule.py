"""Which job runs next, with what settings, and when the budget ends."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conf.errors import BadInputError
from undrift.studies.choose.candidates import CandidateSet
from undrift.studies.choose.jobs import Job
from undrift.studies.choose.sequential import ALONE, BASELINE, CONSTANT, SequentialComparison
from undrift.studies.choose.tuning import is_settled, usual

PAGE_SECONDS = 3
UNBATCHED = 1.5
"""How much longer the winner's run may take than a trial."""
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float

    @classmethod
    def of(cls, given: str | float, started: float | None = None) -> "Budget":
        found = re.fullmatch(r"(\d*\.?\d+) ?([smh]?)", str(given))
        if not found or not float(found[1]):
            raise BadInputError(f"the budget {given} should be a time such as 90s, 5m or 2h")
        return cls(float(found[1]) * _SECONDS_IN[found[2]], started or time.monotonic())

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    def __str__(self) -> str:
        return " of ".join(f"{s // 60:.0f}:{s % 60 // 1:02.0f}" for s in (self.spent, self.seconds))


class Schedule:
    def __init__(
        self, comparison: SequentialComparison, field: CandidateSet, budget: Budget, scratch: Path
    ) -> None:
        self._comparison, self._field, self._budget = comparison, field, budget
        self._entrants, self._scratch = field.candidates | field.references, scratch
        self.is_cut = False
        """Whether a job has run out of time."""

    @property
    def needed(self) -> list[str]:
        """The methods that still lack the first split, and without which there is no answer."""
        comparison, candidates = self._comparison, self._field.candidates
        exact = [name for name, entrant in candidates.items() if entrant.is_exact]
        working = [name for name in (*exact, *candidates) if not comparison.failure(name, 1)]
        names = dict.fromkeys([*exact, *working[:1], BASELINE, ALONE, CONSTANT])
        return [n for n in names if n in self._entrants and 0 not in comparison.outcomes[n]]

    @property
    def seconds_left(self) -> float:
        """Less the time to train the winner and to write the page."""
        outcomes = (self._comparison.outcomes[name] for name in self._comparison.candidates)
        latest = (each[max(each)].facts.get("seconds", 0) for each in outcomes if each)
        closing = PAGE_SECONDS + UNBATCHED * max(latest, default=0)
        return self._budget.seconds - self._budget.spent - closing

    @property
    def is_late(self) -> bool:
        return self.is_cut or self.seconds_left < 0

    def is_enough(self) -> bool:
        return not next(self._comparison.wanted(), None) or (self.is_late and not self.needed)

    def jobs(self) -> Iterator[Job | None]:
        """Yield the most urgent job that can begin, or None if all must wait for a result."""
        begun = set[tuple[str, int]]()
        while True:
            wanted = [(name, 0) for name in self.needed]
            wanted += [] if self.is_late else self._comparison.wanted()
            jobs = (self._job(*each) for each in wanted if each not in begun)
            if job := next(filter(None, jobs), None):
                begun.add((job.name, job.split))
            yield job

    def _job(self, name: str, split: int) -> Job | None:
        field, entrant = self._field, self._entrants[name]
        job = Job(
            *(name, split, field.problem, dict(enumerate(entrant.trials))),
            *(field.is_cross_validated, self._scratch, field.data.federation),
            tuned=entrant.tuned,
            most_rounds=entrant.most_rounds,
            deadline=time.time() + self.seconds_left,
            is_needed=not split and name in self.needed,
        )
        source = entrant.follows or name
        source = name if self._comparison.failure(source, split + 1) else source
        if source != name or any(each.follows == name for each in self._entrants.values()):
            job = replace(job, kept=self._scratch / f"{[*self._entrants].index(source)}-{split}")
        outcomes, facts = self._comparison.outcomes[source], list[dict[str, Any]]()
        if source != name and split not in outcomes and source not in self._comparison.paused:
            return None
        rows = math.inf if field.has_fixed_test else field.data.validation_rows
        while not is_settled([each["trial"] for each in facts], rows):
            if len(facts) == split and source == name:
                return job
            if len(facts) not in outcomes:
                return None
            facts.append(outcomes[len(facts)].facts)
            if len(facts) > split:  # the source has tuned on this very split
                facts = facts[-1:]
                break
        picked = usual(facts)
        numbers = [picked["trial"], *([picked["runner_up"]] if "runner_up" in picked else [])]
        trials, shared = (
            {number: self._entrants[each].trial(picked | {"trial": number}) for number in numbers}
            for each in (name, source)
        )
        return replace(
            job,
            trials=trials,
            shared=None if source == name else shared,
            settled_score=picked.get("score", -math.inf),
        )
