"""The same search as wandb Bayesian sweeps: one file for each strategy on each problem."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from optuna.distributions import CategoricalDistribution, IntDistribution

from conf.errors import BadInputError
from conf.overrides import as_arguments
from task.files import write_atomically
from undrift.experiments.sweep.search import trials_for, tuning_direction, tuning_metric
from undrift.experiments.sweep.space import Study


def export_sweeps(studies: Sequence[Study], trials: int, folder: Path) -> list[Path]:
    metric, sweeps = tuning_metric(studies), {}
    for study, count in zip(studies, trials_for(studies, trials), strict=True):
        if not study.space:
            print(f"{study.name} has nothing to tune")
            continue
        fixed = {"wandb.mode": "online"} | study.fixed
        sweeps[folder / (re.sub(r"[^\w=.-]", "-", study.name) + ".yaml")] = {
            "name": study.name,
            "project": study.config.wandb.project,
            "method": "bayes",
            "run_cap": count,
            "metric": {"name": metric, "goal": tuning_direction(studies)},
            "parameters": {key: _parameter(each) for key, each in study.space.items()},
            "program": "undrift",
            "command": [
                "${env}",
                "${interpreter}",
                "-m",
                "${program}",
                "run",
                "--may-diverge",  # an agent shuts down after three quick failures
                *as_arguments(fixed),
                "${args_no_hyphens}",
            ],
        }
    for path in filter(Path.exists, sweeps):
        raise BadInputError(f"{path} already exists")
    try:
        for path, sweep in sweeps.items():
            write_atomically(path, yaml.safe_dump(sweep, sort_keys=False))
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    return list(sweeps)


def _parameter(each: Any) -> dict[str, Any]:
    if isinstance(each, CategoricalDistribution):
        return {"values": ["null" if value is None else value for value in each.choices]}
    if isinstance(each, IntDistribution):
        kind = "q_log_uniform_values" if each.log else "int_uniform"
    else:
        kind = "log_uniform_values" if each.log else "uniform"
    return {"distribution": kind, "min": each.low, "max": each.high}
