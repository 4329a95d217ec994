"""Turn a batch of image bytes into a model's inputs, augmenting the whole batch at once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Pixels:
    center: bool = False
    """Whether pixels lie in [-1, 1], and not in [0, 1]."""
    augment: str = "none"

    def draw(self, count: int, size: int, random: np.random.Generator | None) -> list[np.ndarray]:
        """Return the rows and columns of each image's random crop, if there is one."""
        if not random or self.augment == "none":
            return []
        places = random.integers(2 * _margin(size) + 1, size=(2, count))[..., None] + np.arange(
            size
        )
        if self.augment == "crop_flip":
            mirrored = random.random(count) < 0.5
            places[1, mirrored] = places[1, mirrored, ::-1]
        return [places]

    def __call__(self, images: Tensor, places: Tensor | None = None) -> Tensor:
        if places is not None:
            images = _crop(images, places)
        scaled = images / 255
        return scaled.mul_(2).sub_(1) if self.center else scaled


def _margin(size: int) -> int:
    return max(1, size // 8)


def _crop(images: Tensor, places: Tensor) -> Tensor:
    """Crop from the images padded with black by an eighth of their size."""
    (_, channels, size, _), (rows, columns) = images.shape, places
    padded = torch.nn.functional.pad(images, [_margin(size)] * 4)
    strips = padded.gather(2, rows[:, None, :, None].expand(-1, channels, -1, padded.shape[3]))
    return strips.gather(3, columns[:, None, None].expand(-1, channels, size, -1))
