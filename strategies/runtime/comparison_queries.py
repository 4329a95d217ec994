"""What `undrift deploy choose` asks of a site, so that methods can be compared there."""

from typing import ClassVar, Literal

import numpy as np

from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.runtime.scores_query import global_predictor
from strategies.transport import fixed_point
from task.data.blocks import BLOCKS, site_blocks
from task.data.splitting import units_of
from task.files import Arrays
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import constant_scored_as

TALLY = "tally."


class SplitFacts(Query):
    def shapes(self) -> Shapes:
        return {"rows": (), "has_fixed_test": ()}

    def compute(self, site: Site) -> Arrays:
        rows = len(site.examples) + sum(len(site.held_out[split]) for split in ("val", "test"))
        return {"rows": np.array(rows), "has_fixed_test": np.array(site.data.has_fixed_test)}

    def describe(self) -> str:
        return "its number of rows, and whether its test rows are fixed"


class ComparedScores(Query):
    """The run's metric for the model that the site is left with.

    A score comes beside a 1, or as two zeros if the rows do not define it. For the test rows it
    comes also without each block of them, and no block is smaller than the policy allows.
    """

    kind: ClassVar[str] = "scores"

    split: Literal["val", "test"]
    own_round: int | None = None
    """Of its own predictor, if it has one."""
    constant: np.ndarray | None = None
    """The outputs of a baseline, to score in place of a model."""
    tally: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    """The shapes of the tally, if that is wanted."""
    histograms: list[str] = []  # noqa: RUF012

    def shapes(self) -> Shapes:
        tally = {TALLY + name: shape for name, shape in self.tally.items()}
        if self.split == "val":
            return {"score": 2, "loss": 2}
        return {"score": 2, "without": (BLOCKS, 2), "units": (), **tally}

    def compute(self, site: Site) -> Arrays:
        answer = {name: np.zeros(shape) for name, shape in self.shapes().items()}
        if not len(examples := site.held_out[self.split]):
            return answer
        rows = self._scored(site)
        answer["score"] = _defined(rows.metric)
        if self.split == "val":
            return answer | {"loss": np.array([rows.tally["loss"], len(rows)])}
        blocks = site_blocks(examples, site.config.seed, site.client.context.client, site.min_rows)
        answer["without"][:] = answer["score"]
        for block in np.unique(blocks):
            answer["without"][block] = _defined(rows.select(blocks != block).metric)
        answer["units"] = np.array(len(np.unique(units_of(examples))))
        tally = rows.told(examples.people, site.min_rows) if self.tally else {}
        return answer | {TALLY + name: tally[name] for name in self.tally}

    def support(self, site: Site) -> dict[str, int]:
        return dict.fromkeys(self.shapes(), site.held_out[self.split].count_people())

    def support_shapes(self) -> Shapes:
        return dict.fromkeys(self.shapes(), ())

    def describe(self) -> str:
        return f"{self.split} scores"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return egress.scores(is_real)

    def span(self, name: str) -> fixed_point.Span:
        is_count = name.removeprefix(TALLY) in self.histograms
        return fixed_point.COUNTS if is_count else fixed_point.USUAL

    def _scored(self, site: Site) -> ScoredRows:
        examples, trainer, client = site.held_out[self.split], site.trainer, site.client
        if self.constant is not None:
            objective, outputs = constant_scored_as(trainer.objective, len(examples), self.constant)
            return ScoredRows(objective, examples.labels, outputs)
        own = client.context.store.predictor(self.own_round) if self.own_round else None
        outputs = (own or global_predictor(client)).outputs(trainer, examples)
        return ScoredRows(trainer.objective, examples.labels, outputs)


def _defined(score: float | None) -> np.ndarray:
    return np.array([score, 1.0]) if score is not None and np.isfinite(score) else np.zeros(2)
