"""One job: train a method on one split, tuning it unless that is settled, and test it there."""

import contextlib
import functools
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from threadpoolctl import threadpool_limits

from conf.errors import UndriftError
from conf.overrides import Overrides
from conf.schema import Config, Wandb
from server_app.muting import muted
from server_app.startup.simulation import DEFAULT_CLIENTS
from server_app.storage.progress import Record
from server_app.storage.run_folder import RunFolder
from task.data.splitting import FOLDS
from task.files import disposable
from task.loading.data import loading_once
from task.objectives.base import Objective
from task.objectives.class_weights import weights_of
from task.objectives.lookup import objective_for, objective_kind
from task.objectives.scoring import is_error
from undrift.engines.running import PRUNED, run
from undrift.studies.backend import CutOffError, Sites
from undrift.studies.choose.data_facts import told_label_counts
from undrift.studies.choose.held_out import HeldOut, Outputs
from undrift.studies.choose.references import TREES
from undrift.studies.choose.sequential import BASELINE, CONSTANT, Outcome
from undrift.studies.choose.site_answers import Tested
from undrift.studies.choose.site_scores import SiteScores
from undrift.studies.choose.tuning import CHECKS, PATIENCE, Curve, has_held, is_past_the_peak

if TYPE_CHECKING:  # Flower's server is slow to import
    from undrift.studies.deployed_backend import DeployedBackend

FEWEST_TO_BATCH, NEVER = 4, 10**6
STALLED = "stopped early: validation stalled"
_ADDED = ("rounds", "bytes_up", "bytes_down", "seconds")
_TRIAL = "trial.txt"
FAILED = (-math.inf, -math.inf)

Merit = tuple[float, float]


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
    tuned: Sequence[Overrides] = ()
    """By number, what each trial varies."""
    most_rounds: int | None = None
    """If set, the job finds how many rounds to train for."""
    deadline: float = math.inf
    """By `time.time()`. An outcome that it cut short has the fact `is_cut`."""
    is_needed: bool = False
    """Whether to finish one trial even after the deadline."""
    kept: Path | None = None
    """Where the model lies that several methods share on this split."""
    shared: dict[int, Config] | None = None
    """The trials that train that model, if this method only refits or fine-tunes it."""
    settled_score: float | None = None
    """If set, the first trial had this on validation, and the next runs only if it falls short."""

    def on_split(self, config: Config) -> Config:
        """Every split trains with a seed of its own, and each five test every row once."""
        repeat, fold = divmod(self.split, FOLDS) if self.is_cross_validated else (self.split, 0)
        seeds = {"seed": config.seed + self.split, "split_seed": config.data.seed + repeat}
        return config.model_copy(update=seeds | {"fold": fold})


class _Best:
    """The best trial so far on validation. Only such a trial is tested."""

    def __init__(self, job: Job) -> None:
        self.failures: list[str] = []
        self.facts: dict[str, Any] = {}
        self.offered = FAILED
        """The last trial's merit."""
        self.curve: Curve | None = None
        """The running trial's, if that judges it better than its last round does."""
        self.is_cut = self.takes_any = False
        self._job, self._merit = job, FAILED
        self._tested: Tested | None = None

    def offer(self, merit: Merit, test: Callable[[bool], Tested], facts: dict[str, Any]) -> None:
        """`test` takes whether tallies are wanted. `facts` may be completed later."""
        facts["score"] = merit[0]
        self.offered = merit = (
            (self.curve.level, merit[1]) if self.curve and self.curve.scores else merit
        )
        if not self._tested or self.takes_any or merit > self._merit:
            has_tallies = self._job.split < (FOLDS if self._job.is_cross_validated else 1)
            self._tested, self._merit, self.facts = test(has_tallies), merit, facts

    def offer_outputs(self, held_out: HeldOut, outputs: Outputs, facts: dict[str, Any]) -> None:
        self.offer(
            held_out.merit(outputs),
            lambda tallies: held_out.tested(outputs("test"), tallies),
            facts,
        )

    def is_late(self) -> bool:
        """The best trial so far may be the winner, and would be trained once more."""
        if self.facts or not self._job.is_needed:
            self.is_cut |= time.time() + self.facts.get("seconds", 0) > self._job.deadline
        return self.is_cut

    def outcome(self) -> Outcome:
        job, cut = self._job, {"is_cut": True} if self.is_cut else {}
        if not self._tested:
            return Outcome(None, cut or {"failure": self.failures[0]})
        each, compared, tallies = self._tested
        if job.split == 0 and np.isnan(each.scores).all():
            metric = job.problem.metric or objective_kind(job.problem.task).headline
            return Outcome(None, {"failure": f"no site's test rows give a score for {metric}"})
        details = {f"tally.{key}": sums for key, sums in tallies.items()}
        if job.split == 0 and each is not compared:
            details |= {f"client.{key}": array for key, array in each._asdict().items()}
        return Outcome(compared, self.facts | cut, details)


