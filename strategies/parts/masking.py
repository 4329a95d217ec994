"""A report as the one float vector that SecAgg+ masks, and a cohort's mean of those as a report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from flwr.common import Scalar

from conf import schema
from conf.errors import RunFailedError
from strategies.base.replies import Role, Sections
from strategies.base.replies import like as vector_like
from strategies.parts.chain import Part, Round
from strategies.transport import keys
from task.files import Arrays, State
from task.seeds import stream

# Losses, counters and statistics are divided by this, to lie in the range of the weights.
NUMBER_SCALE = 256.0
_MOST_EXAMPLES = f"{keys.PREFIX}most examples"


@dataclass
class Masking(Part):
    """SecAgg+ gives every result the cohort's mean, so sums by share come out as without it."""

    settings: schema.Privacy
    roles: Mapping[str, Role]
    rate: float
    seed: int
    weights: Mapping[int, int]
    most_examples: float
    """The most that a client trains on, for each unit of its weight."""
    _restored: tuple[Round, Arrays] | None = None

    name = "masking"

    def instruct(self, round_: Round, client: int) -> dict[str, Scalar]:
        return {
            keys.MASKING_WEIGHT: self.weights[client],
            keys.MASKING_RANGE: self._range(round_),
            _MOST_EXAMPLES: self.most_examples,
        }

    def encode(
        self, report: Arrays, round_: Round, client: int, state: State
    ) -> tuple[Arrays, Arrays]:
        """The last value is a flag, because SecAgg+ would clip one out of range in silence."""
        orders, sections = round_.orders, dict(report)
        if keys.EXAMPLES in sections:  # so that the weighted mean gives their sum
            sections[keys.EXAMPLES] = sections[keys.EXAMPLES] / orders[keys.MASKING_WEIGHT]
        if "counters" in sections:
            sections["counters"] = sections["counters"] - round_.start.counters
        factors = {name: self._factor(name, orders[_MOST_EXAMPLES]) for name in sorted(sections)}
        vector = np.concatenate([np.ravel(sections[n]) * np.float64(f) for n, f in factors.items()])
        limit = orders[keys.MASKING_RANGE]
        is_within = (np.abs(vector) <= limit).all()
        vector = np.append(vector, 0.0) if is_within else np.append(np.zeros_like(vector), limit)
        # Flower rounds the vector at random, from NumPy's global generator.
        np.random.seed(stream(self.seed, "rounding", round_.number, client).integers(2**32))
        return {keys.MASKED: vector}, report

    def describe(self, like: Arrays) -> Arrays:
        return {keys.MASKED: vector_like(1 + sum(s.size for s in like.values()), np.float64)}

    def decode(self, sent: Sections, like: Arrays, round_: Round, client: int) -> Sections:
        if not (self._restored and self._restored[0] is round_):
            self._restored = round_, self._restore(sent[keys.MASKED], like, round_)
        return self._restored[1]

    def _restore(self, mean: np.ndarray, like: Arrays, round_: Round) -> Arrays:
        """Return the report that each client would have sent if all had sent the same."""
        weights = [self.weights[client] for client in round_.repliers]
        if mean[-1] > self._range(round_) * min(weights) / sum(weights) / 2:
            raise RunFailedError(
                "a client's report is out of the range of secure aggregation; lower local.lr if "
                "it diverged, or resume with a larger privacy.secure_range"
            )
        names = sorted(like)
        parts = np.split(mean, np.cumsum([like[name].size for name in names]))
        sections = {
            name: part / self._factor(name, self.most_examples)
            for name, part in zip(names, parts, strict=False)
        }
        if "counters" in sections:
            sections["counters"] = sections["counters"].round() + round_.start.counters
        report = {n: sections[n].reshape(like[n].shape).astype(like[n].dtype) for n in names}
        if keys.EXAMPLES in report:
            report[keys.EXAMPLES] = sections[keys.EXAMPLES].reshape(()) * np.mean(weights)
        return report

    def _range(self, round_: Round) -> float:
        if self.settings.hides_clients:
            return 2 * self.settings.clip
        largest = max(np.abs(vector).max(initial=1) for vector in round_.start[:2])
        return self.settings.secure_range * float(largest)

    def _factor(self, name: str, most_examples: float) -> float:
        if name == keys.EXAMPLES:
            return 1 / most_examples
        role = self.roles.get(name)
        if role is Role.VARIATE:  # a gradient, which the rate turns into the size of an update
            return self.rate
        return 1.0 if role is Role.UPDATE or name == "buffers" else 1 / NUMBER_SCALE
