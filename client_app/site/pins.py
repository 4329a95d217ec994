"""What a site remembers of each run, so that no later message can make it another one."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from flwr.app import RecordDict

from conf.errors import BadInputError
from conf.schema import Config, Settings
from conf.settings import forbidden_changes
from strategies.transport.protocol import Join
from task.data.signature import Signature
from task.export import INITIAL
from task.files import write_atomically

_FILE = "joined.json"


class Pin(Settings):
    """It lies in the run's own folder, beside the state that it guards."""

    config: Config
    signature: Signature
    class_counts: list[int]
    init: str
    """A digest of the weights that came with the invitation."""
    has_trained: bool = False
    """Until then the scaling may change, since the sites join before they agree on it."""

    @classmethod
    def of(cls, join: Join, content: RecordDict) -> Self:
        arrays = content.array_records.get("init", {}).values()
        init = hashlib.sha256(b"".join(array.data for array in arrays)).hexdigest()
        return cls(
            config=join.config.model_copy(update={"out": None, "resume": None}),
            signature=join.signature,
            class_counts=join.class_counts,
            init=init,
        )

    @classmethod
    def read(cls, home: Path) -> Self | None:
        try:
            return cls.model_validate_json((home / _FILE).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            raise BadInputError(f"{home / _FILE} is damaged; restore or delete it") from None

    @classmethod
    def forget_unused(cls, home: Path) -> None:
        """Remove the folder of a run that only joined, as a study's check of a config does."""
        if {path.name for path in home.glob("*")} - {INITIAL} == {_FILE}:
            pin = cls.read(home)
            if pin and not pin.has_trained:
                shutil.rmtree(home)

    def write(self, home: Path) -> None:
        write_atomically(home / _FILE, self.model_dump_json())

    def changes(self, later: "Pin") -> Iterator[str]:
        for key in forbidden_changes(self.config, later.config):
            yield f"{key} is not what this run began with"
        if self.init != later.init:
            yield "the weights of init are not those that this run began with"
        agreed = (self.signature, self.class_counts) == (later.signature, later.class_counts)
        if self.has_trained and not agreed:
            yield "the labels, scaling or class weights are not those that this run trained with"
