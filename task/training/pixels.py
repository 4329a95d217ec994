"""Turn a batch of image bytes into a model's inputs, augmenting the whole batch at once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from task.training.devices import upload


@dataclass(frozen=True)
class Pixels:
    center: bool = False
    """Whether pixels lie in [-1, 1], and not in [0, 1]."""
    augment: str = "none"

    def __call__(self, images: Tensor, random: np.random.Generator | None) -> Tensor:
        if random and self.augment != "none":
            images = _shift(images, random, flip=self.augment == "crop_flip")
        scaled = images / 255
        return scaled.mul_(2).sub_(1) if self.center else scaled


def _shift(images: Tensor, random: np.random.Generator, flip: bool) -> Tensor:
    """Crop at random from the images padded with black by an eighth of their size."""
    count, channels, size, _ = images.shape
    margin = max(1, size // 8)
    places = random.integers(2 * margin + 1, size=(2, count))[..., None] + np.arange(size)
    if flip:
        mirrored = random.random(count) < 0.5
        places[1, mirrored] = places[1, mirrored, ::-1]
    rows, columns = upload(torch.from_numpy(places), images.device)
    padded = torch.nn.functional.pad(images, [margin] * 4)
    strips = padded.gather(2, rows[:, None, :, None].expand(-1, channels, -1, padded.shape[3]))
    return strips.gather(3, columns[:, None, None].expand(-1, channels, size, -1))
