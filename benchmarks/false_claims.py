"""How often `undrift choose` claims a difference that is not there, and finds one that is.

    python benchmarks/false_claims.py [--studies 200] [--only WORD]

Each study draws new patients for four hospitals, and puts them through the command's own rules
and intervals. Only the training is replaced, by ridge classifiers that take microseconds. They are
tuned until their settings are settled, and tested on overlapping folds, as the real runs are.

Every method reads the shared features and one of its own. Those are all equally telling, so that
no method is truly better, unless the first candidate's is made stronger.
"""

import argparse
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from task.cells import aligned
from task.data.blocks import BLOCKS, blocks_of
from task.data.splitting import FOLDS
from undrift.statistics.jackknife import Pair, Scale, Scored
from undrift.studies.choose.sequential import ALONE, BASELINE, Outcome, SequentialComparison
from undrift.studies.choose.tuning import is_settled, usual

CANDIDATES = ("first", BASELINE, "third", "fourth")
REFERENCES = (ALONE, "pooled", "pooled_trees")
METHODS = (*CANDIDATES, *REFERENCES)
ROWS, SICK = (303, 294, 123, 200), (0.46, 0.36, 0.935, 0.745)
"""As in the heart data, where the third hospital has eight healthy patients."""
SHARED = np.array([0.9, 0.7, 0.5, 0.3, 0, 0, 0, 0])
"""How far apart the classes lie in each shared feature."""
PENALTIES = (1.0, 30.0, 1000.0)


@dataclass(frozen=True)
class World:
    name: str
    metric: str = "auroc"
    size: float = 1.0
    own: float = 0.5
    """How far apart the classes lie in each method's own feature."""
    lead: float = 0.0
    """How much further in the first candidate's."""
    noise: float = 0.02
    """Of each weight from run to run."""
    idle: int = 0
    """Features of each method's own that tell nothing, and that it overfits."""
    has_test_file: bool = False
    budget: int = 40
    """In splits."""


NULLS = [
    World("AUROC"),
    World("accuracy", "accuracy"),
    World("methods that are nearly the same", own=0.0, noise=0.002),
    World("methods that differ on many rows", own=1.0, noise=0.0),
    World("noisy training", noise=0.15),
    World("a quarter of the rows", "accuracy", size=0.25),
    World("methods that overfit", "accuracy", size=0.25, noise=0.0, idle=30),
    World("a test file", has_test_file=True),
    World("a budget of 3 splits", budget=3),
    World("a large test file, noisy training", "accuracy", 10, noise=0.3, has_test_file=True),
    World("the same, in 5 splits", "accuracy", 10, noise=0.3, has_test_file=True, budget=5),
]
REAL = [
    World(name, metric, size, lead=lead)
    for name, metric, size, leads in (
        ("AUROC", "auroc", 1, (0.6, 1.0, 1.4)),
        ("accuracy", "accuracy", 1, (0.6, 1.0, 1.4)),
        ("accuracy, ten times the rows", "accuracy", 10, (0.3, 0.5)),
        ("accuracy, just over the margin", "accuracy", 10, (0.18,)),
    )
    for lead in leads
]


