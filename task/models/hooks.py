"""Find PyTorch hooks, which a fast path would never call."""

from torch import nn


def has_hooks(model: nn.Module) -> bool:
    """Asked for every client, so it spares the names that `modules()` would make up."""
    return bool(
        (model._forward_hooks or model._forward_pre_hooks)
        or (model._backward_hooks or model._backward_pre_hooks)
        or any(p is not None and p._backward_hooks for p in model._parameters.values())
        or any(child is not None and has_hooks(child) for child in model._modules.values())
    )
