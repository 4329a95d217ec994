"""One job: tune a method on one split's validation rows, and test its best trial there."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from conf.errors import UndriftError
from conf.schema import Config, Wandb
from server_app.muting import muted
from server_app.startup.simulation import DEFAULT_CLIENTS
from server_app.storage.progress import Record
from server_app.storage.run_folder import RunFolder
from task.files import disposable
from task.loading.data import loading_once
from task.objectives.class_weights import weights_of
from task.objectives.lookup import objective_kind
from task.objectives.scoring import is_error
from undrift.engines.running import PRUNED, run
from undrift.statistics.jackknife import FOLDS
from undrift.studies.choose.held_out import HeldOut, Outputs
from undrift.studies.choose.references import CONSTANT, TREES
from undrift.studies.choose.sequential import Outcome

CURVE_POINTS, POINTS_TO_PRUNE = 10, 3
FEWEST_TO_BATCH = 8
CLEARLY_BEHIND = 0.02
"""A trial ends early if it trails an earlier one by this share of that one's score."""


@dataclass(frozen=True)
class Job:
    name: str
    split: int
    problem: Config
    trials: dict[int, Any]
    """By number: a run's config, or the settings of the trees."""
    is_cross_validated: bool
    scratch: Path

    def on_split(self, config: Config) -> Config:
        """Every split trains with a seed of its own, and each five test every row once."""
        repeat, fold = divmod(self.split, FOLDS) if self.is_cross_validated else (self.split, 0)
        seeds = {"seed": config.seed + self.split, "split_seed": config.data.seed + repeat}
        return config.model_copy(update=seeds | {"fold": fold})


class _Tried(NamedTuple):
    held_out: HeldOut
    outputs: Outputs
    facts: dict[str, Any]


def work(job: Job) -> Outcome:
    trials = {TREES: _trees, CONSTANT: _constant}.get(job.name, _runs)
    with loading_once(), disposable(), muted("undrift"):
        best: tuple[tuple[float, float], HeldOut, np.ndarray, dict[str, Any]] | None = None
        failures: list[str] = []
        for held_out, outputs, facts in trials(job, failures):
            merit = held_out.merit(outputs)
            if best is None or merit > best[0]:
                best = merit, held_out, outputs("test"), facts
        if best is None:
            return Outcome(None, {"failure": failures[0]})
        return _tested(job, *best[1:])


def _tested(job: Job, held_out: HeldOut, outputs: np.ndarray, facts: dict[str, Any]) -> Outcome:
    each, details = held_out.by_site(outputs), dict[str, np.ndarray]()
    if job.split == 0 and np.isnan(each.scores).all():
        why = f"no site's test rows give a score for {held_out.objective.metric}"
        return Outcome(None, {"failure": why})
    if job.split < (FOLDS if job.is_cross_validated else 1):
        details |= {f"tally.{key}": sums for key, sums in held_out.tallies(outputs).items()}
    if job.split == 0 and not held_out.names:
        details |= {f"client.{key}": array for key, array in each._asdict().items()}
    return Outcome(held_out.compared(each), facts, details)


def _runs(job: Job, failures: list[str]) -> Iterator[_Tried]:
    held_out, pruner = None, _Pruner(job.problem)
    for number, given in job.trials.items():
        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            config = _as_trial(job.on_split(given), folder, has_curve=job.split == 0)
            try:
                summary = run(config, pruner.for_run(config))
            except Exception as error:  # a user's strategy may raise anything at odd settings
                failures.append(str(error) if isinstance(error, UndriftError) else repr(error))
                continue
            if summary["reason"] == PRUNED:
                continue
            pruner.completed()
            stored = RunFolder(folder)
            signature = stored.read().participants.signature
            held_out = held_out or HeldOut(job.on_split(job.problem), signature)
            records = stored.metrics() if job.split == 0 and config.clients != 1 else ()
            curve = [[r["round"], r[pruner.key]] for r in records if pruner.key in r]
            final = [summary["rounds"], summary.get(pruner.key)]  # as after a refit
            if records and final[1] is not None and final not in curve:
                curve.append(final)
            facts = {
                "trial": number,
                "is_personal": summary["has_own_models"],
                "bytes": summary["bytes_up"] + summary["bytes_down"],
                "seconds": summary["seconds"],
                "epsilon": summary.get("epsilon"),
                "curve": curve,
            }
            scorer = held_out.under(signature.class_weights)
            yield _Tried(scorer, scorer.outputs_of(Path(folder)), facts)


