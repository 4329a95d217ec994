"""Turn rows of examples into a model's inputs, on its device."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.devices import upload
from task.training.pixels import Pixels

RESIDENT_SHARE = 0.25
"""Of a GPU's free memory, the most that a data set may take in order to stay there."""
RESIDENT_ROW_BYTES = 512
"""A smaller row is sent about as fast as its number."""
TOKEN_BUCKET = 16
EVALUATION_VALUES = 2**18
EVALUATION_TEXTS = 128


class HostBatch(NamedTuple):
    """The host's half of a batch."""

    arrays: list[np.ndarray]
    resident: Tensor | None = None
    """The data on the device, if the first array holds only the numbers of their rows."""


class Features(list[Tensor]):
    """What a head gets in place of a model's inputs, which `original` still gives."""

    def __init__(
        self, features: Tensor, original: Callable[[], list[Tensor]], is_linear: bool
    ) -> None:
        super().__init__([features])
        self.original, self.is_linear = original, is_linear


class Feeder:
    gives_features = False
    """Whether `inputs` may return `Features`."""

    def __init__(self, device: torch.device, pixels: Pixels | None) -> None:
        self.device, self.pixels = device, pixels
        self._resident: dict[int, Tensor | None] = {}

    def inputs(
        self, examples: Examples, rows: np.ndarray, random: np.random.Generator | None = None
    ) -> list[Tensor]:
        """Augment only if there is a `random` stream, which is in training."""
        if examples.offsets is not None:
            batch = examples.take(rows)
            return [self.upload(batch.inputs).long(), torch.from_numpy(np.asarray(batch.offsets))]
        arrays, resident = self.draw(examples, rows, random)
        return self.assemble([*map(self.upload, arrays)], resident)

    def draw(
        self, examples: Examples, rows: np.ndarray, random: np.random.Generator | None
    ) -> HostBatch:
        """Do the host's half of `inputs`. Texts become padded rows, and their lengths."""
        if examples.offsets is not None:
            return HostBatch(_padded(examples.take(rows)))
        stored = rows if examples.rows is None else examples.rows[rows]
        resident = self._on_device(examples.inputs)
        arrays = [examples.inputs[stored] if resident is None else stored]
        if self.pixels:
            arrays += self.pixels.draw(len(rows), examples.inputs.shape[-1], random)
        return HostBatch(arrays, resident)

    def assemble(self, tensors: Sequence[Tensor], resident: Tensor | None) -> list[Tensor]:
        """Do the device's half, with the arrays that were drawn."""
        values = tensors[0] if resident is None else resident[tensors[0]]
        return [self.pixels(values, *tensors[1:])] if self.pixels else [values, *tensors[1:]]

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)

    def _on_device(self, array: np.ndarray) -> Tensor | None:
        if self.device.type == "cpu" or not isinstance(array, np.ndarray):  # or SparseRows
            return None
        if id(array) not in self._resident:
            room = RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]
            stays = RESIDENT_ROW_BYTES * len(array) < array.nbytes < room
            self._resident[id(array)] = torch.tensor(array, device=self.device) if stays else None
            weakref.finalize(array, _forget, weakref.ref(self), id(array))
        return self._resident[id(array)]


def _forget(reference: "weakref.ref[Feeder]", key: int) -> None:
    if feeder := reference():
        del feeder._resident[key]


def _padded(texts: Examples) -> list[np.ndarray]:
    """Widths come in buckets, which grow with them, so that few graphs serve every batch."""
    lengths = texts.lengths()
    longest = max(1, int(lengths.max()))
    bucket = max(TOKEN_BUCKET, 2 ** (longest.bit_length() - 3))
    is_token = np.arange(-(-longest // bucket) * bucket) < lengths[:, None]
    rows = np.zeros(is_token.shape, np.int64)
    rows[is_token] = texts.inputs
    return [rows, lengths]


def evaluation_order(examples: Examples) -> tuple[np.ndarray, int]:
    """Return the rows in the order to score them, and how many to take at a time."""
    if examples.offsets is not None:  # texts of one length need the fewest steps and no padding
        return np.argsort(examples.lengths(), kind="stable"), EVALUATION_TEXTS
    return np.arange(len(examples)), max(64, EVALUATION_VALUES // examples.inputs[:1].size)
