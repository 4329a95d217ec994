"""Train many clients as one computation, with each weight stacked along a new first axis."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from task.models.dense import has_hooks, is_dense
from task.models.stacked import can_stack, stacked_pass
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.training import schedule
from task.training.devices import upload
from task.training.request import Request, Trained
from task.training.trainer import Trainer

STACKED_WEIGHTS = {"cpu": 2**19, "cuda": 2**26}
"""The most in one stack. On a CPU, a stack that outgrows the cache takes twice the time."""
FED_VALUES = 2**22
"""About the most input values that are gathered at a time."""


def obstacle(trainer: Trainer, request: Request) -> str | None:
    """Return why this client must train alone, if it must."""
    local, pixels = request.local, trainer.feeder.pixels
    reasons = {
        "the strategy has a loss of its own": request.loss,
        "the strategy takes its own steps": request.correction.step,
        "the model has PyTorch hooks": has_hooks(trainer.model),
        "the model is not linear, mlp, or lenet or cnn without BatchNorm": not can_stack(
            trainer.model
        ),
        "the rows are stored sparse, or are windows of a series": not isinstance(
            request.examples.inputs, np.ndarray
        ),
        "convolutions run on a CPU, which gains little by stacking them": (
            trainer.device.type == "cpu" and not is_dense(trainer.model)
        ),
        "local.optimizer is not sgd": local.optimizer != "sgd",
        "local.accumulate is above 1": local.accumulate > 1,
        "precision is not fp32": trainer.precision != "fp32",
        "task.augment is on": pixels and pixels.augment != "none",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def train_together(trainer: Trainer, requests: Sequence[Request]) -> list[Trained]:
    """Return what `trainer.train` would for each, within rounding."""
    alike = defaultdict(list)
    for n, request in sorted(enumerate(requests), key=lambda pair: -pair[1].steps):
        frozen = request.frozen.names if request.frozen else frozenset()
        alike[request.rule, request.local.clip, frozen].append(n)
    room = STACKED_WEIGHTS[trainer.device.type]
    trained, most = dict[int, Trained](), max(1, room // len(trainer.initial.trainable))
    for members in alike.values():
        for part in schedule.chunks(np.array(members), most):
            trained |= dict(zip(part, _train(trainer, [requests[n] for n in part]), strict=True))
    return [trained[n] for n in range(len(requests))]


def _train(trainer: Trainer, requests: Sequence[Request]) -> Iterator[Trained]:
    """They come longest first, so those that still train are always the first few."""
    first, layout = requests[0], trainer.layout
    rule, still = first.rule, first.frozen.names if first.frozen else ()
    moving = [n for n, name in enumerate(layout.trainable) if name not in still]
    sizes = [tensor.numel() for tensor in layout.tensors()]

    def stack(vectors: Sequence[np.ndarray]) -> list[Tensor]:
        columns = trainer.feeder.upload(np.stack(vectors, dtype=np.float32)).split(sizes, 1)
        return [
            column.contiguous().view(-1, *shape)
            for column, shape in zip(columns, layout.shapes, strict=True)
        ]

    weights, constants = stack([request.start.trainable for request in requests]), []
    given = [request.correction.constant(request.start.trainable) for request in requests]
    if any(constant is not None for constant in given):
        constants = stack([np.zeros(sum(sizes)) if c is None else c for c in given])
    velocities = [torch.zeros_like(weight) for weight in weights] if rule.momentum else []
    losses = torch.zeros(len(requests), dtype=torch.float64, device=trainer.device)
    seen = np.zeros(len(requests), np.int64)
    for inputs, labels, lengths in _batches(trainer, requests):
        count = len(lengths)
        outputs, backward = stacked_pass(trainer.model, [w[:count] for w in weights], inputs)
        loss, slope = _losses_and_slopes(trainer.objective, outputs, labels, lengths)
        every = backward(slope)
        gradients = _clipped([every[n] for n in moving], first.local.clip)
        own, velocity, constant = (
            [tensors[n][:count] for n in moving if tensors]
            for tensors in (weights, velocities, constants)
        )
        rule.apply(own, gradients, velocity, constant)
        losses[:count] += loss.double() * trainer.feeder.upload(lengths)
        seen[:count] += lengths
    ends = torch.cat([weight.flatten(1) for weight in weights], 1).cpu().numpy()
    for request, end, total, rows in zip(requests, ends, losses.tolist(), seen, strict=True):
        yield request.trained(request.start._replace(trainable=end), total, int(rows))


def _batches(
    trainer: Trainer, requests: Sequence[Request]
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """Yield each step's inputs and labels by client, and how many of each one's rows are real.

    A short batch is filled up with repeats of its own rows.
    """
    feeder, streams = trainer.feeder, [request.batches() for request in requests]
    width = max(
        min(len(r.examples), schedule.step_size(r.local, len(r.examples))) for r in requests
    )
    values = len(requests) * width * requests[0].examples.inputs[0].size
    steps = max(1, FED_VALUES // values)
    while windows := [w for stream in streams if (w := [*itertools.islice(stream, steps)])]:
        lengths = np.zeros((len(windows[0]), len(windows)), np.int64)
        inputs, labels = [], []
        for n, window in enumerate(windows):
            lengths[: len(window), n] = [*map(len, window)]
            rows = np.concatenate([r if len(r) == width else np.resize(r, width) for r in window])
            inputs.append(feeder.inputs(requests[n].examples, rows)[0])
            labels.append(feeder.upload(requests[n].examples.labels[rows]))
        by_step = (
            pad_sequence([own.unflatten(0, (-1, width)) for own in each])
            for each in (inputs, labels)
        )
        for x, y, sizes in zip(*by_step, lengths, strict=True):
            count = np.count_nonzero(sizes)
            yield x[:count], y[:count], sizes[:count]


def _losses_and_slopes(
    objective: Objective, outputs: Tensor, labels: Tensor, lengths: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Each loss sees its client's real rows alone, so it need not be a sum over rows."""
    if type(objective) is Classes and labels.ndim == 2:
        real = np.arange(labels.shape[1]) < lengths[:, None]
        shares = torch.from_numpy(real / lengths[:, None]).to(outputs.dtype)
        return objective.stacked_losses_and_slopes(outputs, labels, upload(shares, labels.device))
    losses, slopes = outputs.new_zeros(len(outputs)), torch.zeros_like(outputs)
    for n, length in enumerate(lengths.tolist()):
        own = outputs[n, :length], labels[n, :length]
        losses[n], slopes[n, :length] = objective.loss_and_slope(*own)
    return losses, slopes


def _clipped(gradients: list[Tensor], most: float | None) -> list[Tensor]:
    if most is None:
        return gradients
    norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    factors = (most / norms).clamp(max=1.0)
    return [g * factors.view(-1, *[1] * (g.ndim - 1)) for g in gradients]
