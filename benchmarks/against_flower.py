"""Whole commands against Flower's own FedAvg on its simulation engine, on the same work.

    python benchmarks/against_flower.py --mnist FOLDER --fashion-mnist FOLDER [WORK...]

The sides take turns. Flower gets one CPU for each client, which is its best setting here.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from conf.compose import compose
from task.data import load_data
from task.shares import Shares
from undrift import flower_tools
from undrift.flower_engine import private_environment
from undrift.processes import supervised
from undrift.submission import scratch_folder

CORES = len(os.sched_getaffinity(0))
SMALL = (
    "task=mnist model=mlp partition=iid clients=1000 fraction=0.05 local.batch_size=10 rounds=20"
)
SHORT = "task=digits model=mlp clients=10 rounds=10"
JOBS = 12

Timed = tuple[float, float]
"""Seconds, and the accuracy reached."""


def last_accuracy(printed: str) -> float:
    return float(re.findall(r"test accuracy (\d\.\d+)", printed)[-1])


def time_undrift(settings: str, *extra: str) -> Timed:
    with scratch_folder() as scratch:
        command = [sys.executable, "-m", "undrift", "run", *settings.split(), *extra]
        began = time.perf_counter()
        printed = subprocess.check_output(
            [*command, f"out={scratch}/r"], text=True, stderr=subprocess.STDOUT
        )
        return time.perf_counter() - began, last_accuracy(printed)


def time_flower(settings: str) -> Timed:
    """Time `flwr run`. The SuperLink is already up, as it is after a user's first run."""
    config = compose(settings.split())
    data = load_data(config)
    train, test, port = data.train.take(), data.test.take(), flower_tools.free_port()
    arrays = {f"rows {n}": np.array(rows) for n, rows in enumerate(Shares(config, data).train)}
    arrays |= {
        "inputs": train.inputs,
        "labels": train.labels,
        "test inputs": test.inputs,
        "test labels": test.labels,
    }
    with scratch_folder() as name:
        scratch, env = Path(name), private_environment(Path(name))
        save_file(arrays, scratch / "data")
        values = config.model_dump(include={"rounds", "fraction", "clients"})
        values |= config.local.model_dump(
            include={"epochs", "batch_size", "lr", "momentum", "weight_decay"}
        )
        values |= {"data": str(scratch / "data"), "model": config.model.name}
        nodes = f"num-supernodes={config.clients} client-resources-num-cpus=1"
        nodes += f" init-args-num-cpus={CORES}"
        command = ["flwr", "run", str(Path(__file__).parent / "flower-baseline"), "--stream"]
        command += [
            "--federation-config",
            nodes,
            "-c",
            " ".join(f"{k}={v!r}" for k, v in values.items()),
        ]
        flower_tools.write_connection(
            scratch / "flwr", {"address": f"127.0.0.1:{port}", "insecure": True}
        )
        link = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
        with supervised(link, scratch / "log", env) as superlink:
            flower_tools.await_superlink(port, superlink, scratch / "log")
            began = time.perf_counter()
            printed = subprocess.check_output(command, env=env, text=True, stderr=subprocess.STDOUT)
            return time.perf_counter() - began, last_accuracy(printed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", default="null")
    parser.add_argument("--fashion-mnist", default="null")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("work", nargs="*", default=["small", "lenet", "multirun"])
    options = parser.parse_args()
    small = f"{SMALL} task.validation=0 task.path={options.mnist}"
    lenet = f"experiment=niid_bench rounds=3 local.epochs=2 task.path={options.fashion_mnist}"
    workers, seeds = f"workers={CORES}", f"seed=range({JOBS})"

    def twelve_simulations() -> Timed:
        """Twelve times one, since they are alike and each takes every core."""
        seconds, accuracy = time_flower(f"{SHORT} seed={JOBS - 1}")
        return JOBS * seconds, accuracy

    sides: dict[str, dict[str, Callable[[], Timed]]] = {
        "small": {
            "Flower": lambda: time_flower(small),
            "Undrift": lambda: time_undrift(small),
            "Undrift, workers": lambda: time_undrift(small, workers),
            "Undrift, engine=flower": lambda: time_undrift(small, workers, "engine=flower"),
        },
        "lenet": {
            "Flower": lambda: time_flower(lenet),
            "Undrift, workers": lambda: time_undrift(lenet, workers),
            "Undrift, engine=flower": lambda: time_undrift(lenet, workers, "engine=flower"),
        },
        "multirun": {
            "Flower": twelve_simulations,
            "Undrift": lambda: time_undrift(SHORT, "-m", seeds),
        },
    }
    for work in options.work:
        turns = [
            {name: side() for name, side in sides[work].items()} for _ in range(options.repeats)
        ]
        for name in sides[work]:
            seconds, accuracy = map(
                statistics.median, zip(*(turn[name] for turn in turns), strict=True)
            )
            ratios = [turn["Flower"][0] / turn[name][0] for turn in turns]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"{work:<9}{name:<24}{seconds:7.1f} s  {spread}  accuracy {accuracy:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
