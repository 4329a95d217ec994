"""A message from the server, as the site's rules see it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr.app import Message, MessageType, RecordDict

from client_app.door import ORDERS, orders_in
from client_app.node import Node
from client_app.policy import Policy, RefusedError, kept_here
from client_app.site.code import NamedCode
from client_app.site.masking import MaskingStep
from client_app.site.pins import Pin
from conf.errors import BadInputError, ColumnError, TooSmallError
from conf.schema import Config, Task, with_rules_of
from strategies.parts.attacks import FLIP
from strategies.queries.answers import query_in
from strategies.queries.base import Query
from strategies.transport import keys
from strategies.transport.flower import RECORD_KEY_CONFIGS, Stage
from strategies.transport.protocol import Close, Hello, Join, Proposal
from task.loading.data import Data, load_data


@dataclass
class Session:
    """What a site holds while one of Flower's runs lasts. A resume starts another."""

    state: RecordDict = field(default_factory=RecordDict)
    join: Join | None = None
    """As the server sent it."""
    data: dict[Any, Any] = field(default_factory=dict)
    left: Path | None = None
    """The folder of the run that a hello ended. Its settings stay fixed until another is joined."""

    def leave(self) -> None:
        """End the run that it has joined. Another may follow, on the data as they were read."""
        self.state, self.join = RecordDict(), None


class Request:
    """`kind` is hello, join, close, update, masking or query."""

    def __init__(
        self, message: Message, session: Session, node: Node, policy: Policy, folder: Path
    ) -> None:
        self.node, self.folder, self._session, self._policy = node, folder, session, policy
        self._content = content = message.content
        self.note = _note_in(message)
        proposal = self.note if isinstance(self.note, Proposal) else session.join
        self.is_expected = proposal is not None
        """False for work that comes before any invitation, as it does after a restart."""
        self.proposal: Any = proposal
        self.run_id: str = getattr(proposal, "run_id", "")
        self.orders = orders_in(message)
        self.masking = MaskingStep.of(content, message.metadata.dst_node_id, self.run_id)
        self.flips_labels = FLIP in self.orders
        if self.note:
            self.kind = type(self.note).__name__.lower()
        elif self.masking.stage not in (None, Stage.COLLECT_MASKED_VECTORS) and not self.orders:
            self.kind = "masking"
        elif keys.QUERY in self.orders:
            self.kind = "query"
        else:
            self.kind = "update"

    @property
    def config(self) -> Config:
        """As the server sent it."""
        return self.proposal.config

    @functools.cached_property
    def own_task(self) -> Task:
        """With only the rules of `task.harmonize` that are for this site."""
        return with_rules_of(self.config.task, self.node.name or str(self.node.client))

    @property
    def home(self) -> Path:
        return Path(str(self.node.state), self.run_id)

    @functools.cached_property
    def code(self) -> NamedCode:
        return NamedCode(self.config, self.orders.get(keys.QUERY))

    @functools.cached_property
    def query(self) -> Query:
        """This imports its module, so the rules must have allowed the message."""
        return query_in(self.orders)

    @functools.cached_property
    def pin(self) -> Pin:
        return Pin.of(self.proposal, self._content)

    def changes(self) -> Iterator[str]:
        if not isinstance(self.note, Join):
            return
        if (joined := self._session.join) and joined.run_id != self.run_id:
            yield "the server names another run than the one that is going"
        if earlier := Pin.read(self.home):
            yield from earlier.changes(self.pin)

    @functools.cached_property
    def data(self) -> Data | None:
        """This reads the data, which the session then keeps. None if it has none, or too few."""
        if not self.node.data:
            return None
        settings = self.node.data_settings(self.config)
        try:
            return load_data(settings)
        except TooSmallError:
            return None
        except ColumnError:
            raise
        except BadInputError as error:
            # What is wrong with a file can tell of a column or a row that may not be told of.
            told = "it cannot read its data with these settings; its log says why"
            raise kept_here(error, told) from None


def _note_in(message: Message) -> Hello | Join | Close | None:
    """Refuse what no honest server sends, so that the rules and the ClientApp read it alike."""
    kind, content = message.metadata.message_type, message.content
    notes = [note for note in (Hello, Join, Close) if note.is_in(content)]
    others = {name for theirs, name in ORDERS.items() if theirs != kind}
    others |= set() if kind == MessageType.TRAIN else {RECORD_KEY_CONFIGS}
    if kind not in (MessageType.QUERY, *ORDERS):
        raise RefusedError("known messages", "Undrift has no message of this type")
    if len(notes) != (kind == MessageType.QUERY) or others & content.keys():
        raise RefusedError("known messages", "the message mixes several kinds")
    note = notes[0].from_record(content) if notes else None
    if isinstance(note, Join):
        has_weights = {"init" in content, "init" in content.config_records["Join"]}
        if has_weights != {bool(note.config.init)}:
            raise RefusedError("own paths", "the weights of init must come with the invitation")
    return note
