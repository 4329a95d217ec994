"""Run a sweep's trials with Optuna. Repeating the command goes on where it stopped."""

import hashlib
import json
import logging
import shlex
import statistics
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from conf.compose import applicable, compose_jobs
from conf.errors import BadInputError, RunFailedError
from conf.overrides import Overrides, as_arguments
from conf.schema import Config
from server_app.console import show_log
from server_app.rounds import Record
from server_app.run_folder import RunFolder
from server_app.setup import check_simulation
from strategies.lookup import find_strategy
from task.files import write_json
from task.seeds import stream
from undrift.engines import run_or_resume
from undrift.multirun import default_folder
from undrift.report.gathering import SWEEP_FILE, TRIALS
from undrift.report.wording import is_error, title
from undrift.sweep.space import Study

FORMAT_VERSION = 1
PRUNED = "stopped early: pruned"
TRIALS_BEFORE_PRUNING = 3
DONE = (TrialState.COMPLETE, TrialState.PRUNED)


def tuning_metric(studies: Sequence[Study]) -> str:
    """Return one validation score that every strategy has."""
    is_personal = any(
        find_strategy(s.config)[0].client.is_personal or s.config.personal.finetune for s in studies
    )
    return (
        f"val_{'personal_' * is_personal}{'accuracy' if studies[0].config.has_classes else 'rmse'}"
    )


def trials_for(studies: Sequence[Study], trials: int) -> list[int]:
    """Share each strategy's trials out over the problems, in the same way for all."""
    problems = list(dict.fromkeys(study.problem for study in studies))
    if trials < len(problems):
        raise BadInputError(
            f"{trials} trials cannot cover {len(problems)} problems; raise --trials"
        )
    counts = Counter(problems[number % len(problems)] for number in range(trials))
    return [counts[study.problem] for study in studies]


