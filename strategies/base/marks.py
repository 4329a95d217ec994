"""A client's answer to an evaluation, and the checks that it must pass before it counts."""

from dataclasses import dataclass, field

import numpy as np
from flwr.common import EvaluateRes

from strategies.base.replies import check_finite, check_shapes, like
from strategies.transport.wire import MalformedError, pack, unpack
from task.data.shares import SPLITS
from task.files import Arrays
from task.objectives.scoring import Scoring

_DIGEST_BYTES = 32


@dataclass
class Marks:
    tallies: dict[str, Arrays] = field(default_factory=dict)
    """Of the global model, by split."""
    own: dict[str, float] = field(default_factory=dict)
    """The headline score of the client's own predictor, for the splits in which it has rows."""
    digest: bytes = b""
    """Of that predictor."""

    def packed(self) -> bytes:
        sections = _tally_sections(self.tallies) | {s: np.array(v) for s, v in self.own.items()}
        if self.digest:
            sections["digest"] = np.frombuffer(self.digest, np.uint8)
        return pack(sections).tobytes()


def read_marks(result: EvaluateRes, scoring: Scoring, has_tallies: bool) -> Marks:
    packed, empty = result.metrics.get("tallies"), scoring.empty()
    if not isinstance(packed, bytes):
        raise MalformedError("no counts")
    sections, tallied = unpack(packed), SPLITS if has_tallies else ()
    optional = dict.fromkeys(SPLITS, np.zeros(())) | {"digest": like(_DIGEST_BYTES, np.uint8)}
    expected = _tally_sections(dict.fromkeys(tallied, empty))
    check_shapes(sections, expected | {n: optional[n] for n in optional.keys() & sections.keys()})
    check_finite(sections)
    tallies = {split: {name: sections[f"{split}.{name}"] for name in empty} for split in tallied}
    rows = [scoring.rows(tally) for tally in tallies.values()]
    own = {split: float(sections[split]) for split in SPLITS if split in sections}
    highest = 1 if scoring.headline == "accuracy" else np.inf
    if (
        None in rows
        or sum(filter(None, rows)) != result.num_examples
        or not all(0 <= score <= highest for score in own.values())
    ):
        raise MalformedError("impossible counts")
    return Marks(tallies, own, sections.get("digest", like(0)).tobytes())


def _tally_sections(tallies: dict[str, Arrays]) -> Arrays:
    return {f"{split}.{name}": tallies[split][name] for split in tallies for name in tallies[split]}
