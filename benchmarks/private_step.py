"""The CPU time of a step of DP-SGD, in plain steps.

    python benchmarks/private_step.py [MODEL ...]

Both sides run the whole local loop on random rows, and take turns.
"""

import functools
import os
import statistics
import sys
import time
import timeit

import numpy as np

from conf.compose import compose
from task.data.examples import Examples
from task.data.signature import Signature
from task.training.dp_sgd import DpSgd
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

ROWS, TURNS = 4096, 7
INPUTS = {"digits": [64], "mnist": [1, 28, 28]}


def compare(model: str, task: str, batch: int, steps: int) -> None:
    local = [f"local.batch_size={batch}", f"local.steps={steps}", "local.lr=0.01"]
    config, shape = compose([f"task={task}", f"model={model}", *local]), INPUTS[task]
    signature = Signature(classes=list("0123456789"), shape=shape)
    trainer, random = Trainer.for_run(config.training, signature, "cpu"), np.random.default_rng(0)
    inputs = random.integers(256, size=(ROWS, *shape), dtype=np.uint8)
    rows = Examples(
        inputs if shape[1:] else inputs / np.float32(255), random.integers(10, size=ROWS)
    )
    given = trainer.initial, rows, Turn(0, 1, 0), Correction(), config.local
    private = DpSgd(batch / ROWS, 1.0, 1.0, os.urandom(32))
    ways = (
        functools.partial(trainer.train, *given),
        functools.partial(trainer.train_privately, *given, private),
    )
    turns = [
        [timeit.timeit(way, number=1, timer=time.process_time) for way in ways]
        for _ in range(1 + TURNS)
    ][1:]
    plain, noisy = (1e6 * statistics.median(times) / steps for times in zip(*turns, strict=True))
    print(
        f"{model} of {len(trainer.initial.trainable):,} weights, batch {batch}: "
        f"{plain:.0f} µs plain, {noisy:.0f} µs private, {noisy / plain:.1f} times"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["mlp"]:
        is_dense = name in ("linear", "mlp")
        for data in INPUTS if is_dense else ["mnist"]:
            for size in (16, 64, 256):
                compare(name, data, size, 200 if is_dense else 256 // size * 2)
