"""What a study's sites have agreed on, so that its next run on the same rows asks nothing again."""

from collections.abc import Iterable

from flwr.serverapp import Grid

from conf.schema import Config, Transformer
from server_app.nodes.participants import Participants
from strategies.transport.protocol import Introduction

Agreements = dict[str, tuple[Participants, str | None]]
"""The participants with their statistics, and the tokenizer, by `agreement_key`."""


def agreements_of(grid: Grid) -> Agreements:
    """Only a study's grid keeps any."""
    return getattr(grid, "agreements", {})


def agreement_key(config: Config, nodes: Iterable[Introduction]) -> str:
    """Name all that the agreement follows from. An introduction has its data's fingerprint."""
    pretrained = config.model if isinstance(config.model, Transformer) else None
    return repr([config.data, config.egress, config.local.class_weights, pretrained, *nodes])
