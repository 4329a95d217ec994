"""A causal language model, which gives each text's loss and can continue it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from conf.errors import BadInputError
from task import hub
from task.models.pretrained.base import Pretrained, check_vocabulary, padded, positions_of
from task.models.pretrained.loading import Source

TOKENS_AT_ONCE = 4096
"""On a GPU. Each has a logit for every word of the vocabulary."""
PROMPTS_AT_ONCE = 8


class LanguageModel(Pretrained):
    def __init__(self, source: Source, vocabulary: int, max_tokens: int) -> None:
        super().__init__()
        is_halved = source.run.precision == "bf16" and source.settings.train == "lora"
        dtype = torch.bfloat16 if is_halved else torch.float32
        self.network = source.network("AutoModelForCausalLM", dtype)
        with source.explained():
            if self.network.config.get_text_config().is_encoder_decoder or (
                not source.origin and _looks_ahead(self.network)
            ):
                raise BadInputError(f"{source.name} is not a causal language model")
        self.positions = positions_of(self.network)
        if self.positions and max_tokens > self.positions:
            raise BadInputError(
                f"task.max_tokens={max_tokens}, but {source.name} has {self.positions} positions"
            )
        check_vocabulary(source, self.network, vocabulary)
        ends = self.network.generation_config.eos_token_id
        # Whatever `generate` is not told, such as beams or penalties, it would take from there.
        self.network.generation_config = hub.library().GenerationConfig()
        stops = [] if ends is None else np.ravel(ends).tolist()
        self.configure_training(source, stop_tokens=stops, keeps_output=not source.has_new_head)
        for weight in (weight for weight in self.parameters() if weight.requires_grad):
            weight.data = weight.data.float()

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        """Return each text's summed cross-entropy, over its tokens that are not negative."""
        # A CPU gains nothing from a batch, and would pay for its padding.
        size = 1 if tokens.is_cpu else max(1, TOKENS_AT_ONCE // int(offsets.diff().max()))
        parts = (offsets[start : start + size + 1] for start in range(0, len(offsets) - 1, size))
        return torch.cat([self._losses(tokens[p[0] : p[-1]], p) for p in parts])[:, None]

    def _losses(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        rows, _ = padded(tokens, offsets, -1)
        targets, head = rows[:, 1:], self.network.get_output_embeddings()
        is_learnt = targets >= 0
        # Padding comes last, so it needs no mask. Logits are made only where there is a loss.
        with head.register_forward_pre_hook(lambda _, given: given[0][:, :-1][is_learnt][None]):
            logits = self.network(torch.maximum(rows, ~rows), use_cache=False).logits[0]
        losses = nn.functional.cross_entropy(logits.float(), targets[is_learnt], reduction="none")
        return losses.new_zeros(targets.shape).masked_scatter(is_learnt, losses).sum(1)

    @torch.no_grad()
    def continued(self, prompts: Sequence[np.ndarray], most: int, end: int) -> list[list[int]]:
        """Return the likeliest token at each step, up to the end of the text or of the turn."""
        stops, written = [end, *self.origin.stop_tokens], dict[int, list[int]]()
        order = np.argsort([*map(len, prompts)], kind="stable").tolist()
        for start in range(0, len(order), PROMPTS_AT_ONCE):
            chosen = order[start : start + PROMPTS_AT_ONCE]
            rows = nn.utils.rnn.pad_sequence(
                [torch.tensor(prompts[n]).long() for n in chosen], True, -1, "left"
            ).to(self.network.device)
            length = rows.shape[1]
            whole = self.eval().network.generate(
                rows.clamp(min=0),
                attention_mask=(rows >= 0).long(),
                max_new_tokens=min(most, self.positions - length) if self.positions else most,
                do_sample=False,
                eos_token_id=stops,
                pad_token_id=end,
            )
            for n, row in zip(chosen, whole[:, length:].tolist(), strict=True):
                written[n] = [token for token in row if token not in stops]
        return [written[n] for n in range(len(prompts))]


@torch.enable_grad()
def _looks_ahead(network: Any) -> bool:
    """Whether a token moves the prediction before it. A config's `is_decoder` does not tell."""
    embedded: list[Tensor] = []

    def keep(_: nn.Module, __: object, vectors: Tensor) -> Tensor:
        embedded.append(vectors.detach().requires_grad_())
        return embedded[-1].clone()

    middle = network.get_input_embeddings().num_embeddings // 2  # neither is padding
    with network.get_input_embeddings().register_forward_hook(keep):
        logits = network(torch.tensor([[middle, middle + 1]]), use_cache=False).logits
    [slopes] = torch.autograd.grad(logits[0, 0].square().sum(), embedded[0])
    return bool(slopes.reshape(2, -1)[1].any())
