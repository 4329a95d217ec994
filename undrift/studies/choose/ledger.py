"""The outcomes so far, in `splits/` below the folder, so that the same command goes on."""

import io
import json
import logging
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from conf import formats
from conf.errors import BadInputError
from task.documents import read_document, write_document
from task.files import write_atomically
from undrift.statistics.jackknife import Scored
from undrift.studies.choose.sequential import LOOKS, Outcome

_HEADER = Path("splits/ledger.json")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


def first_format(root: Path) -> int:
    """Return the format that the choice in `root` began in."""
    if not (root / _HEADER).is_file():
        return formats.CHOICE
    return read_document(root / _HEADER, formats.CHOICE).get("first_format", 1)


class Ledger:
    def __init__(self, root: Path, identity: str, names: Sequence[str]) -> None:
        self._folder, self._identity, self._names = root / "splits", identity, names
        self._header, self._first_format = root / _HEADER, first_format(root)
        try:
            stored = read_document(self._header, formats.CHOICE)
            found, self.looks = stored["identity"], [int(look) for look in stored["looks"]]
        except FileNotFoundError:
            found, self.looks = identity if not self._folder.exists() else None, []
        except (ValueError, KeyError, TypeError):
            found = None
        if found != identity:
            raise BadInputError(
                f"{root} holds a choice among other settings, data or code; choose another out"
            )
        self.note_looks(self.looks)

    def note_looks(self, looks: Sequence[int]) -> None:
        self.looks = sorted({*self.looks, *looks})
        header = {"identity": self._identity, "looks": self.looks}
        write_document(self._header, header | {"first_format": self._first_format}, formats.CHOICE)

    def add(self, name: str, split: int, outcome: Outcome) -> None:
        arrays = outcome.details | (outcome.scored._asdict() if outcome.scored else {})
        np.savez_compressed(content := io.BytesIO(), facts=json.dumps(outcome.facts), **arrays)  # type: ignore[arg-type]
        write_atomically(self._path(name, split), content.getvalue())

    def read(self) -> Iterator[tuple[str, int, Outcome]]:
        for split in range(LOOKS[-1]):
            for name in self._names:
                try:
                    yield name, split, _read(path := self._path(name, split))
                except FileNotFoundError:
                    continue
                except _DAMAGE:
                    logging.getLogger("undrift").warning("%s is damaged, so it is run again", path)

    def _path(self, name: str, split: int) -> Path:
        return self._folder / f"{split}-{self._names.index(name)}.npz"


def _read(path: Path) -> Outcome:
    stored = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
    # NumPy reads only what a header announces, which may stop short of the CRC.
    if stored.zip.testzip() or any(entry.comment for entry in stored.zip.infolist()):
        raise zipfile.BadZipFile
    arrays = dict(stored)
    facts = json.loads(str(arrays.pop("facts")))
    scored = None if "failure" in facts else Scored(*map(arrays.pop, Scored._fields))
    return Outcome(scored, facts, arrays)
