"""How far a run has come: its totals, its last scores, and the best that it has seen."""

from dataclasses import dataclass, field
from typing import Any

from task.objectives.scoring import DETAILS, SCORES

Record = dict[str, Any]
"""A line of metrics.jsonl."""
CLOSING = ("personal_by_client", "weights_sha256", *DETAILS)
"""Scores of a last evaluation that only the summary holds."""
TOTALS = ("bytes_up", "bytes_down", "examples", "seconds")


@dataclass
class Progress:
    round: int = 0
    scores: dict[str, Any] = field(default_factory=dict)
    """Of the current weights; empty if this round was not evaluated."""
    totals: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(TOTALS, 0))
    best: float | None = None
    """Of the score that early stopping watches, with the sign that makes higher better."""
    evaluations_since_best: int = 0
    best_model: dict[str, Any] = field(default_factory=dict)
    """The `round` and the scores of the global model that was best on validation."""
    has_global_model: bool = True
    has_own_models: bool = False
    epsilon: float | None = None
    virtual_seconds: float | None = None
    has_exact_scores: bool = False
    """Whether a run with an epsilon has scores that it does not cover, as a simulation does."""
    metric: str | None = None
    lower_is_better: list[str] = field(default_factory=list)
    closing_traffic: dict[str, Any] = field(default_factory=dict)
    """Of the queries after the last round, which count only while it is the last."""
    logged: int | None = None
    """The lines of metrics.jsonl. Format 1 does not say, and has no checksum of them."""
    log_checksum: str = ""

    def advance(self, record: dict[str, Any]) -> None:
        self.round = record["round"]
        self.keep_scores(record)
        self.closing_traffic = {}
        self.epsilon, self.virtual_seconds = record.get("epsilon"), record.get("virtual_seconds")
        self.totals = {
            key: total + record[key] if key in record else None
            for key, total in self.totals.items()
        }

    def add_traffic(self, traffic: dict[str, Any]) -> dict[str, Any]:
        """Return the totals with `traffic` on top."""
        return self.totals | {key: self.totals[key] + count for key, count in traffic.items()}

    def keep_scores(self, record: dict[str, Any]) -> None:
        self.scores = {k: v for k, v in record.items() if k.startswith(SCORES) or k in DETAILS}

    def is_scored(self, clients: list[int]) -> bool:
        """Whether the current weights have scores that leave out no site."""
        return bool(self.scores) and self.scores.get("evaluated", clients) == clients

    def is_closed(self, clients: list[int]) -> bool:
        return self.is_scored(clients) and CLOSING[0] in self.scores

    def watch(self, key: str) -> None:
        if key not in self.scores:
            return
        value = self._signed(self.scores, key)
        self.evaluations_since_best += 1
        if self.best is None or value > self.best:
            self.best, self.evaluations_since_best = value, 0

    def has_stalled(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since_best >= patience

    def as_best_model(self, key: str) -> dict[str, Any] | None:
        """Return what `best_model` would become, if the current model is the best by `key`."""
        scores, best = self.scores, self.best_model
        if key not in scores or (best and self._signed(scores, key) <= self._signed(best, key)):
            return None
        kept = {k: v for k, v in scores.items() if k.startswith(("val_", "test_"))}
        return {"round": self.round, "by": key} | {
            k: v for k, v in kept.items() if "personal" not in k
        }

    def _signed(self, scores: dict[str, Any], key: str) -> float:
        is_error = key.removeprefix("val_").removeprefix("personal_") in self.lower_is_better
        return -scores[key] if is_error else scores[key]
