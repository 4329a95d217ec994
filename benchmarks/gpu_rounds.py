"""Whole rounds of FedAvg on one GPU: Undrift against a plain PyTorch loop over the same clients.

    python benchmarks/gpu_rounds.py --cifar100 FOLDER --ag-news FOLDER [WORK...]

The plain loop keeps the data and the average on the GPU, uses PyTorch's default TF32 convolutions,
and saves nothing. Undrift's rounds include the messages, the checks and the checkpoint.
Neither side evaluates in the rounds that are timed. The bare figure is the limit of CUDA graphs: it
only replays each client's first step on a stream of its own, as often as the client has steps.
"""

import argparse
import copy
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gru_speed import PlainClassifier
from torch import Tensor, nn

from conf.compose import compose
from conf.schema import Config, Pictures
from server_app.loop import run_federation
from task.data.examples import Examples
from task.loading.data import load_data
from task.loading.shares import Shares
from task.models import build_model
from task.training import schedule
from task.training.fast.graphs import capture
from task.training.feeding import Feeder
from task.training.pixels import Pixels
from task.training.sgd import Rule, Sgd
from task.training.trainer import Trainer
from undrift.engines.local import LocalGrid, simulated_nodes

WORKS = {
    "lenet": "experiment=fedprism_cifar100",
    "gru": "experiment=ag_news clients=10 local.steps=100",
    "gru_short": "experiment=ag_news clients=10",
    "mobilenet": "experiment=fedhb_cifar100 personal.new_clients=0",
    "resnet110": "experiment=ssf_cifar100",
}
PLAIN_ROUNDS = 2


def time_ours(config: Config) -> tuple[list[float], list[list[int]]]:
    """Return each round's seconds and clients, but for the first, and the last, which scores."""
    moments, cohorts = list[float](), list[list[int]]()

    def observe(_: Config, record: dict[str, Any]) -> None:
        moments.append(time.perf_counter())
        cohorts.append(record["clients"])

    grid = LocalGrid(simulated_nodes(config.clients or 0), 1, config.engine == "batched")
    with tempfile.TemporaryDirectory() as out:
        run_federation(grid, config.model_copy(update={"out": out}), [observe])
    return np.diff(moments[:-1]).tolist(), cohorts[1:-1]


def plain_batches(config: Config, device: torch.device) -> Callable[..., list[Tensor]]:
    task = config.task
    feeder = Feeder(
        device, Pixels(task.center, task.augment) if isinstance(task, Pictures) else None
    )

    def inputs(examples: Examples, rows: np.ndarray, random: np.random.Generator) -> list[Tensor]:
        if feeder.pixels:
            return feeder.inputs(examples, rows, random)
        tokens, lengths = feeder.draw(examples, rows, None).arrays
        mask = np.arange(lengths.max()) < lengths[:, None]
        return [feeder.upload(array) for array in (tokens[:, : lengths.max()].copy(), mask)]

    return inputs


def time_plain(config: Config, cohorts: Sequence[Sequence[int]]) -> list[float]:
    data, device, local = load_data(config.data), torch.device(config.device), config.local
    shares = Shares(data, config.partition, config.clients or 0, config.seed)
    model: nn.Module = PlainClassifier()
    if isinstance(config.task, Pictures):
        layers = build_model(config.training, data.signature, len(data.signature.classes))
        model = nn.Sequential(*layers.children())
    for weight in model.to(device).parameters():
        weight.data = weight.data.contiguous()
    batches, random = plain_batches(config, device), np.random.default_rng(0)

    def train(examples: Examples) -> None:
        optimiser = torch.optim.SGD(model.parameters(), local.lr, local.momentum)
        every = schedule.step_rows(local, len(examples), random)
        for rows in itertools.islice(every, schedule.step_count(local, len(examples))):
            labels = torch.from_numpy(examples.labels[rows]).to(device, non_blocking=True)
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(*batches(examples, rows, random)), labels).backward()
            optimiser.step()

    seconds = []
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = True, False
    for cohort in cohorts:
        began, clients = time.perf_counter(), [shares.of(client)[0] for client in cohort]
        start = copy.deepcopy(model.state_dict())
        mean = {name: torch.zeros_like(v, dtype=torch.float32) for name, v in start.items()}
        for examples in clients:
            model.load_state_dict(start)
            train(examples)
            for name, values in model.state_dict().items():
                mean[name].add_(values, alpha=len(examples) / sum(map(len, clients)))
        model.load_state_dict(mean)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - began)
    return seconds


def time_bare(config: Config, cohorts: Sequence[Sequence[int]]) -> list[float]:
    data, local, random = load_data(config.data), config.local, np.random.default_rng(0)
    shares = Shares(data, config.partition, config.clients or 0, config.seed)

    def recorded(examples: Examples) -> tuple[torch.cuda.Stream, Callable[[], object]]:
        passes = Trainer.for_run(config.training, data.signature, config.device).passes
        passes.begin_training(random, None, None)
        batch = passes.feed(examples, next(schedule.step_rows(local, len(examples), random)))
        optimiser = Sgd(passes.layout.tensors(), [], Rule(local.lr / 100, local.momentum, 0))

        def step() -> None:
            optimiser.step(passes.batch_gradients(*batch)[1])

        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            step()
            replay = capture(step, torch.cuda.graph_pool_handle())
            replay()
        held.append(step)
        return stream, replay

    seconds, held = [], list[object]()  # a graph does not keep its tensors alive
    for cohort in cohorts:
        clients = [shares.of(client)[0] for client in cohort]
        queues = [[recorded(each)] * schedule.step_count(local, len(each)) for each in clients]
        torch.cuda.synchronize()
        began = time.perf_counter()
        for stream, replay in filter(None, itertools.chain(*itertools.zip_longest(*queues))):
            torch.cuda.set_stream(stream)
            replay()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        torch.cuda.set_stream(torch.cuda.default_stream())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=[*WORKS], help=f"of {', '.join(WORKS)}")
    parser.add_argument("--cifar100", default="null")
    parser.add_argument("--ag-news", default="null")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--set", nargs="+", default=[], help="further settings, as KEY=VALUE")
    options = parser.parse_args()

    print("work: seconds a round of the plain loop, ours, bare graphs, and ours over all rounds")
    for work in options.works:
        path = options.ag_news if "ag_news" in WORKS[work] else options.cifar100
        given = f"{WORKS[work]} strategy=fedavg device=cuda engine=batched task.path={path}".split()
        given += ["workers=1", f"rounds={options.rounds}", f"eval_every={options.rounds}"]
        own = [s for s in options.set if "ag_news" in WORKS[work] or "tokenizer" not in s]
        config = compose([*given, *own])
        ours, cohorts = time_ours(config)
        # The same cohorts on both sides. The plain loop warms up on the first of them.
        timed = cohorts[-PLAIN_ROUNDS:]
        plain = statistics.mean(time_plain(config, [timed[0], *timed])[1:])
        last, bare = map(statistics.mean, (ours[-PLAIN_ROUNDS:], time_bare(config, timed)))
        cells = (f"{seconds:7.3f} ({plain / seconds:4.1f}x)" for seconds in (last, bare))
        print(f"{work:<10} {plain:7.3f}", *cells, f"{statistics.mean(ours):7.3f}", flush=True)


if __name__ == "__main__":
    main()
