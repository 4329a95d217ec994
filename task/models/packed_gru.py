"""`nn.GRU` on a batch with no padding, with a hand-written backward pass for the CPU.

Only the recurrent product depends on the previous step. All else, the weight gradients
included, is one large operation over every token of the batch.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def pack(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's place in time-major order, and how many texts reach each step."""
    lengths = offsets.diff()
    rank = lengths.argsort(descending=True, stable=True).argsort()
    text = torch.repeat_interleave(lengths)
    step = torch.arange(len(text)) - offsets[text]
    batch_sizes = step.bincount()
    step_starts = batch_sizes.cumsum(0) - batch_sizes
    return step_starts[step] + rank[text], batch_sizes


def packed_gru(gru: nn.GRU, inputs: Tensor, batch_sizes: Tensor) -> Tensor:
    """Return the state after each token."""
    states: Tensor
    if inputs.is_cuda or torch.is_autocast_enabled("cpu"):
        states = gru(PackedSequence(inputs, batch_sizes))[0].data
    else:
        weight_ih, weight_hh, bias_ih, bias_hh = gru.parameters()
        projected = nn.functional.linear(inputs, weight_ih, bias_ih)
        states = _Recurrence.apply(projected, weight_hh, bias_hh, batch_sizes)  # type: ignore[no-untyped-call]
    return states


class _Recurrence(torch.autograd.Function):
    """r, z = sigmoid(p + Wh + b);  n = tanh(p + r * (Wh + b));  h' = n + z * (h - n)."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor, batch_sizes: Tensor
    ) -> Tensor:
        width, sizes = weight.shape[1], batch_sizes.tolist()
        gates = bias.repeat(len(projected), 1)
        gates[:, : 2 * width] += projected[:, : 2 * width]
        candidates = projected[:, 2 * width :].clone()
        states = torch.empty_like(candidates)
        columns = (gates, gates[:, : 2 * width], *gates.chunk(3, dim=1), candidates, states)
        transposed = weight.t().contiguous()

        state = states.new_zeros(sizes[0], width)
        for size, all_gates, both, reset, keep, recurrent, candidate, new_state in zip(
            sizes, *(column.split(sizes) for column in columns), strict=True
        ):
            state = state[:size]
            all_gates.addmm_(state, transposed)
            both.sigmoid_()
            candidate.addcmul_(reset, recurrent).tanh_()
            state = torch.lerp(candidate, state, keep, out=new_state)
        ctx.save_for_backward(weight, gates, candidates, states, batch_sizes)
        return states

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        weight, gates, candidates, states, batch_sizes = ctx.saved_tensors
        sizes = batch_sizes.tolist()
        first = sizes[0]
        reset, keep, recurrent = gates.chunk(3, dim=1)
        # A text's previous token lies one step's batch earlier.
        gaps = batch_sizes[:-1].repeat_interleave(batch_sizes[1:])
        previous = torch.zeros_like(states)
        torch.index_select(states, 0, torch.arange(first, len(states)) - gaps, out=previous[first:])

        # Each gate's gradient is the state's gradient times a factor known before the loop.
        d_gates = torch.empty_like(gates)
        d_reset, d_keep, d_recurrent = d_gates.chunk(3, dim=1)
        d_candidates = (1 - keep) * (1 - candidates * candidates)
        torch.mul(d_candidates, reset, out=d_recurrent)
        torch.mul(d_recurrent * recurrent, 1 - reset, out=d_reset)
        torch.mul((previous - candidates) * keep, 1 - keep, out=d_keep)

        d_states = grad_outputs[0].clone()
        columns = (d_gates, d_gates.unflatten(1, (3, -1)), d_states.unsqueeze(1), d_states, keep)
        flat, by_gate, factor, d_state, kept = (column.split(sizes) for column in columns)
        for step in reversed(range(len(sizes))):
            by_gate[step].mul_(factor[step])
            if step:
                earlier = d_state[step - 1][: sizes[step]]
                earlier.addcmul_(d_state[step], kept[step]).addmm_(flat[step], weight)

        d_weight, d_bias = d_gates.t() @ previous, d_gates.sum(0)
        torch.mul(d_candidates, d_states, out=d_recurrent)  # now the projection's gradient
        return d_gates, d_weight, d_bias, None
