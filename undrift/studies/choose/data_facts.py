"""All that a choice knows of the data, besides scores. Deployed sites can tell each of these."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from conf.errors import BadInputError
from conf.schema import Config
from server_app.muting import muted
from server_app.nodes.participants import Participants
from server_app.startup.setup import Setup, set_up_new
from server_app.startup.simulation import check_data, check_simulation
from strategies.runtime.comparison_queries import SplitFacts
from task.data.partitions import skew
from task.data.signature import Signature
from task.files import disposable
from task.loading.pooling import load_all
from task.models.groups import Group
from task.objectives.base import Objective
from task.objectives.lookup import objective_for
from task.training.trainer import Trainer
from undrift.engines.local import LocalGrid, simulated_nodes
from undrift.studies.backend import Backend
from undrift.studies.choose.held_out import HeldOut

if TYPE_CHECKING:  # Flower's server is slow to import
    from undrift.studies.deployed_backend import DeployedBackend


@dataclass(frozen=True)
class DataFacts:
    problem: Config
    """The settings that all candidates share, with the number of clients."""
    fingerprint: str
    signature: Signature
    objective: Objective
    names: Sequence[str]
    """Of real sites. Empty where a partition simulates the clients."""
    rows: Sequence[int]
    """Each site's, in all. 0 for one that sits out."""
    training_rows: Sequence[int]
    validation_rows: int
    test_rows: int
    label_counts: Sequence[int]
    """Of all training rows."""
    skew: float
    """NaN if the sites do not tell enough of their labels."""
    is_cross_validated: bool
    has_fixed_test: bool
    """Whether every seed tests the same rows."""
    federation: "DeployedBackend | None" = None
    """None where the rows are on this machine, so that they can be pooled."""

    @property
    def is_private(self) -> bool:
        """Whether every run is charged to real sites' ledgers."""
        return bool(self.federation) and self.problem.egress.has_ledger

    @property
    def has_site_scores(self) -> bool:
        return not self.federation or self.problem.egress.is_unrestricted

    def summary(self) -> dict[str, float]:
        """Return what a preset's `at_least` and `at_most` can name."""
        sizes = [rows for rows in self.training_rows if rows]
        layout = Trainer.for_run(self.problem.training, self.signature, "cpu").layout
        body, head = (Group.named(layout, name).size() for name in ("body", "head"))
        return {
            "skew": self.skew,
            "imbalance": float(max(sizes) / np.median(sizes)),
            "body": body / (body + head),
            "classes": len(self.signature.classes),
            "clients": len(sizes),
            "rows": sum(self.rows),
        }

    def set_up(self, config: Config) -> None:
        """Do all that comes before round 1, which finds whatever is wrong or refused."""
        if not self.federation:
            _set_up_here(config)
        elif self.federation.prepare(config).has_own_models and self.is_private:
            raise BadInputError("under privacy.unit=record, sites score only a shared model")


def facts_of(config: Config, backend: Backend | None) -> DataFacts:
    is_deployed = backend and not backend.is_local
    facts = _asked(config, cast("DeployedBackend", backend)) if is_deployed else _read(config)
    if not facts.validation_rows:
        raise BadInputError("choose tunes on validation data; raise task.validation")
    if not facts.test_rows:
        raise BadInputError("there are no test rows to compare methods on")
    if np.count_nonzero(facts.training_rows) < 2:
        raise BadInputError("choose compares federations, which need two clients with data")
    return facts


def _read(config: Config) -> DataFacts:
    checked = check_data(config)
    held_out = HeldOut(problem := config.model_copy(update={"clients": checked.clients}))
    data, parts, count = held_out.data, held_out.shares.train, held_out.objective.label_counts
    counts, rows = parts.counts(kinds := data.train.kinds(), kinds.max() + 1), held_out.rows()
    if problem.site_files:
        rows = _placed(rows, held_out.names, held_out.invited)
        if told := _told_here(problem):
            counts = np.array(told.label_counts)
    is_cross_validated, has_fixed_test = _how_tested(problem)
    return DataFacts(
        problem=problem,
        fingerprint=checked.fingerprint,
        signature=data.signature,
        objective=held_out.objective,
        names=held_out.invited,
        rows=rows,
        training_rows=parts.sizes.tolist(),
        validation_rows=len(data.validation),
        test_rows=len(data.test),
        label_counts=count(data.train.labels).tolist(),
        skew=_skew(counts),
        is_cross_validated=is_cross_validated,
        has_fixed_test=has_fixed_test,
    )


def told_label_counts(config: Config, held_out: HeldOut) -> list[int]:
    """Return the training rows by label, without those that `task.sites` would withhold."""
    if told := _told_here(config):
        return told.class_counts()
    return held_out.objective.label_counts(held_out.data.train.labels).tolist()


def _told_here(config: Config) -> Participants | None:
    if not (config.site_files and config.egress.is_unrestricted):
        return None
    with muted("undrift"):
        return _set_up_here(config).run.participants


def _set_up_here(config: Config) -> Setup:
    with tempfile.TemporaryDirectory() as folder, disposable():
        config = config.model_copy(update={"out": folder})
        nodes = simulated_nodes(check_simulation(config).clients)
        return set_up_new(LocalGrid(nodes), config, None)


def _placed(rows: Sequence[int], names: Sequence[str], invited: Sequence[str]) -> list[int]:
    by_name = dict(zip(names, rows, strict=True))
    return [by_name.get(name, 0) for name in invited]


def _how_tested(problem: Config) -> tuple[bool, bool]:
    """Return whether the rows have folds, and whether every seed tests the same ones."""
    first = load_all(problem.data).test.labels
    try:
        load_all(replace(problem.data, fold=1))
    except BadInputError:
        other = load_all(replace(problem.data, seed=problem.data.seed + 1)).test.labels
        return False, np.array_equal(first, other)
    return True, False


def _asked(config: Config, federation: "DeployedBackend") -> DataFacts:
    if config.privacy.hides_clients:
        raise BadInputError(
            "under client-level privacy real sites send no scores, so nothing can be compared; "
            "use privacy.unit=record"
        )
    sites = federation.prepare(config)
    told, problem = sites.participants, config.model_copy(update={"clients": len(sites.invited)})
    if not told.site_fingerprints:
        raise BadInputError("these sites have no data of their own; simulate with `undrift choose`")
    tested = [sum(counts) for counts in told.test_label_counts]
    rows, fixed = np.add([*sites.rows.values()], tested).tolist(), 0
    if config.egress.is_unrestricted:
        answers = sites.each(SplitFacts()).values()
        rows = [int(answer["rows"]) for answer in answers]
        fixed = sum(int(answer["has_fixed_test"]) for answer in answers)
    else:
        rows[0] += told.validation_rows  # only the total is shown
        if config.egress.sums:
            fixed = round(sites.sum(SplitFacts())["has_fixed_test"].item())
    return DataFacts(
        problem=problem,
        fingerprint=told.fingerprint,
        signature=sites.signature,
        objective=objective_for(config.task, sites.signature, config.metric),
        names=sites.invited,
        rows=_placed(rows, sites.names, sites.invited),
        training_rows=[*sites.rows.values()],
        validation_rows=told.validation_rows,
        test_rows=sum(tested),
        label_counts=told.class_counts(),
        skew=_skew(np.array(told.label_counts)),
        is_cross_validated=fixed == 0,
        has_fixed_test=fixed == len(rows),
        federation=federation,
    )


def _skew(counts: np.ndarray) -> float:
    return skew(counts[counts.any(1)]) if counts.shape[1] > 1 else math.nan
