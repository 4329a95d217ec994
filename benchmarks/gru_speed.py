"""GRU training speed on one core: Undrift's loop against a plain PyTorch loop.

    python benchmarks/gru_speed.py [--path AG_NEWS_FOLDER] [--device cuda] [--bf16]

Without --path it uses random texts whose lengths are like AG News's.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from conf.compose import compose
from task.data.examples import Examples
from task.data.signature import Signature
from task.loading.data import load_data
from task.training.sgd import Correction
from task.training.trainer import Trainer, Turn

BATCH, MAX_TOKENS, VOCABULARY = 16, 128, 30_522


class PlainClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 128)
        self.gru = nn.GRU(128, 256, batch_first=True)
        self.head = nn.Linear(256, 4)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.gru(self.embedding(tokens))[0] * mask.unsqueeze(-1)
        return self.head.forward(states.sum(1) / mask.sum(1, keepdim=True))


def plain_loop(examples: Examples, device: str, *, per_batch: bool) -> Callable[[], object]:
    assert examples.offsets is not None
    lengths = torch.from_numpy(np.diff(examples.offsets))
    mask = torch.arange(MAX_TOKENS) < lengths.unsqueeze(1)
    tokens = torch.zeros(mask.shape, dtype=torch.int64)
    tokens[mask] = torch.from_numpy(examples.inputs).long()
    labels = torch.from_numpy(examples.labels)
    model = PlainClassifier().to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    def train() -> float:
        for rows in torch.randperm(len(examples)).split(BATCH):
            width = int(lengths[rows].max()) if per_batch else MAX_TOKENS
            optimiser.zero_grad()
            logits = model(tokens[rows, :width].to(device), mask[rows, :width].to(device))
            loss = nn.functional.cross_entropy(logits, labels[rows].to(device))
            loss.backward()
            optimiser.step()
        return loss.item()

    return train


def random_texts(count: int) -> Examples:
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(50), 0.33, count).astype(int).clip(3, MAX_TOKENS)
    tokens = (random.zipf(1.2, lengths.sum()) % VOCABULARY).astype(np.int32)
    return Examples(tokens, random.integers(4, size=count), np.cumsum([0, *lengths]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true", help="also time precision=bf16")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    config = compose(["task=ag_news", f"task.path={options.path or 'null'}"])
    count = options.steps * BATCH
    if options.path:
        examples = load_data(config.data).train.take(np.arange(count))
    else:
        examples = random_texts(count)
    signature = Signature(classes=list("1234"), shape=[VOCABULARY])
    trainer = Trainer.for_run(config.training, signature, options.device)
    start = trainer.layout.read()

    def ours(correction: Correction) -> Callable[[], object]:
        return lambda: trainer.train(start, examples, Turn(0, 1, 0), correction)

    loops: dict[str, Callable[[], object]] = {
        "plain, padded to 128": plain_loop(examples, options.device, per_batch=False),
        "plain, padded per batch": plain_loop(examples, options.device, per_batch=True),
        "Undrift, FedAvg": ours(Correction()),
        "Undrift, FedProx": ours(Correction(pull=0.01)),
        "Undrift, SCAFFOLD": ours(Correction(offset=start.trainable * 1e-3)),
    }
    if options.bf16:
        halved = config.model_copy(update={"precision": "bf16"})
        narrow = Trainer.for_run(halved.training, signature, options.device)
        loops["Undrift, bf16"] = lambda: narrow.train(start, examples, Turn(0, 1, 0), Correction())
    rates: dict[str, list[float]] = {name: [] for name in loops}
    # The loops take turns, so a change in the machine's load falls on all. The first is a warm-up.
    for repeat, (name, loop) in itertools.product(range(options.repeats + 1), loops.items()):
        began = clock()
        loop()
        if repeat:
            rates[name].append(count / (clock() - began))

    print(f"{len(examples.inputs) / count:.0f} tokens an example, on {options.device}")
    for name, measured in rates.items():
        ratios = [a / b for a, b in zip(measured, rates["plain, padded to 128"], strict=True)]
        print(
            f"{name:<24} {statistics.median(measured):6.0f} examples/s  "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
