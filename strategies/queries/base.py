"""`Query`, what it can read at a site, and how a strategy asks one."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal, Protocol

from numpy.typing import ArrayLike
from pydantic import ConfigDict

from conf.schema import Config, Settings
from conf.schema.egress import Egress, Form
from strategies.queries.table import Table
from strategies.transport import fixed_point
from task.data.examples import Examples
from task.data.signature import Signature
from task.files import Arrays
from task.loading.data import Data
from task.models.weights import Weights
from task.training.batch import Batch
from task.training.trainer import Trainer

Shapes = Mapping[str, int | tuple[int, ...]]


class Site(Protocol):
    """What a query can read. The model and the data are loaded only if it reads them."""

    def table(self, rows: Literal["train", "val", "test", "all"] = "train") -> Table:
        """Return these rows of its table as they were read, before any scaling or filling."""

    def batches(self, examples: Examples | None = None) -> Iterator[Batch]:
        """Yield its training rows, or `examples`, under the model that the query is about."""

    @property
    def examples(self) -> Examples:
        """Its training rows, as the model reads them. `count_people(where)` counts among them."""

    @property
    def held_out(self) -> Mapping[str, Examples]:
        """Its `val` and `test` rows."""

    @property
    def weights(self) -> Weights:
        """The model that the query is about."""

    @property
    def min_rows(self) -> int:
        """The fewest people who may stand behind a value that leaves it."""

    @property
    def config(self) -> Config:
        """The run's settings."""

    @property
    def signature(self) -> Signature:
        """The columns, categories and labels that all sites have agreed on."""

    @property
    def trainer(self) -> Trainer: ...

    @property
    def data(self) -> Data: ...

    @property
    def client(self) -> Any:
        """The strategy's `Client`, with its stored state."""

    @property
    def instructions(self) -> Mapping[str, Any]: ...

    @property
    def is_masked(self) -> bool: ...

    @property
    def is_real(self) -> bool: ...

    @property
    def name(self) -> str: ...

    @property
    def has_budget(self) -> bool: ...

    @property
    def has_own_data(self) -> bool: ...

    @property
    def split_sizes(self) -> tuple[int, int, int]:
        """The numbers of its training, validation and test rows that it may tell."""

    def names(self) -> list[str]: ...

    def with_signature(self, signature: Signature) -> "Site": ...


class Query(Settings):
    """A question for the sites. Its fields travel as data, and a site runs its own copy of it.

    A field holds a NumPy array, or anything that JSON can. A site loads a class of yours only if
    its `policy.modules` lists the module.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    independent: ClassVar[Collection[str]] = ()
    """The arrays whose values add up to no known total, such as one mean for each column. In any
    other, a withheld value takes a second one with it, so that subtraction cannot give it."""
    support_ignores: ClassVar[Collection[str]] = ()
    """Fields that `support` does not read, if it reads no weights either. Queries that differ
    only in these have their support checked once."""
    is_whole: ClassVar[bool] = False
    """Whether withholding any value withholds them all."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the length or shape of each array in an answer."""

    @abstractmethod
    def compute(self, site: Site) -> Mapping[str, Any]:
        """Return the site's answer: arrays, tensors or numbers, by name."""

    def support(self, site: Site) -> Mapping[str, ArrayLike]:
        """Return how many people stand behind each value, in shapes that broadcast to the answer's.

        An array that is left out rests on all the site's training rows. A value with fewer than
        `policy.min_rows` people behind it, but more than none, is withheld.
        """
        return {}

    def describe(self) -> str:
        """Return what is asked, for the site's audit log."""
        return type(self).__name__

    def needs_masking(self, site: Site) -> bool:
        """Return whether this site's answer may leave only as a term of a masked sum."""
        return False

    # The rest is for Undrift's own queries.

    kind: ClassVar[str] = "query"
    is_never_masked: ClassVar[bool] = False

    def support_shapes(self) -> Shapes:
        return self.shapes()

    def form(self, egress: Egress, is_real: bool) -> Form:
        """Return how the run's privacy settings let it leave."""
        return egress.sums

    def span(self, name: str) -> fixed_point.Span:
        """Return the range and precision that masking must keep for this array."""
        return fixed_point.USUAL

    def orders(self) -> Mapping[str, Any]:
        """Return what joins the message's `instructions`."""
        return {}

    def refusal(self, thin: Arrays) -> str:
        """Word why a query that `is_whole` has no answer, given what too few people support."""
        return f"too few people stand behind {self.describe()}"

    @classmethod
    def has_support(cls) -> bool:
        return (cls.support, cls.needs_masking) != (Query.support, Query.needs_masking)


class SizedQuery(Query):
    """A query whose shapes follow from more than its other fields."""

    sizes: dict[str, int | tuple[int, ...]]

    def shapes(self) -> Shapes:
        return self.sizes


class Ask(Protocol):
    """What a strategy's hooks query the training clients with, about its present weights."""

    def sum(self, query: Query, *, masked: bool = False, partial: bool = False) -> Arrays:
        """Return the sum of all answers, as float64.

        If a site would withhold a value, all answers are masked, so the sum is still exact. A
        value is NaN if too few people stand behind it at all sites together, or if there are too
        few sites to mask. With `partial`, it is the sum of what each site would tell alone.
        """

    def each(self, query: Query) -> dict[int, Arrays]:
        """Return each client's answer, with NaN for what it withholds."""

    def __call__(self, question: str, shapes: Shapes, /, **arguments: Any) -> Arrays:
        """Return the sum of the clients' `answer(question, arguments)`."""
