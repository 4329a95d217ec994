"""A site's labels and categories, as a table from whose masked sum their union can be read."""

from typing import ClassVar

from conf.schema.egress import Egress, Form
from strategies.queries.base import Query, Shapes, Site
from strategies.transport import fixed_point, sketch
from task.files import Arrays


class Names(Query):
    kind: ClassVar[str] = "names"

    width: int

    def shapes(self) -> Shapes:
        return {"names": sketch.shape_of(self.width)}

    def support_shapes(self) -> Shapes:
        return {}  # `site.names` has only those that enough people share

    def compute(self, site: Site) -> Arrays:
        return {"names": sketch.sketch_of(site.names(), self.width)}

    def describe(self) -> str:
        return "labels or categories"

    def form(self, egress: Egress, is_real: bool) -> Form:
        return Form.MASKED if egress.names is Form.MASKED else Form.WITHHELD

    def span(self, name: str) -> fixed_point.Span:
        return fixed_point.COUNTS
