"""An algorithm's `self.state` and the runtime's own, side by side in one stored mapping."""

from collections.abc import Mapping
from typing import Any

from conf.errors import RunFailedError
from strategies.transport.keys import PREFIX
from task.files import State
from task.models.weights import Weights

_WEIGHTS = f"{PREFIX}weights."
"""Prefixes the fields of a `Weights` that an algorithm keeps."""


def joined(algorithm: Mapping[str, Any], runtime: State) -> State:
    stored = {PREFIX + key: value for key, value in runtime.items()}
    for key, value in algorithm.items():
        if not isinstance(key, str) or key.startswith(PREFIX):
            raise RunFailedError(
                f"self.state has the key {key!r}; keys are text that does not begin with {PREFIX}"
            )
        stored |= (
            value.sections(f"{_WEIGHTS}{key}.") if isinstance(value, Weights) else {key: value}
        )
    return stored


def parted(stored: State) -> tuple[State, State]:
    """Return the algorithm's state and the runtime's."""
    algorithm, runtime = {}, {}
    for key, value in stored.items():
        if not key.startswith(PREFIX):
            algorithm[key] = value
        elif not key.startswith(_WEIGHTS):
            runtime[key.removeprefix(PREFIX)] = value
        elif key.endswith(".trainable"):
            prefix = key.removesuffix("trainable")
            algorithm[prefix.removeprefix(_WEIGHTS)[:-1]] = Weights.from_sections(stored, prefix)
    return algorithm, runtime
