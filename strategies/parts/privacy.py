"""Client-level differential privacy: Poisson cohorts, clipped updates, and Gaussian noise."""

import functools
import hmac
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conf import schema
from strategies.base.replies import EVERYONE, Reply
from strategies.parts.chain import Part, Round
from task.files import Arrays, State
from task.vectors import square, weighted_sum

KEY_BYTES = 32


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
        draws = self._stream("cohort", server_round).random(len(self.clients))
        return [c for c, draw in zip(self.clients, draws, strict=True) if draw < self.fraction]

    def release(self, updates: Sequence[np.ndarray], size: int, server_round: int) -> np.ndarray:
        """Return the noisy mean. Its divisor is the expected cohort, so the real one is no part."""
        limit, deviation = self.settings.clip, self.settings.clip * (self.settings.noise or 0)
        total = self._stream("noise", server_round).normal(0, deviation, size)
        if updates:
            # Clipped again here, since a codec or an attacker may have lengthened one.
            total += weighted_sum((clip(update, limit) for update in updates), [1] * len(updates))
        return total / (self.fraction * len(self.clients))

    def epsilon(self, rounds: int) -> float:
        from dp_accounting.rdp import compute_epsilon  # slow to import

        orders, each = self._cost_of_a_round
        return float(compute_epsilon(orders, rounds * each, self.settings.delta)[0])

    def allows(self, rounds: int) -> bool:
        return not self.settings.max_epsilon or self.epsilon(rounds) <= self.settings.max_epsilon

    @functools.cached_property
    def _cost_of_a_round(self) -> tuple[Any, Any]:
        """Return Rényi orders and divergences, which add up over rounds."""
        import dp_accounting

        logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of orders that it skips
        noise = dp_accounting.GaussianDpEvent(self.settings.noise)
        accountant = dp_accounting.rdp.RdpAccountant()
        accountant.compose(dp_accounting.PoissonSampledDpEvent(self.fraction, noise))
        return accountant.orders, accountant.rdp

    def _stream(self, purpose: str, server_round: int) -> np.random.Generator:
        digest = hmac.digest(self.key, f"{purpose} {server_round}".encode(), "sha256")
        return np.random.default_rng(int.from_bytes(digest))


@dataclass(frozen=True)
class ClippedAndNoised(Part):
    """A client sends its clipped update and nothing else. The server pools them under noise."""

    limit: float
    size: Callable[[], int]
    """Of an update, which an empty cohort does not show."""
    mechanism: Mechanism | None
    """Only the server has it."""

    name = "privacy"

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        clipped = {"update": clip(report["update"], self.limit)}
        return clipped, clipped

    def describe(self, like: Arrays) -> Arrays:
        return {"update": like["update"]}

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        assert self.mechanism
        mean = self.mechanism.release([r["update"] for r in replies], self.size(), round_.number)
        round_.figures.update(train_loss=None, epsilon=self.mechanism.epsilon(round_.number))
        return [Reply(EVERYONE, {"update": mean}, 1.0, self.mechanism.fraction)]
