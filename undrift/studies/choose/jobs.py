"""One job: tune a method on one split's validation rows, and test its best trial there."""

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from task.objectives.base import Objective
from task.objectives.class_weights import weights_of
from task.objectives.lookup import objective_for, objective_kind
from task.objectives.scoring import is_error
from undrift.engines.running import PRUNED, run
from undrift.statistics.jackknife import FOLDS
from undrift.studies.backend import CutOffError, Sites
from undrift.studies.choose.data_facts import told_label_counts
from undrift.studies.choose.held_out import HeldOut, Outputs
from undrift.studies.choose.references import CONSTANT, TREES
from undrift.studies.choose.sequential import Outcome
from undrift.studies.choose.site_answers import Tested
from undrift.studies.choose.site_scores import SiteScores

if TYPE_CHECKING:  # Flower's server is slow to import
    from undrift.studies.deployed_backend import DeployedBackend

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
    federation: "DeployedBackend | None" = None

    def on_split(self, config: Config) -> Config:
        """Every split trains with a seed of its own, and each five test every row once."""
        repeat, fold = divmod(self.split, FOLDS) if self.is_cross_validated else (self.split, 0)
        seeds = {"seed": config.seed + self.split, "split_seed": config.data.seed + repeat}
        return config.model_copy(update=seeds | {"fold": fold})


class _Best:
    """The best trial so far on validation. Only such a trial is tested."""

    def __init__(self, job: Job) -> None:
        self.failures: list[str] = []
        self._job, self._merit, self._facts = job, (-math.inf, -math.inf), dict[str, Any]()
        self._tested: Tested | None = None

    def offer(
        self, merit: tuple[float, float], test: Callable[[bool], Tested], facts: dict[str, Any]
    ) -> None:
        """`test` takes whether tallies are wanted. `facts` may be completed later."""
        if not self._tested or merit > self._merit:
            has_tallies = self._job.split < (FOLDS if self._job.is_cross_validated else 1)
            self._tested, self._merit, self._facts = test(has_tallies), merit, facts

    def offer_outputs(self, held_out: HeldOut, outputs: Outputs, facts: dict[str, Any]) -> None:
        self.offer(
            held_out.merit(outputs),
            lambda tallies: held_out.tested(outputs("test"), tallies),
            facts,
        )

    def outcome(self) -> Outcome:
        job = self._job
        if not self._tested:
            return Outcome(None, {"failure": self.failures[0]})
        each, compared, tallies = self._tested
        if job.split == 0 and np.isnan(each.scores).all():
            metric = job.problem.metric or objective_kind(job.problem.task).headline
            return Outcome(None, {"failure": f"no site's test rows give a score for {metric}"})
        details = {f"tally.{key}": sums for key, sums in tallies.items()}
        if job.split == 0 and each is not compared:
            details |= {f"client.{key}": array for key, array in each._asdict().items()}
        return Outcome(compared, self._facts, details)


def work(job: Job) -> Outcome:
    with loading_once(), disposable(), muted("undrift"):
        {TREES: _trees, CONSTANT: _constant}.get(job.name, _runs)(job, best := _Best(job))
        return best.outcome()


def _runs(job: Job, best: _Best) -> None:
    held_out, pruner = None, _Pruner(job.problem)
    for number, given in job.trials.items():
        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            config = _as_trial(job.on_split(given), folder, job.split == 0, bool(job.federation))
            facts: dict[str, Any] = {"trial": number}
            try:
                if job.federation:
                    ask = functools.partial(_ask, best, facts)
                    summary = job.federation.examined(config, pruner.for_run(config), ask)
                else:
                    summary = run(config, pruner.for_run(config))
            except CutOffError:
                raise
            except Exception as error:  # a user's strategy may raise anything at odd settings
                best.failures.append(str(error) if isinstance(error, UndriftError) else repr(error))
                continue
            if summary["reason"] == PRUNED:
                continue
            pruner.completed()
            stored = RunFolder(folder)
            records = stored.metrics() if job.split == 0 and config.clients != 1 else ()
            curve = [[r["round"], r[pruner.key]] for r in records if pruner.key in r]
            final = [summary["rounds"], summary.get(pruner.key)]  # as after a refit
            if records and final[1] is not None and final not in curve:
                curve.append(final)
            facts |= {
                "is_personal": summary["has_own_models"],
                "bytes": summary["bytes_up"] + summary["bytes_down"],
                "seconds": summary["seconds"],
                "epsilon": summary.get("epsilon"),
                "curve": curve,
            }
            if not job.federation:
                signature = stored.read().participants.signature
                held_out = held_out or HeldOut(job.on_split(job.problem), signature)
                scorer = held_out.under(signature.class_weights)
                best.offer_outputs(scorer, scorer.outputs_of(Path(folder)), facts)


def _ask(best: _Best, facts: dict[str, Any], sites: Sites, last_round: int) -> None:
    scores = SiteScores(sites, _objective(sites), last_round if sites.has_own_models else None)
    best.offer(scores.merit(), scores.tested, facts)


def _objective(sites: Sites) -> Objective:
    return objective_for(sites.config.task, sites.signature, sites.config.metric)


def _as_trial(config: Config, folder: str, has_curve: bool, is_deployed: bool) -> Config:
    """These change the rounding at most. Scoring every round would take half of a small run."""
    cohort = (config.clients or DEFAULT_CLIENTS) * config.fraction
    is_batched = config.model.name in ("linear", "mlp") and cohort >= FEWEST_TO_BATCH
    is_batched &= not (is_deployed or config.site_files)  # which must give the same bits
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


def _trees(job: Job, best: _Best) -> None:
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
                best.failures.append(str(error))
                continue
            best.offer_outputs(
                held_out, lambda s, fitted=fitted: fitted(inputs[s]), {"trial": number}
            )  # type: ignore[misc]


def _flat(inputs: np.ndarray) -> np.ndarray:
    return inputs.reshape(len(inputs), -1)


def _constant(job: Job, best: _Best) -> None:
    config = job.on_split(job.problem)
    if job.federation:
        objective = _objective(sites := job.federation.prepare(config))
        same = objective.constant(sites.participants.class_counts())
        best.offer((0, 0), SiteScores(sites, objective, constant=same).tested, {"trial": 0})
        return
    held_out = HeldOut(config)
    objective, data = held_out.objective, held_out.data
    constant = objective.constant(told_label_counts(config, held_out))
    assert constant is not None

    def outputs(split: str) -> np.ndarray:
        return np.repeat(constant.astype(np.float32)[None], len(data.held_out[split]), 0)

    best.offer_outputs(held_out, outputs, {"trial": 0})
