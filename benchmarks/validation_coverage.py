"""How often the 95% intervals of `undrift validate` hold the truth.

    python benchmarks/validation_coverage.py [--studies 80] [--only WORD]

Each study draws new sites, which differ in their patients, their base rate and how much the
features tell. It leaves each out in turn, and puts its rows through the command's own scores,
intervals and meta-analysis. Only the training is replaced, by a fit on the others' pooled rows.

A site's truth is its model's score on many more of its patients. The summary speaks of the
model of all sites: a new site's truth is its score at one more, and the average's is its mean score
over a panel of sites.
"""

import argparse
import functools
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import special

from task.cells import aligned
from task.data.examples import Examples
from task.data.signature import Column
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.numbers import Numbers
from task.objectives.survival import Survival
from task.validation.assessment import Assessment, assess, scales_of, scores_on
from task.validation.scales import Scale
from undrift.studies.validate.results import Results

EFFECTS = np.array([0.9, -0.6, 0.4, 0.2, 0])
TRAITS = 2 + len(EFFECTS)
TRUTH_ROWS, PAIRS, PANEL_ROWS, MIN_ROWS = 20_000, 10, 5000, 5
PARTS = ("each site", "average", "a new site")


@dataclass(frozen=True)
class World:
    name: str
    target: str = "class"
    rows: tuple[int, ...] = (100, 150, 200, 300, 500, 800)
    base: float = -0.5
    spread: float = 1.0
    """Of the sites' true differences."""
    visits: int = 1
    """Rows of each patient, who has a risk of their own."""


WORLDS = [
    World("six sites"),
    World("sites that are nearly alike", spread=0.3),
    World("a rare event", base=-3.0),
    World("three small sites", rows=(60, 80, 120)),
    World("four visits a patient", rows=(200, 300, 400, 600), visits=4),
    World("survival", "survival"),
    World("a number with heavy tails", "number"),
]


class Site(NamedTuple):
    case_mix: np.ndarray
    base: float
    strength: float

    @classmethod
    def of(cls, world: World, draws: np.ndarray) -> "Site":
        base, strength, *case_mix = world.spread * draws
        return cls(0.2 * np.array(case_mix), world.base + 0.4 * base, np.exp(0.2 * strength))

    def patients(self, world: World, rows: int, random: np.random.Generator) -> Examples:
        people = np.arange(rows) // world.visits
        inputs = self.case_mix + random.normal(size=(rows, len(EFFECTS)))[people]
        linear = self.base + self.strength * inputs @ EFFECTS
        if world.visits > 1:
            linear += 1.5 * random.normal(size=rows)[people]
        if world.target == "class":
            labels = (random.random(rows) < special.expit(linear)).astype(np.int64)
        elif world.target == "number":
            labels = (linear + random.standard_t(6, rows))[:, None].astype(np.float32)
        else:
            times, ends = random.exponential(np.exp(-linear)), random.uniform(0, 4, rows)
            labels = np.column_stack([times < ends, np.minimum(times, ends)]).astype(np.float32)
        return Examples(
            np.column_stack([inputs, np.ones(rows)]), labels, groups=people, people=people
        )


def objective_of(world: World) -> Objective:
    timed = [Column(name="died", mean=1), Column(name="years", mean=1, sd=1)]
    objective = {
        "class": Classes(["well", "ill"], has_event=True),
        "number": Numbers(targets=[Column(name="y")]),
        "survival": Survival(targets=timed),
    }[world.target]
    objective.task = SimpleNamespace(risk_by=[1.0])
    return objective


def fitted(world: World, sites: list[Examples]) -> np.ndarray:
    """Return the weights of a linear model, by Newton's method."""
    inputs = np.concatenate([site.inputs for site in sites])
    labels, fit = np.concatenate([site.labels for site in sites]), np.zeros(inputs.shape[1])
    if world.target == "number":
        return np.linalg.lstsq(inputs, labels)[0]
    for _ in range(10):
        if world.target == "class":
            means = special.expit(inputs @ fit)
            errors, weights = labels - means, means * (1 - means)
        else:
            weights = labels[:, 1] * np.exp(inputs @ fit)
            errors = labels[:, 0] - weights
        fit += np.linalg.solve((inputs.T * weights) @ inputs, errors @ inputs).clip(-1, 1)
    return np.outer(fit, [0, 1] if world.target == "class" else [1, 0, 0, 0])


