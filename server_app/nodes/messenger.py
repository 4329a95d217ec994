"""What queries and secure aggregation need of a federation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from flwr.app import RecordDict
from flwr.common import EvaluateIns, EvaluateRes

from strategies.transport.flower import ClientProxy
from task.files import Arrays

MOST_RESENDS = 3
"""A site that one message keeps killing is left out after this many tries."""

Result = TypeVar("Result")
Absences = dict[int, str]
"""Why each client gave no result."""


class Messenger(Protocol):
    checked_queries: dict[bytes, Arrays | None]
    """What the sites' support made of each query that is asked again and again."""
    masked_unasked: set[str]
    """The queries that have been masked because a site was thin, which is said once."""

    @property
    def has_thresholds(self) -> bool:
        """Whether a site may withhold a value that too few people stand behind."""

    def all(self) -> dict[str, ClientProxy]: ...

    def who(self, client: int) -> str: ...

    def causes(self, absences: Absences) -> str: ...

    def evaluate(
        self, instructions: Sequence[tuple[ClientProxy, EvaluateIns]]
    ) -> tuple[list[tuple[ClientProxy, EvaluateRes]], Absences]: ...

    def ask(
        self, contents: Mapping[str, RecordDict], kind: str, read: Callable[[RecordDict], Result]
    ) -> tuple[list[tuple[ClientProxy, Result]], Absences]: ...