def work(job: Job) -> Outcome:
    with loading_once(), disposable(), muted("undrift"):
        {TREES: _trees, CONSTANT: _constant}.get(job.name, _runs)(job, best := _Best(job))
        return best.outcome()


def _runs(job: Job, best: _Best) -> None:
    if job.shared and job.kept:
        if not job.kept.exists():
            first = replace(job, trials=job.shared, shared=None)
            _runs(first, trained := _Best(first))
            if not job.kept.exists():
                best.failures, best.is_cut = trained.failures, trained.is_cut
                return
        number = int((job.kept / _TRIAL).read_text())
        _Runner(job, best).run(number, job.trials[number])
        return
    runner = _Runner(job, best)
    if job.settled_score is None:
        _tune(job, runner, best)
    else:
        for number, config in job.trials.items():
            runner.run(number, config)
            if best.facts and has_held(best.facts["score"], job.settled_score):
                break
    if job.kept and runner.copy and not best.is_cut:
        with contextlib.suppress(OSError):  # another job has just kept the same
            runner.copy.rename(job.kept)


def _tune(job: Job, runner: "_Runner", best: _Best) -> None:
    """Pick a trial in the usual rounds, and then find how long it is worth training."""
    merits = dict[int, Merit]()
    for number, config in job.trials.items():
        tried = [(job.tuned[n], merit) for n, merit in merits.items()] if job.tuned else []
        if not (tried and is_past_the_peak(job.tuned[number], tried)):
            best.offered = FAILED
            runner.run(number, config, may_stall=bool(job.most_rounds))
            merits[number] = best.offered
    if not best.facts:
        return
    number = best.facts["trial"]
    others = [n for n in merits if n != number]
    if job.most_rounds:
        curve, runner.curves, best.takes_any = runner.curves[number], {}, True  # so none is pruned
        if not curve.has_stalled:
            runner.run(number, job.trials[number], job.most_rounds, may_stall=True)
            curve = runner.curves.pop(number, curve)
        rounds = curve.rounds or best.facts["rounds"]
        if job.kept and rounds != best.facts["rounds"]:  # others take it for the settled one
            runner.run(number, job.trials[number], rounds)
        best.facts |= {"rounds": rounds, "is_improving": curve.is_improving}
    if others:
        best.facts["runner_up"] = max(others, key=merits.__getitem__)


