"""`engine=flower`: a real `flwr run` on a private SuperLink that ends with the run."""

import logging
import math
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch

from conf.errors import RunFailedError
from conf.schema import Config
from server_app.storage.run_folder import RunFolder
from task.devices import pick_device
from task.mapped import cache_folder
from undrift.engines import flower_tools
from undrift.engines.cluster import ADDRESS, Cluster, joined, scratch_in
from undrift.engines.submission import scratch_folder, submit, summarised

log = logging.getLogger("undrift")

NOTICE_SECONDS = 5
"""The most that Ray's list of machines is taken to lag behind a failed client."""


def run_on_flower(config: Config, clients: int) -> dict[str, Any]:
    with summarised(config) as folder:
        job = config.model_copy(update={"out": str(folder.path), "clients": clients})
        if os.environ.get(ADDRESS):
            with joined() as cluster:
                _run_on_cluster(job, clients, cluster, folder)
        else:
            gpus = torch.cuda.device_count() if pick_device(config.device).type == "cuda" else 0
            with scratch_folder() as name:
                sizes = federation_config(config, clients, gpus)
                _simulate(job, sizes, Path(name), private_environment(Path(name)))
    return folder.summary() or {}


def _simulate(job: Config, sizes: str, scratch: Path, env: Mapping[str, str]) -> None:
    with simulation_link(scratch, env) as superlink:
        submit(job, scratch, env, [superlink], ["--federation-config", sizes])


def _run_on_cluster(job: Config, clients: int, cluster: Cluster, folder: RunFolder) -> None:
    """Flower never replaces a dead worker, so the loss of a machine means a resume."""
    one_client = job.model_copy(update={"workers": 1})
    cluster.check([one_client], folder.path)
    is_on_gpu = cluster.needs(one_client)["GPU"]
    if job.workers > 1 and not is_on_gpu:
        log.warning("workers has no effect on a Ray cluster without GPUs: Flower takes every core")
    sizes = _client_sizes(job, clients, job.workers if is_on_gpu else 0)
    while True:
        machines = {*cluster.machines()}
        log.info("Machines in the Ray cluster at %s: %d", os.environ[ADDRESS], len(machines))
        try:
            with scratch_in(folder.path) as scratch:  # every machine reads the app from it
                env = flower_tools.flower_environment(scratch / "flwr")
                return _simulate(job, sizes, scratch, env)
        except RunFailedError:
            if not _has_lost_some(cluster, machines):
                raise
        log.warning("A machine has left the cluster. Going on from the last checkpoint")
        job = job.model_copy(update={"resume": job.out if folder.holds_run() else None})


def _has_lost_some(cluster: Cluster, machines: set[str]) -> bool:
    deadline = time.monotonic() + NOTICE_SECONDS
    while machines <= cluster.machines().keys() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool((left := cluster.machines()) and machines - left.keys())


def simulation_link(scratch: Path, env: Mapping[str, str]) -> AbstractContextManager[Popen[bytes]]:
    port = flower_tools.free_port()
    connection: dict[str, str | bool] = {"address": f"127.0.0.1:{port}", "insecure": True}
    command = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    return flower_tools.superlink(command, port, connection, scratch, env)


def federation_config(config: Config, clients: int, gpus: int) -> str:
    """Size the simulation so that exactly `workers` clients train at once."""
    workers = min(config.workers, clients)
    sizes = _client_sizes(config, clients, math.ceil(workers / gpus) if gpus else 0)
    return f"{sizes} init-args-num-cpus={workers * config.threads} init-args-num-gpus={gpus}"


def _client_sizes(config: Config, clients: int, on_each_gpu: int) -> str:
    # Ray places a fraction on one GPU only, and counts in ten-thousandths.
    share = math.floor(10_000 / on_each_gpu) / 10_000 if on_each_gpu else 0.0
    return (
        f"num-supernodes={clients} client-resources-num-cpus={config.threads} "
        f"client-resources-num-gpus={share}"
    )


def private_environment(scratch: Path) -> dict[str, str]:
    """Keep Flower and Ray inside `scratch`, and off the network."""
    # Unless this file is in its home, Ray asks cloud metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return flower_tools.flower_environment(scratch / "flwr") | {
        "HOME": str(scratch),
        "UNDRIFT_CACHE": str(cache_folder()),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "RAY_TMPDIR": str(scratch),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
