"""Turn rows of examples into a model's inputs, on its device."""

import numpy as np
import torch
from torch import Tensor

from task.data.examples import Examples
from task.training.devices import upload
from task.training.pixels import Pixels

RESIDENT_SHARE = 0.25
"""Of a GPU's free memory, the most that a data set may take in order to stay there."""
EVALUATION_VALUES = 2**18
EVALUATION_TEXTS = 128


class Feeder:
    def __init__(self, device: torch.device, pixels: Pixels | None) -> None:
        self.device, self.pixels = device, pixels
        self._resident: list[tuple[np.ndarray, Tensor | None]] = []

    def inputs(
        self, examples: Examples, rows: np.ndarray, random: np.random.Generator | None = None
    ) -> list[Tensor]:
        """Augment only if there is a `random` stream, which is in training."""
        if examples.offsets is not None:
            batch = examples.take(rows)
            return [self.upload(batch.inputs).long(), torch.from_numpy(np.asarray(batch.offsets))]
        stored = rows if examples.rows is None else examples.rows[rows]
        if (resident := self._on_device(examples.inputs)) is None:
            values = self.upload(examples.inputs[stored])
        else:
            values = resident[self.upload(stored)]
        return [self.pixels(values, random) if self.pixels else values]

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)

    def _on_device(self, array: np.ndarray) -> Tensor | None:
        if self.device.type == "cpu" or not isinstance(array, np.ndarray):  # or SparseRows
            return None
        for known, tensor in self._resident:
            if known is array:
                return tensor
        fits = array.nbytes < RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[0]
        tensor = torch.tensor(array, device=self.device) if fits else None
        self._resident = [*self._resident[-3:], (array, tensor)]
        return tensor


def evaluation_order(examples: Examples) -> tuple[np.ndarray, int]:
    """Return the rows in the order to score them, and how many to take at a time."""
    if examples.offsets is not None:  # texts of one length need the fewest steps and no padding
        return np.argsort(examples.lengths(), kind="stable"), EVALUATION_TEXTS
    return np.arange(len(examples)), max(64, EVALUATION_VALUES // examples.inputs[:1].size)
