"""Files that are either whole or absent, whenever the process or the machine stops."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

Arrays = dict[str, np.ndarray]
State = dict[str, Any]
"""Named arrays, and values that JSON can hold."""

_PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left. No other process may be writing in `folder`."""
    for path in folder.glob(f"*{_PARTIAL}"):
        path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def save_state(path: Path, state: Mapping[str, Any]) -> None:
    """Store arrays as safetensors, with the other values as JSON in its header."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {
        name: np.asarray(value, order="C")
        for name, value in state.items()
        if isinstance(value, np.ndarray | np.generic)
    }
    values = {name: value for name, value in state.items() if name not in arrays}
    write_atomically(path, safetensors.numpy.save(arrays, {"values": json.dumps(values)}))


def load_state(path: Path) -> State:
    with safetensors.safe_open(path, framework="numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        values: State = json.loads(file.metadata()["values"])
    return arrays | values
