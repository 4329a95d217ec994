"""A model's scores and calibration at a site, with intervals that the site works out itself."""

from typing import ClassVar, Literal

import numpy as np

from conf.schema import schema_of
from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.transport.wire import unpack
from task.data.examples import Examples
from task.data.signature import Signature
from task.files import Arrays
from task.loading.data import conform
from task.loading.own_rows import all_for_training
from task.predictor import Predictor
from task.validation.assessment import Assessment, assess
from task.validation.calibration import BINS, CURVE
from task.validation.scales import Estimate

Rows = Literal["all", "held out"]


class Validation(Query):
    """Each site may be asked about another model, so the query brings it, with its signature."""

    independent: ClassVar[tuple[str, ...]] = ("rows", "is_partial", "estimates", "known", "curve")

    signature: Signature
    predictor: np.ndarray
    """Its sections, packed."""
    names: list[str]
    rows: Rows = "all"
    is_summed: bool = False
    """Whether it is masked. Each score is then 1, its centre, the square, and its variance."""

    def shapes(self) -> Shapes:
        shapes: Shapes = {"rows": (), "is_partial": ()}
        if self.is_summed:
            return {**shapes, "estimates": (len(self.names), 4)}
        table = (len(self.names), len(Estimate._fields))
        return {**shapes, "estimates": table, "known": table, "curve": (BINS, len(CURVE))}

    def compute(self, site: Site) -> Arrays:
        site, found = site.with_signature(self.signature), Assessment()
        if len(examples := self._examples(site)):
            predictor = Predictor.from_sections(unpack(self.predictor.tobytes()))
            outputs = predictor.outputs(site.trainer, examples)
            found = assess(site.trainer.objective, examples, outputs, site.min_rows)
        table = np.array([found.estimates.get(name, Estimate()) for name in self.names])
        answer = {"rows": np.array(found.rows), "is_partial": np.array(found.is_partial)}
        if self.is_summed:
            centres, variances = table[:, -2:].T
            terms = np.column_stack([np.ones(len(table)), centres, centres**2, variances])
            return answer | {"estimates": np.where(variances[:, None] > 0, terms, 0)}
        known, curve = (
            np.isfinite(table),
            np.pad(found.curve, [(0, BINS - len(found.curve)), (0, 0)]),
        )
        return answer | {"estimates": np.where(known, table, 0), "known": known, "curve": curve}

    def read(self, answer: Arrays) -> Assessment:
        """Return what a site has sent in the clear."""
        answer = {name: np.nan_to_num(values) for name, values in answer.items()}
        table = np.where(answer["known"], answer["estimates"], np.nan).tolist()
        estimates = dict(zip(self.names, map(Estimate._make, table), strict=True))
        curve = answer["curve"][answer["curve"][:, 0] > 0]
        return Assessment(
            round(float(answer["rows"])), estimates, curve, bool(answer["is_partial"])
        )

    def support(self, site: Site) -> dict[str, int]:
        """`assess` keeps out the small cells within these rows."""
        people = self._examples(site.with_signature(self.signature)).count_people()
        return dict.fromkeys(self.shapes(), people)

    def support_shapes(self) -> Shapes:
        return dict.fromkeys(self.shapes(), ())

    def describe(self) -> str:
        return f"a model's scores and calibration on {self.rows} rows, with intervals"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return egress.scores(is_real)

    def _examples(self, site: Site) -> Examples:
        splits = {name: site.held_out[name] for name in ("val", "test")}
        if self.rows == "held out":
            # A run scores each of these alone, so a small one could be found by subtraction.
            enough = {n: rows for n, rows in splits.items() if rows.count_people() >= site.min_rows}
            return all_for_training({"train": site.examples.select(np.arange(0)), **enough})[
                "train"
            ]
        train, raw, task = site.examples, site.data.raw, site.config.task
        if site.has_own_data and site.signature.targets and schema_of(task):  # which clips labels
            train = conform(raw.splits["train"], raw.signature, site.signature, task)
        return all_for_training({"train": train, **splits})["train"]
