"""A client's answer to the query for scores, and what that answer must look like."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from flwr.common import Scalar

from conf.errors import BadInputError
from strategies.base.context import Instructions
from strategies.transport.keys import PREFIX
from strategies.transport.wire import unpack
from task.files import Arrays
from task.loading.shares import SPLITS
from task.models.weights import Weights
from task.objectives.base import Objective
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import blank_tally, constant_tally, tally_of
from task.predictor import Predictor

if TYPE_CHECKING:
    from strategies.base.client import Client

# The query's arguments.
WANTS_TALLIES, WANTS_OWN = f"{PREFIX}tallies", f"{PREFIX}own"
IS_NEW, KEEPS_PREDICTOR = f"{PREFIX}is new", f"{PREFIX}keep"
WANTS_DETAIL, CONSTANT = f"{PREFIX}detail", f"{PREFIX}constant"
GLOBAL = f"{PREFIX}global."
"""Prefixes the global predictor's sections, where it is not the weights that were sent."""
DIGEST_BYTES = 32
HELD_BACK = "held back"
"""Two flags in an answer: that the client adapted at a lower rate, and that it did not adapt."""


def blank_answer(objective: Objective, asked: Mapping[str, Scalar]) -> Arrays:
    """For each split, its own predictor's `metric` beside a 1, and the tallies that are wanted:
    the global model's on each split, and on the test rows its own predictor's and a constant's."""
    tallied = [*(SPLITS if asked[WANTS_TALLIES] else ())]
    tallied += [
        name for name, key in (("own", WANTS_DETAIL), ("constant", CONSTANT)) if asked.get(key)
    ]
    tally = blank_tally(objective) if tallied else {}
    answer = {f"{kind}.{name}": tally[name] for kind in tallied for name in tally}
    answer |= {split: np.zeros(2) for split in SPLITS} | {HELD_BACK: np.zeros(2)}
    return answer | {"digest": np.zeros(DIGEST_BYTES), "rows": np.zeros(1 + len(SPLITS))}


def _named(kind: str, tally: Arrays) -> Arrays:
    return {f"{kind}.{name}": sums for name, sums in tally.items()}


def score_self(client: "Client", instructions: Instructions, asked: Mapping[str, Scalar]) -> Arrays:
    context, trainer = client.context, client.context.trainer
    answer, outputs, shared = blank_answer(trainer.objective, asked), {}, None
    held_out = {
        s: rows for s in SPLITS if not context.is_silent and len(rows := context.held_out[s])
    }
    answer["rows"] = np.array([len(context.examples), *(len(context.held_out[s]) for s in SPLITS)])
    if isinstance(constant := asked.get(CONSTANT), bytes) and "test" in held_out:
        same = unpack(constant)[CONSTANT]
        answer |= _named(
            "constant", constant_tally(trainer.objective, held_out["test"].labels, same)
        )
    if asked[WANTS_TALLIES]:
        shared = _global_predictor(client)
        for split, rows in held_out.items():
            outputs[split] = shared.outputs(trainer, rows)
            answer |= _named(split, tally_of(trainer.objective, rows.labels, outputs[split]))
    if not (asked[WANTS_OWN] and len(context.examples)):
        return answer
    own = (
        shared if shared and asked[WANTS_OWN] == "global" else _own_predictor(client, instructions)
    )
    digest = own.sha256()
    if shared is None or digest != shared.sha256():
        outputs = {split: own.outputs(trainer, rows) for split, rows in held_out.items()}
    if (adaptation := client.adaptation) and not context.is_silent:
        answer[HELD_BACK] = np.array([0 < adaptation.share < 1, not adaptation.share], float)
        if adaptation.chose(own):
            outputs["val"] = adaptation.validation_outputs()
    for split, rows in held_out.items():
        metric = ScoredRows(trainer.objective, rows.labels, outputs[split]).metric
        if metric is not None:
            answer[split] = np.array([metric, 1.0])
    if asked.get(WANTS_DETAIL) and "test" in held_out:
        answer |= _named(
            "own", tally_of(trainer.objective, held_out["test"].labels, outputs["test"])
        )
    if not context.is_silent:
        answer["digest"] = np.frombuffer(digest, np.uint8)
    if asked[KEEPS_PREDICTOR]:
        context.store.keep_predictor(client.turn.round, own)
    return answer


def _own_predictor(client: "Client", instructions: Instructions) -> Predictor:
    with np.errstate(over="ignore", invalid="ignore"):
        own = client.personalise(instructions)
    if not own.is_finite():
        raise BadInputError("its adaptation diverged; lower personal.lr")
    return own


def _global_predictor(client: "Client") -> Predictor:
    """A global model has nothing trained where clients keep a group, so theirs complete it."""
    sections = {
        k.removeprefix(GLOBAL): v for k, v in client.received.items() if k.startswith(GLOBAL)
    }
    if not sections:
        return Predictor([client.context.with_kept(Weights.from_sections(client.received))])
    given = Predictor.from_sections(sections)
    return replace(given, models=[*map(client.context.with_kept, given.models)])
