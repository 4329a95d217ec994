"""Keep large arrays in files that are mapped into memory, and work through them block by block.

Small data stay in memory, as one block. The temporary files have no name, so none is left behind.
"""

import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

BLOCK_BYTES = 2**23
LARGE_BYTES = 2**25

Part = TypeVar("Part")
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("UNDRIFT_CACHE") or user_cache / "undrift").resolve()


def release() -> None:
    """Give back the pages that have been read, which would count as this process's memory."""
    for each in list(_maps):
        each.madvise(mmap.MADV_DONTNEED)


def load(path: Path) -> np.ndarray:
    """Map a .npy file."""
    array = np.load(path, mmap_mode="r")
    if array.nbytes > BLOCK_BYTES:
        _maps.add(array.base)
    return np.asarray(array)


def blocks(array: np.ndarray, count: int | None = None, size: int | None = None) -> Iterator[slice]:
    """Divide `count` rows like those of `array`, or all of its own, into blocks of `size` bytes."""
    count, row_bytes = len(array) if count is None else count, max(1, array.strides[0])
    if size is None and count * row_bytes <= LARGE_BYTES:
        yield slice(0, count)
        return
    step = (size or BLOCK_BYTES) // row_bytes + 1
    for start in range(0, count, step):
        yield slice(start, min(count, start + step))
        if step < count:
            release()


def bytes_of(array: np.ndarray) -> Iterator[memoryview]:
    """Yield the array's values in C order."""
    array = np.atleast_1d(array)
    return (np.ravel(array[rows]).view(np.uint8).data for rows in blocks(array))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]`, with no more than a block of `array` in memory."""
    if len(array) * array.strides[0] <= LARGE_BYTES:
        return array[rows]
    taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    for block in blocks(array):
        own = slice(*np.searchsorted(ordered, [block.start, block.stop]))
        taken[order[own]] = array[ordered[own]]
    return taken


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate arrays of one type, which may be made one at a time."""
    parts, is_large = peeked(parts, lambda part: part.nbytes)
    if not is_large:
        return few[0] if len(few := list(parts)) == 1 else np.concatenate(few)
    first = next(parts)
    kind, shape = first.dtype, first.shape[1:]
    content = written(piece for part in itertools.chain([first], parts) for piece in bytes_of(part))
    return np.frombuffer(content, kind).reshape(-1, *shape)


def peeked(parts: Iterable[Part], size: Callable[[Part], int]) -> tuple[Iterator[Part], bool]:
    """Return all the parts, and whether they are too large for memory."""
    rest, seen, total = iter(parts), [], 0
    for part in rest:
        seen.append(part)
        if (total := total + size(part)) > LARGE_BYTES:
            break
    handed_over = (seen.pop(0) for _ in range(len(seen))) if total > LARGE_BYTES else seen
    return itertools.chain(handed_over, rest), total > LARGE_BYTES


def written(pieces: Iterable[Any]) -> memoryview:
    """Write bytes to a temporary file, and map it. The system's /tmp may itself be memory."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        unreleased = 0
        for piece in pieces:
            if (unreleased := unreleased + file.write(piece)) > BLOCK_BYTES / 8:
                unreleased = 0
                release()
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps.add(content)
    return memoryview(content)
