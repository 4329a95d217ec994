"""The sites' assessments with their summary, and the contents of validation.json."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from conf import formats
from conf.errors import BadInputError
from conf.schema import UsersData
from conf.validation import listed
from task.files import as_json
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.survival import Survival
from task.validation.assessment import Assessment, scales_of
from task.validation.calibration import CURVE, event_of, kind_of
from task.validation.scales import Estimate, Scale
from undrift.statistics.meta_analysis import RandomEffects, random_effects

Document = dict[str, Any]
_ENDS = ("", "_low", "_high", "_new_low", "_new_high")


@dataclass(frozen=True)
class Results:
    objective: Objective
    sites: Mapping[str, Assessment]
    pooled: Mapping[str, RandomEffects | None]
    """By score, on its scale."""
    rows: int
    notes: Sequence[str]

    @classmethod
    def of(cls, objective: Objective, sites: Mapping[str, Assessment]) -> Self:
        pooled, notes = {}, []
        for name in scales_of(objective):
            each = [site.estimates.get(name, Estimate()) for site in sites.values()]
            pooled[name] = random_effects([e.centre for e in each], [e.variance**0.5 for e in each])
        if thin := [name for name, site in sites.items() if site.is_partial]:
            notes.append(
                f"Some scores are withheld at {listed(thin)}, where too few people have one of "
                "the outcomes (policy.min_rows). The summary of those scores is of the other sites."
            )
        return cls(objective, sites, pooled, sum(site.rows for site in sites.values()), notes)

    def document(self, notes: Sequence[str], **facts: Any) -> Document:
        """A score that is undefined, or withheld, is null."""
        if not self.rows:
            raise BadInputError("no site has enough rows to score (policy.min_rows)")
        scales = scales_of(self.objective)
        overall: Document = {"rows": self.rows}
        for name, scale in scales.items():
            overall |= dict(
                zip((name + end for end in _ENDS), self._overall(name, scale), strict=True)
            )
        return as_json(
            {
                "format_version": formats.VALIDATION,
                **facts,
                "metric": self.objective.metric,
                "scores": {name: scale.value for name, scale in scales.items()},
                "outcome": _outcome(self.objective),
                "sites": {name: _site(site, scales) for name, site in self.sites.items()},
                "overall": overall,
                "notes": [*notes, *self.notes],
            }
        )

    def _overall(self, name: str, scale: Scale) -> list[float]:
        own = [site.estimates.get(name, Estimate()) for site in self.sites.values()]
        if not (pooled := self.pooled[name]):
            return [*(own[0] if len(own) == 1 else Estimate())[:3], math.nan, math.nan]
        ends = [*map(scale.back, (pooled.low, pooled.high, pooled.new_low, pooled.new_high))]
        for limit in (0, 1) if scale is Scale.LOG_ODDS else ():
            # A site at the limit cannot tell how near to it its truth lies.
            if 2 * sum(each.value == limit for each in own) >= pooled.count:
                ends[limit] = ends[2 + limit] = limit
        return [scale.back(pooled.mean), *ends]


def _site(site: Assessment, scales: Mapping[str, Scale]) -> Document:
    found: Document = {"rows": site.rows}
    for name in scales:
        estimate = site.estimates.get(name, Estimate())
        found |= {name + end: value for end, value in zip(_ENDS[:3], estimate, strict=False)}
    if len(site.curve):
        curve = dict(zip(CURVE, site.curve.T, strict=True))
        found["calibration"] = curve | {"rows": curve["rows"].round().astype(int)}
    return found


def _outcome(objective: Objective) -> str | None:
    """Say what is observed and expected."""
    if not kind_of(objective):
        return None
    if isinstance(objective, Classes):
        event = objective.classes[event_of(objective)]
        if isinstance(task := objective.task, UsersData) and len(task.labels) == 1:
            return f"the risk of {task.labels[0]}={event}"
        return f"the risk of {event!r}"
    *_, title = (target.title or target.name for target in objective.targets)
    if isinstance(objective, Survival):
        return f"the risk of the event by {title}={objective.times[0]:g}"
    return f"the mean of {title}"
