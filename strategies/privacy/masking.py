"""SecAgg+'s masks, drawn from the whole of each secret.

Flower folds a secret to 32 bits for NumPy's generator, and a server could try all of those.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from strategies.transport.flower import replace_mask_generator

FEWEST_MASKED = 3
"""From a sum of two, each of them could work out the other."""


def draw_masks(secret: bytes, modulus: int, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Return AES's key stream as whole numbers below `modulus`, which must divide 2**32."""
    cipher = Cipher(algorithms.AES(hashlib.sha256(secret).digest()), modes.CTR(bytes(16)))
    stream = cipher.encryptor()
    words = (np.frombuffer(stream.update(bytes(4 * math.prod(s))), "<u4") for s in shapes)
    return [
        (each.astype(np.int64) % modulus).reshape(shape)
        for each, shape in zip(words, shapes, strict=True)
    ]


def use_strong_masks(half: Callable[..., object]) -> None:
    """Make Flower's mod or workflow draw its masks here."""
    replace_mask_generator(half, draw_masks)
