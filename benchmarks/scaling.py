"""How a round's cost grows with the clients, the cohort's updates, and the strategy.

python benchmarks/scaling.py --mnist FOLDER
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc

import numpy as np

import undrift
from conf.compose import compose
from strategies.runtime.lookup import find_aggregator
from task.loading.data import load_data
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

ROUND = "strategy=scaffold model=mlp partition=iid rounds=60 eval_every=60"
ROUND += " local.steps=5 local.batch_size=5"
COHORT = 20


def load(rows: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    inputs = np.random.default_rng(0).standard_normal((rows + 500, 8), np.float32)
    labels = (inputs[:, 0] > 0).astype(int)
    return {"train": (inputs[:rows], labels[:rows]), "test": (inputs[rows:], labels[rows:])}


def population(clients: int) -> None:
    task = ["task._target_=scaling.load", f"+task.rows={5 * clients}", "task.validation=0"]
    with tempfile.TemporaryDirectory() as out:
        settings = [
            *task,
            *ROUND.split(),
            f"clients={clients}",
            f"fraction={COHORT / clients}",
            f"out={out}",
        ]
        began = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "undrift", "run", *settings],
            cwd=os.path.dirname(os.path.abspath(__file__)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        # Between the lines of the log, so that the checkpoint counts too.
        times = [time.perf_counter() for line in child.stderr or () if line.startswith(b"round")]
        megabytes = os.wait4(child.pid, 0)[2].ru_maxrss / 1024
        assert undrift.load_run(out).summary["status"] == "completed"
    milliseconds = 1000 * statistics.median(np.diff(times))
    print(f"{clients:>7} clients: {milliseconds:.0f} ms a round, {megabytes:.0f} MB, ", end="")
    print(f"{times[0] - began:.0f} s to the end of round 1")


def crf() -> None:
    updates, shares = (
        list(np.random.default_rng(0).random((100, 10**6), np.float32)),
        np.full(100, 0.01),
    )
    rule = find_aggregator(compose(["aggregator=crf"]))
    seconds = min(timeit.repeat(lambda: rule.combine(updates, shares), number=1, repeat=3))
    tracemalloc.start()
    rule.combine(updates, shares)
    extra = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    print(f"CRF on 400 MB of updates: {seconds:.1f} s, {extra:.0f} MB more in NumPy")


def step_cost(task: list[str], model: str) -> None:
    config = compose([*task, f"model={model}", "local.steps=100", "local.batch_size=32"])
    data = load_data(config.data)
    trainer = Trainer.for_run(config.training, data.signature, "cpu")
    train = functools.partial(trainer.train, trainer.initial, data.train, Turn(0, 1, 0))
    corrections = [
        Correction(),
        Correction(pull=0.01),
        Correction(offset=trainer.initial.trainable * 1e-3),
    ]
    turns = [
        [timeit.timeit(functools.partial(train, c), number=1) for c in corrections]
        for _ in range(15)
    ]
    prox, scaffold = (statistics.median(turn[n] / turn[0] for turn in turns) - 1 for n in (1, 2))
    print(f"a step of {model} over FedAvg's: FedProx {prox:+.0%}, SCAFFOLD {scaffold:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", default="null")
    mnist = ["task=mnist", f"task.path={parser.parse_args().mnist}"]
    for count in (100, 10_000, 1_000_000):
        population(count)
    crf()
    for name in ("mlp", "lenet"):
        step_cost(mnist, name)
