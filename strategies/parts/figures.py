"""Log a round's training loss, and how far its updates drift apart."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from strategies.base.replies import Reply, mean_statistic
from strategies.parts.chain import Part, Round
from strategies.transport import keys
from task.objectives.scoring import DETAILS
from task.vectors import drift

UPDATE_SCALE = "update_scale"
"""A statistic that an algorithm sends if its `update` is the client's move divided by this."""


RECORD_KEYS = (
    *("round", "clients", "train_loss", "examples", "bytes_up", "bytes_down", "seconds", "epsilon"),
    *("drift_spread", "drift_cosine", "attackers", "dropped", "stragglers", "state_reset"),
    *("eval_bytes", "distance", "evaluated", "weights_sha256", "virtual_seconds", *DETAILS),
)
"""The keys of a round's record that are ours, beside the scores."""


@dataclass(frozen=True)
class Figures(Part):
    attackers: Collection[int]
    has_drift: bool

    name = "figures"

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        figures = round_.figures
        figures["train_loss"] = mean_statistic(replies, keys.LOSS)
        figures["examples"] = round(sum(float(reply[keys.EXAMPLES]) for reply in replies))
        if self.attackers:
            figures["attackers"] = [r.client for r in replies if r.client in self.attackers]
        if self.has_drift:
            moves = (
                r["update"] * float(r[UPDATE_SCALE]) if UPDATE_SCALE in r.sections else r["update"]
                for r in replies
            )
            figures |= drift(moves, (reply.cohort_share for reply in replies))
        return replies
