"""What `undrift deploy choose` asks of a site, so that methods can be compared there."""

from typing import Any, Literal, Self

import numpy as np

from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.runtime.scores_query import global_predictor
from strategies.transport import fixed_point
from task.data.blocks import BLOCKS, site_blocks
from task.data.examples import Examples
from task.data.splitting import units_of
from task.files import Arrays
from task.objectives.base import Objective
from task.objectives.scored_rows import ScoredRows
from task.objectives.scoring import blank_tally, constant_scored_as, histograms_of, scores_of

TALLY = "tally."


class SplitFacts(Query):
    def shapes(self) -> Shapes:
        return {"rows": (), "has_fixed_test": ()}

    def compute(self, site: Site) -> Arrays:
        rows = sum(site.split_sizes)
        return {"rows": np.array(rows), "has_fixed_test": np.array(site.data.has_fixed_test)}

    def describe(self) -> str:
        return "its number of rows, and whether its test rows are fixed"


class ComparedScores(Query):
    """The run's metric for the model that the site is left with.

    A score comes beside a 1, or as two zeros if the rows do not define it. For the test rows it
    comes also without each block of them, and no block is smaller than the policy allows.
    """

    split: Literal["val", "test"]
    own_round: int | None = None
    """Of its own predictor, if it has one."""
    constant: np.ndarray | None = None
    """The outputs of a baseline, to score in place of a model."""
    tally: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    """The shapes of the tally, if that is wanted."""
    histograms: list[str] = []  # noqa: RUF012

    @classmethod
    def of_test(cls, objective: Objective, has_tally: bool, **model: Any) -> Self:
        tally = {name: s.shape for name, s in blank_tally(objective).items()} if has_tally else {}
        return cls(split="test", tally=tally, histograms=sorted(histograms_of(objective)), **model)

    def shapes(self) -> Shapes:
        tally = {TALLY + name: shape for name, shape in self.tally.items()}
        if self.split == "val":
            return {"score": 2, "loss": 2}
        return {"score": 2, "without": (BLOCKS, 2), "units": (), **tally}

    def compute(self, site: Site) -> Arrays:
        if not len(examples := site.held_out[self.split]):
            return self.blank()
        client, seed = site.client.context.client, site.config.seed
        return self.answer(self._scored(site), examples, seed, client, site.min_rows)

    def blank(self) -> Arrays:
        return {name: np.zeros(shape) for name, shape in self.shapes().items()}

    def answer(
        self, rows: ScoredRows, examples: Examples, seed: int, client: int, min_rows: int
    ) -> Arrays:
        """A simulation calls this with each site's rows, and so has the same small cells."""
        answer, objective = self.blank(), rows.objective
        if examples.count_people() < min_rows:
            return answer
        tally, is_partial = rows.told(examples.people, min_rows)
        is_constant = (rows.outputs == rows.outputs[:1]).all()
        if is_partial and is_constant:  # whose accuracy would count the small class
            return answer
        is_allowed = not is_partial or objective.metric in scores_of(objective, tally)
        answer["score"] = _defined(rows.metric if is_allowed else None)
        if self.split == "val":
            return answer | {"loss": np.array([tally["loss"], tally["rows"]])}
        blocks = site_blocks(examples, seed, client, min_rows)
        answer["without"][:] = answer["score"]
        for block in np.unique(blocks) if is_allowed else ():
            answer["without"][block] = _defined(rows.select(blocks != block).metric)
        answer["units"] = np.array(len(np.unique(units_of(examples))))
        return answer | {TALLY + name: tally[name] for name in self.tally}

    def describe(self) -> str:
        if self.split == "val":
            return "a trial's validation score"
        return "a trial's test score, also without each block of rows"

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
