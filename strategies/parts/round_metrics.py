"""Log a round's training loss, and how far its updates drift apart."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from strategies.base.replies import Reply, mean_statistic
from strategies.parts.chain import Part, Round
from strategies.transport import keys
from task.models.weights import as_tensor
from task.objectives.scoring import DETAILS
from task.vectors import device_for

UPDATE_SCALE = "update_scale"
"""A statistic that an algorithm sends if its `update` is the client's move divided by this."""


RECORD_KEYS = (
    *("round", "clients", "train_loss", "examples", "bytes_up", "bytes_down", "seconds", "epsilon"),
    *("drift_spread", "drift_cosine", "attackers", "dropped", "stragglers", "state_reset"),
    *("eval_bytes", "distance", "evaluated", "weights_sha256", "virtual_seconds", *DETAILS),
)
"""The keys of a round's record that are ours, beside the scores."""


@dataclass(frozen=True)
class RoundMetrics(Part):
    attackers: Collection[int]
    has_drift: bool

    name = "metrics"

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        metrics = round_.metrics
        metrics["train_loss"] = mean_statistic(replies, keys.LOSS)
        metrics["examples"] = round(sum(float(reply[keys.EXAMPLES]) for reply in replies))
        if self.attackers:
            metrics["attackers"] = [r.client for r in replies if r.client in self.attackers]
        if self.has_drift:
            moves = (
                r["update"] * float(r[UPDATE_SCALE]) if UPDATE_SCALE in r.sections else r["update"]
                for r in replies
            )
            metrics |= drift(moves, (reply.cohort_share for reply in replies))
        return replies


def drift(updates: Iterable[np.ndarray], shares: Iterable[float]) -> dict[str, float]:
    """Return the updates' RMS distance from their weighted mean, and their mean pairwise cosine."""
    # In PyTorch, which scales and adds in one pass where NumPy takes two.
    mean = units = wide = torch.zeros(0)
    mean_square, moved = 0.0, 0
    for update, share in zip(updates, shares, strict=True):
        if not len(mean):
            mean, units, wide = torch.zeros(
                3, len(update), dtype=torch.float64, device=device_for(update)
            )
        wide.copy_(as_tensor(update).to(wide.device))
        if square := float(wide.dot(wide)):
            mean.add_(wide, alpha=share)
            units.add_(wide, alpha=square**-0.5)
            mean_square, moved = mean_square + share * square, moved + 1
    spread = {"drift_spread": math.sqrt(max(0.0, mean_square - float(mean.dot(mean))))}
    if moved < 2:
        return spread
    # The square of a sum of unit vectors is their count plus every pair's cosine.
    return spread | {"drift_cosine": (float(units.dot(units)) - moved) / (moved**2 - moved)}
