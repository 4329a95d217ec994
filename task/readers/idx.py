"""The IDX files in which MNIST and its relatives are published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from conf.errors import BadInputError
from task.readers.locations import MAX_FILE_BYTES

_UNSIGNED_BYTES = b"\0\0\x08"


def is_idx(path: Path) -> bool:
    return path.name.lower().endswith(("-ubyte", "-ubyte.gz"))


def read_idx(path: Path, axes: int) -> np.ndarray:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            if file.read(4) != _UNSIGNED_BYTES + bytes([axes]):
                raise ValueError(f"it does not hold bytes on {axes} axes")
            shape = np.frombuffer(file.read(4 * axes), ">u4").tolist()
            if math.prod(shape) > MAX_FILE_BYTES:
                raise ValueError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GiB")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise BadInputError(f"{path} is not a readable IDX file: {error}") from None


def read_idx_pair(paths: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return one split's images and labels."""
    if len(paths) != 2:
        found = ", ".join(path.name for path in paths)
        raise BadInputError(f"{paths[0].parent} needs one images and one labels file, not {found}")
    images, labels = read_idx(paths[0], 3), read_idx(paths[1], 1)
    if len(images) != len(labels):
        raise BadInputError(f"{paths[0]} has {len(images)} images, but {len(labels)} labels")
    return images, labels
