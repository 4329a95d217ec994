"""Learn about a user's model from synthetic examples, since a server may have no data."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from task.data.signature import Signature
from task.models.outputs import features_of, predictions
from task.models.weights import Layout, ModelStructure, is_same
from task.objectives.base import Objective

ROWS, TOKENS, PASSES = 4, 5, 2


def size_lazy_layers(model: nn.Module, signature: Signature) -> None:
    """Give layers such as `nn.LazyLinear` the first batch that they wait for."""
    if _is_lazy(model):
        with torch.no_grad():
            _run(model.eval(), signature)
        model.train()
    if _is_lazy(model):
        raise BadInputError(
            f"the model has a lazy layer that examples of shape {signature.shape} do not reach; "
            "give that layer its sizes"
        )


def probe_structure(
    build: Callable[[], nn.Module], signature: Signature, objective: Objective
) -> ModelStructure:
    """A model that cannot run on such examples keeps its last layer as head, and all buffers."""
    model = build().train()
    # Against a second build, so that a buffer which the seed does not fix still travels.
    before = dict(build().named_buffers()) if any(True for _ in model.buffers()) else {}
    called: list[nn.Module] = []
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, _: called.append(module))
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        returned = [_run(model, signature) for _ in range(PASSES)][-1]
        if returned is None:
            return ModelStructure()
        head = _head(model, predictions(returned, objective), called)
    return ModelStructure(head, _constants(model, before))


@torch.no_grad()
def probe_forward(
    layout: Layout, signature: Signature, objective: Objective
) -> tuple[Tensor, Tensor] | None:
    """Return the outputs for synthetic examples and what entered the head, if the model runs."""
    head, entered = layout.model.get_submodule(layout.head), list[Tensor]()
    with (
        torch.random.fork_rng(devices=[]),
        head.register_forward_pre_hook(lambda _, given: entered.extend(given[:1])),
    ):
        returned = _run(layout.model.eval(), signature)
    if returned is None or not entered:
        return None
    return predictions(returned, objective), features_of(head, entered[-1])


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))


def _run(model: nn.Module, signature: Signature) -> Any:
    for inputs in _synthetic_inputs(signature):
        with contextlib.suppress(Exception):  # a user's code may raise anything
            return model(*inputs)
    return None


def _synthetic_inputs(signature: Signature) -> Iterator[tuple[Tensor, ...]]:
    if signature.encoding:
        yield torch.randint(signature.width, (ROWS * TOKENS,)), torch.arange(ROWS + 1) * TOKENS
        return
    yield (torch.rand(ROWS, *signature.shape),)
    yield (torch.zeros(ROWS, *signature.shape, dtype=torch.int64),)  # for a model that looks up


def _head(model: nn.Module, outputs: Tensor, called: list[nn.Module]) -> str | None:
    """Return the owner of the weight matrix that lies nearest to the outputs in their graph."""
    waiting, seen = deque[Any]([outputs.grad_fn]), set()
    while waiting:
        node = waiting.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (weight := getattr(node, "variable", None)) is not None and weight.ndim > 1:
            owners = {
                model.get_submodule(owner := _owner(name)): owner
                for name, parameter in model.named_parameters(remove_duplicate=False)
                if parameter is weight
            }
            return next((owners[m] for m in reversed(called) if m in owners), None) or next(
                iter(owners.values()), None
            )
        waiting.extend(earlier for earlier, _ in node.next_functions)
    return None


def _owner(name: str) -> str:
    return name.partition("parametrizations.")[0].rpartition(".")[0]


def _constants(model: nn.Module, before: dict[str, Tensor]) -> frozenset[str]:
    """A finite buffer beside one that changed may only be waiting for a later step."""
    buffers = dict(model.named_buffers())
    changing = {n for n in buffers if n not in before or not is_same(buffers[n], before[n])}
    for prefix, module in model.named_modules():
        declared = getattr(module, "changing_buffers", ())
        changing |= {f"{prefix}.{name}".lstrip(".") for name in declared}
    active = set(map(_owner, changing))
    return frozenset(
        name
        for name, buffer in buffers.items()
        if name not in changing and not (_owner(name) in active and buffer.isfinite().all())
    )
