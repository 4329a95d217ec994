"""A Ray cluster that the user started: what its machines must share, and work sent to them."""

import contextlib
import logging
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from conf.errors import BadInputError
from conf.schema import Config
from server_app.muting import muted
from server_app.startup.simulation import check_data
from strategies.transport.protocol import code_digest
from task.loading.data import loading_once
from task.targets import own_digest

log = logging.getLogger("undrift")

ADDRESS = "RAY_ADDRESS"
CONNECT_SECONDS = 5
RETRIES = 3
"""How often work starts again after its process or machine has died."""

Job = TypeVar("Job")
Result = TypeVar("Result")


class Cluster:
    def __init__(self, ray: Any) -> None:
        self._ray = ray

    def machines(self) -> dict[str, dict[str, Any]]:
        """Return, by id, those that are alive and take work."""
        alive = (node for node in self._ray.nodes() if node["Alive"])
        return {node["NodeID"]: node for node in alive if node["Resources"].get("CPU")}

    def needs(self, config: Config) -> dict[str, int]:
        """Return the resources that one run takes."""
        has_gpus = any(node["Resources"].get("GPU") for node in self.machines().values())
        return {"CPU": config.workers * config.threads, "GPU": has_gpus and config.device != "cpu"}

    def room_for(self, config: Config) -> int:
        """Return how many such runs fit at once. Ray would wait for ever on one that cannot."""
        needs = {name: amount for name, amount in self.needs(config).items() if amount}
        room = sum(
            min(int(node["Resources"].get(name, 0) // amount) for name, amount in needs.items())
            for node in self.machines().values()
        )
        if not room:
            wanted = " and ".join(f"{amount:d} {name}" for name, amount in needs.items())
            raise BadInputError(f"no machine of the Ray cluster has {wanted}; see workers, threads")
        return room

    def submit(self, work: Callable[[Job], Result], job: Job, config: Config) -> Future[Result]:
        needs = self.needs(config)
        options = {"num_cpus": needs["CPU"], "num_gpus": int(needs["GPU"]), "max_retries": RETRIES}
        return self._ray.remote(_call).options(**options).remote(work, job).future()

    def check(self, configs: Sequence[Config], folder: Path) -> None:
        """Refuse unless every machine sees `folder`, and has this one's code and data."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for config in configs:
            self.room_for(config)
        distinct = [*{repr((c.data, c.site_files, c.code_targets)): c for c in configs}.values()]
        ours, look = _holdings(distinct), self._ray.remote(num_cpus=0)(_look_around)
        with scratch_in(folder) as marker:
            machines = self.machines()
            places = (NodeAffinitySchedulingStrategy(name, soft=False) for name in machines)
            asked = [look.options(scheduling_strategy=p).remote(distinct, marker) for p in places]
            for node, reference in zip(machines.values(), asked, strict=True):
                answer = reference.future()
                who = f"the Ray machine {node['NodeManagerHostname']}"
                if error := answer.exception():
                    raise BadInputError(f"{who} cannot take part: {_cause(error)}")
                theirs, kernels = answer.result()
                if differing := [name for name in ours if ours[name] != theirs[name]]:
                    raise BadInputError(f"{who} differs from this one in {', '.join(differing)}")
                if kernels != _kernels():
                    log.warning("On %s rounding differs: %s, not %s", who, kernels, _kernels())


@contextlib.contextmanager
def joined() -> Iterator[Cluster]:
    """Leaving the block ends the work that is still under way."""
    _refuse_unreachable(address := os.environ.get(ADDRESS, ""))
    import ray

    paths = os.pathsep.join(dict.fromkeys(str(Path(entry).resolve()) for entry in sys.path))
    environment = {"env_vars": {"PYTHONPATH": paths}}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # tips for its callers
        ray.init(address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield Cluster(ray)
    finally:
        ray.shutdown()


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder within `folder`, which is not left behind empty."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".ray-", dir=folder.resolve())
    except OSError as error:
        raise BadInputError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        with scratch as name:
            yield Path(name)
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _refuse_unreachable(address: str) -> None:
    """Ray itself would try again for many minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit()) or "://" in host:
        raise BadInputError(f"set {ADDRESS} to the HOST:PORT that `ray start --head` printed")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise BadInputError(f"no Ray cluster answers at {ADDRESS}={address}: {error}") from None


def _call(work: Callable[[Job], Result], job: Job) -> Result:
    return work(job)


def _holdings(configs: Sequence[Config]) -> dict[str, object]:
    with loading_once(), muted("undrift"):
        return {
            "its Undrift": code_digest(),
            "your own modules": [own_digest(config.code_targets) for config in configs],
            "the data": [check_data(config).fingerprint for config in configs],
        }


def _kernels() -> str:
    return f"PyTorch {version('torch')} on {torch.backends.cpu.get_cpu_capability()}"


def _look_around(configs: Sequence[Config], marker: Path) -> tuple[dict[str, object], str]:
    if not os.access(marker, os.W_OK):
        raise BadInputError(f"it cannot write to {marker.parent}; put out on a shared disk")
    return _holdings(configs), _kernels()


def _cause(error: BaseException) -> str:
    """Ray puts a traceback before it."""
    cause = getattr(error, "cause", None) or error
    return (str(cause).strip() or repr(cause)).splitlines()[-1]
