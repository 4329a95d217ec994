"""Which runs are wanted, when to analyse them, and who wins. It trains nothing.

docs/reference/choice.md explains the rules, and benchmarks/false_claims.py checks them.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from conf.errors import RunFailedError
from task.data.splitting import FOLDS
from task.files import Arrays
from undrift.statistics.gains import Gain
from undrift.statistics.intervals import ERROR_RATE
from undrift.statistics.jackknife import Pair, Scale, Scored, mean_score
from undrift.studies.choose.calibration import miscalibrated, risks

BASELINE, ALONE, CONSTANT = "fedavg", "alone", "constant"
LOOKS = (5, 10, 20, 40)
"""The numbers of splits after which the result is analysed."""
SCREEN, SPARED = 2, 2
"""After so many splits, candidates that are far behind are set aside, but never the best few."""
MARGIN = 0.01
SHARES = {BASELINE: 0.55, ALONE: 0.3, "candidates": 0.1, "context": 0.05}
"""Of the error rate, for the winner's gains over each kind of method."""
LOWER_END = 0.8
"""Of the baseline's share. That end decides whether the winner is worth having."""
MOST_CONTEXT = 3
"""References besides FedAvg and training alone. A federation has fewer, and the same intervals."""


@dataclass(frozen=True)
class Outcome:
    """One method, tuned and tested on one split."""

    scored: Scored | None
    """None if every trial failed."""
    facts: dict[str, Any] = field(default_factory=dict)
    """The best `trial`'s number, its `bytes` and so on, or the `failure`."""
    details: Arrays = field(default_factory=dict)
    """The sites' tallies, and what only the report needs."""


@dataclass(frozen=True)
class Standing:
    """What one analysis found."""

    splits: int
    winner: str
    leader: str
    """The candidate with the best score. A simpler or better calibrated equal wins over it."""
    margin: float
    scored: dict[str, list[Scored]]
    gains: dict[str, Gain]
    """The winner's, over each other method."""
    unsettled: list[str]
    """The methods whose comparison with the winner keeps the question open."""
    would_help: Literal["time", "data"] | None
    error_rate: float
    """What this analysis may spend on each site's interval, were there one site."""


