"""FedBuff (Nguyen et al., 2022): the server steps after a few arrivals, and waits for no one.

client:  FedAvg's, from the x that it was given `staleness` steps ago
server:  x <- x + mean over the buffer of (1 + staleness)^-exponent * update
"""

from collections.abc import Sequence

import numpy as np

from conf import schema
from conf.errors import BadInputError
from strategies.base.replies import Reply
from strategies.base.strategy import Strategy
from task.vectors import weighted_sum

USUAL_SHARE, USUAL_MOST = 0.3, 10


class FedBuff(Strategy):
    weighs_equally = True

    class Settings(schema.Settings):
        buffer: schema.Count | None
        """The arrivals that make a round. With null it is three tenths of the clients that work at
        once, and at most 10."""
        exponent: schema.NonNegative
        """How fast an update's weight falls with its staleness. With 0 it does not."""

    def buffer_size(self) -> int:
        usual = min(USUAL_MOST, max(1, round(USUAL_SHARE * self.plan.cohort_size)))
        if (size := self.settings.buffer or usual) > len(self.plan.active):
            raise BadInputError(
                f"strategy.buffer={size}, but only {len(self.plan.active)} clients train, "
                "and each fills one place"
            )
        return size

    def aggregate(self, replies: Sequence[Reply]) -> np.ndarray:
        self.notes["staleness"] = sum(r.staleness for r in replies) / len(replies)
        shares = (r.cohort_share * (1 + r.staleness) ** -self.settings.exponent for r in replies)
        return weighted_sum((r["update"] for r in replies), shares)
