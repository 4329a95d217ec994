"""A model's forward and backward passes over examples, at the run's precision."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import Local, Precision
from task.data.examples import Examples
from task.models.dense import has_written_gradients, written_gradients
from task.models.weights import Layout
from task.objectives.scoring import Scoring
from task.training import schedule
from task.training.feeding import Feeder, evaluation_order

FP16_LOSS_SCALE = 2.0**14
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Passes:
    """Computes at whatever weights the model holds."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        scoring: Scoring,
        feeder: Feeder,
        precision: Precision,
    ) -> None:
        self._model, self._scoring = model, scoring
        self._feeder, self._precision = feeder, precision
        self._parameters = list(layout.trainable.values())
        self._detached = [parameter.data for parameter in self._parameters]
        self._batch_norms = [
            m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        ]
        self._augmentation: np.random.Generator | None = None
        self.is_written = precision == "fp32" and has_written_gradients(model)
        """Whether gradients come from our own formulas, and so share memory with nothing."""

    def begin_training(self, random: np.random.Generator) -> None:
        """Draw dropout and augmentation from `random` from now on."""
        self._model.train()
        seed, self._augmentation = int(random.integers(2**63)), random
        torch.default_generator.manual_seed(seed)
        if self._feeder.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    @torch.no_grad()
    def outputs(self, examples: Examples) -> np.ndarray:
        self._model.eval()
        self._augmentation = None
        order, size = evaluation_order(examples)
        outputs = [self._forward(examples, rows) for rows in schedule.chunks(order, size)]
        return torch.cat(outputs).cpu().numpy()[np.argsort(order)]

    def gradients(
        self, examples: Examples, rows: np.ndarray, local: Local
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the mean loss over `rows` and its clipped gradient, a batch at a time."""
        losses: list[Tensor] = []
        total: list[Tensor] = []
        for batch in schedule.chunks(rows, local.batch_size):
            loss, gradients = self._batch_gradients(examples, batch)
            if (share := len(batch) / len(rows)) < 1:
                loss, gradients = loss * share, [gradient * share for gradient in gradients]
            total = [a + b for a, b in zip(total, gradients, strict=True)] if total else gradients
            losses.append(loss)
        total = [gradient.coalesce() if gradient.is_sparse else gradient for gradient in total]
        if local.clip is not None:
            factor = (local.clip / _norm(total)).clamp(max=1.0)
            total = [(g * factor).coalesce() if g.is_sparse else g * factor for g in total]
        return sum(losses[1:], losses[0]), total

    def _forward(self, examples: Examples, rows: np.ndarray) -> Tensor:
        inputs = self._feeder.inputs(examples, rows, self._augmentation)
        with self._autocast():
            outputs: Tensor = self._model(*inputs).float()
        return outputs

    def _batch_gradients(self, examples: Examples, rows: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        labels = self._feeder.upload(examples.labels[rows])
        if self.is_written:
            [inputs] = self._feeder.inputs(examples, rows, self._augmentation)
            return written_gradients(
                self._detached, inputs, lambda out: self._scoring.judge(out, labels)
            )
        # A short last batch of one example has no statistics of its own to normalise by.
        with _frozen(self._batch_norms) if len(rows) == 1 else nullcontext():
            loss = self._scoring.loss(self._forward(examples, rows), labels)
        return loss.detach(), self._backward(loss)

    def _autocast(self) -> AbstractContextManager[object]:
        if self._precision == "fp32":
            return nullcontext()
        return torch.autocast(self._feeder.device.type, _AUTOCAST[self._precision])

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


@contextmanager
def _frozen(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.eval()
    yield
    for module in training:
        module.train()


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return nn.utils.get_total_norm(values)