class SequentialComparison:
    def __init__(
        self,
        candidates: Sequence[str],
        references: Sequence[str],
        scale: Scale,
        margin: float | None = None,
        earlier_looks: Sequence[int] = (),
    ) -> None:
        """`earlier_looks` are those that the end of a budget forced, before a resume."""
        self.candidates, self.scale = candidates, scale
        self.outcomes: dict[str, dict[int, Outcome]] = {n: {} for n in (*candidates, *references)}
        self.context = [name for name in references if name not in (BASELINE, ALONE)]
        """References that no decision waits for."""
        self.looks: list[int] = []
        self.paused: dict[str, int] = {}
        """Methods that keep no question open, with the number of splits that showed it."""
        self.set_aside: list[str] = []
        self.standing: Standing | None = None
        self._failed: dict[str, int] = {}
        self._is_screened = False
        self._margin, self._planned = margin, sorted({*LOOKS, *earlier_looks})

    def wanted(self) -> Iterator[tuple[str, int]]:
        """Yield each method and split that is still to run, the most urgent first."""
        due = 0 if self.is_over else min(self._next_look, LOOKS[1])
        yield from self._missing([*{CONSTANT} & {*self.context}], range(min(FOLDS, self.splits)))
        yield from self._missing(self._running, range(due))
        yield from self._missing(self.context, range(FOLDS))
        yield from self._missing(self._running, range(due, 0 if self.is_over else LOOKS[-1]))

    def add(self, name: str, split: int, outcome: Outcome) -> None:
        self.outcomes[name][split] = outcome
        if not outcome.scored:
            self._failed[name] = min(split, self._failed.get(name, split))
        while not self.is_over:
            splits, due = self.splits, self._next_look
            if not self._is_screened and min(splits, due) >= SCREEN:
                self._screen()
            elif splits >= due:
                self._look(due)
            else:
                break

    def finish(self) -> Standing:
        """Return the last analysis, which is made now if the budget ended between two."""
        if not self.is_over and (splits := max(1, self.splits)) > max(self.looks, default=0):
            self._look(splits)
        last = self.standing
        assert last
        counts = {name: min(self._count(name), last.splits) for name in self.context}
        context = {
            n: self.scored(n, c) for n, c in counts.items() if c and not self.failure(n, FOLDS)
        }
        gains = {
            name: self._gain(Pair(last.scored[last.winner], scored, self.scale), name)
            for name, scored in context.items()
        }
        self.standing = replace(last, scored=last.scored | context, gains=last.gains | gains)
        return self.standing

    @property
    def splits(self) -> int:
        """How many splits every running method has finished."""
        counts = (self._count(name) for name in self._running)
        return min(counts, default=LOOKS[-1])

    @property
    def is_over(self) -> bool:
        """Whether the question is decided, or more splits cannot decide it."""
        if not (last := self.standing):
            return False
        return last.splits >= {None: LOOKS[0], "data": LOOKS[1], "time": LOOKS[-1]}[last.would_help]

    def scored(self, name: str, splits: int) -> list[Scored]:
        return [each for split in range(splits) if (each := self.outcomes[name][split].scored)]

    def has_scores(self, name: str, splits: int) -> bool:
        return self._count(name) >= splits and not self.failure(name, splits)

    def failure(self, name: str, splits: int) -> str | None:
        """Return why a method has no score on one of the first `splits`, if it has none."""
        first = self._failed.get(name, splits)
        return self.outcomes[name][first].facts["failure"] if first < splits else None

    @property
    def _next_look(self) -> int:
        return self._planned[len(self.looks)]

    @property
    def _running(self) -> list[str]:
        return [n for n in self.outcomes if n not in self.context and n not in self.paused]

    def _count(self, name: str) -> int:
        """Return how many splits in a row it has finished. A failure leaves none to wait for."""
        outcomes, failed = self.outcomes[name], self._failed.get(name, LOOKS[-1])
        return next((split for split in range(failed) if split not in outcomes), LOOKS[-1])

    def _missing(self, names: Sequence[str], splits: range) -> Iterator[tuple[str, int]]:
        for split in splits:
            for name in names:
                if split not in self.outcomes[name] and not self.failure(name, split):
                    yield name, split

    def _scores(self, splits: int) -> tuple[dict[str, list[Scored]], list[str], float]:
        """Return the scores, the running candidates with the best first, and the margin."""
        counts = {n: self.paused.get(n, splits) for n in self.outcomes if n not in self.context}
        scored = {
            name: self.scored(name, count)
            for name, count in counts.items()
            if self._count(name) and not self.failure(name, count)
        }
        left = [name for name in self.candidates if name in scored]
        if not left:
            causes = (f"{n}: {why}" for n in self.candidates if (why := self.failure(n, splits)))
            raise RunFailedError(f"no candidate is left ({'; '.join(causes)})")
        running = [name for name in left if name not in self.paused] or left
        means = {name: mean_score(scored[name]) for name in running}
        running.sort(key=lambda name: -self.scale.sign * means[name])
        return scored, running, self._margin or MARGIN * self.scale.unit(means[running[0]])

    def _screen(self) -> None:
        """This saves time and claims nothing, so it spends none of the error rate."""
        scored, running, margin = self._scores(SCREEN)
        for name in running[SPARED:]:
            pair = Pair(scored[running[0]], scored[name], self.scale)
            if name != BASELINE and pair.is_always_ahead(margin, ERROR_RATE):
                self.set_aside.append(name)
                self.paused[name] = SCREEN
        self._is_screened = True

    def _look(self, splits: int) -> None:
        scored, running, margin = self._scores(splits)
        self.looks.append(splits)
        leader, pair = (
            running[0],
            functools.cache(lambda a, b: Pair(scored[a], scored[b], self.scale)),
        )
        off = {name for name in scored if self._is_miscalibrated(name, len(scored[name]))}

        def is_open(winner: str, name: str, later: int | None = None) -> bool:
            if name == winner or name in self.set_aside:
                return False
            verdict = self._gain(pair(winner, name), name, later).verdict(margin)
            if name == BASELINE and (name not in off or winner in off):
                return verdict == "undecided"  # it takes a reason to leave the simplest
            if name == ALONE and verdict == "worse":
                return False
            # One-sided, and only the truly best method's pairs can make a decision wrong (Hsu).
            spent = self._spent(later or pair(winner, name).splits)
            rate = 2 * spent / len(self.candidates)
            return pair(winner, name).overall(rate, later).low < -margin

        behind = {name: self._gain(pair(leader, name), name) for name in running[1:]}
        near = [
            n for n, by in behind.items() if by.gain <= margin and by.verdict(margin) != "better"
        ]
        near = [name for name in self.candidates if name in (leader, *near)]
        near = sorted([name for name in near if name not in off] or near, key=self._complexity)
        winner = next((w for w in near if not any(is_open(w, n) for n in scored)), near[0])
        unsettled = [name for name in scored if is_open(winner, name)]
        is_time = splits < LOOKS[0] or any(not is_open(winner, n, LOOKS[-1]) for n in unsettled)
        unsettled += [name for name in self._running if not self._count(name)]
        would_help: Any = ("time" if is_time else "data") if unsettled else None
        gains = {name: self._gain(pair(winner, name), name) for name in scored if name != winner}
        self.paused = {
            name: len(scored[name]) for name in scored if name not in (winner, leader, *unsettled)
        }
        for_sites = self._spent(len(scored.get(ALONE, ()))) / len(self.candidates)
        self.standing = Standing(
            splits, winner, leader, margin, scored, gains, unsettled, would_help, for_sites
        )

    def _gain(self, pair: Pair, other: str, later: int | None = None) -> Gain:
        """Each kind's share is divided among all the pairs that could have been the winner's."""
        count = len(self.candidates)
        pairs = {
            BASELINE: count - (BASELINE in self.candidates),
            ALONE: count,
            "candidates": math.comb(count, 2),
            "context": count * MOST_CONTEXT,
        }
        kind = "context" if other in self.context else "candidates"
        kind = other if other in (BASELINE, ALONE) else kind
        rate = self._spent(later or pair.splits) * SHARES[kind] / max(1, pairs[kind])
        if other != BASELINE:
            return pair.overall(rate, later)
        low, high = (pair.overall(2 * share * rate, later) for share in (LOWER_END, 1 - LOWER_END))
        return replace(low, high=high.high)

    def _spent(self, splits: int) -> float:
        """Return the error rate of the analysis that covers so many splits. One has no interval."""
        return spent_at(1 + sum(1 < look < splits for look in self._planned))

    def _is_miscalibrated(self, name: str, splits: int) -> bool:
        return bool(miscalibrated(risks(self.outcomes[name][n].details for n in range(splits))))

    def _complexity(self, name: str) -> tuple[bool, bool, int]:
        """FedAvg, then one model for all, then the fewest bytes to within a factor of 1.4."""
        firsts = [self.outcomes[n][0].facts for n in self.candidates if self._count(n)]
        facts = self.outcomes[name][0].facts
        sent = facts.get("bytes", 0) + 1
        least = min(each.get("bytes", sent) + 1 for each in firsts)
        return name != BASELINE, facts.get("is_personal", False), round(math.log2(sent / least))


def spent_at(look: int) -> float:
    """Most goes to the first analysis, since later splits bring no new rows."""
    return ERROR_RATE * (0.7 if look == 1 else 0.3 / 2 ** (look - 1))
