"""The question that a strategy puts to its own clients' `answer`."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from strategies.queries.base import Site, SizedQuery


class StrategySums(SizedQuery):
    question: str
    arguments: dict[str, Any] = Field(default={}, exclude=True)

    def orders(self) -> Mapping[str, Any]:
        return self.arguments

    def compute(self, site: Site) -> Mapping[str, Any]:
        site.client.context.start = site.weights
        return dict(site.client.answer(self.question, site.instructions))

    def describe(self) -> str:
        return f"the query '{self.question}'"
