"""Which runs are wanted, when to look at them, whom to drop, and who wins. It trains nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from conf.errors import RunFailedError
from task.files import Arrays
from undrift.statistics.gains import Gain
from undrift.statistics.jackknife import Pair, Scale, Scored, mean_score

BASELINE, ALONE = "fedavg", "alone"
ERROR_RATE = 0.05
LOOKS = (5, 10, 20, 40)
"""The numbers of splits after which the race may end."""
MARGIN = 0.01


@dataclass(frozen=True)
class Outcome:
    """One method, tuned and tested on one split."""

    scored: Scored | None
    """None if every trial failed."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The best `trial`'s number, its `bytes` and so on, or the `failure`."""
    details: Arrays = field(default_factory=dict)
    """What only the report needs."""


@dataclass(frozen=True)
class Standing:
    """What one look found."""

    splits: int
    winner: str
    leader: str
    """The candidate with the best score, which wins unless a simpler one is as good."""
    margin: float
    scored: dict[str, list[Scored]]
    gains: dict[str, Gain]
    """The winner's, over each other method."""
    unsettled: list[str]
    """The methods whose comparison with the winner keeps the question open."""
    would_help: Literal["time", "data"] | None
    error_rate: float
    """What this look may spend on each site's interval, were there one site."""


class SequentialComparison:
    def __init__(
        self,
        candidates: Sequence[str],
        references: Sequence[str],
        scale: Scale,
        margin: float | None = None,
        earlier_looks: Sequence[int] = (),
        unpooled: int = 0,
    ) -> None:
        """`earlier_looks` are those that the end of a budget forced, before a resume.

        `unpooled` references cannot run on a federation. They keep their share of the error rate,
        so that its intervals are those of a simulation.
        """
        self._reference_count = len(references) + unpooled
        self.candidates, self.references, self.scale = candidates, references, scale
        self.outcomes: dict[str, dict[int, Outcome]] = {n: {} for n in (*candidates, *references)}
        self.looks: list[int] = []
        self.dropped: dict[str, int] = {}
        """Candidates that clearly lost, with the number of splits that showed it."""
        self.standing: Standing | None = None
        self._failed: dict[str, int] = {}
        self._margin, self._planned = margin, sorted({*LOOKS, *earlier_looks})

    def wanted(self) -> Iterator[tuple[str, int]]:
        """Yield each method and split to run. What is added meanwhile is heeded."""
        for split in range(LOOKS[-1]):
            for name, outcomes in self.outcomes.items():
                if self._is_running(name, split) and split not in outcomes and not self.is_over:
                    yield name, split

    def add(self, name: str, split: int, outcome: Outcome) -> None:
        self.outcomes[name][split] = outcome
        if not outcome.scored:
            self._failed[name] = min(split, self._failed.get(name, split))
        while not self.is_over and self.splits >= (due := self._next_look):
            self._look(due)

    def finish(self) -> Standing:
        """Return the last look, which is taken now if the budget ended between two."""
        if not self.is_over and self.splits not in self.looks:
            self._look(self.splits)
        assert self.standing
        return self.standing

    @property
    def splits(self) -> int:
        """How many splits every running method has finished."""
        for split in range(max(self.looks, default=0), LOOKS[-1]):
            if any(self._is_running(n, split) and split not in o for n, o in self.outcomes.items()):
                return split
        return LOOKS[-1]

    @property
    def is_over(self) -> bool:
        last = self.standing
        return bool(last and last.splits >= (LOOKS[-1] if last.unsettled else LOOKS[0]))

    def scored(self, name: str, splits: int) -> list[Scored]:
        return [each for split in range(splits) if (each := self.outcomes[name][split].scored)]

    def failure(self, name: str, splits: int) -> str | None:
        """Return why a method has no score on one of the first `splits`, if it has none."""
        first = self._failed.get(name, splits)
        return self.outcomes[name][first].facts["failure"] if first < splits else None

    @property
    def _next_look(self) -> int:
        return self._planned[len(self.looks)]

    def _is_running(self, name: str, split: int) -> bool:
        return name not in self.dropped and not self.failure(name, split)

    def _look(self, splits: int) -> None:
        scored = {
            name: self.scored(name, count)
            for name in self.outcomes
            if not self.failure(name, count := self.dropped.get(name, splits))
        }
        running = [name for name in self.candidates if name in scored and name not in self.dropped]
        if not running:
            causes = (f"{n}: {why}" for n in self.candidates if (why := self.failure(n, splits)))
            raise RunFailedError(f"no candidate is left ({'; '.join(causes)})")
        means = {name: mean_score(scored[name]) for name in running}
        leader = max(running, key=lambda name: self.scale.sign * means[name])
        margin = self._margin or MARGIN * self.scale.unit(means[leader])
        self.looks.append(splits)
        rate = self._error_rate(len(self.looks))

        def pairs(first: str) -> dict[str, Pair]:
            return {n: Pair(scored[first], scored[n], self.scale) for n in scored if n != first}

        behind = {name: pair.overall(rate) for name, pair in pairs(leader).items()}
        near = [name for name in running if name == leader or behind[name].gain <= margin]
        near = [n for n in near if n == leader or behind[n].verdict(margin) != "better"]
        winner = min(near, key=self._complexity)
        self.dropped |= {
            name: splits
            for name in running
            if name not in (leader, BASELINE) and behind[name].verdict(margin) == "better"
        }
        against = pairs(winner)
        gains = {name: pair.overall(rate) for name, pair in against.items()}
        unsettled = [name for name in gains if self._is_open(name, gains[name], margin)]
        later = self._error_rate(len(self.looks) + sum(look > splits for look in LOOKS))
        is_time = splits < LOOKS[0] or any(
            not self._is_open(name, against[name].overall(later, LOOKS[-1]), margin)
            for name in unsettled
            if name not in self.dropped
        )
        would_help: Any = ("time" if is_time else "data") if unsettled else None
        for_sites = _spent_at(len(self.looks)) / len(self.candidates)
        self.standing = Standing(
            splits, winner, leader, margin, scored, gains, unsettled, would_help, for_sites
        )

    def _error_rate(self, look: int) -> float:
        """Share a look's rate among all the pairs that could have been the winner's."""
        count = len(self.candidates)
        return _spent_at(look) / (math.comb(count, 2) + count * self._reference_count)

    def _is_open(self, name: str, gain: Gain, margin: float) -> bool:
        if name in (BASELINE, ALONE):
            return gain.verdict(margin) == "undecided"
        return name in self.candidates and gain.low < -margin

    def _complexity(self, name: str) -> tuple[bool, bool, int]:
        """FedAvg, then one model for all, then the fewest bytes to within a factor of 1.4."""
        facts = self.outcomes[name][0].facts
        sent = facts.get("bytes", 0) + 1
        least = min(self.outcomes[n][0].facts.get("bytes", sent) + 1 for n in self.candidates)
        return name != BASELINE, facts.get("is_personal", False), round(math.log2(sent / least))


def _spent_at(look: int) -> float:
    """A quarter at each of three looks, and then half as much each time: all of it in the end."""
    return ERROR_RATE / 4 / 2 ** max(0, look - 3)
