"""`task.target=survival`: the time to an event, which for some rows is censored."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from task.data.people import count_people, is_small
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.capabilities import Likelihood
from task.objectives.concordance import concordance
from task.objectives.defaults import TalliedRows

INTERVALS, DEGREE = 32, 3
LOG_IS_LINEAR = -15.0
"""Below this, the logarithm of softplus is its argument in float32."""

log = logging.getLogger("undrift")


class _Grid(NamedTuple):
    """Each has a last axis of intervals."""

    starts: Tensor
    widths: Tensor
    ends: Tensor
    """The last interval has no end."""
    basis: Tensor
    offsets: Tensor

    def exposure(self, times: Tensor) -> Tensor:
        """Return the share of each interval that has passed at each time."""
        return (torch.minimum(times[:, None], self.ends) - self.starts).clamp(min=0) / self.widths


class Survival(Objective):
    """`task.target=survival`: the likelihood of a hazard that is constant in short intervals.

    A row's labels are whether its event happened, and its duration. Its outputs are the
    coefficients of a cubic that gives the hazard in each interval, so hazards need not be
    proportional. Unlike Cox's, this loss is a sum over rows: it suits small batches and DP-SGD, and
    it gives a risk with no baseline hazard to fetch from the sites.
    """

    headline: ClassVar[str] = "c_index"
    number_format: ClassVar[str] = ".6f"

    @property
    def outputs(self) -> int:
        return DEGREE + 1

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        grid = self._grid_like(outputs)
        if labels.shape[1] == 2:
            times = torch.maximum(labels[:, 1], grid.widths[0] / 2)  # a time of 0 had some risk
            is_last = (times[:, None] > grid.starts) & (times[:, None] <= grid.ends)
            exposure, events = grid.exposure(times), labels[:, :1] * is_last
        else:  # soft labels
            exposure, events = labels.chunk(2, 1)
        linear = outputs @ grid.basis + grid.offsets
        logs = nn.functional.softplus(linear.clamp(min=LOG_IS_LINEAR)).log()
        logs = torch.where(linear < LOG_IS_LINEAR, linear, logs)
        return (exposure * nn.functional.softplus(linear) - events * logs).sum() / len(labels)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        """Pairs are within the rows that are tallied, so no site's durations have to leave."""
        risks = self._cumulative(torch.tensor(outputs).double())[:, 0].numpy()
        concordant, pairs = concordance(labels[:, 1], labels[:, 0] > 0, risks)
        return {"concordant": concordant, "pairs": pairs}

    def scores(self, tally: Arrays) -> dict[str, Any]:
        return {"c_index": tally["concordant"] / tally["pairs"]}

    def columns(self, outputs: np.ndarray) -> Mapping[str, Sequence[Any] | np.ndarray]:
        risks = self._risks(torch.tensor(outputs).double())
        return {name: risk.numpy() for name, risk in risks.items()}

    def answer(self, outputs: Tensor) -> Mapping[str, Tensor]:
        return self._risks(outputs)

    @property
    def times(self) -> list[float]:
        """By which risks are given: `task.risk_by`, or else about the mean duration."""
        return getattr(self.task, "risk_by", None) or [float(f"{self.targets[1].mean:.2g}")]

    def explain_times(self) -> None:
        """Say what the risks are of, and which times few rows were followed to."""
        duration = self.targets[1]
        title = duration.title or duration.name
        if not getattr(self.task, "risk_by", None):
            log.info(
                "The risk is of the event by %s=%g, about its mean; task.risk_by sets other times",
                *(title, self.times[0]),
            )
        reach = duration.bounds[1] if duration.bounds else duration.mean + 2 * duration.sd
        if max(self.times) > reach:
            log.warning(
                "Few rows were followed beyond %s=%.3g, so the risk by %g is extrapolated",
                *(title, reach, max(self.times)),
            )

    def constant(self, counts: Sequence[int]) -> np.ndarray | None:
        return np.zeros(self.outputs)

    def protected(self, tally: Arrays, rows: TalliedRows) -> tuple[Arrays, bool]:
        if not is_small(count_people(rows.persons, rows.labels[:, 0] > 0), rows.min_rows):
            return tally, False
        return tally | {name: np.zeros(()) for name in tally.keys() & {"concordant", "pairs"}}, True

    def is_possible(self, tally: Arrays) -> bool:
        return bool(0 <= tally["concordant"] <= tally["pairs"] <= tally["rows"] ** 2 / 2)

    def is_possible_score(self, score: float) -> bool:
        return self.metric != "c_index" or 0 <= score <= 1

    def support(self, labels: np.ndarray) -> np.ndarray:
        return np.bincount(labels[:, 0] > 0, minlength=2)

    def strata(self, labels: np.ndarray, training: np.ndarray) -> np.ndarray:
        return (labels[:, 0] > 0).astype(np.int64)

    def strata_names(self) -> list[str]:
        return ["censored", "event"]

    def flipped(self, labels: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - labels[:, 0], labels[:, 1]])

    def likelihood(self) -> Likelihood:
        trends = [f"log hazard, trend of degree {n + 1} in time" for n in range(DEGREE)]
        return Likelihood(["log hazard", *trends])

    def soft_labels(self, outputs: np.ndarray) -> np.ndarray:
        """The exposure and the events that a teacher expects in each interval."""
        hazards = self._hazards(torch.tensor(outputs))
        alive = (hazards - hazards.cumsum(1)).exp()
        return torch.cat([alive, alive * hazards], 1).numpy()

    def confidence(self, outputs: Tensor, temperature: float) -> Tensor:
        """That of a classifier of whether the event comes by the first of `times`."""
        risk = 1 - (-self._cumulative(outputs)[:, 0]).exp()
        return (risk.logit(1e-6).abs() / temperature).sigmoid()

    def _hazards(self, outputs: Tensor) -> Tensor:
        grid = self._grid_like(outputs)
        return nn.functional.softplus(outputs @ grid.basis + grid.offsets)

    def _cumulative(self, outputs: Tensor) -> Tensor:
        exposure = self._grid_like(outputs).exposure(outputs.new_tensor(self.times))
        return self._hazards(outputs) @ exposure.T

    def _risks(self, outputs: Tensor) -> dict[str, Tensor]:
        risks = 1 - (-self._cumulative(outputs)).exp()
        return {f"risk_by_{time:.10g}": risks[:, n] for n, time in enumerate(self.times)}

    def _grid_like(self, outputs: Tensor) -> _Grid:
        """It stays on the device, since a captured step cannot copy it again."""
        if (kind := (outputs.device, outputs.dtype)) not in self._placed:
            self._placed[kind] = _Grid(*(torch.tensor(a).to(*kind) for a in self._grid()))
        return self._placed[kind]

    @functools.cached_property
    def _placed(self) -> dict[tuple[torch.device, torch.dtype], _Grid]:
        return {}

    def _grid(self) -> tuple[np.ndarray, ...]:
        """Early intervals are the shortest. Outputs of 0 give the overall rate of events.

        Stored models depend on it. It needs only the pooled means and one deviation.
        """
        event, duration = self.targets
        if not duration.mean > 0:
            raise BadInputError(
                f"task.target=survival needs the scale of '{duration.title or duration.name}', "
                "which is 0 or which privacy withholds; give its range in task.schema"
            )
        span = duration.bounds[1] if duration.bounds else duration.mean + 3 * duration.sd
        roots = np.linspace(0, 1, INTERVALS + 1)
        edges = span * roots**2
        basis = np.polynomial.legendre.legvander(roots[:-1] + roots[1:] - 1, DEGREE).T
        expected = np.diff(edges) * max(event.mean, 1e-6) / duration.mean
        offsets = expected + np.log(-np.expm1(-expected))  # softplus, inverted
        return edges[:-1], np.diff(edges), np.append(edges[1:-1], np.inf), basis, offsets
