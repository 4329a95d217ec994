"""`nn.GRU` on a batch with no padding, with a hand-written backward pass for the CPU.

Only the recurrent product depends on the previous step. All else, the weight gradients
included, is one large operation over every token of the batch.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from task.models.products import adder, summed_outer, times

_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input


def pack(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's place in time-major order, and how many texts reach each step."""
    lengths = offsets.diff()
    rank = lengths.argsort(descending=True, stable=True).argsort()
    text = torch.repeat_interleave(lengths)
    step = torch.arange(len(text)) - offsets[text]
    batch_sizes = step.bincount()
    step_starts = batch_sizes.cumsum(0) - batch_sizes
    return step_starts[step] + rank[text], batch_sizes


def packed_gru(gru: nn.GRU, embedding: nn.Module, tokens: Tensor, batch_sizes: Tensor) -> Tensor:
    """Return the state after each token."""
    if tokens.is_cuda:
        return gru(PackedSequence(embedding(tokens), batch_sizes))[0].data
    # About half of a batch's tokens are repeats, which need no projection of their own.
    distinct, which = tokens.unique(return_inverse=True)
    return _Recurrence.apply(embedding(distinct), which, batch_sizes, *gru.parameters())  # type: ignore[no-untyped-call]


class _Recurrence(torch.autograd.Function):
    """r, z = sigmoid(p + Wh + b);  n = tanh(p + r * (Wh + b));  h' = n + z * (h - n)."""

    @staticmethod
    @torch.inference_mode()  # its thousand views are cheaper when autograd need not know of them
    def forward(
        ctx: Any,
        inputs: Tensor,
        which: Tensor,
        batch_sizes: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        input_weight, weight, input_bias, bias = parameters
        width, sizes = weight.shape[1], batch_sizes.tolist()
        # Under autocast only the products are narrow. The gates and the state stay float32.
        is_narrow = torch.is_autocast_enabled("cpu")
        ctx.dtype = torch.get_autocast_dtype("cpu") if is_narrow else weight.dtype
        inputs, input_weight = inputs.to(ctx.dtype), input_weight.to(ctx.dtype)
        projected = times(inputs, input_weight.t()) + input_bias
        table = bias.repeat(len(projected), 1)
        table[:, : 2 * width] += projected[:, : 2 * width]
        gates = table.index_select(0, which)
        candidates = projected[:, 2 * width :].contiguous().index_select(0, which)
        states = torch.empty_like(candidates)
        columns = (gates, gates[:, : 2 * width], *gates.chunk(3, dim=1), candidates, states)
        add_product = adder(weight.t(), ctx.dtype)

        state = states.new_zeros(sizes[0], width)
        for size, all_gates, both, reset, keep, recurrent, candidate, new_state in zip(
            sizes, *(column.split(sizes) for column in columns), strict=True
        ):
            state = state if size == state.shape[0] else state[:size]
            add_product(all_gates, state)
            both.sigmoid_()
            candidate.addcmul_(reset, recurrent).tanh_()
            state = torch.lerp(candidate, state, keep, out=new_state)
        ctx.kept = inputs, input_weight, weight, gates, candidates, states, batch_sizes, which
        return _ordinary(states)

    @staticmethod
    @torch.inference_mode()
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, input_weight, weight, gates, candidates, states, batch_sizes, which = ctx.kept
        sizes = batch_sizes.tolist()
        first = sizes[0]
        reset, keep, recurrent = gates.chunk(3, dim=1)
        # A text's previous token lies one step's batch earlier.
        gaps = batch_sizes[:-1].repeat_interleave(batch_sizes[1:])
        previous = torch.empty_like(states)
        previous[:first] = 0
        torch.index_select(states, 0, torch.arange(first, len(states)) - gaps, out=previous[first:])

        # Each gate's gradient is the state's gradient times a factor known before the loop.
        d_gates = torch.empty_like(gates)
        d_reset, d_keep, d_recurrent = d_gates.chunk(3, dim=1)
        d_candidates = torch.ops.aten.tanh_backward(1 - keep, candidates)
        torch.mul(d_candidates, reset, out=d_recurrent)
        _sigmoid_backward(d_candidates * recurrent, reset, grad_input=d_reset)
        _sigmoid_backward(previous - candidates, keep, grad_input=d_keep)

        d_states = grad_outputs[0].clone()
        columns = (d_gates, d_gates.unflatten(1, (3, -1)), d_states.unsqueeze(1), d_states, keep)
        flat, by_gate, factor, d_state, kept = (column.split(sizes) for column in columns)
        add_product = adder(weight, ctx.dtype)
        for step in reversed(range(len(sizes))):
            by_gate[step].mul_(factor[step])
            if step:
                earlier = d_state[step - 1][: sizes[step]]
                add_product(earlier.addcmul_(d_state[step], kept[step]), flat[step])

        d_weight = summed_outer(d_gates.to(ctx.dtype), previous.to(ctx.dtype))
        d_bias = d_gates.sum(0)
        torch.mul(d_candidates, d_states, out=d_recurrent)  # now the projection's gradient
        d_projected = gates.new_zeros(len(inputs), gates.shape[1]).index_add_(0, which, d_gates)
        narrow = d_projected.to(ctx.dtype)
        # These may become a parameter's .grad.
        d_parameters = summed_outer(narrow, inputs), d_weight, d_projected.sum(0), d_bias
        return _ordinary(times(narrow, input_weight)), None, None, *map(_ordinary, d_parameters)


def _ordinary(tensor: Tensor) -> Tensor:
    """Return a copy that may be changed outside inference mode."""
    with torch.inference_mode(False):
        return tensor.clone()
