"""Text classifiers. A batch is its tokens end to end, and the offset where each text starts.

A step that is replayed needs fixed shapes, so its batch is padded rows of tokens and their lengths.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from task.devices import upload
from task.models.packed_gru import pack, packed_gru

INITIAL_SD = 0.1


class ScaledEmbedding(nn.Embedding):
    """Stores its rows `scale` times smaller than it returns them.

    SGD then moves the returned rows `scale`² times faster. A row gets a small share of a batch's
    gradient, so at the rate that suits the dense layers it would hardly learn.
    """

    def __init__(self, vocabulary: int, size: int, scale: float) -> None:
        self.scale = scale
        super().__init__(vocabulary, size, sparse=True)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INITIAL_SD / self.scale)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.scale


class BagClassifier(nn.Module):
    """The mean of a text's embeddings, padded with zeros to `least` of them, then a linear head."""

    def __init__(self, vocabulary: int, size: int, scale: float, classes: int, least: int) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(vocabulary, size, scale)
        self.head = nn.Linear(size, classes)
        self.least = least

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        if tokens.ndim == 2:
            return self.head(_mean_of_padded(self.embedding(tokens.T), offsets, self.least))
        means = _mean_per_text(self.embedding(tokens), torch.arange(len(tokens)), offsets)
        filled = (offsets.diff() / self.least).clamp(max=1)
        return self.head(means * upload(filled, means.device)[:, None])


class GruClassifier(nn.Module):
    """The mean of a GRU's states over a text, then a linear head."""

    def __init__(self, vocabulary: int, size: int, scale: float, hidden: int, classes: int) -> None:
        super().__init__()
        self.embedding = ScaledEmbedding(vocabulary, size, scale)
        self.gru = nn.GRU(size, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, tokens: Tensor, offsets: Tensor) -> Tensor:
        if tokens.ndim == 2:
            return self.head(_mean_of_padded(self.gru(self.embedding(tokens.T))[0], offsets))
        places, batch_sizes = pack(offsets)
        packed = tokens[upload(places.argsort(), tokens.device)]
        states = packed_gru(self.gru, self.embedding, packed, batch_sizes)
        return self.head(_mean_per_text(states, places, offsets))


def _mean_of_padded(rows: Tensor, lengths: Tensor, least: int = 1) -> Tensor:
    """`rows` has the tokens' axis first."""
    is_token = torch.arange(len(rows), device=rows.device)[:, None] < lengths
    return (rows.float() * is_token[..., None]).sum(0) / lengths.clamp(min=least)[:, None]


def _mean_per_text(rows: Tensor, places: Tensor, offsets: Tensor) -> Tensor:
    """Average each text's rows, where token i's row is `rows[places[i]]`."""
    places, starts = upload(places, rows.device), upload(offsets[:-1], rows.device)
    return functional.embedding_bag(places, rows.float(), starts)
