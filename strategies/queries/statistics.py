"""A site's label counts, and the sums from which its columns are scaled."""

from typing import ClassVar

import numpy as np

from conf.schema import schema_of
from strategies.queries.base import Query, Shapes, Site, SizedQuery
from strategies.transport import fixed_point
from task.data.people import people_by
from task.files import Arrays


class Statistics(SizedQuery):
    kind: ClassVar[str] = "statistics"

    centres: np.ndarray
    """What each column's moments are taken around."""

    def compute(self, site: Site) -> Arrays:
        data, signature, count = site.data, site.signature, site.trainer.objective.label_counts
        merged = np.zeros(len(signature.columns) + 1)  # the last is for a text's tokens
        if data.train.offsets is not None:
            merged[-1] = data.for_updates_of(site.trainer.model) is not data.for_updates
        merged[[edit.column for edit in data.edits(signature)]] = 1
        train, _, test = site.split_sizes
        found = {"train": count(data.train.labels), "test": count(data.test.labels)}
        found |= {"sizes": np.array([train, test]), "merged": merged}
        if schema_of(site.config.task):
            return {"moments": np.zeros((3, 0)), **found}
        return data.sums(signature, self.centres) | found

    def support(self, site: Site) -> Arrays:
        """The columns' sums are over rows whose small cells are merged already."""
        found = {}
        for name, rows in (("train", site.data.train), ("test", site.data.test)):
            counts = site.trainer.objective.label_counts(rows.labels)
            is_by_class = rows.labels.ndim == 1 and len(counts) == len(site.signature.classes)
            if is_by_class:
                found[name] = people_by(rows.people, rows.labels, len(counts))
            else:
                stated = site.trainer.objective.support(rows.labels)
                counts = stated if np.shape(stated) == np.shape(counts) else counts
                found[name] = np.minimum(counts, rows.count_people())
        return found

    def describe(self) -> str:
        return "statistics of its data"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.SQUARES


class FoldedRows(Query):
    """Whether a site has any row whose category, or label, no site could name."""

    kind: ClassVar[str] = "statistics"

    columns: int

    def shapes(self) -> Shapes:
        return {"folded": self.columns + 1}

    def compute(self, site: Site) -> Arrays:
        return {"folded": site.data.folded_rows(site.signature)}

    def describe(self) -> str:
        return "which columns have rare values"
