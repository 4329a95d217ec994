"""Train many clients as one computation, with each weight stacked along a new first axis."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.devices import upload
from task.models.dense import is_dense
from task.models.hooks import has_hooks
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.training import schedule
from task.training.fast.stacked_passes import Outer, can_stack, materialised, stacked_pass
from task.training.feeding import Feeder
from task.training.passes import Passes
from task.training.request import Request, Trained
from task.training.sgd import Rule

STACKED_WEIGHTS = {"cpu": 2**20, "cuda": 2**26}
"""The most in one stack. On a CPU, a stack that outgrows the cache is slower."""
FED_VALUES = 2**22
"""About the most input values that are gathered at a time."""

STACKED_TRAINING: ContextVar[Callable[[Passes, Request], Trained | None]] = ContextVar("stacked")
"""Where `engine=batched` takes a client's steps along with others'. It gives None if it cannot."""


def fallback_reason(passes: Passes, request: Request) -> str | None:
    """Return why this client must train alone, if it must."""
    local, pixels = request.local, passes.feeder.pixels
    reasons = {
        "the strategy has a loss of its own": request.loss,
        "the strategy takes its own steps": request.correction.step,
        "the model has PyTorch hooks": has_hooks(passes.layout.model),
        "the model is not linear, mlp, or lenet or cnn without BatchNorm": not can_stack(
            passes.layout.model
        ),
        "the rows are stored sparse, or are windows of a series": not isinstance(
            request.examples.inputs, np.ndarray
        ),
        "convolutions run on a CPU, which gains little by stacking them": (
            passes.device.type == "cpu" and not is_dense(passes.layout.model)
        ),
        "local.optimizer is not sgd": local.optimizer != "sgd",
        "local.accumulate is above 1": local.accumulate > 1,
        "precision is not fp32": passes.precision != "fp32",
        "task.augment is on": pixels and pixels.augment != "none",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def train_stacked(passes: Passes, requests: Sequence[Request]) -> list[Trained]:
    """Return what `Trainer.train` would for each, within rounding."""
    alike = defaultdict(list)
    for n, request in sorted(enumerate(requests), key=lambda pair: -pair[1].steps):
        frozen = request.frozen.names if request.frozen else frozenset()
        alike[request.rule, request.local.clip, frozen].append(n)
    room = STACKED_WEIGHTS[passes.device.type]
    trained, most = dict[int, Trained](), max(1, room // len(requests[0].start.trainable))
    for members in alike.values():
        for part in schedule.chunks(np.array(members), most):
            trained |= dict(zip(part, _train(passes, [requests[n] for n in part]), strict=True))
    return [trained[n] for n in range(len(requests))]


def _train(passes: Passes, requests: Sequence[Request]) -> Iterator[Trained]:
    """They come longest first, so those that still train are always the first few."""
    first, layout, feeder = requests[0], passes.layout, passes.feeder
    rule, frozen_names = first.rule, first.frozen.names if first.frozen else ()
    unfrozen = [n for n, name in enumerate(layout.trainable) if name not in frozen_names]
    bounds = [0, *itertools.accumulate(map(math.prod, layout.shapes))]
    parts = [*itertools.starmap(slice, itertools.pairwise(bounds))]

    def stack(vectors: Sequence[np.ndarray]) -> list[Tensor]:
        """Each tensor is contiguous, or its products would be taken one client at a time."""
        return [
            feeder.upload(np.array([vector[part] for vector in vectors], np.float32)).view(
                -1, *shape
            )
            for part, shape in zip(parts, layout.shapes, strict=True)
        ]

    whole = weights = stack([request.start.trainable for request in requests])
    given, constants = [r.correction.constant(r.start.trainable) for r in requests], []
    if any(constant is not None for constant in given):
        constants = stack([np.zeros(bounds[-1]) if c is None else c for c in given])
    velocities = [torch.zeros_like(weight) for weight in weights] if rule.momentum else []
    losses = torch.zeros(len(requests), dtype=torch.float64, device=passes.device)
    seen = np.zeros(len(requests), np.int64)
    for inputs, labels, lengths in _batches(passes, requests):
        if (count := len(lengths)) < len(weights[0]):
            weights, velocities, constants = (
                [tensor[:count] for tensor in each] for each in (weights, velocities, constants)
            )
        outputs, backward = stacked_pass(passes.layout.model, weights, inputs)
        loss, slope = _losses_and_slopes(passes.objective, outputs, labels, lengths)
        every = backward(slope)
        for n, gradient in zip(
            unfrozen, _clipped([every[n] for n in unfrozen], first.local.clip), strict=True
        ):
            _step(rule, weights[n], gradient, velocities[n:][:1], constants[n:][:1])
        losses[:count].addcmul_(loss, feeder.upload(lengths))
        seen[:count] += lengths
    ends = torch.cat([weight.flatten(1) for weight in whole], 1).cpu().numpy()
    for request, end, total, rows in zip(requests, ends, losses.tolist(), seen, strict=True):
        yield request.trained(request.start._replace(trainable=end), total, int(rows))


def _step(
    rule: Rule,
    weight: Tensor,
    gradient: Tensor | Outer,
    velocity: list[Tensor],
    constant: list[Tensor],
) -> None:
    """`rule.apply`, but a linear layer's gradient goes straight into the tensor that it moves."""
    if not isinstance(gradient, Outer):
        rule.apply([weight], [gradient], velocity, constant)
        return
    slope, inputs = gradient.slope.mT, gradient.inputs
    if velocity:
        direction = velocity[0].baddbmm_(slope, inputs, beta=rule.momentum)
        if rule.shrink:
            direction.add_(weight, alpha=rule.shrink)
        weight.add_(direction.add_(*constant) if constant else direction, alpha=-rule.rate)
    else:
        weight.baddbmm_(slope, inputs, beta=1 - rule.rate * rule.shrink, alpha=-rule.rate)
        if constant:
            weight.add_(*constant, alpha=-rule.rate)


