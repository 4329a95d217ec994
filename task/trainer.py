"""The one local training loop, which every algorithm and engine uses."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import Config, Local, Precision
from task import schedule
from task.devices import pick_device
from task.examples import Examples, Signature
from task.metrics import Tally
from task.models import build_model
from task.seeds import stream
from task.sgd import Correction, Rule, Sgd
from task.weights import Layout, Weights

EVALUATION_BATCH = 64
FP16_LOSS_SCALE = 2.0**14
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Turn:
    """One client's turn in one round, which keys its random streams."""

    seed: int
    round: int
    client: int
    work: float = 1.0
    """The share of its steps that the client takes."""

    def stream(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose, self.round, self.client)


@dataclass(frozen=True)
class Trained:
    weights: Weights
    update: np.ndarray
    """The change in the trainable weights."""
    loss: float
    """The mean loss over the examples seen, without any correction."""
    examples: int
    steps: int
    reach: float
    """How far these steps move along a constant unit gradient: steps * rate for plain SGD."""


class Trainer:
    """Trains and scores any weights on one reusable model."""

    def __init__(
        self,
        model: nn.Module,
        local: Local,
        device: str = "cpu",
        precision: Precision = "fp32",
        loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    ) -> None:
        self._device = pick_device(device)
        self.model = model.to(self._device)
        self.layout = Layout(self.model)
        self._parameters = list(self.layout.trainable.values())
        self._local, self._precision, self._loss = local, precision, loss

    @classmethod
    def for_run(cls, config: Config, signature: Signature, device: str) -> "Trainer":
        torch.set_num_threads(config.threads)
        torch.backends.cudnn.allow_tf32 = False  # cuDNN's default rounds fp32 to 10 bits
        model = build_model(config.model, signature, config.seed)
        return cls(model, config.local, device, config.precision)

    def train(
        self, start: Weights, examples: Examples, turn: Turn, correction: Correction
    ) -> Trained:
        local = self._local
        rate = schedule.learning_rate(local, turn.round)
        rule = Rule(rate, local.momentum, local.weight_decay + correction.pull)
        steps = schedule.step_count(local, len(examples), turn.work)
        batches = schedule.step_rows(local, len(examples), turn.stream("batches"))
        total_loss, seen = torch.zeros((), dtype=torch.float64, device=self._device), 0

        self._begin(start, turn.stream("dropout"))
        with Sgd(self.model, self.layout, rule, _constant(correction, start), steps) as sgd:
            for rows in itertools.islice(batches, steps):
                loss, gradients = self._step_gradients(examples, rows)
                sgd.step(gradients)
                total_loss.add_(loss, alpha=len(rows))
                seen += len(rows)

        end = self.layout.read()
        update = end.trainable - start.trainable
        return Trained(end, update, total_loss.item() / seen, seen, steps, rule.reach(steps))

    def gradient(self, weights: Weights, examples: Examples, turn: Turn) -> np.ndarray:
        """Return the mean gradient over `examples`, clipped and decayed as training's are."""
        local = self._local
        total = np.zeros(len(weights.trainable))
        parts = self.layout.split(total)
        order = turn.stream("gradient batches").permutation(len(examples))
        self._begin(weights, turn.stream("gradient dropout"))
        for rows in schedule.chunks(order, local.batch_size * local.accumulate):
            for part, gradient in zip(parts, self._step_gradients(examples, rows)[1], strict=True):
                part.add_(gradient.double(), alpha=len(rows) / len(examples))
        mean: np.ndarray = torch.cat([part.reshape(-1) for part in parts]).float().cpu().numpy()
        mean += np.float32(local.weight_decay) * weights.trainable
        return mean

    @torch.no_grad()
    def evaluate(self, weights: Weights, examples: Examples, classes: int) -> Tally:
        self.layout.write(weights)
        self.model.eval()
        tally = Tally.empty(classes)
        for rows in schedule.chunks(np.arange(len(examples)), EVALUATION_BATCH):
            batch = examples.take(rows)
            logits, loss = self._forward(batch)
            tally += Tally.of(batch.labels, logits.argmax(1).cpu().numpy(), loss.item(), classes)
        return tally

    def _begin(self, weights: Weights, random: np.random.Generator) -> None:
        self.layout.write(weights)
        self.model.train()
        seed = int(random.integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def _forward(self, batch: Examples) -> tuple[Tensor, Tensor]:
        inputs = [torch.from_numpy(batch.inputs).to(self._device)]
        if batch.offsets is not None:
            inputs = [inputs[0].long(), torch.from_numpy(batch.offsets)]
        with self._autocast():
            logits = self.model(*inputs).float()
        return logits, self._loss(logits, torch.from_numpy(batch.labels).to(self._device))

    def _autocast(self) -> AbstractContextManager[object]:
        if self._precision == "fp32":
            return nullcontext()
        return torch.autocast(self._device.type, _AUTOCAST[self._precision])

    def _step_gradients(self, examples: Examples, rows: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        """Return the mean loss over `rows` and its clipped gradient, a batch at a time."""
        losses: list[Tensor] = []
        total: list[Tensor] = []
        for batch in schedule.chunks(rows, self._local.batch_size):
            loss = self._forward(examples.take(batch))[1]
            if len(batch) < len(rows):
                loss = loss * (len(batch) / len(rows))
            gradients = self._backward(loss)
            total = [a + b for a, b in zip(total, gradients, strict=True)] if total else gradients
            losses.append(loss.detach())
        total = [gradient.coalesce() if gradient.is_sparse else gradient for gradient in total]
        if self._local.clip is not None:
            factor = (self._local.clip / _norm(total)).clamp(max=1.0)
            total = [(g * factor).coalesce() if g.is_sparse else g * factor for g in total]
        return sum(losses[1:], losses[0]), total

    def _backward(self, loss: Tensor) -> list[Tensor]:
        if self._precision != "fp16":
            return list(torch.autograd.grad(loss, self._parameters, materialize_grads=True))
        # An overflow is retried at a lower scale, not skipped, so the step count stays true.
        scale = FP16_LOSS_SCALE
        while True:
            scaled = torch.autograd.grad(
                loss * scale, self._parameters, retain_graph=True, materialize_grads=True
            )
            gradients = [gradient * (1 / scale) for gradient in scaled]
            if scale <= 1 or _norm(gradients).isfinite():
                return gradients
            scale /= 4


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return nn.utils.get_total_norm(values)


def _constant(correction: Correction, start: Weights) -> np.ndarray | None:
    """Return the part of the correction that does not depend on the weights."""
    if not correction.pull:
        return correction.offset
    anchor = start.trainable if correction.anchor is None else correction.anchor
    constant: np.ndarray = np.float32(-correction.pull) * anchor
    if correction.offset is not None:
        constant += correction.offset
    return constant
