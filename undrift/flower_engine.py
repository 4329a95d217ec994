"""`engine=flower`: a real `flwr run` on a private SuperLink that ends with the run."""

import json
import logging
import math
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from conf.errors import BadInputError, RunFailedError
from conf.schema import Config
from server_app.loop import resume_command
from server_app.run_folder import RunFolder, Status, new_folder
from task.cache import cache_folder
from task.devices import pick_device
from undrift import flower_tools
from undrift.processes import supervised

log = logging.getLogger("undrift")

POLL_SECONDS = 0.1


def run_on_flower(config: Config, clients: int) -> dict[str, Any]:
    folder = RunFolder(config.out or new_folder(config.strategy["name"]))
    config = config.model_copy(update={"out": str(folder.path), "clients": clients})
    try:
        # Under /tmp because Ray's sockets need a short path.
        with tempfile.TemporaryDirectory(prefix="undrift-", dir="/tmp") as scratch:
            _simulate(config, clients, Path(scratch))
    except KeyboardInterrupt:
        if _close(folder, "interrupted", None):
            log.warning("Interrupted. To go on: %s", resume_command(folder))
        raise
    except RunFailedError as error:
        _close(folder, "failed", str(error))
        raise
    return folder.summary() or {}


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


def _simulate(config: Config, clients: int, scratch: Path) -> None:
    port, env, relay = flower_tools.free_port(), private_environment(scratch), scratch / "relay"
    relay.touch()
    flower_tools.write_app(
        scratch / "app", {"config": config.model_dump_json(), "relay": str(relay)}
    )
    flower_tools.write_connection(
        scratch / "flwr", {"address": f"127.0.0.1:{port}", "insecure": True}
    )
    gpus = torch.cuda.device_count() if pick_device(config.device).type == "cuda" else 0
    link = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    submit = ["flwr", "run", "app", "--stream"]
    submit += ["--federation-config", federation_config(config, clients, gpus)]
    flower_log = scratch / "flower.log"
    with supervised(link, flower_log, env) as superlink:
        flower_tools.await_port(port, superlink, flower_log)
        with supervised(submit, flower_log, env) as stream:
            if not _follow(relay, [superlink, stream]):
                raise RunFailedError(
                    f"Flower ended the run:\n{flower_tools.last_lines(flower_log)}"
                )


def _follow(relay: Path, processes: list[subprocess.Popen[bytes]]) -> bool:
    """Repeat the ServerApp's log and its verdict, as `flwr run` exits with 0 whatever happens."""
    pending = b""
    with relay.open("rb") as file:
        while True:
            alive = all(process.poll() is None for process in processes)
            *lines, pending = (pending + file.read()).split(b"\n")
            for entry in map(json.loads, lines):
                status = entry["exit_status"]
                if status is None:
                    log.log(entry["level"], entry["text"])
                elif status == 0:
                    return True
                else:
                    kind = BadInputError if status == BadInputError.exit_status else RunFailedError
                    raise kind(entry["text"])
            if not alive:
                return False
            time.sleep(POLL_SECONDS)


def _close(folder: RunFolder, status: Status, reason: str | None) -> bool:
    """Write the summary that a killed ServerApp could not. Return whether there is a run."""
    if folder.holds_run() and folder.summary() is None:
        with folder.locked():
            folder.finish(status, reason)
    return folder.holds_run()
