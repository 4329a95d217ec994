"""Record work on a GPU as a CUDA graph, check the record, and replay it with one launch."""

import contextlib
import gc
import operator
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from task.devices import generator_of
from task.models.weights import as_real

MAX_GRAPHS = 256
"""Of one replica. Work of yet another shape is launched as usual."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Work = Callable[[], object]
"""Reads and writes only tensors that stay where they are."""


class Graphs:
    """Does work on the current stream: as usual, and from a graph once its key has come twice."""

    def __init__(self, device: torch.device, owners: Sequence[object]) -> None:
        """`owners` are the objects whose Python code the work runs."""
        self._device, self._owners = device, owners
        self._graphs: dict[Hashable, Work] = {}
        self._seen: set[Hashable] = set()
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.fallback_reason: str | None = None
        """Why nothing is replayed any more."""

    def run(self, key: Hashable, work: Work, changed: Callable[[], Sequence[Tensor]]) -> None:
        """`changed` gives the tensors that `work` may write."""
        if self.fallback_reason:
            work()
        elif replay := self._graphs.get(key):
            replay()
        elif key in self._seen and len(self._graphs) < MAX_GRAPHS:
            self.fallback_reason = self._record(key, work, changed())
        else:
            self._seen.add(key)
            work()

    def _record(self, key: Hashable, work: Work, changed: Sequence[Tensor]) -> str | None:
        """Do the work as usual, and keep its graph only if that gives the same bits."""
        before, attributes = self._snapshot(changed), Attributes(self._owners)
        draws = _host_draws(self._device)
        with _synchronisations(self._device) as waits:
            work()
        if waits:
            return f"a step reads a value from the GPU, or copies one to it ({waits[0]})"
        if _host_draws(self._device) != draws:
            return "a step draws random numbers on the CPU"
        if Attributes(self._owners) != attributes:
            return "a step sets an attribute of the model or the objective"
        expected = self._snapshot(changed)
        try:
            replay = capture(work, self._pool)
        except RuntimeError as error:
            self._restore(changed, expected)
            return f"a step cannot be captured ({str(error).splitlines()[0]})"
        self._restore(changed, before)
        replay()
        if not _have_same_bits(self._snapshot(changed), expected):
            self._restore(changed, expected)
            return "a graph's first replay differed from the ordinary step"
        self._graphs[key] = replay
        return None

    def _snapshot(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [generator_of(self._device).get_state(), *(tensor.clone() for tensor in tensors)]

    def _restore(self, tensors: Sequence[Tensor], snapshot: Sequence[Tensor]) -> None:
        generator_of(self._device).set_state(snapshot[0])
        for tensor, values in zip(tensors, snapshot[1:], strict=True):
            tensor.copy_(values)


class Attributes:
    """What objects hold in Python, which a graph would neither update nor read again."""

    def __init__(self, owners: Sequence[object]) -> None:
        held: list[Any] = [*owners]
        for owner in owners:
            held += [value for name, value in vars(owner).items() if name != "training"]
        # A module's buffers, weights and children are in such containers too.
        filled = (value for value in held if isinstance(value, list | dict | set) and value)
        inside = [v for each in filled for v in (each.values() if isinstance(each, dict) else each)]
        self._held = held + inside

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Attributes)
            and len(self._held) == len(other._held)
            and all(map(operator.is_, self._held, other._held))
        )


def _host_draws(device: torch.device) -> tuple[object, ...]:
    """Return the state of each global generator that is not the device's."""
    numpy = np.random.get_state(legacy=False)["state"]
    on_cpu = device.type != "cpu" and torch.get_rng_state().numpy().tobytes()
    return on_cpu, random.getstate(), numpy["key"].tobytes(), numpy["pos"]


def _have_same_bits(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Each is a generator's state on the host, and then tensors on the device."""

    def bits(tensor: Tensor) -> Tensor:
        return (real := as_real(tensor)).view(_INTEGERS[real.element_size()])

    same = [(bits(a) == bits(b)).all() for a, b in zip(first, second, strict=True)]
    return bool(same[0]) and bool(torch.stack(same[1:]).all())


@contextlib.contextmanager
def _synchronisations(device: torch.device) -> Iterator[list[str]]:
    """Afterwards, the list holds each place at which the block waited for the GPU."""
    places: list[str] = []
    if device.type != "cuda":
        yield places
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits = (w for w in caught if "called a synchronizing" in str(w.message))
    places += [f"{wait.filename}, line {wait.lineno}" for wait in waits]


def capture(work: Work, pool: Any) -> Work:
    """Unlike `torch.cuda.graph`, this does not wait for other streams or empty the cache."""
    graph = torch.cuda.CUDAGraph()
    # cuBLAS's workspace must lie in the graph's own pool, since PyTorch may free any other.
    torch._C._cuda_clearCublasWorkspaces()
    is_collecting = gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    gc.disable()  # destroying an old graph is not allowed while a new one is captured
    try:
        work()
    finally:
        if is_collecting:
            gc.enable()
        try:
            graph.capture_end()
        except RuntimeError:
            _abandon_capture(pool)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
    return graph.replay


def _abandon_capture(pool: Any) -> None:
    """PyTorch 2.11 leaves the allocator and the generator in a capture that CUDA has ended."""
    index = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(index, pool)
    generator = torch.cuda.default_generators[index]
    generator.graphsafe_set_state(generator.clone_state())
