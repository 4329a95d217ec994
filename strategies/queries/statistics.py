"""A site's label counts, and the sums from which its columns are scaled."""

from typing import ClassVar

import numpy as np

from conf.schema import schema_of
from strategies.queries.base import Site, SizedQuery
from strategies.transport import fixed_point
from task.files import Arrays


class Statistics(SizedQuery):
    kind: ClassVar[str] = "statistics"

    centres: np.ndarray
    """What each column's moments are taken around."""

    def compute(self, site: Site) -> Arrays:
        data, count = site.data, site.trainer.objective.label_counts
        labels = {"train": count(data.train.labels), "test": count(data.test.labels)}
        if schema_of(site.config.task):
            return {"moments": np.zeros((3, 0)), **labels}
        return data.sums(site.signature, self.centres) | labels

    def describe(self) -> str:
        return "statistics of its data"

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.SQUARES
