"""A copy of the model whose tensors stay where they are, so that its steps can be replayed.

It computes what the ordinary step does, with the same kernels. Each shape of batch has its own
graph: masking a short batch would change BatchNorm's statistics, and the rounding.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from task.devices import generator_of
from task.models.weights import Weights, as_tensor, split_like
from task.training import schedule
from task.training.adamw import AdamW
from task.training.fast.graphs import Graphs
from task.training.passes import Passes, restored_buffers
from task.training.request import Request, Trained
from task.training.sgd import Rule
from task.training.stepping import Step

STEPS_AT_ONCE = 4
"""Queued for one client before the next has its turn."""
ALIGNMENT = 256
"""In bytes. cuBLAS and cuDNN choose their kernels, and so their rounding, by it."""

PAUSE: ContextVar[Callable[[], object]] = ContextVar("pause")
"""Lets other clients queue their steps. `engine=batched` sets it."""

Gradients = Callable[[], tuple[Tensor, list[Tensor]]]


class StaticArrays:
    """A place on the device for arrays of fixed shapes, which one copy fills."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        sizes = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays]
        self._host = torch.zeros(sum(sizes), dtype=torch.uint8)
        self.bytes = torch.empty_like(self._host, device=device)

        def views(whole: Tensor) -> Iterator[Tensor]:
            for part, array in zip(whole.split(sizes), arrays, strict=True):
                yield part[: array.nbytes].view(as_tensor(array).dtype).view(array.shape)

        self.tensors = [*views(self.bytes)]
        self._staged = [view.numpy() for view in views(self._host)]

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for staged, array in zip(self._staged, arrays, strict=True):
            staged[...] = array
        # CUDA has read memory that is not pinned by the time that it returns.
        self.bytes.copy_(self._host, non_blocking=True)


