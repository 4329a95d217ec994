"""What differential privacy does to a report, at client level and at record level."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strategies.base.replies import EVERYONE, Reply
from strategies.parts.chain import Part, Round
from strategies.privacy.client_level import Mechanism, clip
from strategies.transport import keys
from task.files import Arrays, State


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
        updates, inputs = [r["update"] for r in replies], hashlib.sha256()
        for vector in (round_.start.trainable, *updates):
            inputs.update(vector.tobytes())
        occasion = round_.number, inputs.hexdigest()
        mean = self.mechanism.release(updates, self.size(), occasion)
        round_.metrics.update(train_loss=None, epsilon=self.mechanism.epsilon(round_.number))
        return [Reply(EVERYONE, {"update": mean}, 1.0, self.mechanism.fraction)]


@dataclass(frozen=True)
class Withholding(Part):
    """A client sends what follows from its noisy steps, and neither its loss nor its batches."""

    name = "records"

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        return self.describe(report), self.describe(report)

    def describe(self, like: Arrays) -> Arrays:
        return {name: v for name, v in like.items() if name not in (keys.LOSS, keys.EXAMPLES)}

    def combine(self, replies: Sequence[Reply], round_: Round) -> Sequence[Reply]:
        round_.metrics["train_loss"] = None
        return replies
