"""A pretrained text model under a head: its own, or a linear one on the mean of its tokens."""

import torch
from torch import Tensor, nn

from task.models.pretrained.base import Pretrained, check_vocabulary, padded, positions_of
from task.models.pretrained.loading import Source

HEAD_DEVIATION = 0.02
"""Of a new head's weights, as in BERT."""


class TransformerClassifier(Pretrained):
    def __init__(self, source: Source, outputs: int, vocabulary: int) -> None:
        super().__init__()
        self.pooling = _pooling(source)
        if self.pooling == "mean":
            self.network = source.network("AutoModel")
            if hasattr(self.network, "pooler"):
                self.network.pooler = None
            self.head = nn.Linear(self.network.config.hidden_size, outputs)
            nn.init.normal_(self.head.weight, std=HEAD_DEVIATION)
        else:
            self.network = source.network("AutoModelForSequenceClassification", num_labels=outputs)
        config = self.network.config.get_text_config()
        if config.pad_token_id is None:  # decoders find the end by it
            ends = config.eos_token_id
            config.pad_token_id = ends[0] if isinstance(ends, list) else ends
        self.pad_id: int = config.pad_token_id or 0
        self.positions = positions_of(self.network)
        check_vocabulary(source, self.network, vocabulary)
        self.configure_training(source, pooling=self.pooling)

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        tokens = torch.maximum(tokens, ~tokens)  # task=generate marks its prompts as negative
        rows, mask = (part[:, : self.positions] for part in padded(tokens, offsets, self.pad_id))
        returned = self.network(input_ids=rows, attention_mask=mask.long())
        if self.pooling != "mean":
            return returned.logits
        # Standardised, as sentence encoders normalise theirs, so one rate suits every head.
        total = (returned.last_hidden_state.float() * mask[..., None]).sum(1)
        return self.head(nn.functional.layer_norm(total, total.shape[1:]))

    def features(self, *inputs: Tensor) -> Tensor:
        entered = super().features(*inputs)
        if entered.ndim == 2:
            return entered
        last = inputs[1].diff().clamp(max=entered.shape[1]) - 1  # a decoder scores every token
        return entered[torch.arange(len(entered)), last]


def _pooling(source: Source) -> str:
    if source.settings.pooling != "auto":
        return source.settings.pooling
    if source.origin:  # a site's copy of the model may lack the file
        return source.origin.pooling
    declared = source.read_json(
        "1_Pooling/config.json",
        "set model.pooling=mean for a sentence encoder, or else model.pooling=cls",
    )
    is_mean = declared.get("pooling_mode_mean_tokens") or declared.get("pooling_mode") == "mean"
    return "mean" if is_mean else "cls"
