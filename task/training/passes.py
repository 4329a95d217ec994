"""A model's forward and backward passes over examples, at the run's precision."""

import copy
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from conf.schema import Local, Precision
from task.data.examples import Examples
from task.models.groups import Group
from task.models.hooks import has_hooks
from task.models.outputs import features_of, predictions
from task.models.pretrained.base import Pretrained
from task.models.text import BagClassifier, GruClassifier
from task.models.weights import Layout, Weights, as_real
from task.objectives.base import Objective
from task.targets import is_ours
from task.training import schedule
from task.training.batch import Batch, Loss
from task.training.feeding import Features, Feeder, HostBatch, evaluation_order
from task.training.process import deterministic_kernels

FP16_LOSS_SCALE = 2.0**14
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}

LossAndGradient = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a batch's outputs to its loss, and that loss's gradient in the outputs."""


class Manual(NamedTuple):
    """A model's passes by our own formulas, from its detached weights and a batch's inputs."""

    gradients: Callable[[list[Tensor], Tensor, LossAndGradient], tuple[Tensor, list[Tensor]]]
    """Gives the loss and its gradients, without autograd."""
    outputs: Callable[[list[Tensor], Tensor], Tensor] | None = None
    """For a model whose own forward pass is slower."""


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, _AUTOCAST[precision])


class Passes:
    """Computes at whatever weights the model holds."""

    def __init__(
        self,
        layout: Layout,
        objective: Objective,
        feeder: Feeder,
        precision: Precision,
        manual: Manual | None,
    ) -> None:
        """`manual` is for the whole model, or for its head if the `feeder` gives features."""
        self.layout, self._model, self.objective = layout, layout.model, objective
        self.feeder, self.precision, self.device = feeder, precision, feeder.device
        self.can_pad = type(self._model) in (BagClassifier, GruClassifier)
        self.has_features, self._manual = feeder.gives_features, manual
        self._batch_norms = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
        }
        # Our own small models repeat as they are. Others may hold attention, or any kernel.
        is_known = is_ours(type(self._model)) and not isinstance(self._model, Pretrained)
        self._forces_determinism = self.device.type == "cuda" and not is_known
        self._is_repeatable = True
        self._augmentation: np.random.Generator | None = None

    def copy(self) -> "Passes":
        """Return the passes of a second model, which shares only the weights that never train."""
        # `to` moves an RNN's weights into one block, as cuDNN wants them, so it shares none.
        modules = (m for m in self._model.modules() if not isinstance(m, nn.RNNBase))
        weights = (weight for module in modules for weight in module.parameters(recurse=False))
        shared = {id(weight): weight for weight in weights if not weight.requires_grad}
        layout = Layout(copy.deepcopy(self._model, shared).to(self.device), self.layout.structure)
        return Passes(layout, self.objective, self.feeder, self.precision, self._manual)

    def owners(self) -> list[object]:
        """Return the objects whose code a step runs."""
        return [*self._model.modules(), self.objective]

    def begin_training(
        self, random: np.random.Generator, loss: Loss | None, frozen: Group | None
    ) -> None:
        """From now on draw dropout and augmentation from `random`, and descend on `loss`."""
        self._model.train()
        seed, self._augmentation, self._loss = int(random.integers(2**63)), random, loss
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        frozen_names, trainable = frozen.names if frozen else frozenset(), self.layout.trainable
        for name, norm in self._batch_norms.items():
            if f"{name}.running_mean" in frozen_names:
                norm.eval()
        self.unfrozen = [n for n, name in enumerate(trainable) if name not in frozen_names]
        """Which of the trainable tensors get gradients."""
        self._parameters = [
            weight for name, weight in trainable.items() if name not in frozen_names
        ]
        self._detached = self.layout.tensors()
        self.has_manual_gradients = not loss and self._is_manual()
        """Whether gradients come from our own formulas, and so share memory with nothing."""

    def _is_manual(self) -> bool:
        """Our own formulas would never call a hook."""
        is_plain = self.precision == "fp32" and not self.has_features
        return bool(self._manual) and is_plain and not has_hooks(self._model)

    @torch.no_grad()
    def outputs(self, examples: Examples) -> np.ndarray:
        self._model.eval()
        order, size = evaluation_order(examples)
        inputs = (self.feeder.inputs(examples, rows) for rows in schedule.chunks(order, size))
        if self._manual and (manual := self._manual.outputs) and self._is_manual():
            weights = self.layout.tensors()
            parts = [predictions(manual(weights, *batch), self.objective) for batch in inputs]
        else:
            parts = [*map(self._forward, inputs)]
        return torch.cat(parts).cpu().numpy()[np.argsort(order)]

    def frozen_batches(self, weights: Weights, examples: Examples) -> Iterator[Batch]:
        for rows in schedule.chunks(*evaluation_order(examples)):
            labels = self.feeder.upload(examples.labels[rows])
            yield self._frozen_batch(self.feeder.inputs(examples, rows), labels, weights)

    def gradients(
        self, examples: Examples, rows: np.ndarray, local: Local
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the task's mean loss over `rows` and the clipped gradient, a batch at a time."""
        batches = (self.feed(examples, part) for part in schedule.chunks(rows, local.batch_size))
        return self.accumulated(batches, len(rows), local.clip)

    def accumulated(
        self, batches: Iterable[tuple[list[Tensor], Tensor]], rows: int, clip: float | None
    ) -> tuple[Tensor, list[Tensor]]:
        losses: list[Tensor] = []
        total: list[Tensor] = []
        for inputs, labels in batches:
            loss, gradients = self.batch_gradients(inputs, labels)
            if (share := len(labels) / rows) < 1:
                loss, gradients = loss * share, [gradient * share for gradient in gradients]
            total = [a + b for a, b in zip(total, gradients, strict=True)] if total else gradients
            losses.append(loss)
        total = [gradient.coalesce() if gradient.is_sparse else gradient for gradient in total]
        if clip is not None:
            factor = (clip / _norm(total)).clamp(max=1.0)
            total = [(g * factor).coalesce() if g.is_sparse else g * factor for g in total]
        return sum(losses[1:], losses[0]), total

    def repeatable(
        self, examples: Examples, rows: np.ndarray, local: Local
    ) -> Callable[[], tuple[Tensor, list[Tensor]]]:
        """Return `gradients` as a function whose every call draws the same dropout and
        augmentation. Only the first call moves the buffers."""
        rewind, calls = self.rng_checkpoint(), iter([True])

        def gradients() -> tuple[Tensor, list[Tensor]]:
            if next(calls, False):
                return self.gradients(examples, rows, local)
            rewind()
            with restored_buffers(self._model):
                return self.gradients(examples, rows, local)

        return gradients

    def rng_checkpoint(self) -> Callable[[], None]:
        """Return a function that sets dropout's and augmentation's generators back to here."""
        assert self._augmentation
        device, generator = self.device, self._augmentation.bit_generator
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        on_cpu, drawn = torch.get_rng_state(), generator.state

        def rewind() -> None:
            torch.set_rng_state(on_cpu)
            generator.state = drawn
            if on_gpu is not None:
                torch.cuda.set_rng_state(on_gpu, device)

        return rewind

    def _forward(self, inputs: Sequence[Tensor]) -> Tensor:
        if isinstance(inputs, Features):
            return predictions(cast(Pretrained, self._model).from_features(*inputs), self.objective)
        with autocast(self.device, self.precision), self._kernels(is_strict=False):
            returned = self._model(*inputs)
        return predictions(returned, self.objective).float()

    def _batch(self, inputs: Sequence[Tensor], labels: Tensor) -> Batch:
        head, entered = self._model.get_submodule(self.layout.head), list[Tensor]()
        with head.register_forward_pre_hook(lambda _, given: entered.extend(given[:1])):
            outputs = self._forward(inputs)
        features = None
        if entered and (self.layout.head or not any(head.children())):
            features = features_of(head, entered[-1])
        given = inputs.original() if isinstance(inputs, Features) else inputs
        return Batch(
            given[0] if len(given) == 1 else tuple(given),
            labels,
            outputs,
            self.objective.loss(outputs, labels),
            features,
            functools.partial(self._frozen_batch, inputs, labels),
            self.objective.loss,
        )

    @torch.no_grad()
    def _frozen_batch(self, inputs: Sequence[Tensor], labels: Tensor, weights: Weights) -> Batch:
        twin = self._twin
        twin.layout.write(weights)
        return twin._batch(inputs, labels)

    @functools.cached_property
    def _twin(self) -> "Passes":
        """A second model, so that the first stays as it is in the middle of a step."""
        (twin := self.copy())._model.eval()
        return twin

    def feed(self, examples: Examples, rows: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """Return a training batch's inputs and labels."""
        labels = self.feeder.upload(examples.labels[rows])
        return self.feeder.inputs(examples, rows, self._augmentation), labels

    def draw(self, examples: Examples, rows: np.ndarray) -> HostBatch:
        """Do the host's half of `feed`, in shapes that recur. The labels come last."""
        drawn = self.feeder.draw(examples, rows, self._augmentation)
        drawn.arrays.append(examples.labels[rows])
        return drawn

    def assemble(self, drawn: HostBatch, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        return self.feeder.assemble(tensors[:-1], drawn.resident), tensors[-1]

    def is_manual_for(self, inputs: Sequence[Tensor]) -> bool:
        """Whether our own formulas give the gradients for these inputs."""
        return self.has_manual_gradients or (
            isinstance(inputs, Features) and inputs.is_linear and not self._loss
        )

    def batch_gradients(self, inputs: list[Tensor], labels: Tensor) -> tuple[Tensor, list[Tensor]]:
        if self.is_manual_for(inputs):
            assert self._manual
            loss, gradients = self._manual.gradients(
                self._detached, inputs[0], lambda out: self.objective.loss_and_slope(out, labels)
            )
            return loss, [gradients[n] for n in self.unfrozen]
        # A short last batch of one example has no statistics of its own to normalise by.
        with _evaluating([*self._batch_norms.values()]) if len(labels) == 1 else nullcontext():
            if self._loss is None:
                loss = total = self.objective.loss(self._forward(inputs), labels)
            else:
                batch = self._batch(inputs, labels)
                loss, total = batch.loss, _checked(self._loss(batch))
        return loss.detach(), [*map(as_real, self._backward(total))]

    def _kernels(self, is_strict: bool) -> AbstractContextManager[None]:
        return deterministic_kernels(is_strict) if self._forces_determinism else nullcontext()

    def _backward(self, loss: Tensor) -> list[Tensor]:
        if self.precision != "fp16":
            return self._differentiated(loss)
        # An overflow is retried at a lower scale, not skipped, so the step count stays true.
        scale = FP16_LOSS_SCALE
        while True:
            gradients = [gradient * (1 / scale) for gradient in self._differentiated(loss * scale)]
            if scale <= 1 or _norm(gradients).isfinite():
                return gradients
            scale /= 4

    def _differentiated(self, loss: Tensor) -> list[Tensor]:
        may_retry = self._forces_determinism or self.precision == "fp16"
        try:
            with self._kernels(is_strict=self._is_repeatable):
                found = torch.autograd.grad(
                    loss, self._parameters, retain_graph=may_retry, materialize_grads=True
                )
        except RuntimeError as error:
            if not (
                self._forces_determinism and self._is_repeatable and "deterministic" in str(error)
            ):
                raise
            self._is_repeatable = False
            logging.getLogger("undrift").warning(
                "This run will not repeat bit for bit: on a GPU, %s adds in no fixed order",
                str(error).split()[0],
            )
            return self._differentiated(loss)
        return list(found)


def _checked(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise BadInputError(
            "a client's loss(batch) must return one number, as a tensor with a gradient"
        )
    return loss


@contextmanager
def _evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    training = [module for module in modules if module.training]
    for module in training:
        module.eval()
    yield
    for module in training:
        module.train()


@contextmanager
def restored_buffers(model: nn.Module) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    for name, value in before.items():
        model.get_buffer(name).detach().copy_(value)


def _norm(gradients: Sequence[Tensor]) -> Tensor:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return nn.utils.get_total_norm(values)