class Replica:
    """Trains one client at a time, on a stream and with a random generator of its own."""

    def __init__(self, original: Passes) -> None:
        self._passes = original.copy()
        self.layout, self._device = self._passes.layout, original.device
        self._cuda = torch.get_device_module(self._device)  # the CPU's has streams that do nothing
        self._stream = self._cuda.Stream(self._device)
        self._graphs = Graphs(self._device, self._passes.owners())
        self._weights = self.layout.tensors()
        self._gradients, self._velocities, self._constants = (
            [torch.zeros_like(weight) for weight in self._weights] for _ in range(3)
        )
        self._flat = [as_tensor(vector).to(self._device) for vector in self.layout.read()]
        self._flat_gradient = torch.zeros_like(self._flat[0])
        self._loss = torch.zeros((), dtype=torch.float64, device=self._device)
        self._batches: dict[Hashable, tuple[StaticArrays, Tensor | None]] = {}
        self._updates: tuple[Hashable, Graphs] | None = None
        self._generator: torch.Generator | None = None
        if self._device.type == "cuda":
            self._default = generator_of(self._device)
            self._generator = self._default.clone_state()

    @property
    def fallback_reason(self) -> str | None:
        """Why its steps are not replayed."""
        return self._graphs.fallback_reason or (
            self._updates[1].fallback_reason if self._updates else None
        )

    def train(self, request: Request) -> Trained:
        """Leave the global generators as the ordinary steps would."""
        self._request, self._outer = request, self._cuda.current_stream(self._device)
        self._swap_generator()
        try:
            self._passes.begin_training(request.turn.stream("dropout"), None, request.frozen)
            self._mode = (request.local.clip, request.frozen.names if request.frozen else None)
            self._stream.wait_stream(self._outer)
            with self._on_stream():
                self._loss.zero_()
                for flat, vector in zip(self._flat, request.start, strict=True):
                    flat.copy_(as_tensor(vector), non_blocking=True)
                self._copy("load")
            seen = sum(map(len, self._own_steps() if request.correction.step else self._steps()))
            with self._on_stream():
                self.layout.restore_constants()
                self._copy("store")
            while self._generator and not self._stream.query():
                self._pause()
        finally:
            self._outer.wait_stream(self._stream)
            self._swap_generator()
        if self._generator:
            self._default.set_state(self._generator.get_state())
        end = Weights(*(flat.to("cpu", copy=True).numpy() for flat in self._flat))
        return request.trained(end, self._loss.item(), seen)

    def _steps(self) -> Iterator[np.ndarray]:
        """Take the steps of SGD or AdamW, and yield each one's rows."""
        gradients = self._unfrozen(self._gradients)

        def work(count: int, compute: Gradients) -> None:
            loss, found = compute()
            self._loss.add_(loss, alpha=count)
            torch._foreach_copy_(gradients, [gradient.to_dense() for gradient in found])

        with self._on_stream():
            update = self._optimiser(gradients)
        for number, rows in enumerate(self._request.batches(), 1):
            with self._on_stream():
                self._on_batch("step", rows, functools.partial(work, len(rows)))
                update()
            yield rows
            if number % STEPS_AT_ONCE == 0:
                self._pause()

    def _optimiser(self, gradients: list[Tensor]) -> Callable[[], None]:
        request, constants = self._request, list[Tensor]()
        weights, correction = self._unfrozen(self._weights), request.correction
        if (constant := correction.constant(request.start.trainable)) is not None:
            self._flat_gradient.copy_(as_tensor(constant), non_blocking=True)
            self._graphs.run("constants", self._load_constants, lambda: self._constants)
            constants = self._unfrozen(self._constants)
        if request.local.optimizer == "adamw":
            rate, decay = request.rule.rate, request.local.weight_decay
            adamw = AdamW(weights, rate, decay, correction.pull, constants)
            return functools.partial(adamw.step, gradients)
        rule = Rule(request.rule.rate, request.rule.momentum, request.rule.shrink, in_place=True)
        if velocities := self._unfrozen(self._velocities) if rule.momentum else []:
            torch._foreach_zero_(velocities)
        # Apart from the gradient's graphs, since a schedule changes the rate in every round.
        key = (rule, self._mode, bool(constants))
        if not self._updates or (self._updates[0] != key and not self._updates[1].fallback_reason):
            self._updates = key, Graphs(self._device, ())
        work = functools.partial(rule.apply, weights, gradients, velocities, constants)
        changed = [*weights, *gradients, *velocities]
        return functools.partial(self._updates[1].run, "update", work, lambda: changed)

    def _own_steps(self) -> Iterator[np.ndarray]:
        """Call the algorithm's rule in every step. Only the gradients that it asks for replay."""
        request, passes, at = self._request, self._passes, self._flat[0]
        local, rule = request.local, request.correction.step
        step = Step(self.layout, request.start.trainable, request.rule.rate, local, passes.unfrozen)
        total, loss = torch.zeros_like(self._loss), self._loss
        assert rule

        def work(is_repeat: bool, compute: Gradients) -> None:
            with restored_buffers(self.layout.model) if is_repeat else contextlib.nullcontext():
                found = step.flat_gradient(compute, at)
            loss.copy_(found[0])
            self._flat_gradient.copy_(found[1])

        def gradient(
            rows: np.ndarray, rewind: Callable[[], None], calls: Iterator[int], place: Tensor
        ) -> tuple[Tensor, Tensor]:
            if is_repeat := next(calls) > 0:
                rewind()
            self._stream.wait_stream(self._outer)
            with self._on_stream():
                at.copy_(place)
                key = (is_repeat, step.decay)
                self._on_batch(key, rows, functools.partial(work, is_repeat))
            self._pause()
            self._outer.wait_stream(self._stream)
            return loss.clone(), self._flat_gradient.clone()

        for rows in request.batches():
            given = rows, passes.rng_checkpoint(), itertools.count()
            total.add_(step.take(rule, functools.partial(gradient, *given)), alpha=len(rows))
            yield rows
        step.load(step.weights)
        self._loss.copy_(total)
        self._stream.wait_stream(self._outer)

    def _on_batch(
        self, purpose: Hashable, rows: np.ndarray, work: Callable[[Gradients], None]
    ) -> None:
        """Send a step's rows to the device, and do `work` with the means to get their gradient."""
        passes, request = self._passes, self._request
        chunks = schedule.chunks(rows, request.local.batch_size)
        drawn = [passes.draw(request.examples, chunk) for chunk in chunks]
        arrays, resident = [array for each in drawn for array in each.arrays], drawn[0].resident
        shapes = (*(each.resident is None for each in drawn), *((a.shape, a.dtype) for a in arrays))
        if (place := (shapes, id(resident))) not in self._batches:
            self._batches[place] = StaticArrays(arrays, self._device), resident
        static = self._batches[place][0]
        static.fill(arrays)

        def compute() -> tuple[Tensor, list[Tensor]]:
            tensors = iter(static.tensors)
            batches = (
                passes.assemble(each, [next(tensors) for _ in each.arrays]) for each in drawn
            )
            return passes.accumulated(batches, len(rows), request.local.clip)

        def changed() -> list[Tensor]:
            own = [*self._weights, *self._gradients, *self.layout.model.buffers()]
            return [*own, self._loss, self._flat_gradient, static.bytes]

        self._graphs.run((purpose, self._mode, place), lambda: work(compute), changed)

    def _copy(self, direction: str) -> None:
        """`load` the model from the flat vectors, or `store` it in them."""
        fields = [self._weights, *map(self.layout.tensors, Weights._fields[1:])]
        tensors = [tensor for field in fields for tensor in field]

        def work() -> None:
            for field, flat in zip(fields, self._flat, strict=True):
                if pair := field and (field, split_like(flat, field)):
                    torch._foreach_copy_(*(pair if direction == "load" else pair[::-1]))

        places = (tensor.data_ptr() for tensor in tensors)  # a module may have replaced a buffer
        self._graphs.run((direction, *places), work, lambda: [*tensors, *self._flat])

    def _load_constants(self) -> None:
        torch._foreach_copy_(self._constants, split_like(self._flat_gradient, self._constants))

    def _unfrozen(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[n] for n in self._passes.unfrozen]

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if not self._generator:
            yield
            return
        torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            torch.cuda.set_stream(self._outer)

    def _swap_generator(self) -> None:
        """Exchange its own for the one that dropout draws from, or change them back."""
        if self._generator:
            given, self._generator = self._generator, self._default.graphsafe_get_state()
            self._default.graphsafe_set_state(given)

    def _pause(self) -> None:
        drawn = torch.get_rng_state()
        self._swap_generator()
        try:
            PAUSE.get()()
        finally:
            self._swap_generator()
            torch.set_rng_state(drawn)
