"""Train four papers' presets beside their baselines, and print ours beside the published figures.

    python benchmarks/papers.py --data FOLDER [TABLE...] [--small] [--trials 3] [--seeds 3]

FOLDER holds a folder for each data set: cifar10, cifar100 and fashion_mnist. papers.yaml lists the
tables. Every method gets the same number of trials on seed 0, and the one that does best on
validation rows runs on the other seeds. The same command goes on after an interruption.
"""

import argparse
import hashlib
import itertools
import math
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from conf.compose import compose
from conf.errors import DIVERGED, RunFailedError
from server_app.storage.run_folder import RunFolder
from undrift.engines.running import run_or_resume
from undrift.experiments.spreading import spread

RATES = (1, 3, 0.3, 10, 0.1)
"""Of the preset's learning rate, in the order that they are tried."""
FIRST_RATES = 2
"""Every method tries these first, or a baseline could lead by its rate alone."""


@dataclass(frozen=True)
class Method:
    settings: str
    published: float | None = None
    trials: list[str] = field(default_factory=list)
    """Tried at the better of the first rates, in place of further ones."""


@dataclass(frozen=True)
class Table:
    data: str
    settings: str
    small: str
    scores: list[str]
    """The first is the one that is tuned, and that the paper reports."""
    methods: dict[str, Method]


@dataclass(frozen=True)
class Job:
    settings: str
    data: Path
    runs: Path

    @property
    def out(self) -> Path:
        return self.runs / hashlib.sha256(self.settings.encode()).hexdigest()[:12]

    def summary(self) -> dict[str, Any] | None:
        """Return None until the run has completed or diverged."""
        summary = RunFolder(self.out).summary()
        if summary and DIVERGED in (summary["reason"] or ""):
            return {}
        return summary if summary and summary["status"] == "completed" else None


def train(job: Job) -> str:
    began = time.monotonic()
    try:
        run_or_resume(compose([*job.settings.split(), f"task.path={job.data}", f"out={job.out}"]))
    except RunFailedError as error:
        return str(error)
    return f"{time.monotonic() - began:.0f} s"


class Study:
    def __init__(self, name: str, table: Table, options: argparse.Namespace) -> None:
        wanted = {n: m for n, m in table.methods.items() if re.search(options.methods, n)}
        self.name, self._table, self._options = name, replace(table, methods=wanted), options
        sizes = [table.small] if options.small else []
        self._settings = " ".join([table.settings, *sizes, *options.set])
        self._rate = compose(self._settings.split()).local.lr

    def _trial(self, method: Method, number: int) -> str:
        rates = ["", *(f"local.lr={self._rate * factor:g}" for factor in RATES[1:])]
        if number < FIRST_RATES:
            return rates[number]
        rate = rates[self._best_trial(method, FIRST_RATES)]
        own = [f"{rate} {trial}".strip() for trial in method.trials]
        return [*own, *rates[FIRST_RATES:]][number - FIRST_RATES]

    def _job(self, method: Method, trial: int, seed: int) -> Job:
        settings = f"{self._settings} {method.settings} {self._trial(method, trial)} seed={seed}"
        data, runs = self._options.data / self._table.data, self._options.out / self.name
        return Job(" ".join(settings.split()), data.resolve(), runs.resolve())

    def trial_jobs(self, trial: int) -> list[Job]:
        return [self._job(method, trial, 0) for method in self._table.methods.values()]

    def seed_jobs(self, seed: int) -> list[Job]:
        done, methods = self._trials_done(), self._table.methods.values()
        return [self._job(method, self._best_trial(method, done), seed) for method in methods]

    def _trials_done(self) -> int:
        """Count the trials that all methods have had, so that an unfinished table is fair too."""
        trials = (self.trial_jobs(trial) for trial in range(self._options.trials))
        is_done = (all(job.summary() is not None for job in jobs) for jobs in trials)
        return sum(itertools.takewhile(bool, is_done))

    def _best_trial(self, method: Method, trials: int) -> int:
        key = f"val_{self._table.scores[0].removeprefix('test_')}"

        def validation(trial: int) -> float:
            return (self._job(method, trial, 0).summary() or {}).get(key) or -math.inf

        return max(range(trials), key=validation, default=0)

    def report(self) -> str:
        scores, done = self._table.scores, self._trials_done()
        lines = [f"\n{self.name}: {self._settings}; {done} trials each\n"]
        lines += [_row("Method", "Chosen", "Seeds", *scores, "Published")]
        lines += [_row(*["---"] * (len(scores) + 4))]
        for title, method in self._table.methods.items():
            trial = self._best_trial(method, done)
            jobs = (self._job(method, trial, seed) for seed in range(self._options.seeds))
            ended = [summary for job in jobs if (summary := job.summary()) is not None]
            cells = (_percent(ended, score) for score in scores)
            chosen = self._trial(method, trial)
            lines += [_row(title, chosen, len(ended), *cells, method.published or "")]
        return "\n".join(lines)


def _percent(summaries: list[dict[str, Any]], score: str) -> str:
    values = [100 * each[score] for each in summaries if each.get(score) is not None]
    words = [f"{statistics.fmean(values):.1f}"] if values else []
    if len(values) > 1:
        words.append(f"± {statistics.stdev(values):.1f}")
    if diverged := summaries.count({}):
        words.append(f"({diverged} diverged)")
    return " ".join(words)


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def read_tables() -> dict[str, Table]:
    described = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return {
        name: Table(**table | {"methods": {n: Method(**m) for n, m in table["methods"].items()}})
        for name, table in described.items()
    }


def stages(studies: list[Study], trials: int, seeds: int) -> Iterator[list[Job]]:
    """A stage's jobs are made only after the earlier ones, from whose results they follow."""
    for trial in range(trials):
        yield [job for study in studies for job in study.trial_jobs(trial)]
    yield [job for seed in range(1, seeds) for study in studies for job in study.seed_jobs(seed)]


def main() -> None:
    tables = read_tables()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[*tables], help=f"of {', '.join(tables)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    parser.add_argument("--small", action="store_true", help="the smaller size in papers.yaml")
    parser.add_argument("--methods", default="", help="a regular expression for their names")
    parser.add_argument("--trials", type=int, default=3, choices=range(1, len(RATES) + 1))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then stop, and report")
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as KEY=VALUE")
    options = parser.parse_args()
    if unknown := [name for name in options.tables if name not in tables]:
        parser.error(f"there is no table {unknown[0]}; choose from {', '.join(tables)}")

    studies = [Study(name, tables[name], options) for name in options.tables]
    deadline = time.monotonic() + 60 * options.minutes
    for jobs in stages(studies, options.trials, options.seeds):
        left = (job for job in dict.fromkeys(jobs) if job.summary() is None)
        for job, outcome in spread(train, left, options.jobs, lambda: time.monotonic() > deadline):
            print(f"{job.settings}: {outcome}", flush=True)
    for study in studies:
        print(study.report())


if __name__ == "__main__":
    main()
