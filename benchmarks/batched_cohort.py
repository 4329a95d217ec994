"""What stepping a cohort together with `torch.func.vmap` would gain over one client at a time.

    python benchmarks/batched_cohort.py [--device cuda]

The work is a round of the benchmark with 1,000 small clients, on random images.
"""

import argparse
import statistics
import timeit

import numpy as np
import torch
from torch import Tensor, nn

from conf.compose import compose
from task.data.examples import Examples
from task.data.signature import Signature
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

COHORT, ROWS, BATCH, SHAPE = 50, 60, 10, [1, 28, 28]


def compare(model: str, device: str) -> None:
    config = compose(["task=mnist", f"model={model}", f"local.batch_size={BATCH}"])
    trainer = Trainer.for_run(
        config.training, Signature(classes=list("0123456789"), shape=SHAPE), device
    )
    random = np.random.default_rng(0)
    images = random.integers(256, size=(COHORT, ROWS, *SHAPE), dtype=np.uint8)
    labels = random.integers(10, size=(COHORT, ROWS))
    cohort = Examples(images.reshape(-1, *SHAPE), labels.ravel())
    stacked = [torch.from_numpy(array).to(device).split(BATCH, 1) for array in (images, labels)]
    # vmap cannot lay images out channels last.
    network = nn.Sequential(*trainer.model.children())

    def in_turn() -> None:
        for client, rows in enumerate(np.arange(len(cohort)).reshape(COHORT, ROWS)):
            trainer.train(trainer.initial, cohort.select(rows), Turn(0, 1, client), Correction())

    def loss(weights: dict[str, Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
        logits = torch.func.functional_call(network, weights, inputs)
        return nn.functional.cross_entropy(logits, targets)

    def together() -> None:
        weights = {n: torch.stack([w.detach()] * COHORT) for n, w in network.named_parameters()}
        for inputs, targets in zip(*stacked, strict=True):
            gradients = torch.func.vmap(torch.func.grad(loss))(weights, inputs / 255, targets)
            for name, weight in weights.items():
                weight.sub_(gradients[name], alpha=config.local.lr)
        torch.cat([weight.flatten(1) for weight in weights.values()], 1).cpu()

    turns = [[timeit.timeit(way, number=1) for way in (in_turn, together)] for _ in range(10)][1:]
    plain, batched = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"{model}: {plain:.0f} ms in turn, {batched:.0f} ms together")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name in ("mlp", "lenet"):
        compare(name, parser.parse_args().device)
