"""Every strategy on four problems, with equal tuning. It prints the tables of the results page.

    python benchmarks/study.py --fashion FOLDER --heart FOLDER [PART...]

Each method tries three learning rates on seed 0. The best on validation is then run on the other
seeds. A run that is already in `--out` is not run again, so the study can be stopped and continued.
"""

import argparse
import hashlib
import logging
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

import undrift

FASHION = "task=fashion_mnist task.path={fashion} model=mlp local.steps=30 local.batch_size=32"
HEART = (
    "task=table task.sites={heart} task.label=num task.positive=[1,2,3,4] metric=auroc "
    "task.columns=[age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num] "
    "task.categories=[cp,restecg,slope,thal] task.accept=chol"
)
ROUNDS = "rounds=15 eval_every=15 personal.every=15 personal.epochs=1 personal.checked=false"
RATES = ("local.lr=0.03", "local.lr=0.1", "local.lr=0.3")


@dataclass(frozen=True)
class Problem:
    settings: str
    seeds: int
    metric: str = "accuracy"
    rates: Sequence[str] = RATES


PROBLEMS = {
    "digits": Problem("model=mlp partition.alpha=0.1 local.epochs=2", 5),
    "fashion": Problem(f"{FASHION} partition.alpha=0.1", 3),
    "two_labels": Problem(f"{FASHION} partition=classes", 3),
    "heart": Problem(HEART, 5, "auroc", ("local.lr=0.01", "local.lr=0.03", "local.lr=0.1")),
}
GLOBAL = (
    *("fedavg", "fedprox", "scaffold", "scaffold strategy.damping=0.5", "scaffold_prox", "fednova"),
    *("ssf", "fedsub", "fedpa", "fedbe", "fedlc strategy.absent=1e-8", "fedntd", "moon"),
    *("feddecorr", "feddyn", "fedsam", "fedacg", "qffl", "fedbuff", "newton"),
)
PERSONAL = (
    *("fedavg", "fedavg personal.finetune=true", "fedavg personal.finetune=true refit=ridge"),
    *("local", "fedper", "fedrep", "fedbabu", "fedbn", "fedrod", "ditto", "pfedme", "fedamp"),
    *("ifca", "fedclust", "fedprism", "fedhb_niw", "fedhb_mixture"),
)
NEEDS = {
    "fedbe": "strategy.epochs=1",
    "fedbn": "model=custom model._target_=study.Normed",
    "fedbuff": "rounds=50 eval_every=50 personal.every=50",  # as many updates as the others
    "fedpa": "strategy.warmup=5",
    "newton": "model=linear",
    "scaffold": "strategy.safeguard=false",
    "scaffold_prox": "strategy.safeguard=false",
}
PENALTIES = ("strategy.penalty=0.1", "strategy.penalty=1", "strategy.penalty=10")

Scores = Mapping[str, Any]


class Normed(nn.Sequential):
    """The MLP with BatchNorm, without which FedBN would be FedAvg."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        hidden = nn.Linear(in_features, 64), nn.BatchNorm1d(64), nn.ReLU()
        super().__init__(nn.Flatten(), *hidden, nn.Linear(64, num_classes))


class Study:
    def __init__(self, out: Path, folders: Mapping[str, Path]) -> None:
        self._out, self._folders = out, folders

    def run(self, settings: str) -> undrift.Run:
        folder = self._out / hashlib.sha256(settings.encode()).hexdigest()[:12]
        if not (folder / "summary.json").exists() or _status(folder) == "interrupted":
            words = [word.format(**self._folders) for word in settings.split()]
            try:
                if (folder / "config.yaml").exists():
                    undrift.run(resume=folder)
                else:
                    undrift.run(*words, out=folder)
            except undrift.RunFailedError:
                pass  # it diverged, which the table shows
        return undrift.load_run(folder)

    def tuned(
        self,
        trials: Iterable[str],
        seeds: int,
        key: str,
        read: Callable[[undrift.Run], Scores] = lambda run: run.summary,
    ) -> tuple[str, list[Scores]]:
        """Return the trial with the best `key` on seed 0, and its scores on every seed."""

        def scores(trial: str, seed: int) -> Scores:
            run = self.run(f"{trial} seed={seed}")
            return read(run) if run.summary["status"] == "completed" else {}

        best = max(trials, key=lambda trial: scores(trial, 0).get(key, -1))
        return best, [scores(best, seed) for seed in range(seeds)]


def _status(folder: Path) -> str:
    return undrift.load_run(folder).summary["status"]


def trials_of(problem: Problem, method: str) -> list[str]:
    name = method.split()[0]
    settings = f"{problem.settings} {ROUNDS} strategy={method} {NEEDS.get(name, '')}"
    if name == "fedsub" and "local.steps" not in settings:  # it needs equal steps
        settings = settings.replace("local.epochs=2", "") + " local.steps=16"
    return [f"{settings} {trial}" for trial in (PENALTIES if name == "newton" else problem.rates)]


def cell(best: str, seeds: Sequence[Scores], key: str) -> str:
    values = [100 * scores[key] for scores in seeds if key in scores]
    if len(values) < len(seeds):
        return f"{len(seeds) - len(values)} of {len(seeds)} diverged"
    mean, spread = statistics.mean(values), statistics.stdev(values)
    logging.getLogger("study").info("%s %s %s", key, best, [round(value, 1) for value in values])
    return f"{mean:.1f} ± {spread:.1f}"


def global_cells(study: Study, problem: Problem, method: str) -> list[str]:
    """One run gives both: its last round is the model as trained, and its summary the refitted."""
    key, trials = f"test_{problem.metric}", trials_of(problem, method)
    by = f"val_{problem.metric}"
    if method == "newton":
        is_narrow = "fashion" not in problem.settings
        return [cell(*study.tuned(trials, problem.seeds, by), key) if is_narrow else "", ""]
    if method == "fedbe" and "task.sites" in problem.settings:  # its server would need rows
        return ["", ""]
    trials = [f"{trial} refit=ridge" for trial in trials]
    return [
        cell(*study.tuned(trials, problem.seeds, by, read), key)
        for read in (lambda run: run.metrics[-1], lambda run: run.summary)
    ]


def personal_cells(study: Study, problem: Problem, method: str) -> list[str]:
    key = f"personal_{problem.metric}"
    return [cell(*study.tuned(trials_of(problem, method), problem.seeds, f"val_{key}"), key)]


def show(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def global_table(study: Study) -> None:
    header = [title for name in PROBLEMS for title in (name, "refitted")]
    rows = (
        [f"`{method}`", *(c for p in PROBLEMS.values() for c in global_cells(study, p, method))]
        for method in GLOBAL
    )
    show(["", *header], rows)


def personal_table(study: Study) -> None:
    rows = (
        [f"`{method}`", *(c for p in PROBLEMS.values() for c in personal_cells(study, p, method))]
        for method in PERSONAL
    )
    show(["", *PROBLEMS], rows)


PARTS = {"global": global_table, "personal": personal_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--fashion", type=Path, required=True, help="Fashion-MNIST's IDX files")
    parser.add_argument("--heart", type=Path, required=True, help="the four processed.*.data")
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    given = parser.parse_args()
    logging.basicConfig(level=logging.ERROR, format="%(message)s")
    logging.getLogger("study").setLevel(logging.INFO)
    study = Study(given.out, {"fashion": given.fashion, "heart": given.heart})
    for part in given.parts or PARTS:
        PARTS[part](study)


if __name__ == "__main__":
    main()
