"""`cifar100_c`: CIFAR-100 under corruptions of our own making, not the published CIFAR-100-C."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from conf.schema import Corrupted
from task.data.examples import Corpus, Examples
from task.seeds import stream

# Each takes images in [0, 1], a strength in (0, 1], and a random stream.
Corruption = Callable[[np.ndarray, float, Generator], np.ndarray]


def _smear(images: np.ndarray, radius: int, axis: int) -> np.ndarray:
    places = np.arange(images.shape[axis])
    shifted = (images.take(places + d, axis, mode="clip") for d in range(-radius, radius + 1))
    return np.asarray(sum(shifted) / (2 * radius + 1))


def _pixelate(images: np.ndarray, strength: float, _: Generator) -> np.ndarray:
    block = 2 + round(2 * strength)
    places = np.arange(images.shape[-1]) // block * block
    return images.take(places, 2).take(places, 3)


def _towards(images: np.ndarray, target: np.ndarray, share: float) -> np.ndarray:
    return images + share * (target - images)


KINDS: dict[str, Corruption] = {
    "gaussian_noise": lambda x, s, r: x + r.normal(0, 0.12 * s, x.shape),
    "blur": lambda x, s, _: _smear(_smear(x, 1 + round(s), 2), 1 + round(s), 3),
    "brightness": lambda x, s, _: x + 0.4 * s,
    "pixelate": _pixelate,
    "impulse_noise": lambda x, s, r: np.where(
        r.random(x.shape) < 0.08 * s, r.integers(2, size=x.shape), x
    ),
    "contrast": lambda x, s, _: _towards(x, x.mean((2, 3), keepdims=True), 0.85 * s),
    "desaturate": lambda x, s, _: _towards(x, x.mean(1, keepdims=True), s),
    "posterize": lambda x, s, _: np.round(x * (8 - 6 * s)) / (8 - 6 * s),
    "speckle_noise": lambda x, s, r: x * r.normal(1, 0.25 * s, x.shape),
    "motion_blur": lambda x, s, _: _smear(x, 1 + round(3 * s), 3),
}


def corrupt_corpus(corpus: Corpus, task: Corrupted) -> Corpus:
    """Deal the first kinds out as sites, and put the test images under the rest as `unseen`."""
    seen = len(KINDS) - task.held_out
    splits = {name: _corrupt(part, range(seen), task, name) for name, part in corpus.splits.items()}
    if task.held_out and "test" in splits:
        splits["unseen"] = _corrupt(corpus.splits["test"], range(seen, len(KINDS)), task, "unseen")
    return replace(corpus, splits=splits)


def _corrupt(examples: Examples, kinds: range, task: Corrupted, split: str) -> Examples:
    random = stream(0, f"corrupt {split}")  # fixed, so every seed trains on the same images
    sites = kinds.start + random.permutation(len(examples)) % len(kinds)
    pixels = np.empty_like(examples.inputs)
    for kind in kinds:
        images = examples.inputs[sites == kind].astype(np.float32) / 255
        corrupted = list(KINDS.values())[kind](images, task.severity / 5, random)
        pixels[sites == kind] = np.round(corrupted.clip(0, 1) * 255)
    return replace(examples, inputs=pixels, sites=sites)