class Search:
    def __init__(self, studies: Sequence[Study]) -> None:
        self.studies, self.metric, self._identity = studies, tuning_metric(studies), []
        for study in studies:
            data = check_simulation(study.config.model_copy(update={"out": None}))
            if not len(data.validation):
                raise BadInputError("a sweep tunes on validation data; raise task.validation")
            fixed = {key: value for key, value in study.fixed.items() if key != "out"}
            self._identity.append(
                [sorted(as_arguments(fixed)), repr(sorted(study.space.items())), data.fingerprint]
            )
        configs = [study.config for study in studies]
        self.root = Path(configs[0].out or default_folder("sweep", self._identity, configs))
        self.best: list[dict[str, Any]] = []

    def run(self, trials: int) -> list[Overrides]:
        """Return the best settings of each study that has any."""
        counts = trials_for(self.studies, trials)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        show_log(logging.WARNING)
        RunFolder(self.root).refuse_if_taken()
        with RunFolder(self.root).locked():
            self._refuse_another_sweep()
            address = f"sqlite:///{(self.root / 'study.db').as_uri()}?uri=true"
            direction = "minimize" if is_error(self.metric) else "maximize"
            self._stored = [
                optuna.create_study(
                    study_name=s.name, storage=address, direction=direction, load_if_exists=True
                )
                for s in self.studies
            ]
            self._write(importance={})
            # In turns, so that an interrupted sweep has given each strategy as much.
            for number in range(max(counts)):
                for study, stored, count in zip(self.studies, self._stored, counts, strict=True):
                    if len(stored.get_trials(False, DONE)) <= number < count:
                        self._try(study, stored, number, count)
                        self._write(importance={})
            self._write(self._importance())
        return [best["overrides"] for best in self.best]

    def _refuse_another_sweep(self) -> None:
        try:
            earlier = json.loads((self.root / SWEEP_FILE).read_bytes())["identity"]
        except FileNotFoundError:
            return
        except (ValueError, KeyError, TypeError):
            earlier = None
        if earlier != self._identity:
            raise BadInputError(
                f"{self.root} holds a sweep of other settings or data; choose another out"
            )

    def _try(self, study: Study, stored: optuna.Study, number: int, count: int) -> None:
        for broken in stored.get_trials(False, [TrialState.RUNNING]):
            stored.enqueue_trial(broken.params)
            stored.tell(broken.number, state=TrialState.FAIL)
        # Seeded for each trial, so that a resumed sweep draws what an unbroken one would.
        seed = int(stream(study.config.seed, "sweep", number).integers(2**32))
        stored.sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=min(10, max(3, count // 3))
        )
        stored.pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, study.config.rounds // 4)
        trial = stored.ask(study.space)
        config = self._config_of(study, trial.params)

        def reason_to_stop(record: Record) -> str | None:
            if self.metric not in record or record["round"] == config.rounds:
                return None
            trial.report(record[self.metric], record["round"])
            return PRUNED if trial.should_prune() else None

        try:
            summary = RunFolder(str(config.out)).summary() or {}
            if summary.get("status") != "completed":
                summary = run_or_resume(config, reason_to_stop)
            outcome, value = (
                "pruned" if summary["reason"] == PRUNED else "completed",
                summary.get(self.metric),
            )
            words = f"{outcome} after {summary['rounds']} rounds, {title(self.metric)} {value:.4f}"
        except (RunFailedError, BadInputError) as error:
            outcome, words = "failed", f"failed: {error}"
        trial.set_user_attr("outcome", outcome)
        if outcome == "completed":
            stored.tell(trial, value)
        else:  # as pruned, since the sampler learns nothing from a trial that Optuna calls failed
            stored.tell(trial, state=TrialState.PRUNED)
        settings = " ".join(as_arguments({k: _rounded(v) for k, v in trial.params.items()}))
        print(f"[{study.name}, {number + 1}/{count}] {settings}: {words}", flush=True)

    def _config_of(self, study: Study, params: Overrides) -> Config:
        overrides = _overrides(study, params)
        config = compose_jobs([overrides])[0][1]
        # Named by its settings, so that settings drawn twice are run once.
        name = hashlib.sha256(json.dumps(overrides, sort_keys=True).encode()).hexdigest()[:10]
        wandb = config.wandb.model_copy(update={"group": config.wandb.group or self.root.name})
        return config.model_copy(update={"out": str(self.root / TRIALS / name), "wandb": wandb})

    def _write(self, importance: dict[str, dict[str, float]]) -> None:
        trials, self.best = [], []
        for study, stored in zip(self.studies, self._stored, strict=True):
            names = {"strategy": study.strategy, "problem": study.problem}
            for trial in stored.get_trials(False, DONE):
                outcome = trial.user_attrs["outcome"]
                value = trial.value if outcome == "completed" else None
                settings = {key: _rounded(drawn) for key, drawn in trial.params.items()}
                trials.append(names | {"settings": settings, "value": value, "outcome": outcome})
            if stored.get_trials(False, [TrialState.COMPLETE]):
                overrides = _overrides(study, stored.best_params)
                words = as_arguments({key: v for key, v in overrides.items() if key != "seed"})
                command = shlex.join(["undrift", "run", *words])
                self.best.append(
                    names | {"value": stored.best_value, "overrides": overrides, "command": command}
                )
        header = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "metric": self.metric,
        }
        write_json(
            self.root / SWEEP_FILE,
            header | {"trials": trials, "importance": importance, "best": self.best},
        )

    def _importance(self) -> dict[str, dict[str, float]]:
        """Measure scores from their own problem's mean, so that an easy problem is no merit."""
        centred: dict[str, list[FrozenTrial]] = defaultdict(list)
        for study, stored in zip(self.studies, self._stored, strict=True):
            done = stored.get_trials(False, [TrialState.COMPLETE])
            for trial in done if len(done) > 1 else ():
                value = trial.values[0] - statistics.fmean(other.values[0] for other in done)
                made = optuna.create_trial(
                    params=trial.params, distributions=trial.distributions, value=value
                )
                centred[study.strategy].append(made)
        importance = {}
        for strategy, trials in centred.items():
            if trials[0].params and len({trial.value for trial in trials}) > 1:
                (pooled := optuna.create_study()).add_trials(trials)
                evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
                with warnings.catch_warnings(action="ignore"):
                    shares = optuna.importance.get_param_importances(pooled, evaluator=evaluator)
                importance[strategy] = {key: float(share) for key, share in shares.items()}
        return importance


def _overrides(study: Study, params: Overrides) -> Overrides:
    fixed = {key: value for key, value in study.fixed.items() if key != "out"}
    return applicable(fixed | {key: _rounded(value) for key, value in params.items()})


def _rounded(value: Any) -> Any:
    """Four digits are as good, and can be typed."""
    return float(f"{value:.4g}") if isinstance(value, float) else value
