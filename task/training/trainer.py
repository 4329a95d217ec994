"""The one local training loop, which every algorithm and engine uses."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from conf.schema import Local, Pictures, Precision, Regression, TrainingSettings
from task.data.examples import Examples
from task.data.signature import Signature
from task.devices import pick_device
from task.models import build_model, find_structure, load_initial
from task.models.dense import is_dense
from task.models.groups import Group
from task.models.pretrained.base import Pretrained
from task.models.vision import PlainLeNet
from task.models.weights import Layout, ModelStructure, Weights
from task.objectives.base import Objective
from task.objectives.classes import Classes
from task.objectives.lookup import objective_for
from task.readers.builtin.regression import RIDGE
from task.training import schedule
from task.training.adamw import AdamW
from task.training.batch import Batch, Loss
from task.training.dp_sgd import DpSgd
from task.training.fast.dense_gradients import dense_gradients
from task.training.fast.features import FeatureFeeder
from task.training.fast.lazy_sgd import LazySgd, sparse_tables
from task.training.fast.lenet import lenet_gradients, lenet_outputs
from task.training.fast.replicas import Replicas
from task.training.fast.stacking import STACKED_TRAINING
from task.training.feeding import Feeder
from task.training.passes import Manual, Passes
from task.training.pixels import Pixels
from task.training.process import configure_process
from task.training.request import Request, Trained, Turn
from task.training.sgd import Correction, Rule, Sgd
from task.training.stepping import Step

__all__ = ["Trained", "Trainer", "Turn"]

TakeStep = Callable[[np.ndarray], Tensor]
"""Takes one step on these rows, and returns their loss."""


class Trainer:
    """Trains and scores any weights on one reusable model."""

    build: Callable[[int | None, int], nn.Module]
    """Makes the same kind of model with another number of outputs, or from another draw."""

    def __init__(
        self,
        model: nn.Module,
        local: Local,
        objective: Objective,
        device: str = "cpu",
        precision: Precision = "fp32",
        pixels: Pixels | None = None,
        structure: ModelStructure | None = None,
    ) -> None:
        self.device = pick_device(device)
        self.model, self.local = model.to(self.device), local
        self.layout = Layout(self.model, structure)
        self.initial = self.layout.read()
        self._classifiers: dict[int, Trainer] = {}
        if self.device.type == "cuda":  # finding a batch's rows would stall a GPU in every step
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.sparse = False
        self.precision, self.feeder = precision, Feeder(self.device, pixels)
        feeder = self.feeder
        manual = Manual(dense_gradients) if is_dense(model) else None
        if isinstance(model, Pretrained) and model.head_layers:
            feeder = FeatureFeeder(self.device, pixels, model, precision)
            manual = Manual(dense_gradients)
        elif type(model) is PlainLeNet and self.device.type == "cpu":
            manual = Manual(lenet_gradients, lenet_outputs)
        self.passes = Passes(self.layout, objective, feeder, precision, manual)
        self._replicas = Replicas(self.passes) if self.device.type == "cuda" else None

    @property
    def objective(self) -> Objective:
        return self.passes.objective

    @objective.setter
    def objective(self, objective: Objective) -> None:
        self.passes.objective = objective

    @classmethod
    def for_run(
        cls,
        settings: TrainingSettings,
        signature: Signature,
        device: str,
        class_counts: Sequence[int] = (),
        model: nn.Module | None = None,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> "Trainer":
        """`class_counts` are over all clients' training rows, and `tensors` those of `init`."""
        configure_process(settings.threads)
        task, local = settings.task, settings.local
        if isinstance(task, Regression):  # the penalty is part of that problem
            local = local.model_copy(update={"weight_decay": local.weight_decay + RIDGE})
        objective = objective_for(task, signature, settings.metric)
        if local.class_weights != "none" and class_counts:
            objective.balance(class_counts)

        def build(outputs: int | None, draw: int) -> nn.Module:
            return build_model(settings, signature, outputs or objective.outputs, draw=draw)

        is_own, model = model is None, build(None, 0) if model is None else model
        if tensors is not None:
            load_initial(model, tensors)
        trainer = cls(
            model,
            local,
            objective,
            device,
            settings.precision,
            Pixels(task.center, task.augment) if isinstance(task, Pictures) else None,
            find_structure(settings, signature, objective, model),
        )
        trainer.build = build
        if is_own and isinstance(model, Pretrained):
            model.share_frozen()
        return trainer

    def with_classes(self, count: int) -> "Trainer":
        """Return a trainer of the same kind of model, for `count` classes."""
        if count not in self._classifiers:
            objective = Classes([str(number) for number in range(count)])
            self._classifiers[count] = Trainer(
                self.build(count, 0),
                self.local,
                objective,
                str(self.device),
                self.precision,
                self.feeder.pixels,
                self.layout.structure,
            )
        return self._classifiers[count]

    def train(
        self,
        start: Weights,
        examples: Examples,
        turn: Turn,
        correction: Correction,
        local: Local | None = None,
        *,
        loss: Loss | None = None,
        frozen: Group | None = None,
        has_later_hooks: bool = True,
    ) -> Trained:
        """`local` replaces the run's length, rate and batches, and `loss` the task's own."""
        local, passes = local or self.local, self.passes
        request = Request(start, examples, turn, correction, local, loss, frozen)
        trained = shared(passes, request) if (shared := STACKED_TRAINING.get(None)) else None
        replicas = self._replicas if shared and not trained else None
        if replicas and (replayed := replicas.train(request, has_later_hooks)):
            return replayed
        # Either way, the client's later hooks find the same model and random state.
        if has_later_hooks or not trained:
            self.layout.write(trained.weights if trained else start)
            passes.begin_training(turn.stream("dropout"), loss, frozen)
        if trained:
            return trained
        rule = replace(request.rule, in_place=passes.has_manual_gradients)
        total_loss, seen = torch.zeros((), dtype=torch.float64, device=self.device), 0
        if correction.step:
            stepper = self._own_steps(start, examples, correction.step, rule.rate, local)
        else:
            optimiser = self._optimiser(start, correction, rule, local, request.steps, bool(loss))
            stepper = self._plain_steps(optimiser, examples, local)
        with stepper as take_step:
            for rows in request.batches():
                total_loss.add_(take_step(rows), alpha=len(rows))
                seen += len(rows)
        self.layout.restore_constants()
        return request.trained(self.layout.read(), total_loss.item(), seen)

    def train_privately(
        self,
        start: Weights,
        examples: Examples,
        turn: Turn,
        correction: Correction,
        local: Local,
        private: DpSgd,
        frozen: Group | None = None,
    ) -> Trained:
        """Take as many steps as `train`, on noisy gradients. The result tells no loss."""
        self.layout.write(start)
        # Under public draws, one more row would move the dropout of every row after it.
        self.passes.begin_training(private.stream("dropout"), None, frozen)
        rate = schedule.learning_rate(local, turn.round)
        rule = Rule(rate, local.momentum, local.weight_decay + correction.pull, in_place=True)
        rows = private.rows or len(examples)
        steps = schedule.step_count(local, rows, turn.work)
        with self._optimiser(
            start, correction, rule, local, steps, has_dense_gradients=True
        ) as optimiser:
            for gradients in itertools.islice(private.gradients(self.passes, examples), steps):
                optimiser.step(gradients)
        self.layout.restore_constants()
        end, expected = self.layout.read(), round(steps * private.rate * rows)
        update = end.trainable - start.trainable
        return Trained(end, update, math.nan, expected, steps, rule.reach(steps))

    @contextmanager
    def _own_steps(
        self,
        start: Weights,
        examples: Examples,
        rule: Callable[[Step], None],
        rate: float,
        local: Local,
    ) -> Iterator[TakeStep]:
        step = Step(self.layout, start.trainable, rate, local, self.passes.unfrozen)

        def take_step(rows: np.ndarray) -> Tensor:
            compute = self.passes.repeatable(examples, rows, local)
            return step.take(rule, functools.partial(step.flat_gradient, compute))

        yield take_step
        step.load(step.weights)

    @contextmanager
    def _plain_steps(
        self,
        context: AbstractContextManager[Sgd | LazySgd | AdamW],
        examples: Examples,
        local: Local,
    ) -> Iterator[TakeStep]:
        with context as optimiser:

            def take_step(rows: np.ndarray) -> Tensor:
                loss, gradients = self.passes.gradients(examples, rows, local)
                optimiser.step(gradients)
                return loss

            yield take_step

    def _optimiser(
        self,
        start: Weights,
        correction: Correction,
        rule: Rule,
        local: Local,
        steps: int,
        has_own_loss: bool = False,
        has_dense_gradients: bool = False,
    ) -> AbstractContextManager[Sgd | LazySgd | AdamW]:
        constant, weights = (
            correction.constant(start.trainable),
            self._unfrozen(self.layout.tensors()),
        )
        if constant is not None and self.device.type == "cuda":  # as a replica holds it
            constant = constant.astype(np.float32, copy=False)
        constants = [] if constant is None else self._unfrozen(self.layout.split(constant))
        if local.optimizer == "adamw":
            decay = local.weight_decay
            return nullcontext(AdamW(weights, rule.rate, decay, correction.pull, constants))
        tables = sparse_tables(self.model, self._unfrozen([*self.layout.trainable.values()]))
        # An own loss may read a whole table, whose lazy rows would lag.
        would_lag = has_own_loss and (rule.shrink or rule.momentum or constants)
        if not tables or has_dense_gradients or would_lag:
            return nullcontext(Sgd(weights, constants, rule))
        return LazySgd(weights, constants, tables, rule, steps)

    def _unfrozen(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[n] for n in self.passes.unfrozen]

    def gradient(
        self,
        weights: Weights,
        examples: Examples,
        turn: Turn,
        *,
        loss: Loss | None = None,
        frozen: Group | None = None,
    ) -> np.ndarray:
        """Return the mean gradient over `examples`, clipped and decayed as training's are."""
        local = self.local
        parts = self.layout.split(np.zeros(len(weights.trainable)))
        order = turn.stream("gradient batches").permutation(len(examples))
        self.layout.write(weights)
        self.passes.begin_training(turn.stream("gradient dropout"), loss, frozen)
        for rows in schedule.chunks(order, local.batch_size * local.accumulate):
            _, gradients = self.passes.gradients(examples, rows, local)
            for part, gradient in zip(self._unfrozen(parts), gradients, strict=True):
                part.add_(gradient.double(), alpha=len(rows) / len(examples))
        mean: np.ndarray = torch.cat([part.reshape(-1) for part in parts]).float().cpu().numpy()
        mean += np.float32(local.weight_decay) * weights.trainable
        return frozen.put(mean, np.zeros(frozen.size(), np.float32)) if frozen else mean

    def batches(self, weights: Weights, examples: Examples) -> Iterator[Batch]:
        """Yield every example once, in evaluation mode and without gradients."""
        return self.passes.frozen_batches(weights, examples)

    def predict(self, weights: Weights, examples: Examples) -> np.ndarray:
        """Return the model's outputs, a row for each example."""
        self.layout.write(weights)
        return self.passes.outputs(examples)

    def mean_loss(self, weights: Weights, examples: Examples) -> float:
        outputs = torch.from_numpy(self.predict(weights, examples))
        return float(self.objective.loss(outputs, torch.from_numpy(np.array(examples.labels))))
