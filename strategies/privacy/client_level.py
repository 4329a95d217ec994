"""Client-level differential privacy: Poisson cohorts, clipped updates, and Gaussian noise."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conf import schema
from strategies.privacy.accountant import Releases, epsilon_of, noise_for
from task.training.noise import secret_stream
from task.vectors import square, weighted_sum

MOST_DIRECTIONS = 400
"""A large model ignores noise in most directions, so no more than these are held against it."""


def clip(update: np.ndarray, limit: float) -> np.ndarray:
    length = math.sqrt(square(update))
    return update * np.float32(limit / length) if length > limit else update


@dataclass(frozen=True)
class Mechanism:
    """All its draws come from `key`: whoever can repeat them can undo the guarantee."""

    settings: schema.Privacy
    fraction: float
    clients: Sequence[int]
    key: bytes = field(repr=False)

    def cohort(self, server_round: int) -> list[int]:
        draws = secret_stream(self.key, f"cohort {server_round}").random(len(self.clients))
        return [c for c, draw in zip(self.clients, draws, strict=True) if draw < self.fraction]

    def release(self, updates: Sequence[np.ndarray], size: int, occasion: object) -> np.ndarray:
        """Return the noisy mean. Its divisor is the expected cohort, so the real one is no part.

        Two releases for one `occasion` share their noise, and so give away their difference.
        """
        limit, random = self.settings.clip, secret_stream(self.key, f"noise {occasion}")
        total = random.normal(0, limit * self.noise, size)
        if updates:
            # Clipped again here, since a codec or an attacker may have lengthened one.
            total += weighted_sum((clip(update, limit) for update in updates), [1] * len(updates))
        return total / (self.fraction * len(self.clients))

    @functools.cached_property
    def noise(self) -> float:
        given = self.settings
        return given.noise or noise_for(
            given.epsilon or 0, given.delta, self.fraction, given.planned_rounds or 1
        )

    def releases(self, rounds: int) -> list[Releases]:
        return [Releases(self.fraction, self.noise, rounds)]

    def epsilon(self, rounds: int) -> float:
        return epsilon_of(self.releases(rounds), self.settings.delta)

    def allows(self, rounds: int) -> bool:
        return not (budget := self.settings.budget) or self.epsilon(rounds) <= budget[1]

    def signal(self, rounds: int, size: int) -> float:
        """Return the longest that the sum of a run's updates can be, over that of its noise.

        Updates add up at best in a line, and noise as a random walk. The clip cancels.
        """
        if self.settings.max_epsilon:
            rounds = bisect.bisect(range(1, rounds + 1), False, key=lambda n: not self.allows(n))
        cohort = self.fraction * len(self.clients)
        return cohort * math.sqrt(rounds / min(size, MOST_DIRECTIONS)) / self.noise
