"""Read a sweep's arguments: what is fixed, what is tuned, and what is compared."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.types import IntervalSweep
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from conf.compose import applicable, compose_jobs
from conf.errors import BadInputError
from conf.groups import CONF, shipped
from conf.overrides import Overrides, as_arguments, parse, read_override
from conf.schema import Config, Is
from conf.settings import has
from conf.validation import suggestion

Space = dict[str, BaseDistribution]


@dataclass(frozen=True)
class Study:
    """One strategy on one problem."""

    strategy: str
    problem: str
    fixed: Overrides
    space: Space
    config: Config

    @property
    def name(self) -> str:
        return f"{self.strategy} {self.problem}".strip()

    def drawn(self, params: Overrides) -> Overrides:
        """Round draws from an interval: four digits are as good, and can be typed."""
        is_real = {key for key, each in self.space.items() if isinstance(each, FloatDistribution)}
        return {key: float(f"{v:.4g}") if key in is_real else v for key, v in params.items()}

    def spread_over(self, count: int) -> list[Overrides]:
        """Return up to `count` draws: a small grid, the start of one list, or else Sobol points."""
        grid = [getattr(each, "choices", ()) for each in self.space.values()]
        if all(grid) and (len(grid) == 1 or math.prod(map(len, grid)) <= count):
            firsts = itertools.islice(itertools.product(*grid), count)
            return [dict(zip(self.space, values, strict=True)) for values in firsts]
        from scipy.stats import qmc  # slow to import

        # Its first point is a corner, and its second the centre.
        points = qmc.Sobol(len(self.space), scramble=False).random_base2(count.bit_length() + 3)
        draws = dict.fromkeys(tuple(map(_at, self.space.values(), point)) for point in points[1:])
        return [dict(zip(self.space, v, strict=True)) for v in list(draws)[:count]]

    def overrides(self, params: Overrides) -> Overrides:
        return applicable(self.fixed | self.drawn(params))


def with_preset(arguments: Sequence[str]) -> tuple[list[str], int | None]:
    """Replace `study=NAME` with that preset's arguments, and return its number of trials."""
    names = [a.removeprefix("study=") for a in arguments if a.startswith("study=")]
    if not names:
        return list(arguments), None
    if (name := names[-1]) not in shipped("study"):
        raise BadInputError(
            f"unknown study '{name}' (there are {', '.join(shipped('study'))})"
            + suggestion(name, shipped("study"))
        )
    preset = yaml.safe_load((CONF / "study" / f"{name}.yaml").read_bytes())
    return [
        *preset["arguments"],
        *(a for a in arguments if not a.startswith("study=")),
    ], preset.get("trials")


def read_studies(arguments: Sequence[str]) -> list[Study]:
    """Raise `BadInputError` if any value that a trial could draw is refused."""
    listed: dict[str, list[Any]] = {}
    space: Space = {}
    for argument in {argument.partition("=")[0]: argument for argument in arguments}.values():
        key = argument.partition("=")[0]
        if "interval(" in argument and (override := read_override(argument)).is_interval_sweep():
            if has(key, Is.PROBLEM) or key == "seed":
                raise BadInputError(
                    f"{key} changes the problem, so it is not tuned; list its values"
                )
            space[key] = _interval(key, override.value())
            continue
        jobs = parse([argument], multirun=True)
        [key] = jobs[0]
        values = [job[key] for job in jobs]
        if len(values) == 1 or key == "strategy" or has(key, Is.PROBLEM):
            listed[key] = values
        elif key in ("seed", "out", "resume", "experiment", "metric") or any(
            isinstance(v, list) for v in values
        ):
            raise BadInputError(f"a sweep cannot search over {key}; give it one value")
        else:
            space[key] = CategoricalDistribution(values)
    cases = [
        dict(zip(listed, values, strict=True)) for values in itertools.product(*listed.values())
    ]
    first = {key: _extremes(each)[0] for key, each in space.items()}
    probes = [first | {key: value} for key, each in space.items() for value in _extremes(each)]
    probes = probes or [{}]
    tried = [case | probe for case in _one_each(cases) for probe in probes]
    try:
        compose_jobs([*(case | first for case in cases), *tried])
    except BadInputError as error:
        if "valid integer" in str(error):
            error.add_note("for whole numbers, write int(interval(a,b))")
        raise

    studies = {}
    for case in cases:
        used = {key: value for probe in probes for key, value in applicable(case | probe).items()}
        fixed = {key: value for key, value in used.items() if key not in space and key != "out"}
        problem = {k: v for k, v in fixed.items() if len(listed.get(k, ())) > 1 and k != "strategy"}
        config = compose_jobs([applicable(case | first)])[0][1]
        own = {key: each for key, each in space.items() if key in used}
        study = Study(config.strategy["name"], " ".join(as_arguments(problem)), fixed, own, config)
        studies[study.name] = study
    return list(studies.values())


def _one_each(cases: Sequence[Overrides]) -> list[Overrides]:
    """A setting's range depends on the strategy, and not on the problem."""
    return list({case.get("strategy"): case for case in cases}.values())


def _interval(key: str, sweep: Any) -> BaseDistribution:
    assert isinstance(sweep, IntervalSweep)
    kind: Any = IntDistribution if isinstance(sweep.start, int) else FloatDistribution
    try:
        return kind(sweep.start, sweep.end, log="log" in sweep.tags)
    except ValueError as error:
        raise BadInputError(f"{key}: {error}") from None


def _extremes(each: Any) -> Sequence[Any]:
    return each.choices if isinstance(each, CategoricalDistribution) else (each.low, each.high)


def _at(each: Any, share: float) -> Any:
    if isinstance(each, CategoricalDistribution):
        return each.choices[int(share * len(each.choices))]
    low, high = each.low, each.high
    value = float(low * (high / low) ** share if each.log else low + (high - low) * share)
    return round(value) if isinstance(each, IntDistribution) else value
