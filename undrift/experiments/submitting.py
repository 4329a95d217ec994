"""Run jobs through submitit, with the settings of Hydra's launchers for it.

Those launchers give up at the first job that dies, while the others are still queued.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import submitit

from conf.errors import BadInputError

MOST_IN_ARRAY = 1000
"""Slurm's default `MaxArraySize` is 1,001."""
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_OF_ANY_CLUSTER = (
    *("name", "timeout_min", "nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node"),
    *("mem_gb", "stderr_to_stdout"),
)


@dataclass
class _Task(submitit.helpers.Checkpointable):
    """It is queued again as it is when its time is up, since a run resumes by itself."""

    job: Callable[[int], Any]
    gpus: str | None = None

    def __call__(self, number: int) -> Any:
        if self.gpus is not None:
            os.environ[_VISIBLE] = self.gpus
        return self.job(number)


def on_slurm(
    job: Callable[[int], Any], numbers: Sequence[int], settings: Mapping[str, Any]
) -> list[Any]:
    """Return each job's outcome, or the error that says how it died."""
    executor = _executor("slurm", settings)
    arrays = [executor.map_array(_Task(job), part) for part in _parts(numbers, MOST_IN_ARRAY)]
    return [*map(_outcome, itertools.chain(*arrays))]


def on_this_machine(
    job: Callable[[int], Any], numbers: Sequence[int], settings: Mapping[str, Any], at_once: int
) -> list[Any]:
    """The local executor starts all that it is given, and shows each the same GPUs or none."""
    executor, outcomes = _executor("local", settings), list[Any]()
    shares = gpu_shares(settings["gpus_per_node"])
    for part in _parts(numbers, at_once):
        started = [executor.submit(_Task(job, next(shares)), number) for number in part]
        outcomes += map(_outcome, started)
    return outcomes


def gpu_shares(each: int | None) -> Iterator[str]:
    """Deal this process's GPUs out in turn: `each` to a job, or with None one if there is any."""
    import torch

    count = torch.cuda.device_count()
    names = os.environ.get(_VISIBLE, ",".join(map(str, range(count)))).split(",")[:count]
    if (each := min(1, count) if each is None else each) > count:
        raise BadInputError(f"hydra.launcher.gpus_per_node={each}, but PyTorch sees {count} here")
    dealt = itertools.cycle(names)
    return (",".join(itertools.islice(dealt, each)) for _ in itertools.count())


def _executor(cluster: str, settings: Mapping[str, Any]) -> submitit.AutoExecutor:
    given = {key: value for key, value in settings.items() if key != "_target_"}
    folder, requeues = given.pop("submitit_folder"), given.pop("max_num_timeout", 0)
    limit = {f"{cluster}_max_num_timeout": requeues}
    executor = submitit.AutoExecutor(folder, cluster, **limit)
    executor.update_parameters(
        **{key if key in _OF_ANY_CLUSTER else f"{cluster}_{key}": v for key, v in given.items()}
    )
    return executor


def _outcome(job: submitit.Job[Any]) -> Any:
    try:
        return job.results()[0]
    except submitit.core.utils.UncompletedJobError:
        return RuntimeError(f"its process died or ran out of time; see {job.paths.stderr}")


def _parts(numbers: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (numbers[start : start + size] for start in range(0, len(numbers), size))
