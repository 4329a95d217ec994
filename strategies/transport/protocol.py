"""The messages that frame a run's rounds: hello, join and close."""

import functools
import hashlib
import json
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self, cast

from flwr.app import ConfigRecord, RecordDict
from pydantic import Field

from conf.schema import MAX_CLIENTS, Config, Settings
from conf.schema.common import Precision
from conf.validation import who
from task.data.signature import Signature
from task.targets import own_digest

PROTOCOL = 1
"""Raise it when a message changes its form or meaning, so that an older node would misread it."""

NODE_PACKAGES = ("conf", "task", "strategies", "client_app")

KEYS_LOST = "it restarted, and so lost its masking keys"

Amount = Annotated[int, Field(ge=0, le=10**12)]
Survey = Literal["agreed", "own"] | None


class Refusal(IntEnum):
    """Error codes of ours, clear of Flower's."""

    BAD_INPUT = 100
    NOT_JOINED = 101
    STATE_LOST = 102
    FAILED = 103
    OVER_BUDGET = 104


class Note(Settings):
    """A message's content, carried as JSON under the name of its class."""

    def as_text(self) -> str:
        """A schema's default is what older releases did, so they need not know such a setting."""
        return self.model_dump_json(exclude_defaults=True)

    def to_record(self) -> RecordDict:
        record = ConfigRecord({"json": self.as_text(), **_version()})
        return RecordDict({type(self).__name__: record})

    @classmethod
    def is_in(cls, content: RecordDict) -> bool:
        return cls.__name__ in content

    @classmethod
    def from_record(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(text_of(cls, content))


def text_of(kind: type[Note], content: RecordDict) -> str:
    return str(cast(ConfigRecord, content[kind.__name__])["json"])


class Proposal(Note):
    config: Config
    own_code: str = ""
    """A digest of the server's copy of the user's modules."""

    def as_text(self) -> str:
        values = self.model_dump(mode="json", exclude_defaults=True)
        values["config"]["stratify"] = self.config.stratify  # or it would pass for format 1
        return json.dumps(values)


class Hello(Proposal):
    """The server asks a node who it is."""

    modules: dict[str, str] = {}  # noqa: RUF012
    """For real sites, a digest of each of Undrift's modules that the run uses."""


class DataSummary(Settings):
    signature: Signature
    """Names only: statistics come later, by a query."""
    rows: Amount
    test_rows: Amount
    validation_rows: Amount
    tokenizer: str | None
    fingerprint: str
    source: str
    no_outcome: Amount = 0
    """The rows that it has left out for having none. 0 also stands for too few to tell of."""


class Introduction(Note):
    """A node's answer to `Hello`."""

    client: Amount
    nodes: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None
    """The federation's size, if the node knows it."""
    is_site: bool
    """Whether the node has a state folder of its own, unlike a simulated one."""
    data: DataSummary | None
    """Its own data, if it has any."""
    name: Annotated[str, Field(max_length=255, pattern=r"^[^\x00-\x1f\x7f]*$")] = ""
    sits_out: bool = False
    """Whether its data are of too few people to tell anything of."""
    emulates: list[Precision] = []  # noqa: RUF012
    """The precisions that its device lacks in hardware. It says so only if the run may use one."""

    @property
    def who(self) -> str:
        return who(self.client, self.name)


class Join(Proposal):
    """The server admits a node to a run."""

    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
    signature: Signature
    class_counts: list[int]
    """Over all clients, if the loss is weighted by them."""
    awaits_names: bool = False
    """Whether the signature has no labels or categories yet, so that only those can be asked."""

    survey: Survey = None
    """A survey has no model. Its tables follow the `agreed` signature, or each site's `own`."""

    def invitation(self, client: int, part: int, fingerprint: str) -> "Invitation":
        return Invitation(self._json, fingerprint, client, part)

    @functools.cached_property
    def _json(self) -> str:
        return self.as_text()


class Invitation(NamedTuple):
    """A `Join` for one node."""

    json: str
    data: str
    """The fingerprint of the data that it must load."""
    client: int
    """A simulated node takes this as its id."""
    part: int
    """Its part of shared data."""

    def to_record(self) -> RecordDict:
        return RecordDict({"Join": ConfigRecord({**_version(), **self._asdict()})})

    @classmethod
    def from_record(cls, content: RecordDict) -> Self:
        return cls._make(cast(ConfigRecord, content["Join"])[key] for key in cls._fields)


class Close(Note):
    """The last round is committed. A site's message also carries the final weights."""

    round: int
    accepted: int


class Spending(Note):
    """A site's answer to `Join` and `Close` under record-level privacy: its ledger for the run."""

    steps: Amount
    scorings: Amount


def own_code(config: Config) -> str:
    """Identify the user's modules that must be alike at every site. A loader need not be."""
    return own_digest(t for t in config.code_targets if t != config.aggregator.get("_target_"))


def _version() -> dict[str, int | str]:
    return {"protocol": PROTOCOL, "code": code_digest()}


@functools.cache
def code_digest() -> str:
    """Identify the source that nodes run, which a version number does not between releases."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for package in NODE_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]
