"""A set of texts as a table that adds up, and from whose sum the union can be read.

This is an invertible Bloom lookup table. A text is cut into pieces, and each piece is added to one
cell in each of a few rows. A cell that holds copies of one piece alone gives that piece away, and
taking it out of its other cells frees more. The sum depends only on how many sets have each text.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from conf.errors import BadInputError
from strategies.transport.wire import MalformedError

ROWS = 4
LEAST_WIDTH, MOST_WIDTH = 2**7, 2**17
MOST_PIECES = 2**18
"""Of one set. More could overflow a cell of the narrowest table."""
_OWNER, _PLACE, _TEXT, _CHECK = 8, 4, 20, 6
"""The bytes of a piece: a digest of its text, its place in that, its share of it, a checksum."""
_WORD = np.dtype("<u2")


def shape_of(width: int) -> tuple[int, int, int]:
    """A cell holds its number of pieces, and the sums of their words."""
    return ROWS, width, 1 + (_OWNER + _PLACE + _TEXT + _CHECK) // _WORD.itemsize


def sketch_of(texts: Iterable[str], width: int) -> np.ndarray:
    """A text must not end in a space."""
    if not LEAST_WIDTH <= width <= MOST_WIDTH:
        raise BadInputError(f"a table of names cannot be {width:,} cells wide")
    table = np.zeros(shape_of(width), np.int64)
    for count, body in enumerate(body for text in set(texts) for body in _pieces(text.encode())):
        if count == MOST_PIECES:
            raise BadInputError("it has too many labels and categories to mask; use task.schema")
        check, cells = _hashed(body, width)
        table[np.arange(ROWS), cells] += np.append(1, np.frombuffer(body + check, _WORD))
    return table


def read_sketch(sums: np.ndarray) -> dict[str, int] | None:
    """Return how many sets have each text, or None if the table is too narrow to tell."""
    table, width = sums.astype(np.int64), sums.shape[1]
    found: dict[bytes, dict[bytes, int]] = defaultdict(dict)
    waiting = np.argwhere(table[..., 0] > 0).tolist()
    while waiting:
        row, place = waiting.pop()
        cell = table[row, place].copy()
        if cell[0] <= 0 or (cell % cell[0]).any():
            continue
        piece = (cell[1:] // cell[0]).astype(_WORD).tobytes()
        check, cells = _hashed(body := piece[:-_CHECK], width)
        if piece.endswith(check) and cells[row] == place:
            found[body[:_OWNER]][body[_OWNER:]] = int(cell[0])
            table[np.arange(ROWS), cells] -= cell
            waiting += map(list, enumerate(cells.tolist()))
    return None if table.any() else dict(_joined(*entry) for entry in found.items())


def next_width(sums: np.ndarray) -> int:
    """The count of all pieces bounds the union's, which is far smaller if the sets are alike."""
    width, pieces = sums.shape[1], int(sums[0, :, 0].sum())
    return min(MOST_WIDTH, max(2 * width, min(8 * width, pieces // 2)))


def _pieces(text: bytes) -> Iterator[bytes]:
    owner = _digest(text)
    for place, start in enumerate(range(0, len(text), _TEXT)):
        yield owner + place.to_bytes(_PLACE) + text[start : start + _TEXT].ljust(_TEXT)


def _joined(owner: bytes, pieces: dict[bytes, int]) -> tuple[str, int]:
    text = b"".join(piece[_PLACE:] for piece in sorted(pieces)).rstrip(b" ")
    if _digest(text) != owner:
        raise MalformedError("a name lacks some of its pieces")
    return text.decode(errors="replace"), min(pieces.values())


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=_OWNER).digest()


def _hashed(body: bytes, width: int) -> tuple[bytes, np.ndarray]:
    """Return a piece's checksum, and its cell in each row."""
    digest = hashlib.blake2b(body, digest_size=_CHECK + 4 * ROWS).digest()
    return digest[:_CHECK], np.frombuffer(digest[_CHECK:], "<u4") % width
