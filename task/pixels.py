"""Turn a batch of image bytes into a model's inputs, augmenting the whole batch at once."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Pixels:
    center: bool = False
    """Whether pixels lie in [-1, 1], and not in [0, 1]."""
    augment: str = "none"

    def __call__(self, images: np.ndarray, random: np.random.Generator | None) -> np.ndarray:
        """Augment only if there is a `random` stream, which is in training."""
        if random and self.augment != "none":
            images = _shift(images, random, flip=self.augment == "crop_flip")
        scaled = images.astype(np.float32) / 255
        return scaled * 2 - 1 if self.center else scaled


def _shift(images: np.ndarray, random: np.random.Generator, flip: bool) -> np.ndarray:
    """Crop at random from the images padded with black by an eighth of their size."""
    count, _, size, _ = images.shape
    margin = max(1, size // 8)
    padded = np.pad(images, [(0, 0), (0, 0), (margin, margin), (margin, margin)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))
    top, left = random.integers(2 * margin + 1, size=(2, count))
    crops: np.ndarray = windows[np.arange(count), :, top, left]
    if flip:
        mirrored = random.random(count) < 0.5
        crops[mirrored] = crops[mirrored, ..., ::-1]
    return crops
