"""`engine=flower`: a real `flwr run` on a private SuperLink that ends with the run."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from subprocess import Popen
from typing import Any

import torch

from conf.schema import Config
from task.data.cache import cache_folder
from task.training.devices import pick_device
from undrift.engines import flower_tools
from undrift.engines.submission import scratch_folder, submit, summarised


def run_on_flower(config: Config, clients: int) -> dict[str, Any]:
    gpus = torch.cuda.device_count() if pick_device(config.device).type == "cuda" else 0
    options = ["--federation-config", federation_config(config, clients, gpus)]
    with summarised(config) as folder, scratch_folder() as name:
        scratch = Path(name)
        with simulation_link(scratch, env := private_environment(scratch)) as superlink:
            job = config.model_copy(update={"out": str(folder.path), "clients": clients})
            submit(job, scratch, env, [superlink], options)
    return folder.summary() or {}


def simulation_link(scratch: Path, env: Mapping[str, str]) -> AbstractContextManager[Popen[bytes]]:
    port = flower_tools.free_port()
    connection: dict[str, str | bool] = {"address": f"127.0.0.1:{port}", "insecure": True}
    command = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    return flower_tools.superlink(command, port, connection, scratch, env)


def federation_config(config: Config, clients: int, gpus: int) -> str:
    """Size the simulation so that exactly `workers` clients train at once."""
    workers = min(config.workers, clients)
    # Ray places a fraction on one GPU only, and counts in ten-thousandths.
    share = math.floor(10_000 / math.ceil(workers / gpus)) / 10_000 if gpus else 0.0
    return (
        f"num-supernodes={clients} client-resources-num-cpus={config.threads} "
        f"client-resources-num-gpus={share} init-args-num-cpus={workers * config.threads} "
        f"init-args-num-gpus={gpus}"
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
