"""The steps of one round under `engine=batched`, beside one client at a time.

    python benchmarks/batched_cohort.py [--device cuda]

The clients hold random images. Uneven ones have log-normal sizes with the same median.
On a GPU it also times them unstacked, as CUDA graphs on their own streams.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

from conf.compose import compose
from task.data.examples import Examples
from task.data.signature import Signature
from task.training.fast.replicas import Replicas
from task.training.fast.stacking import train_stacked
from task.training.request import Request, Turn
from task.training.sgd import Correction
from task.training.trainer import Trainer
from undrift.engines.batched import run_interleaved

WORK = (
    # model, image size, clients, rows of each, batch, spread of their logarithm
    ("linear", 8, 4, 150, 32, 0.5),
    ("mlp", 8, 10, 120, 32, 0.5),
    ("mlp", 8, 20, 60, 32, 0.5),
    ("mlp", 28, 50, 60, 10, 0),
    ("mlp", 28, 50, 60, 10, 1),
    ("lenet", 28, 50, 60, 10, 0),
    ("lenet", 28, 10, 256, 64, 0),
)


def compare(
    device: str, model: str, size: int, clients: int, rows: int, batch: int, spread: float
) -> None:
    config = compose(["task=mnist", f"model={model}", f"local.batch_size={batch}"])
    signature = Signature(classes=list("0123456789"), shape=[1, size, size])
    trainer, random = Trainer.for_run(config.training, signature, device), np.random.default_rng(0)
    requests = []
    for client, count in enumerate(
        np.ceil(rows * random.lognormal(0, spread, clients)).astype(int)
    ):
        images = random.integers(256, size=(count, 1, size, size), dtype=np.uint8)
        examples, turn = Examples(images, random.integers(10, size=count)), Turn(0, 1, client)
        requests.append(
            Request(trainer.initial, examples, turn, Correction(), config.local, None, None)
        )

    calls = [partial(trainer.train, r.start, r.examples, r.turn, r.correction) for r in requests]
    ways: dict[str, Callable[[], object]] = {
        "in turn": lambda: [call() for call in calls],
        "together": lambda: train_stacked(trainer.passes, requests),
    }
    if trainer.device.type == "cuda":
        replicas = Replicas(trainer.passes)
        ways["as graphs"] = lambda: run_interleaved(
            [partial(replicas.train, r, False) for r in requests]
        )
    turns = [[timeit.timeit(way, number=1) for way in ways.values()] for _ in range(7)][2:]
    medians = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(
        f"{model} at {size} pixels, {clients} {'uneven' if spread else 'even'} clients of {rows}, "
        f"batch {batch}: "
        + ", ".join(f"{ms:.1f} ms {way}" for ms, way in zip(medians, ways, strict=True))
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for work in WORK:
        compare(parser.parse_args().device, *work)
