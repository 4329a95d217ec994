"""The query for scores, whose answer calls the client's hooks for a predictor of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from conf.errors import BadInputError
from conf.schema.egress import Egress, Form
from strategies.base.client import Client
from strategies.base.context import Instructions
from strategies.queries.base import Query, Shapes, Site
from strategies.runtime import masked_scores
from strategies.runtime.masked_scores import EXACT, HELD_BACK, PARTIAL
from strategies.transport import fixed_point
from strategies.transport.keys import PREFIX
from task.data.examples import Examples
from task.files import Arrays
from task.loading.shares import SPLITS
from task.models.weights import Weights
from task.objectives.defaults import TalliedRows
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import constant_tally, scores_of, tally_of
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
    names: list[str] = []  # noqa: RUF012
    """The scores that the site works out itself, since its tally has only smoothed histograms."""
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
        held_out = {
            split: rows
            for split in SPLITS
            if not is_silent and (rows := site.held_out[split]).count_people() >= site.min_rows
        }
        answer = self._score(site, held_out, is_silent)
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
        shapes |= dict.fromkeys([*SPLITS, HELD_BACK, PARTIAL], 2)
        shapes |= {"digest": DIGEST_BYTES, "rows": 1 + len(SPLITS), EXACT: (len(self.names), 2)}
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    def _score(self, site: Site, held_out: Mapping[str, Examples], is_silent: bool) -> Arrays:
        client, trainer, objective = site.client, site.trainer, site.trainer.objective
        answer, outputs, shared = self._blank(), {}, None
        answer["rows"] = np.array(site.split_sizes)
        is_tested = "test" in held_out or is_silent or not site.config.holdout
        answer[PARTIAL][1] = site.min_rows > 1 and not is_tested

        def protected(split: str, tally: Arrays, found: np.ndarray) -> tuple[Arrays, bool]:
            if site.min_rows == 1:
                return tally, False
            rows = held_out[split]
            tallied = TalliedRows(rows.labels, found, rows.people, site.min_rows)
            tally, is_partial = objective.protected(tally, tallied)
            answer[PARTIAL][0] = answer[PARTIAL][0] or (is_partial and split == "test")
            return tally, is_partial

        if self.constant is not None and (test := held_out.get("test")):
            same = np.tile(self.constant.astype(np.float32), (len(test), 1))
            tally = constant_tally(objective, test.labels, self.constant)
            if not protected("test", tally, same)[1]:  # its accuracy would count the small class
                answer |= _named("constant", tally)
        told: dict[str, tuple[Arrays, bool]] = {}
        if self.of_global:
            shared = global_predictor(client)
            for split, rows in held_out.items():
                outputs[split] = found = shared.outputs(trainer, rows)
                told[split] = protected(split, tally_of(objective, rows.labels, found), found)
                answer |= _named(split, told[split][0])
        if self.own == "none" or not len(site.examples):
            return answer
        is_global = shared and self.own == "global"
        own = shared if shared and is_global else _own_predictor(client, site.instructions)
        digest = own.sha256()
        if shared is None or digest != shared.sha256():
            outputs, told = {s: own.outputs(trainer, rows) for s, rows in held_out.items()}, {}
        if (adaptation := client.adaptation) and not is_silent:
            answer[HELD_BACK] = np.array([0 < adaptation.share < 1, not adaptation.share], float)
            if adaptation.chose(own) and "val" in held_out:
                outputs["val"] = adaptation.validation_outputs()
        for split, rows in held_out.items():
            scored = ScoredRows(objective, rows.labels, outputs[split])
            is_detailed = self.of_own and split == "test"
            if split not in told and (is_detailed or site.min_rows > 1):
                told[split] = protected(split, scored.tally, outputs[split])
            is_partial = split in told and told[split][1]
            allowed = scores_of(objective, told[split][0]) if is_partial else None
            metric = scored.metric if allowed is None or objective.metric in allowed else None
            if metric is not None:
                answer[split] = np.array([metric, 1.0])
            if is_detailed:
                answer |= _named("own", told[split][0])
                for place, name in enumerate(self.names):
                    if name in scored.scores and (allowed is None or name in allowed):
                        answer[EXACT][place] = scored.scores[name], 1
        if not is_silent:
            answer["digest"] = np.frombuffer(digest, np.uint8)
        if self.keeps_own:
            client.context.store.keep_predictor(client.turn.round, own)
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
