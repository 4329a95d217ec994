"""On the server: what each site has spent in this run."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from conf.schema import Local, Privacy
from strategies.privacy.accountant import Releases, epsilon_of
from strategies.privacy.terms import Terms
from strategies.transport.protocol import Spending
from task.files import State

MOST_STEPS = 10**12
_STEPS, _SCORINGS = "accounts.steps", "accounts.scorings"


class Accounts:
    """A site's own count stands. Until it comes, all that the site was asked for counts as done."""

    def __init__(
        self,
        settings: Privacy,
        local: Local,
        rows: Mapping[int, int],
        has_scores: bool,
        state: Callable[[], State],
    ) -> None:
        self.settings, self.has_scores, self._state = settings, has_scores, state
        self.terms = {c: Terms.of(settings, local, n, has_scores) for c, n in rows.items() if n}
        self._places = {client: place for place, client in enumerate(self.terms)}

    def ask(self, clients: Iterable[int]) -> None:
        for client in clients:
            self._counts(_STEPS)[self._places[client]] += self.terms[client].round_steps

    def hear(self, client: int, steps: object) -> None:
        if isinstance(steps, int) and 0 < steps <= MOST_STEPS:
            self._counts(_STEPS)[self._places[client]] = steps

    def hear_of_scores(self, client: int, scorings: int | None) -> None:
        """None stands for an answer that did not arrive. A site releases none past the budget."""
        counts, place = self._counts(_SCORINGS), self._places[client]
        if scorings is not None:
            counts[place] = min(scorings, MOST_STEPS)
            return
        more = [*self.releases(client), *self.terms[client].releases(0, 1)]
        budget = self.settings.budget
        counts[place] += not budget or epsilon_of(more, self.settings.delta) <= budget[1]

    def catch_up(self, ledgers: Mapping[int, Spending]) -> None:
        """Count what a kill, of the server or of a site, kept from being heard of."""
        for client in ledgers.keys() & self._places.keys():
            place, told = self._places[client], ledgers[client]
            for key, count in ((_STEPS, told.steps), (_SCORINGS, told.scorings)):
                self._counts(key)[place] = max(self._counts(key)[place], count)

    def releases(self, client: int) -> list[Releases]:
        place = self._places[client]
        counts = (int(self._counts(key)[place]) for key in (_STEPS, _SCORINGS))
        return self.terms[client].releases(*counts)

    def epsilon(self, is_ahead: bool = False) -> float:
        """Return the largest site's, or what it would be after one more round and the scores."""
        most: dict[tuple[Terms, int], int] = {}
        counts = (self._counts(key).tolist() for key in (_STEPS, _SCORINGS))
        for terms, steps, scorings in zip(self.terms.values(), *counts, strict=True):
            kind = terms, scorings + is_ahead
            most[kind] = max(most.get(kind, 0), steps + is_ahead * terms.round_steps)
        each = (terms.releases(steps, scorings) for (terms, scorings), steps in most.items())
        return max(epsilon_of(releases, self.settings.delta) for releases in each)

    def _counts(self, key: str) -> np.ndarray:
        if key not in (state := self._state()):
            state[key] = np.zeros(len(self.terms), np.int64)
        return state[key]
