"""The one local training loop, which every algorithm and engine uses."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import Config, Local, Pictures, Precision, Regression
from task.data.examples import Examples
from task.data.readers.regression import RIDGE
from task.data.signature import Signature
from task.models import build_model
from task.models.weights import Layout, Weights
from task.objectives.scoring import Classification, Scoring, scoring_for
from task.seeds import stream
from task.training import schedule
from task.training.adamw import AdamW
from task.training.devices import keep_freed_memory, pick_device
from task.training.feeding import Feeder
from task.training.passes import Passes
from task.training.pixels import Pixels
from task.training.sgd import Correction, Rule, Sgd
from task.training.stepping import Gradients, Step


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

    build: Callable[[int | None, int], nn.Module]
    """Makes the same kind of model with another number of classes, or from another draw."""

    def __init__(
        self,
        model: nn.Module,
        local: Local,
        scoring: Scoring,
        device: str = "cpu",
        precision: Precision = "fp32",
        pixels: Pixels | None = None,
    ) -> None:
        self._device = pick_device(device)
        self.model, self.scoring, self.local = model.to(self._device), scoring, local
        self.layout = Layout(self.model)
        self.initial = self.layout.read()
        self._classifiers: dict[int, Trainer] = {}
        if self._device.type == "cuda":  # finding a batch's rows would stall a GPU in every step
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.sparse = False
        self._precision, self._pixels = precision, pixels
        feeder = Feeder(self._device, pixels)
        self._passes = Passes(self.model, self.layout, scoring, feeder, precision)

    @classmethod
    def for_run(
        cls,
        config: Config,
        signature: Signature,
        device: str,
        class_counts: Sequence[int] = (),
        model: nn.Module | None = None,
    ) -> "Trainer":
        torch.set_num_threads(config.threads)
        keep_freed_memory()
        torch.backends.cudnn.allow_tf32 = False  # cuDNN's default rounds fp32 to 10 bits
        torch.backends.cudnn.deterministic = True
        task, local = config.task, config.local
        if isinstance(task, Regression):  # the penalty is part of that problem
            local = local.model_copy(update={"weight_decay": local.weight_decay + RIDGE})
        trainer = cls(
            build_model(config, signature) if model is None else model,
            local,
            scoring_for(config, signature, class_counts),
            device,
            config.precision,
            Pixels(task.center, task.augment) if isinstance(task, Pictures) else None,
        )
        trainer.build = functools.partial(_build_variant, config, signature)
        return trainer

    def with_classes(self, count: int) -> "Trainer":
        """Return a trainer of the same kind of model, for `count` classes."""
        if count not in self._classifiers:
            scoring = Classification([str(number) for number in range(count)])
            self._classifiers[count] = Trainer(
                self.build(count, 0),
                self.local,
                scoring,
                str(self._device),
                self._precision,
                self._pixels,
            )
        return self._classifiers[count]

    def train(
        self,
        start: Weights,
        examples: Examples,
        turn: Turn,
        correction: Correction,
        local: Local | None = None,
    ) -> Trained:
        """`local` replaces the run's length, rate and batches, for work outside a round."""
        local = local or self.local
        rate = schedule.learning_rate(local, turn.round)
        shrink = local.weight_decay + correction.pull
        rule = Rule(rate, local.momentum, shrink, in_place=self._passes.is_written)
        steps = schedule.step_count(local, len(examples), turn.work)
        batches = schedule.step_rows(local, len(examples), turn.stream("batches"))
        total_loss, seen = torch.zeros((), dtype=torch.float64, device=self._device), 0

        self.layout.write(start)
        self._passes.begin_training(turn.stream("dropout"))
        with self._stepper(start, correction, rule, local, steps) as take_step:
            for rows in itertools.islice(batches, steps):
                loss = take_step(functools.partial(self._passes.gradients, examples, rows, local))
                total_loss.add_(loss, alpha=len(rows))
                seen += len(rows)

        end = self.layout.read()
        update = end.trainable - start.trainable
        return Trained(end, update, total_loss.item() / seen, seen, steps, rule.reach(steps))

    @contextmanager
    def _stepper(
        self, start: Weights, correction: Correction, rule: Rule, local: Local, steps: int
    ) -> Iterator[Callable[[Gradients], Tensor]]:
        """Yield a function that takes one step on a batch's gradients, and returns its loss."""
        if correction.step:
            step = Step(self.layout, start.trainable, rule.rate, rule.momentum, local.weight_decay)
            yield functools.partial(step.take, correction.step)
            step.load(step.weights)
            return
        constant = _constant(correction, start)
        context: AbstractContextManager[Sgd | AdamW]
        if local.optimizer == "sgd":
            context = Sgd(self.model, self.layout, rule, constant, steps)
        else:
            context = nullcontext(
                AdamW(self.layout, rule.rate, local.weight_decay, correction.pull, constant)
            )
        with context as optimiser:

            def take_step(gradients: Gradients) -> Tensor:
                loss, values = gradients()
                optimiser.step(values)
                return loss

            yield take_step

    def gradient(self, weights: Weights, examples: Examples, turn: Turn) -> np.ndarray:
        """Return the mean gradient over `examples`, clipped and decayed as training's are."""
        local = self.local
        total = np.zeros(len(weights.trainable))
        parts = self.layout.split(total)
        order = turn.stream("gradient batches").permutation(len(examples))
        self.layout.write(weights)
        self._passes.begin_training(turn.stream("gradient dropout"))
        for rows in schedule.chunks(order, local.batch_size * local.accumulate):
            _, gradients = self._passes.gradients(examples, rows, local)
            for part, gradient in zip(parts, gradients, strict=True):
                part.add_(gradient.double(), alpha=len(rows) / len(examples))
        mean: np.ndarray = torch.cat([part.reshape(-1) for part in parts]).float().cpu().numpy()
        mean += np.float32(local.weight_decay) * weights.trainable
        return mean

    def predict(self, weights: Weights, examples: Examples) -> np.ndarray:
        """Return the model's outputs, a row for each example."""
        self.layout.write(weights)
        return self._passes.outputs(examples)

    def mean_loss(self, weights: Weights, examples: Examples) -> float:
        outputs = torch.from_numpy(self.predict(weights, examples))
        return float(self.scoring.loss(outputs, torch.from_numpy(np.array(examples.labels))))


def _build_variant(
    config: Config, signature: Signature, classes: int | None, draw: int
) -> nn.Module:
    if classes:
        names = [str(number) for number in range(classes)]
        signature = signature.model_copy(update={"classes": names, "targets": []})
    return build_model(config, signature, draw=draw)


def _constant(correction: Correction, start: Weights) -> np.ndarray | None:
    """Return the part of the correction that does not depend on the weights."""
    if not correction.pull:
        return correction.offset
    anchor = start.trainable if correction.anchor is None else correction.anchor
    constant: np.ndarray = np.float32(-correction.pull) * anchor
    if correction.offset is not None:
        constant += correction.offset
    return constant
