"""A query for a column's histogram. Try it with `strategy._target_=histogram.Surveyed`."""

import numpy as np

import undrift


class Histogram(undrift.Query):
    column: str
    edges: list[float]

    def shapes(self) -> dict[str, int]:
        return {"counts": len(self.edges) + 1}

    def compute(self, site: undrift.Site) -> dict[str, np.ndarray]:
        table = site.table()
        values = table[self.column]
        bins = np.where(np.isnan(values), np.nan, np.digitize(values, self.edges))
        return {"counts": table.people_by(bins, len(self.edges) + 1)}

    def support(self, site: undrift.Site) -> dict[str, np.ndarray]:
        return self.compute(site)  # a count of people is its own support

    def describe(self) -> str:
        return f"a histogram of {self.column}"


class Surveyed(undrift.FedAvg):
    """FedAvg, which also logs how many patients are under 50, 50 to 69, and older."""

    def between_rounds(self, ask: undrift.Ask) -> None:
        self.notes["ages"] = ask.sum(Histogram(column="age", edges=[50, 70]))["counts"]
