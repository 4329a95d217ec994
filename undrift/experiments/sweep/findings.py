"""What a sweep has found so far, as sweep.json holds it."""

import shlex
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from conf.overrides import as_arguments
from undrift.experiments.sweep.space import Study

DONE = (TrialState.COMPLETE, TrialState.PRUNED)

Searched = Sequence[tuple[Study, optuna.Study]]


def list_trials(searched: Searched) -> list[dict[str, Any]]:
    return [
        {
            "strategy": study.strategy,
            "problem": study.problem,
            "settings": study.drawn(trial.params),
            "value": trial.value if trial.state == TrialState.COMPLETE else None,
            "outcome": trial.user_attrs["outcome"],
        }
        for study, stored in searched
        for trial in stored.get_trials(False, DONE)
    ]


def list_best(searched: Searched) -> list[dict[str, Any]]:
    best = []
    for study, stored in searched:
        if stored.get_trials(False, [TrialState.COMPLETE]):
            overrides = study.overrides(stored.best_params)
            words = as_arguments({key: value for key, value in overrides.items() if key != "seed"})
            found = {"value": stored.best_value, "command": shlex.join(["undrift", "run", *words])}
            names = {"strategy": study.strategy, "problem": study.problem}
            best.append(names | found | {"overrides": overrides})
    return best


def importance(searched: Searched) -> dict[str, dict[str, float]]:
    """Measure scores from their own problem's mean, so that an easy problem is no merit."""
    centred: dict[str, list[FrozenTrial]] = defaultdict(list)
    for study, stored in searched:
        done = stored.get_trials(False, [TrialState.COMPLETE])
        for trial in done if len(done) > 1 else ():
            value = trial.values[0] - statistics.fmean(other.values[0] for other in done)
            made = optuna.create_trial(
                params=trial.params, distributions=trial.distributions, value=value
            )
            centred[study.strategy].append(made)
    found = {}
    for strategy, trials in centred.items():
        if trials[0].params and len({trial.value for trial in trials}) > 1:
            (pooled := optuna.create_study()).add_trials(trials)
            with warnings.catch_warnings(action="ignore"):
                evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
                shares = optuna.importance.get_param_importances(pooled, evaluator=evaluator)
            found[strategy] = {key: float(share) for key, share in shares.items()}
    return found