@functools.cache
def panel(world: World) -> list[Examples]:
    """Return the patients of sites that stand for all. They come in opposite pairs."""
    random = np.random.default_rng([1, 1])
    draws = np.linalg.qr(random.normal(size=(PAIRS, TRAITS)))[0] * PAIRS**0.5
    sites = [Site.of(world, each) for each in (*draws, *-draws)]
    return [site.patients(world, PANEL_ROWS, random) for site in sites]


class Study(NamedTuple):
    sites: dict[str, Assessment]
    truths: dict[str, dict[str, float]]
    on_average: dict[str, float]
    at_new_site: dict[str, float]


def study(world: World, seed: int) -> Study:
    random, objective = np.random.default_rng(seed), objective_of(world)
    new, *sites = (Site.of(world, own) for own in random.normal(size=(1 + len(world.rows), TRAITS)))
    data = [site.patients(world, n, random) for site, n in zip(sites, world.rows, strict=True)]

    def outputs(rows: Examples, weights: np.ndarray) -> np.ndarray:
        return (rows.inputs @ weights).astype(np.float32)

    def truth(site: Site, weights: np.ndarray) -> dict[str, float]:
        many = site.patients(world, TRUTH_ROWS, random)
        return scores_on(objective, many.labels, outputs(many, weights))

    found, truths = {}, {}
    for number, (site, own) in enumerate(zip(sites, data, strict=True)):
        weights = fitted(world, [other for other in data if other is not own])
        found[str(number)] = assess(objective, own, outputs(own, weights), MIN_ROWS)
        truths[str(number)] = truth(site, weights)
    weights = fitted(world, data)
    each = [scores_on(objective, rows.labels, outputs(rows, weights)) for rows in panel(world)]
    average = {n: mean_on(scale, [s[n] for s in each]) for n, scale in scales_of(objective).items()}
    return Study(found, truths, average, truth(new, weights))


def mean_on(scale: Scale, values: list[float]) -> float:
    if scale is Scale.LOG_ODDS:  # a share may be 0
        values = [*np.clip(values, 1 / PANEL_ROWS, 1 - 1 / PANEL_ROWS)]
    return scale.back(float(np.mean([scale.forward(value) for value in values])))


def held(world: World, studies: list[Study]) -> dict[str, dict[str, list[bool]]]:
    """Return, for each of `PARTS` and each score, whether each interval held the truth."""
    objective = objective_of(world)
    found: dict[str, dict[str, list[bool]]] = {part: defaultdict(list) for part in PARTS}
    for each in studies:
        document = Results.of(objective, each.sites).document([])
        cases = [(PARTS[0], own, "", each.truths[site]) for site, own in document["sites"].items()]
        cases.append((PARTS[1], document["overall"], "", each.on_average))
        cases.append((PARTS[2], document["overall"], "_new", each.at_new_site))
        for part, scores, kind, truths in cases:
            for name in document["scores"]:
                if (low := scores[f"{name}{kind}_low"]) is not None:
                    found[part][name].append(low <= truths[name] <= scores[f"{name}{kind}_high"])
    return found


def summary(by_score: dict[str, list[bool]]) -> str:
    worst = min(by_score, key=lambda name: np.mean(by_score[name]))
    whole = np.mean(np.concatenate([*by_score.values()]))
    return f"{whole:.1%} ({worst} {np.mean(by_score[worst]):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=80)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    rows = [["world", *(f"{part}: all scores (the worst)" for part in PARTS)]]
    for world in (world for world in WORLDS if arguments.only in world.name):
        found = held(world, [study(world, seed) for seed in range(arguments.studies)])
        rows.append([world.name, *(summary(found[part]) for part in PARTS)])
    print(aligned(rows))


if __name__ == "__main__":
    main()
