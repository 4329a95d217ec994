"""Named sections packed into one array, since Flower pays several requests for each array.

The array is bytes: a 4-byte header length, a JSON header of {name: [dtype, *shape]}, then each
section on an 8-byte boundary. Unlike safetensors, unpacking copies nothing.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import RecordDict
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)

from task.files import Arrays

_ALIGNMENT = 8
_LENGTH_BYTES = 4
_NUMBER_BYTES = 8


class MalformedError(ValueError):
    """A message is not what its receiver expects."""


def pack(sections: Mapping[str, np.ndarray]) -> np.ndarray:
    header = {name: [array.dtype.str, *array.shape] for name, array in sections.items()}
    text = json.dumps(header, separators=(",", ":")).encode()
    parts = [np.frombuffer(len(text).to_bytes(_LENGTH_BYTES, "little") + text, np.uint8)]
    for array in sections.values():
        parts.append(np.zeros(-parts[-1].size % _ALIGNMENT, np.uint8))
        parts.append(np.ravel(array).view(np.uint8))
    return np.concatenate(parts)


def unpack(packed: np.ndarray | bytes) -> Arrays:
    """Return views of the sections. Trusts nothing in `packed`."""
    sections = {}
    try:
        content = np.frombuffer(packed, np.uint8)
        end = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
        for name, (dtype, *shape) in json.loads(content[_LENGTH_BYTES:end].tobytes()).items():
            if np.dtype(dtype).kind not in "biuf" or any(size < 0 for size in shape):
                raise ValueError(f"section {name} is not an array of numbers")
            start = end + -end % _ALIGNMENT
            sections[name] = np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape)
            end = start + sections[name].nbytes
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise MalformedError(f"unreadable array ({error})") from None
    if end != len(content):
        raise MalformedError("the array's length differs from its header's")
    return sections


def pack_config(values: Mapping[str, Scalar | np.ndarray]) -> dict[str, Scalar]:
    """Turn arrays into bytes, which a fit config can hold."""
    return {
        key: pack({key: value}).tobytes() if isinstance(value, np.ndarray) else value
        for key, value in values.items()
    }


def unpack_config(config: Mapping[str, Scalar]) -> dict[str, Any]:
    return {k: unpack(v)[k] if isinstance(v, bytes) else v for k, v in config.items()}


def to_parameters(sections: Mapping[str, np.ndarray]) -> Parameters:
    return ndarrays_to_parameters([pack(sections)])


def from_parameters(parameters: Parameters) -> Arrays:
    if len(parameters.tensors) != 1:
        raise MalformedError(f"{len(parameters.tensors)} arrays in place of one")
    # Skip the .npy header. Loading by it would allocate whatever size the sender claims.
    npy = parameters.tensors[0]
    return unpack(np.frombuffer(npy, np.uint8)[10 + int.from_bytes(npy[8:10], "little") :])


def payload_bytes(message: FitIns | FitRes | EvaluateIns | EvaluateRes) -> int:
    """Count the arrays and the config or metrics, but not Flower's framing."""
    arrays = [] if isinstance(message, EvaluateRes) else message.parameters.tensors
    record = message.config if isinstance(message, FitIns | EvaluateIns) else message.metrics
    return sum(map(len, arrays)) + _entry_bytes(record)


def record_bytes(content: RecordDict) -> int:
    """Count as `payload_bytes` does, for a message of secure aggregation."""
    arrays = (array for record in content.array_records.values() for array in record.values())
    records = (record for name, record in content.config_records.items() if "status" not in name)
    return sum(len(array.data) for array in arrays) + sum(map(_entry_bytes, records))


def _entry_bytes(record: Mapping[str, Any]) -> int:
    return sum(len(key) + _value_bytes(value) for key, value in record.items())


def _value_bytes(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_value_bytes, value))
    return len(value) if isinstance(value, bytes | str) else _NUMBER_BYTES
