"""A report as the one float vector that SecAgg+ masks, and a cohort's mean of those as a report."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conf.errors import RunFailedError
from conf.schema import Config
from strategies.base.replies import Role
from task.files import Arrays
from task.models.weights import Weights

# Losses, counters and statistics are divided by this, to lie in the range of the weights.
NUMBER_SCALE = 256.0


def masking_range(config: Config, weights: Weights) -> float:
    """Return SecAgg+'s clipping range for a round that starts from `weights`."""
    if config.privacy.noise:
        return 2 * config.privacy.clip
    return config.privacy.secure_range * float(np.abs(weights.floats()).max(initial=1))


@dataclass(frozen=True)
class Masking:
    config: Config
    roles: Mapping[str, Role]
    start: Weights
    """The model that the round starts from. Counters travel as their change from it."""
    examples: float
    """The most examples that a client trains on, for each unit of its weight."""

    def flatten(self, sections: Arrays, weight: int, limit: float) -> np.ndarray:
        """The last value is a flag, because SecAgg+ would clip one out of range in silence."""
        if "examples" in sections:  # so that the weighted mean gives their sum
            sections = sections | {"examples": sections["examples"] / weight}
        if "counters" in sections:
            sections = sections | {"counters": sections["counters"] - self.start.counters}
        parts = [np.ravel(sections[name]) * np.float64(self._factor(name)) for name in sections]
        vector = np.concatenate([part for _, part in sorted(zip(sections, parts, strict=True))])
        if (np.abs(vector) <= limit).all():
            return np.append(vector, 0.0)
        return np.append(np.zeros_like(vector), limit)

    def restore(self, mean: np.ndarray, like: Arrays, weights: list[int], limit: float) -> Arrays:
        """Return the report that each client would have sent if all had sent the same."""
        if mean[-1] > limit * min(weights) / sum(weights) / 2:
            raise RunFailedError(
                "a client's report is out of the range of secure aggregation; lower local.lr if "
                "it diverged, or resume with a larger privacy.secure_range"
            )
        names = sorted(like)
        parts = np.split(mean, np.cumsum([like[name].size for name in names]))
        sections = {n: part / self._factor(n) for n, part in zip(names, parts, strict=False)}
        if "counters" in sections:
            sections["counters"] = sections["counters"].round() + self.start.counters
        report = {n: sections[n].reshape(like[n].shape).astype(like[n].dtype) for n in names}
        if "examples" in report:
            report["examples"] = sections["examples"].reshape(()) * sum(weights) / len(weights)
        return report

    def _factor(self, name: str) -> float:
        if name == "examples":
            return 1 / self.examples
        role = self.roles.get(name)
        if role is Role.VARIATE:  # a gradient, which the rate turns into the size of an update
            return self.config.local.lr
        return 1.0 if role is Role.UPDATE or name == "buffers" else 1 / NUMBER_SCALE
