"""Tag each word of a sentence, from CoNLL files: a loader, a model and an Objective."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

import undrift

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
KINDS = ("corporation", "creative-work", "group", "location", "person", "product")
TAGS = ("O", *(f"{edge}-{kind}" for kind in KINDS for edge in "BI"))
LENGTH, NOTHING = 64, -1


def encode(sentences: Sequence[list[str]], tokenizer: str = PRETRAINED) -> np.ndarray:
    """Return two rows for each sentence: its tokens, and where each of its words begins."""
    encoded = transformers.AutoTokenizer.from_pretrained(tokenizer)(
        sentences, is_split_into_words=True, truncation=True, max_length=LENGTH
    )
    inputs = np.full((len(sentences), 2, LENGTH), NOTHING)
    for row, encoding in zip(inputs, encoded.encodings, strict=True):
        row[0, : len(encoding)] = encoding.ids
        for place, word in reversed(list(enumerate(encoding.word_ids))):
            if word is not None and word < LENGTH:
                row[1, word] = place
    return inputs


def load(path: str, tokenizer: str = PRETRAINED) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Read a word and its tag on each line, with a blank line after each sentence."""
    blocks = re.split(r"\n\s*\n", Path(path).read_text(encoding="utf-8-sig").strip())
    sentences = [[line.split() for line in block.split("\n")] for block in blocks]
    inputs = encode([[cells[0] for cells in lines] for lines in sentences], tokenizer)
    labels = np.full((len(sentences), LENGTH), NOTHING)
    for row, lines in zip(labels, sentences, strict=True):
        row[: len(lines)] = [TAGS.index(cells[-1]) for cells in lines[:LENGTH]]
    return {"train": (inputs, np.where(inputs[:, 1] == NOTHING, NOTHING, labels))}


class Tagger(nn.Module):
    def __init__(self, pretrained: str = PRETRAINED) -> None:
        super().__init__()
        self.network = transformers.AutoModelForTokenClassification.from_pretrained(
            pretrained, num_labels=len(TAGS), use_safetensors=True
        )
        self.network.get_input_embeddings().requires_grad_(False)  # so they never travel

    def forward(self, inputs: Tensor) -> Tensor:
        tokens, starts = (
            inputs[:, 0, : int((inputs[:, 0] >= 0).sum(1).max())],
            inputs[:, 1, :, None],
        )
        logits = self.network(tokens.clamp(min=0), attention_mask=tokens >= 0).logits
        return (logits.take_along_dim(starts.clamp(min=0), 1) * (starts >= 0)).flatten(1)


def entities(tags: np.ndarray) -> set[tuple[int, int, str]]:
    """Return the first word, the last word and the kind of each."""
    found: list[tuple[int, int, str]] = []
    for place in np.flatnonzero(tags > 0).tolist():
        edge, kind = TAGS[tags[place]].split("-", 1)
        goes_on = edge == "I" and found and found[-1][1:] == (place - 1, kind)
        found.append((found.pop()[0] if goes_on else place, place, kind))
    return set(found)


class Entities(undrift.Objective):
    """Cross-entropy for each word, and F1 over whole entities."""

    headline = "f1"
    outputs = LENGTH * len(TAGS)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = outputs.view(-1, len(TAGS))
        return nn.functional.cross_entropy(logits, labels.long().ravel(), ignore_index=NOTHING)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> dict[str, Any]:
        pairs = list(zip(map(entities, labels.astype(int)), self._found(outputs), strict=True))
        return {
            "correct": sum(len(true & found) for true, found in pairs),
            "true and found": sum(len(true) + len(found) for true, found in pairs),
        }

    def scores(self, tally: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"f1": 2 * tally["correct"] / tally["true and found"]}

    def columns(self, outputs: np.ndarray) -> dict[str, list[str]]:
        listed = (sorted(found) for found in self._found(outputs))
        return {"entities": [";".join(f"{k} {a}-{b}" for a, b, k in each) for each in listed]}

    def _found(self, outputs: np.ndarray) -> list[set[tuple[int, int, str]]]:
        return [*map(entities, outputs.reshape(-1, LENGTH, len(TAGS)).argmax(2))]
