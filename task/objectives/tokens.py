"""`task=generate`: the next token of a text."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from conf.schema import Generate
from task.data.tokenizing import open_tokenizer
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.defaults import PredictionRequest

LARGEST_LOSS = 80.0
"""Beyond which a perplexity would not be a finite float32."""


class Tokens(Objective):
    """Cross-entropy for each token. A row's output is its sum, and its label how many it has."""

    headline: ClassVar[str] = "perplexity"
    lower_is_better: ClassVar[Sequence[str]] = ("perplexity",)
    task: Generate

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs.sum() / labels.sum().clamp(min=1)

    def tally(self, labels: np.ndarray, outputs: np.ndarray) -> Mapping[str, Any]:
        return {"loss": outputs.sum(dtype=np.float64), "tokens": labels.sum(dtype=np.float64)}

    def scores(self, tally: Arrays) -> dict[str, Any]:
        loss = tally["loss"] / tally["tokens"]
        return {"perplexity": np.exp(np.minimum(loss, LARGEST_LOSS)), "loss": loss}

    def respond(self, request: PredictionRequest) -> Mapping[str, Sequence[Any] | np.ndarray]:
        if request.models > 1:
            logging.getLogger("undrift").warning(
                "This predictor mixes %d models, and the first one writes", request.models
            )
        tokenizer, batch = open_tokenizer(str(request.tokenizer)), request.examples.take()
        prompts = np.split(~batch.inputs, np.asarray(batch.offsets)[1:-1])
        written = request.model().continued(
            prompts, self.task.max_new_tokens, tokenizer.eos_token_id
        )
        return {"response": tokenizer.batch_decode(written, skip_special_tokens=True)}

    def is_possible(self, tally: Arrays) -> bool:
        return bool(tally["tokens"] >= 0 and not tally["loss"] < 0)

    def mix(self, outputs: Tensor, shares: Tensor) -> Tensor:
        return -(shares.log()[..., None] - outputs).logsumexp(0)

    def for_transformers(self) -> tuple[dict[str, Any], Any, Any]:
        return {}, 1.0, 0.0
