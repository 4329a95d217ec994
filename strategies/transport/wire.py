"""Named sections packed into one array, since Flower pays several requests for each array.

The array is the bytes of a safetensors file.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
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

from conf.errors import RunFailedError
from strategies.transport.keys import PREFIX
from task.files import Arrays

_NUMBER_BYTES = 8


class MalformedError(ValueError):
    """A message is not what its receiver expects."""


def pack(sections: Mapping[str, np.ndarray]) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({n: np.asarray(a, order="C") for n, a in sections.items()})


def pack_array(sections: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(pack(sections), np.uint8)


def unpack(packed: bytes) -> Arrays:
    """Trusts nothing in `packed`."""
    try:
        return dict(sorted(safetensors.numpy.load(packed).items()))
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise MalformedError(f"unreadable array ({error})") from None


def pack_config(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Turn arrays into bytes, and NumPy's scalars into Python's, which a fit config can hold."""
    packed: dict[str, Scalar] = {}
    for key, given in values.items():
        value = given.detach().cpu().numpy() if hasattr(given, "detach") else given
        if key.startswith(PREFIX) or not isinstance(value, np.ndarray | np.generic | Scalar):
            raise RunFailedError(
                f"the instruction '{key}' is a {type(value).__name__}; it must be an array, a "
                f"number or text, under a name that does not begin with {PREFIX}"
            )
        if isinstance(value, np.ndarray):
            packed[key] = pack({key: value})
        else:
            packed[key] = value.item() if isinstance(value, np.generic) else value
    return packed


def unpack_config(config: Mapping[str, Scalar]) -> dict[str, Any]:
    return {k: unpack(v)[k] if isinstance(v, bytes) else v for k, v in config.items()}


def to_parameters(sections: Mapping[str, np.ndarray]) -> Parameters:
    return ndarrays_to_parameters([pack_array(sections)])


def from_parameters(parameters: Parameters) -> Arrays:
    if len(parameters.tensors) != 1:
        raise MalformedError(f"{len(parameters.tensors)} arrays in place of one")
    # Skip the .npy header. Loading by it would allocate whatever size the sender claims.
    npy = parameters.tensors[0]
    return unpack(npy[10 + int.from_bytes(npy[8:10], "little") :])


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