def _as_trial(config: Config, folder: str, has_curve: bool) -> Config:
    """These change the rounding at most. Scoring every round would take half of a small run."""
    cohort = (config.clients or DEFAULT_CLIENTS) * config.fraction
    is_batched = config.model.name in ("linear", "mlp") and cohort >= FEWEST_TO_BATCH
    engine = "batched" if is_batched or config.engine == "batched" else "local"
    changes = {"out": folder, "engine": engine, "workers": 1, "wandb": Wandb()}
    if not config.early_stopping.patience:
        every = _step(config) * (1 if has_curve else POINTS_TO_PRUNE)
        personal = config.personal.model_copy(update={"every": every})
        changes |= {"eval_every": every, "personal": personal}
    return config.model_copy(update=changes)


def _step(config: Config) -> int:
    return max(1, config.rounds // CURVE_POINTS)


@dataclass
class _Pruner:
    """Ends a trial that is clearly behind a complete one, at about a third or two of its rounds."""

    problem: Config
    _best: dict[int, float] = field(default_factory=dict)
    _latest: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kind = objective_kind(self.problem.task)
        metric = self.problem.metric or kind.headline
        self.key, self._sign = f"val_personal_{metric}", -1 if is_error(kind, metric) else 1

    def for_run(self, config: Config) -> Any:
        self._latest, every = {}, _step(config) * POINTS_TO_PRUNE

        def reason_to_stop(record: Record) -> str | None:
            now = record["round"]
            if self.key not in record or now % every or now + every > config.rounds:
                return None
            self._latest[now] = score = self._sign * record[self.key]
            best = self._best.get(now, score)
            return PRUNED if best - score > CLEARLY_BEHIND * abs(best) else None

        return reason_to_stop

    def completed(self) -> None:
        self._best |= {now: max(s, self._best.get(now, s)) for now, s in self._latest.items()}


def _trees(job: Job, failures: list[str]) -> Iterator[_Tried]:
    import sklearn.ensemble  # noqa: F401  # its threads can be limited only once it is loaded

    held_out = HeldOut(config := job.on_split(job.problem))
    data, objective = held_out.data, held_out.objective
    if config.local.class_weights != "none":
        objective.balance(counts := objective.label_counts(data.train.labels).tolist())
        held_out = held_out.under(weights_of(objective, counts))
    splits = {"train": data.train, **data.held_out}
    inputs = {name: _flat(rows.take().inputs) for name, rows in splits.items()}
    with threadpool_limits(config.threads):
        for number, settings in job.trials.items():
            given = {"early_stopping": False, "random_state": config.seed % 2**32} | settings
            try:
                fitted = objective.trees(inputs["train"], data.train.labels, **given)
            except (TypeError, ValueError) as error:
                failures.append(str(error))
                continue
            yield _Tried(held_out, lambda s, fitted=fitted: fitted(inputs[s]), {"trial": number})  # type: ignore[misc]


def _flat(inputs: np.ndarray) -> np.ndarray:
    return inputs.reshape(len(inputs), -1)


def _constant(job: Job, failures: list[str]) -> Iterator[_Tried]:
    held_out = HeldOut(job.on_split(job.problem))
    data, same = held_out.data, constant_outputs(held_out)
    assert same is not None

    def outputs(split: str) -> np.ndarray:
        return np.repeat(same.astype(np.float32)[None], len(data.held_out[split]), 0)

    yield _Tried(held_out, outputs, {"trial": 0})


def constant_outputs(held_out: HeldOut) -> np.ndarray | None:
    objective = held_out.objective
    return objective.constant(objective.label_counts(held_out.data.train.labels).tolist())
