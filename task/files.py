"""Files that are either whole or absent, whenever the process or the machine stops."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from conf import migrations
from conf.errors import BadInputError, RunFailedError
from task import mapped

Arrays = dict[str, np.ndarray]
State = dict[str, Any]
"""Named arrays, and values that JSON can hold."""

KEY_FILE, KEY_BYTES = "privacy.key", 32
"""The secret behind private noise, in a run's folder or a site's."""

_PARTIAL = ".partial"
_is_disposable = ContextVar("is_disposable", default=False)


class DamagedError(BadInputError):
    """A stored file is not as it was written."""


@contextlib.contextmanager
def disposable() -> Iterator[None]:
    """Do not wait for the disk within this block, whose files need not outlast a power cut."""
    token = _is_disposable.set(True)
    try:
        yield
    finally:
        _is_disposable.reset(token)


def sync(descriptor: int) -> None:
    if not _is_disposable.get():
        os.fsync(descriptor)


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            sync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        sync(folder)
    finally:
        os.close(folder)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left. No other process may be writing in `folder`."""
    for path in folder.glob(f"*{_PARTIAL}"):
        path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def as_json(value: Any) -> Any:
    """Return numbers of NumPy or PyTorch as plain ones, with None for what is not finite."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [*map(as_json, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def checksum(arrays: Mapping[str, np.ndarray], text: str = "") -> str:
    """This finds damage, and is no defence against someone who can write the file."""
    digest = xxhash.xxh3_128(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        for piece in mapped.bytes_of(array):
            digest.update(piece)
    return digest.hexdigest()


def save_state(path: Path, state: Mapping[str, Any]) -> None:
    """Store arrays as safetensors, with the other values as JSON in its header."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {
        name: np.asarray(value, order="C")
        for name, value in state.items()
        if isinstance(value, np.ndarray | np.generic)
    }
    values = json.dumps({k: v for k, v in state.items() if k not in arrays}, default=_scalar)
    # One entry, since safetensors writes several in any order.
    header = {"checked": f"{checksum(arrays, values)} {values}"}
    write_atomically(path, safetensors.numpy.save(arrays, header))


def load_state(path: Path) -> State:
    """Raises `DamagedError` for a file that is not as it was written."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata()
        if "values" in header:  # format 1, which has no checksum
            return migrations.state(arrays | json.loads(header["values"]))
        written, _, values = header["checked"].partition(" ")
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    if written != checksum(arrays, values):
        raise DamagedError(f"{path} is damaged: its checksum does not match")
    return arrays | json.loads(values)


def _scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise RunFailedError(
            f"self.state cannot store a {type(value).__name__} there; it holds NumPy arrays and "
            "Weights, each under a key of its own, and values that JSON can hold"
        )
    return value.item()
