"""The query for scores, whose answer calls the client's hooks for a predictor of its own."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from conf.errors import BadInputError
from conf.schema.egress import Egress, Form
from strategies.base.client import Client
from strategies.base.context import Instructions
from strategies.queries.base import Query, Shapes, Site
from strategies.runtime import masked_scores
from strategies.runtime.masked_scores import HELD_BACK
from strategies.transport import fixed_point
from strategies.transport.keys import PREFIX
from task.files import Arrays
from task.loading.shares import SPLITS
from task.models.weights import Weights
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import constant_tally, tally_of
from task.predictor import Predictor

GLOBAL = f"{PREFIX}global."
"""Prefixes the global predictor's sections, where it is not the weights that were sent."""
DIGEST_BYTES = 32


class Scores(Query):
    """For each split, its own predictor's `metric` beside a 1, and the tallies that are wanted."""

    kind: ClassVar[str] = "scores"

    tally: dict[str, tuple[int, ...]]
    """The shapes of one tally."""
    histograms: list[str]
    """Its large arrays of counts."""
    of_global: bool
    """Whether to tally the global model on each split."""
    of_own: bool
    """Whether to tally its own predictor on the test rows."""
    constant: np.ndarray | None
    """The outputs of a baseline, to tally on the test rows."""
    own: Literal["none", "global", "personal"] = "none"
    """Which predictor is its own."""
    keeps_own: bool = False
    is_summed: bool = False
    """Whether it is masked, and so has only what means something in a sum."""

    def shapes(self) -> Shapes:
        blank = masked_scores.summand(self._blank()) if self.is_summed else self._blank()
        return {name: sums.shape for name, sums in blank.items()}

    def compute(self, site: Site) -> Arrays:
        client, config = site.client, site.config
        form = config.egress.scores(site.is_real)
        is_silent = site.has_own_data and not form.allows(site.is_masked)
        answer = self._score(client, site.instructions, is_silent)
        if not self.is_summed:
            return answer
        masked_scores.keep_own_scores(client.context.store, site.trainer.objective, answer)
        is_new = site.instructions["is_new"]
        return masked_scores.summand(answer, is_new, config.personal.new_clients)

    def describe(self) -> str:
        return "scores"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return Form.PLAIN  # where scores are forbidden, it only makes the site's predictor

    def span(self, name: str) -> fixed_point.Span:
        is_count = name.partition(".")[2] in self.histograms
        return fixed_point.COUNTS if is_count else fixed_point.USUAL

    def _blank(self) -> Arrays:
        wanted = dict.fromkeys(SPLITS, self.of_global)
        wanted |= {"own": self.of_own, "constant": self.constant is not None}
        shapes: dict[str, int | tuple[int, ...]] = {
            f"{kind}.{name}": shape
            for kind, is_wanted in wanted.items()
            if is_wanted
            for name, shape in self.tally.items()
        }
        shapes |= dict.fromkeys([*SPLITS, HELD_BACK], 2)
        shapes |= {"digest": DIGEST_BYTES, "rows": 1 + len(SPLITS)}
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    def _score(self, client: Client, instructions: Instructions, is_silent: bool) -> Arrays:
        context, trainer = client.context, client.context.trainer
        answer, outputs, shared, objective = self._blank(), {}, None, trainer.objective
        held_out = {s: rows for s in SPLITS if not is_silent and len(rows := context.held_out[s])}
        sizes = [len(context.examples), *(len(context.held_out[split]) for split in SPLITS)]
        answer["rows"] = np.array(sizes)
        if self.constant is not None and "test" in held_out:
            tally = constant_tally(objective, held_out["test"].labels, self.constant)
            answer |= _named("constant", tally)
        if self.of_global:
            shared = global_predictor(client)
            for split, rows in held_out.items():
                outputs[split] = shared.outputs(trainer, rows)
                answer |= _named(split, tally_of(objective, rows.labels, outputs[split]))
        if self.own == "none" or not len(context.examples):
            return answer
        own = shared if shared and self.own == "global" else _own_predictor(client, instructions)
        digest = own.sha256()
        if shared is None or digest != shared.sha256():
            outputs = {split: own.outputs(trainer, rows) for split, rows in held_out.items()}
        if (adaptation := client.adaptation) and not is_silent:
            answer[HELD_BACK] = np.array([0 < adaptation.share < 1, not adaptation.share], float)
            if adaptation.chose(own):
                outputs["val"] = adaptation.validation_outputs()
        for split, rows in held_out.items():
            if (metric := ScoredRows(objective, rows.labels, outputs[split]).metric) is not None:
                answer[split] = np.array([metric, 1.0])
        if self.of_own and "test" in held_out:
            answer |= _named("own", tally_of(objective, held_out["test"].labels, outputs["test"]))
        if not is_silent:
            answer["digest"] = np.frombuffer(digest, np.uint8)
        if self.keeps_own:
            context.store.keep_predictor(client.turn.round, own)
        return answer


def _named(kind: str, tally: Arrays) -> Arrays:
    return {f"{kind}.{name}": sums for name, sums in tally.items()}


def _own_predictor(client: Client, instructions: Instructions) -> Predictor:
    with np.errstate(over="ignore", invalid="ignore"):
        own = client.personalise(instructions)
    if not own.is_finite():
        raise BadInputError("its adaptation diverged; lower personal.lr")
    return own


def global_predictor(client: Client) -> Predictor:
    """A global model has nothing trained where clients keep a group, so theirs complete it."""
    sections = {
        k.removeprefix(GLOBAL): v for k, v in client.received.items() if k.startswith(GLOBAL)
    }
    if not sections:
        return Predictor([client.context.with_kept(Weights.from_sections(client.received))])
    given = Predictor.from_sections(sections)
    return replace(given, models=[*map(client.context.with_kept, given.models)])