class _Runner:
    """Trains a job's trials, and offers each that it does not stop."""

    def __init__(self, job: Job, best: _Best) -> None:
        self.curves: dict[int, Curve] = {}
        """Of the trials that were complete."""
        self.copy: Path | None = None
        """Of the best trial's run, if other methods go on from it."""
        self._job, self._best, self._held_out = job, best, cast(HeldOut | None, None)
        kind = objective_kind(job.problem.task)
        self._metric = job.problem.metric or kind.headline
        self._sign = -1 if is_error(kind, self._metric) else 1

    def run(
        self, number: int, given: Config, rounds: int | None = None, may_stall: bool = False
    ) -> None:
        job, best, curve = self._job, self._best, Curve(max(1, given.rounds // CHECKS))
        if job.name == BASELINE:  # stopping it too soon would flatter every other method
            curve.patience *= 2
        if self._best.is_late():
            return
        is_watched = job.settled_score is None
        is_changed = given.refit.name != "none" or given.personal.finetune  # after the rounds
        best.curve = curve if may_stall and not is_changed else None
        start = {"init": str(job.kept), "rounds": 0} if job.shared else {}
        given = given.model_copy(update={"rounds": rounds or given.rounds} | start)
        with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
            config = _as_trial(job, given, folder, curve.step if is_watched else NEVER)
            stopper = functools.partial(self._reason_to_stop, config, curve, may_stall)
            facts: dict[str, Any] = {"trial": number}
            try:
                if job.federation:
                    ask = functools.partial(_ask, best, facts)
                    summary = job.federation.examined(config, stopper, ask)
                else:
                    summary = run(config, stopper)
            except CutOffError:
                raise
            except Exception as error:  # a user's strategy may raise anything at odd settings
                best.failures.append(str(error) if isinstance(error, UndriftError) else repr(error))
                return
            if summary["reason"] == PRUNED:
                return
            self.curves[number], stored = curve, RunFolder(folder)
            if job.kept and job.shared:
                before = RunFolder(job.kept).summary() or {}
                summary |= {key: summary[key] + before[key] for key in _ADDED}
            facts |= {
                "is_personal": summary["has_own_models"],
                "bytes": summary["bytes_up"] + summary["bytes_down"],
                "seconds": summary["seconds"],
                "epsilon": summary.get("epsilon"),
                "rounds": summary["rounds"],
                "is_improving": curve.is_improving and not summary["reason"],
                "curve": self._learning(
                    RunFolder(job.kept) if job.kept and job.shared else stored, summary
                )
                if config.clients != 1
                else [],
            }
            if not job.federation:
                signature = stored.read().participants.signature
                self._held_out = self._held_out or HeldOut(job.on_split(job.problem), signature)
                scorer = self._held_out.under(signature.class_weights)
                best.offer_outputs(scorer, scorer.outputs_of(Path(folder)), facts)
            if job.kept and not job.shared and best.facts is facts:
                self.copy = Path(tempfile.mkdtemp(dir=job.scratch), "run")
                shutil.copytree(
                    folder, self.copy, ignore=shutil.ignore_patterns("best.*", "clients")
                )
                (self.copy / _TRIAL).write_text(str(number))

    def _reason_to_stop(
        self, config: Config, curve: Curve, may_stall: bool, record: Record
    ) -> str | None:
        now, keys = record["round"], (f"val_personal_{self._metric}", f"val_{self._metric}")
        if self._best.is_late():
            return PRUNED
        score = next((record[key] for key in keys if record.get(key) is not None), None)
        if score is None or now % curve.step:
            return None
        curve.add(now, self._sign * score, record.get("val_loss"))
        every = PATIENCE * curve.step
        is_due = not now % every and now + every <= config.rounds
        if is_due and any(map(curve.is_behind, self.curves.values())):
            return PRUNED
        return STALLED if may_stall and curve.has_stalled else None

    def _learning(self, stored: RunFolder, summary: dict[str, Any]) -> list[list[float]]:
        key, records = f"val_personal_{self._metric}", () if self._job.split else stored.metrics()
        curve = [[record["round"], record[key]] for record in records if key in record]
        final = [summary["rounds"], summary.get(key)]  # as after a refit
        return [*curve, final] if records and final[1] is not None and final not in curve else curve


def _ask(best: _Best, facts: dict[str, Any], sites: Sites, last_round: int) -> None:
    scores = SiteScores(sites, _objective(sites), last_round if sites.has_own_models else None)
    best.offer(scores.merit(), scores.tested, facts)


def _objective(sites: Sites) -> Objective:
    return objective_for(sites.config.task, sites.signature, sites.config.metric)


def _as_trial(job: Job, config: Config, folder: str, every: int) -> Config:
    """These change the rounding at most. Scoring every round would take half of a small run."""
    config = job.on_split(config)
    cohort = (config.clients or DEFAULT_CLIENTS) * config.fraction
    is_batched = config.model.name in ("linear", "mlp") and cohort >= FEWEST_TO_BATCH
    is_batched &= not (job.federation or config.site_files)  # which must give the same bits
    engine = "batched" if is_batched or config.engine == "batched" else "local"
    changes = {"out": folder, "engine": engine, "workers": 1, "wandb": Wandb()}
    return scored_every(config, every).model_copy(update=changes | {"write_tables": False})


def scored_every(config: Config, rounds: int) -> Config:
    if config.early_stopping.patience:  # which counts evaluations
        return config
    # Fine-tuning at each check would take many times the run, so the shared model is watched.
    personal = config.personal.model_copy(
        update={"every": NEVER if config.personal.finetune else rounds}
    )
    return config.model_copy(update={"eval_every": rounds, "personal": personal})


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
            if best.is_late():
                break
            given = {"early_stopping": False, "random_state": config.seed % 2**32} | settings
            try:
                fitted = objective.trees(inputs["train"], data.train.labels, **given)
            except (TypeError, ValueError) as error:
                best.failures.append(str(error))
                continue
            outputs = functools.partial(_outputs_of, fitted, inputs)
            best.offer_outputs(held_out, outputs, {"trial": number})


def _outputs_of(
    fitted: Callable[[np.ndarray], np.ndarray], inputs: dict[str, np.ndarray], split: str
) -> np.ndarray:
    return fitted(inputs[split])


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
