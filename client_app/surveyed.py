"""A site that has joined a survey: a run with no model, which only asks about its rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

from flwr.app import RecordDict

from client_app.node import Node
from conf.errors import BadInputError
from strategies.transport.protocol import Invitation, Join
from task.data.examples import Examples
from task.loading.data import Data


@dataclass(frozen=True)
class Surveyed:
    """It offers a query the rows of a `JoinedRun`, in the site's own encoding."""

    data: Data
    has_own_data = True

    @classmethod
    def of(cls, node: Node, join: Join, content: RecordDict) -> Self:
        data = node.within(join.config).own_data(join.config)
        if data.fingerprint != Invitation.from_record(content).data:
            raise BadInputError("its data differ from those that the study began with")
        return cls(data)

    def rows(self) -> tuple[Examples, Mapping[str, Examples]]:
        return self.data.train, self.data.held_out

    def rows_as_read(self) -> dict[str, Examples]:
        return {split: self.data.raw.splits[split] for split in ("train", "val", "test")}

    @property
    def trainer(self) -> NoReturn:
        self.client()

    def client(self) -> NoReturn:
        raise BadInputError("a survey has no model")
