"""One trial of a sweep. It never opens the sweep's database, so it can run on any machine."""

from dataclasses import dataclass, field

import optuna

from conf.errors import UndriftError
from conf.schema import Config
from server_app.storage.progress import Record
from server_app.storage.run_folder import RunFolder
from undrift.engines.running import PRUNED, run_or_resume
from undrift.report.units import title


@dataclass(frozen=True)
class Trial:
    study: int
    config: Config
    metric: str
    direction: optuna.study.StudyDirection
    pruner: optuna.pruners.BasePruner
    complete: list[optuna.trial.FrozenTrial]
    """The study's earlier trials, which the pruner compares this one with."""


@dataclass(frozen=True)
class Ending:
    outcome: str
    words: str
    curve: dict[int, float] = field(default_factory=dict)
    score: float | None = None


def run_trial(trial: Trial) -> Ending:
    study = optuna.create_study(direction=trial.direction, pruner=trial.pruner)
    study.add_trials(trial.complete)
    judged, metric, curve = study.ask(), trial.metric, dict[int, float]()

    def reason_to_stop(record: Record) -> str | None:
        if metric not in record or record["round"] == trial.config.rounds:
            return None
        curve[record["round"]] = record[metric]
        judged.report(record[metric], record["round"])
        return PRUNED if judged.should_prune() else None

    try:
        summary = RunFolder(str(trial.config.out)).summary() or {}
        if summary.get("status") != "completed":
            summary = run_or_resume(trial.config, reason_to_stop)
        outcome, score = "pruned" if summary["reason"] == PRUNED else "completed", summary[metric]
        words = f"{outcome} after {summary['rounds']} rounds, {title(metric)} {score:.4f}"
    except Exception as error:  # a user's strategy may raise anything at odd settings
        why = error if isinstance(error, UndriftError) else repr(error)
        return Ending("failed", f"failed: {why}", curve)
    return Ending(outcome, words, curve, score)
