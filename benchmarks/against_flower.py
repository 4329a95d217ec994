"""Whole commands against Flower's own FedAvg on its simulation engine, on the same work.

    python benchmarks/against_flower.py --mnist FOLDER --fashion-mnist FOLDER [WORK...]

The sides take turns, and `--sides` picks some. Ratios are to the faster of Flower's sides, and to
the faster of pfl-research's, which runs if the package `pfl` is installed.
"""

import argparse
import functools
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from conf.compose import compose
from task.loading.data import load_data
from task.loading.shares import Shares
from undrift.engines import flower_tools
from undrift.engines.flower import private_environment, simulation_link
from undrift.engines.submission import scratch_folder

BASELINES = Path(__file__).parent / "baselines"
CORES = len(os.sched_getaffinity(0))
SMALL = (
    "task=mnist model=mlp partition=iid clients=1000 fraction=0.05 local.batch_size=10 rounds=100"
)
LENET = "experiment=niid_bench rounds=3 local.epochs=2"
SHORT = "task=digits model=mlp clients=10 rounds=10"
JOBS = 12

Timed = tuple[float, float]
"""Seconds, and the accuracy reached."""


def timed(command: list[str], env: Mapping[str, str] | None = None) -> Timed:
    began = time.perf_counter()
    printed = subprocess.check_output(command, env=env, text=True, stderr=subprocess.STDOUT)
    shares = re.findall(r"test accuracy (\d\.\d{4})", printed)  # not a report's percentages
    return time.perf_counter() - began, float(shares[-1])


def time_undrift(settings: str) -> Timed:
    with scratch_folder() as scratch:
        return timed(
            [sys.executable, "-m", "undrift", "run", *settings.split(), f"out={scratch}/r"]
        )


def time_flwr_run(scratch: Path, app: Path, values: Mapping[str, object], nodes: str) -> Timed:
    """The SuperLink is already up, as it is after a user's first run."""
    env = private_environment(scratch)
    run_config = " ".join(f"{key}={value!r}" for key, value in values.items())
    command = ["flwr", "run", str(app), "--stream", "--federation-config", nodes, "-c", run_config]
    with simulation_link(scratch, env):
        return timed(command, env)


def federation(settings: str, cpus: int) -> str:
    clients = compose(settings.split()).clients
    return f"num-supernodes={clients} client-resources-num-cpus={cpus} init-args-num-cpus={CORES}"


def time_undrift_app(settings: str) -> Timed:
    with scratch_folder() as name:
        scratch, values = Path(name), {"overrides": f"{settings} out={name}/r"}
        flower_tools.write_app(scratch / "app", {"overrides": ""})
        return time_flwr_run(scratch, scratch / "app", values, federation(settings, cpus=1))


def baseline_settings(settings: str, scratch: Path) -> dict[str, object]:
    """Also write the rows into `scratch`, as ready tensors."""
    config = compose(settings.split())
    data = load_data(config.data)
    train, test = data.train.take(), data.test.take()
    shares = Shares(data, config.partition, config.clients or 1, config.seed)
    arrays = {f"rows {n}": np.array(rows) for n, rows in enumerate(shares.train)}
    arrays |= {
        "inputs": train.inputs,
        "labels": train.labels,
        "test inputs": test.inputs,
        "test labels": test.labels,
    }
    values = config.model_dump(include={"rounds", "fraction", "clients"})
    values |= config.local.model_dump(
        include={"epochs", "batch_size", "lr", "momentum", "weight_decay"}
    )
    save_file(arrays, scratch / "data")
    return values | {"data": str(scratch / "data"), "model": config.model.name}


def time_baseline(settings: str, cpus: int = 1) -> Timed:
    with scratch_folder() as name:
        values = baseline_settings(settings, Path(name))
        return time_flwr_run(Path(name), BASELINES, values, federation(settings, cpus))


def time_pfl(settings: str, processes: int) -> Timed:
    launcher = f"-m torch.distributed.run --master-addr=127.0.0.1 --nproc-per-node={processes}"
    command = [sys.executable, *(launcher.split() if processes > 1 else ())]
    with scratch_folder() as name:
        values = json.dumps(baseline_settings(settings, Path(name)))
        return timed([*command, str(BASELINES / "pfl_fedavg.py"), values])


def sides_of(work: str, settings: str) -> dict[str, Callable[[], Timed]]:
    """The names of the baseline's sides begin with Flower."""
    if work == "multirun":
        return {
            "Flower": functools.partial(twelve_simulations, settings),
            "Undrift": functools.partial(time_undrift, f"{settings} -m seed=range({JOBS})"),
        }
    parallel = f"{settings} workers={CORES}"
    pfl = {
        "pfl, one process": functools.partial(time_pfl, settings, 1),
        "pfl, one for each core": functools.partial(time_pfl, settings, CORES),
    }
    batched = f"{settings} engine=batched"
    return (pfl if importlib.util.find_spec("pfl") else {}) | {
        "Flower, a CPU a client": functools.partial(time_baseline, settings),
        "Flower, all for each": functools.partial(time_baseline, settings, CORES),
        "Undrift": functools.partial(time_undrift, settings),
        "Undrift, engine=batched": functools.partial(time_undrift, batched),
        "Undrift, batched, threads": functools.partial(time_undrift, f"{batched} threads={CORES}"),
        "Undrift, workers": functools.partial(time_undrift, parallel),
        "Undrift, engine=flower": functools.partial(time_undrift, f"{parallel} engine=flower"),
        "Undrift, flwr run": functools.partial(time_undrift_app, parallel),
    }


def twelve_simulations(settings: str) -> Timed:
    """Twelve times one, since they are alike. The last job's seed is the one that is scored."""
    seconds, accuracy = min(time_baseline(f"{settings} seed={JOBS - 1}", n) for n in (1, CORES))
    return JOBS * seconds, accuracy


def report(work: str, turns: list[dict[str, Timed]]) -> None:
    medians = {
        name: [*map(statistics.median, zip(*(turn[name] for turn in turns), strict=True))]
        for name in turns[0]
    }
    for name, (seconds, accuracy) in medians.items():
        line = f"{work:<9}{name:<26}{seconds:7.1f} s  accuracy {accuracy:.3f}"
        for rival in ("Flower", "pfl"):
            if own := [side for side in medians if side.startswith(rival)]:
                best = min(own, key=medians.__getitem__)
                ratios = [turn[best][0] / turn[name][0] for turn in turns]
                spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
                line += f"  {statistics.median(ratios):5.2f}x {rival} {spread}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", default="null")
    parser.add_argument("--fashion-mnist", default="null")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sides", default="", help="a regular expression for their names")
    parser.add_argument("work", nargs="*", default=["small", "lenet", "multirun"])
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles PyTorch again
    settings = {
        "small": f"{SMALL} task.validation=0 task.path={options.mnist}",
        "lenet": f"{LENET} task.path={options.fashion_mnist}",
        "multirun": SHORT,
    }
    for work in options.work:
        every = sides_of(work, settings[work])
        if not (sides := {n: side for n, side in every.items() if re.search(options.sides, n)}):
            parser.error(f"--sides matches none of: {'; '.join(every)}")
        report(
            work, [{name: side() for name, side in sides.items()} for _ in range(options.repeats)]
        )


if __name__ == "__main__":
    main()
