"""Named sections packed into one array, since Flower pays several requests for each array.

The array is the bytes of a safetensors file.
"""

import functools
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
    """A message is not what its receiver expects. `Strategy.check` raises it to drop a report."""


class NotFiniteError(MalformedError):
    """A reply holds NaN or infinity, which is how a diverged client answers."""


def check_shapes(sections: Mapping[str, np.ndarray], expected: Arrays) -> None:
    if sections.keys() != expected.keys():
        raise MalformedError(f"has sections {sorted(sections)}, not {sorted(expected)}")
    for name, array in sections.items():
        model = expected[name]
        if (array.shape, array.dtype) != (model.shape, model.dtype):
            raise MalformedError(
                f"{name} is {array.dtype}{list(array.shape)}, not {model.dtype}{list(model.shape)}"
            )


def check_finite(sections: Mapping[str, np.ndarray]) -> None:
    for name, array in sections.items():
        if not np.isfinite(array).all():
            raise NotFiniteError(f"{name} is not finite")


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


class Unpacked(Parameters):
    """Stands for `to_parameters(sections)` within a simulation, and packs only if it must."""

    tensor_type = "numpy.ndarray"

    def __init__(self, sections: Mapping[str, np.ndarray]) -> None:
        self.sections = copied(sections)
        self.size = _packed_size(tuple((n, a.dtype, a.shape) for n, a in self.sections.items()))

    @functools.cached_property
    def tensors(self) -> list[bytes]:  # type: ignore[override]
        return to_parameters(self.sections).tensors


@functools.lru_cache(maxsize=64)
def _packed_size(layout: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> int:
    return len(to_parameters({n: np.zeros(shape, kind) for n, kind, shape in layout}).tensors[0])


def copied(sections: Mapping[str, np.ndarray]) -> Arrays:
    """Return what packing and unpacking would."""
    return {name: np.array(sections[name], order="C") for name in sorted(sections)}


def from_parameters(parameters: Parameters) -> Arrays:
    if isinstance(parameters, Unpacked):
        return parameters.sections
    if len(parameters.tensors) != 1:
        raise MalformedError(f"{len(parameters.tensors)} arrays in place of one")
    # Skip the .npy header. Loading by it would allocate whatever size the sender claims.
    npy = parameters.tensors[0]
    return unpack(npy[10 + int.from_bytes(npy[8:10], "little") :])


def payload_bytes(message: FitIns | FitRes | EvaluateIns | EvaluateRes) -> int:
    """Count the arrays and the config or metrics, but not Flower's framing."""
    record = message.config if isinstance(message, FitIns | EvaluateIns) else message.metrics
    if isinstance(message, EvaluateRes):
        return _entry_bytes(record)
    arrays = message.parameters
    size = arrays.size if isinstance(arrays, Unpacked) else sum(map(len, arrays.tensors))
    return size + _entry_bytes(record)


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