class Study:
    def __init__(self, world: World, seed: int) -> None:
        self.world, self.random = world, np.random.default_rng(seed)
        self.sites = np.arange(len(ROWS)).repeat([round(rows * world.size) for rows in ROWS])
        self.is_sick = self.random.random(len(self.sites)) < np.array(SICK)[self.sites]
        own = world.own + world.lead * (np.arange(len(METHODS)) == 0)
        self.gaps = np.concatenate([SHARED, own, np.zeros(world.idle * len(METHODS))])
        noise = self.random.normal(size=(len(self.sites), len(self.gaps)))
        self.inputs = noise + np.outer(self.is_sick - 0.5, self.gaps)
        self.true_scores: dict[str, list[float]] = {name: [] for name in METHODS}
        self._picks: dict[str, list[dict[str, int]]] = {name: [] for name in METHODS}
        self._splits: list[tuple[np.ndarray, ...]] = []

    def outcome(self, name: str, split: int) -> Outcome:
        while len(self._splits) <= split:
            self._divide(len(self._splits))
        self.train, self.validation, self.test, self.blocks = self._splits[split]
        columns = [
            *range(len(SHARED)),
            *range(len(SHARED) + METHODS.index(name), len(self.gaps), len(METHODS)),
        ]
        inputs, targets = self.inputs[:, columns], 2.0 * self.is_sick - 1
        train = inputs[self.train]
        gram, moment = train.T @ train, train.T @ targets[self.train]
        trials = np.array(
            [np.linalg.solve(gram + each * np.eye(len(gram)), moment) for each in PENALTIES]
        )
        trials /= np.linalg.norm(trials, axis=1, keepdims=True)
        trials += self.random.normal(0, self.world.noise, trials.shape)
        hits = (inputs[self.validation] @ trials.T > 0) == self.is_sick[self.validation, None]
        picks, rows = self._picks[name], np.inf if self.world.has_test_file else len(hits)
        is_done = is_settled([each["trial"] for each in picks], rows)
        picks += [] if is_done else [{"trial": hits.mean(0).argmax()}]
        weights = trials[(usual(picks) if is_done else picks[-1])["trial"]]
        distance = weights @ self.gaps[columns] / np.linalg.norm(weights)
        is_auroc = self.world.metric == "auroc"
        self.true_scores[name].append(special.ndtr(distance / (2**0.5 if is_auroc else 2)))
        return Outcome(self._scored(inputs[self.test] @ weights))

    def _divide(self, split: int) -> None:
        count, is_fixed = len(self.sites), self.world.has_test_file
        if split == 0 or not (is_fixed or split % FOLDS):
            line = np.lexsort((self.random.random(count), self.is_sick, self.sites))
            self.folds = line.argsort() % FOLDS
        test = self.folds == (0 if is_fixed else split % FOLDS)
        validation = ~test & (self.random.random(count) < 0.1)
        rows = np.arange(test.sum())
        blocks = blocks_of(self.sites[test], rows, self.random.random(len(rows)))
        self._splits.append((~test & ~validation, validation, test, blocks))

    def _scored(self, outputs: np.ndarray) -> Scored:
        sites, is_sick, found = self.sites[self.test], self.is_sick[self.test], []
        for site in range(len(ROWS)):
            output, sick = outputs[sites == site], is_sick[sites == site]
            # The last row of this keeps every block.
            kept = 1.0 * (self.blocks[sites == site] != np.arange(BLOCKS + 1)[:, None])
            if self.world.metric == "auroc":
                ordered = output[sick, None] > output[~sick]
                right = (kept[:, sick] @ ordered * kept[:, ~sick]).sum(1)
                total = kept[:, sick].sum(1) * kept[:, ~sick].sum(1)
            else:
                right, total = kept @ ((output > 0) == sick), kept.sum(1)
            with np.errstate(invalid="ignore"):
                found.append(right / total)
        return Scored(np.array(found)[:, -1], np.array(found)[:, :-1], np.bincount(sites))


def simulate(world: World, seed: int) -> dict[str, float]:
    study, scale = Study(world, seed), Scale(False, True, not world.has_test_file)
    race = SequentialComparison(CANDIDATES, REFERENCES, scale)
    while job := next((each for each in race.wanted() if each[1] < world.budget), None):
        race.add(*job, study.outcome(*job))
    end = race.finish()
    alone = Pair(end.scored[end.winner], end.scored[ALONE], scale)
    sites = [alone.at(site, end.error_rate / len(alone.sites)) for site in alone.sites]
    of_method = any(gain.low > 0 or gain.high < 0 for gain in end.gains.values())
    of_site = any(gain.low > 0 or gain.high < 0 for gain in sites)
    # What one would do by hand: a paired t-test of the best against FedAvg, after every five.
    best, plain = (
        np.array([np.nanmean(each.scores) for each in end.scored[name]])
        for name in (end.leader, BASELINE)
    )
    count = min(len(best), len(plain))
    looks = range(min(FOLDS, count), count + 1, FOLDS) if end.leader != BASELINE else ()
    truth = {name: float(np.mean(scores)) for name, scores in study.true_scores.items()}
    return {
        "method": of_method,
        "site": of_site,
        "any": of_method or of_site,
        "naive": any(stats.ttest_rel(best[:n], plain[:n]).pvalue < 0.05 for n in looks),
        "gap": truth["first"] - truth[BASELINE],
        "picked": end.winner == "first",
        "shown": end.winner == "first" and end.gains[BASELINE].verdict(end.margin) == "better",
        "decided": not end.unsettled,
        "wrong": not end.unsettled and truth["first"] - truth[end.winner] > end.margin,
    }


def table(worlds: list[World], studies: int, columns: dict[str, str]) -> str:
    rows = [["", *columns.values()]]
    for number, world in enumerate(worlds):
        totals: Counter[str] = Counter()
        for seed in range(number * studies, (number + 1) * studies):
            totals.update(simulate(world, seed))
        rows.append([world.name, *(f"{100 * totals[key] / studies:.1f}" for key in columns)])
    return aligned(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=200, help="for each row")
    parser.add_argument("--only", default="", help="the rows whose name has this word")
    arguments = parser.parse_args()
    nulls, real = ([w for w in worlds if arguments.only in w.name] for worlds in (NULLS, REAL))
    claims = {"method": "about a method", "site": "about a site", "any": "any", "naive": "t-test"}
    print("No true difference: the percentage of studies with a false claim")
    print(table(nulls, arguments.studies, claims), flush=True)
    found = {"gap": "true gain", "picked": "chosen", "shown": "shown better", "decided": "decided"}
    found["wrong"] = "decided for another"
    print("\nOne candidate is better: its gain in points, and the percentage of studies")
    print(table(real, arguments.studies, found))