def _batches(
    passes: Passes, requests: Sequence[Request]
) -> Iterator[tuple[Tensor, Tensor, np.ndarray]]:
    """Yield each step's inputs and labels by client, and how many of each one's rows are real.

    A short batch is filled up with the client's first row.
    """
    streams, held = [r.batches() for r in requests], [r.examples for r in requests]
    width = max(
        min(len(r.examples), schedule.step_size(r.local, len(r.examples))) for r in requests
    )
    steps = max(1, FED_VALUES // (len(requests) * width * held[0].inputs[0].size))
    while windows := [w for stream in streams if (w := [*itertools.islice(stream, steps)])]:
        lengths = np.zeros((len(windows[0]), len(windows)), np.int64)
        rows = np.zeros((*lengths.shape, width), np.int64)
        for client, window in enumerate(windows):
            for step, batch in enumerate(window):
                lengths[step, client], rows[step, client, : len(batch)] = len(batch), batch
        for x, y, sizes in zip(*_gathered(passes.feeder, held, rows), lengths, strict=True):
            count = np.count_nonzero(sizes)
            yield x[:count], y[:count], sizes[:count]


def _gathered(feeder: Feeder, held: Sequence[Examples], rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the inputs and labels of `rows`, which go by step, client and place in the batch."""
    each = [*zip(held, rows.swapaxes(0, 1), strict=False)]
    labels = feeder.upload(np.stack([examples.labels[own] for examples, own in each], 1))

    def inputs(examples: Examples, rows: np.ndarray) -> Tensor:
        return feeder.inputs(examples, rows.ravel())[0].unflatten(0, rows.shape)

    if any(examples.inputs is not held[0].inputs for examples in held):
        return torch.stack([inputs(*pair) for pair in each], 1), labels
    stored = np.stack([own if e.rows is None else e.rows[own] for e, own in each], 1)
    return inputs(replace(held[0], rows=None), stored), labels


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


def _clipped(given: list[Tensor | Outer], most: float | None) -> Sequence[Tensor | Outer]:
    if most is None:
        return given
    gradients = [*map(materialised, given)]
    norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    factors = (most / norms).clamp(max=1.0)
    return [g * factors.view(-1, *[1] * (g.ndim - 1)) for g in gradients]
