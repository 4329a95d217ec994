"""Hand numbered jobs to a launcher: worker processes, Ray, or submitit on Slurm or here."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf

from conf.errors import BadInputError
from conf.overrides import as_arguments
from conf.schema import Config
from undrift.engines.workers import processes, usable_cores

if TYPE_CHECKING:
    from undrift.engines.cluster import Cluster

LAUNCHERS = ("basic", "joblib", "ray", "submitit_local", "submitit_slurm")
LOCAL_TIMEOUT_MINUTES = 7 * 24 * 60
REQUEUES = 20
N_JOBS = "hydra.launcher.n_jobs"
_HINTS = {
    "basic": "it runs one job after another",
    "joblib": f"its one setting is {N_JOBS}",
    "ray": "it joins RAY_ADDRESS",
}

Outcome = TypeVar("Outcome")


def split_launcher(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return our own arguments, and those for Hydra's launcher."""
    theirs = [
        a for a in arguments if a.lstrip("+").startswith(("hydra/launcher=", "hydra.launcher."))
    ]
    return [argument for argument in arguments if argument not in theirs], theirs


class Launcher:
    def __init__(self, arguments: Sequence[str], cores_per_job: int, logs: Path) -> None:
        """Raises `BadInputError` for arguments that the launcher does not take."""
        chosen = dict(argument.partition("=")[::2] for argument in arguments)
        self.name = chosen.get("hydra/launcher", "basic")
        if self.name not in LAUNCHERS:
            raise BadInputError(
                f"unknown hydra/launcher '{self.name}' (there are {', '.join(LAUNCHERS)})"
            )
        self._at_once = max(1, usable_cores() // cores_per_job)
        if self.name == "joblib" and N_JOBS in chosen:
            self._at_once = _job_count(chosen.pop(N_JOBS))
        if self.name in _HINTS:
            for key in chosen.keys() - {"hydra/launcher"}:
                raise BadInputError(
                    f"hydra/launcher={self.name} takes no {key}; {_HINTS[self.name]}"
                )
            return
        defaults = {
            "submitit_local": [f"timeout_min={LOCAL_TIMEOUT_MINUTES}"],
            "submitit_slurm": [f"cpus_per_task={cores_per_job}", f"max_num_timeout={REQUEUES}"],
        }
        self._overrides = [
            "hydra/job_logging=none",
            "hydra/hydra_logging=none",
            "hydra.output_subdir=null",
            "hydra.job.name=undrift",
            "hydra.sweep.subdir=jobs",
            *as_arguments({"hydra.sweep.dir": str(logs)}),
            *(f"hydra.launcher.{setting}" for setting in defaults[self.name]),
            *arguments,
        ]
        self._check()

    @contextlib.contextmanager
    def cluster(self, configs: Sequence[Config], folder: Path) -> Iterator["Cluster | None"]:
        """With Ray, yield a cluster that is fit to run these into `folder`."""
        if self.name != "ray":
            yield None
            return
        from undrift.engines.cluster import joined

        if any(config.engine == "flower" for config in configs):
            raise BadInputError(
                "hydra/launcher=ray spreads whole runs, and engine=flower one run's clients; "
                "choose one"
            )
        with joined() as cluster:
            cluster.check(configs, folder)
            yield cluster

    def launch(
        self, job: Callable[[int], Outcome], numbers: Sequence[int]
    ) -> Sequence[Outcome | Exception]:
        """Where one job can die alone, an error stands for its outcome. For Ray, see `cluster`."""
        if self.name == "basic":
            return [job(number) for number in numbers]
        if self.name == "joblib":
            with processes(min(self._at_once, len(numbers))) as pool:
                return [*pool.map(job, numbers)]
        from undrift.experiments import submitting

        if self.name == "submitit_slurm":
            return submitting.on_slurm(job, numbers, self._settings)
        return submitting.on_this_machine(job, numbers, self._settings, self._at_once)

    def _check(self) -> None:
        try:
            with hydra.initialize(version_base="1.3"):
                composed = _hydra().compose_config(None, self._overrides, RunMode.MULTIRUN)
            read = OmegaConf.to_container(composed.hydra.launcher, resolve=True)
            self._settings = cast(dict[str, Any], read)
        except HydraException as error:
            raise BadInputError(
                f"hydra/launcher={self.name}: {str(error).splitlines()[0]}"
            ) from None
        if self.name == "submitit_local":
            from undrift.experiments.submitting import gpu_shares

            gpu_shares(self._settings["gpus_per_node"])
        if self.name == "submitit_slurm" and not shutil.which("sbatch"):
            raise BadInputError(
                "hydra/launcher=submitit_slurm needs Slurm's sbatch, which is not here"
            )


def _hydra() -> Hydra:
    return cast(Hydra, GlobalHydra.instance().hydra)


def _job_count(given: str) -> int:
    """As in joblib, -1 is one job for each core, and -2 is one fewer."""
    if not re.fullmatch(r"-?[1-9][0-9]{0,3}", given):
        raise BadInputError(f"{N_JOBS}={given} should be a number of jobs, or -1 for every core")
    return int(given) if int(given) > 0 else max(1, usable_cores() + 1 + int(given))
