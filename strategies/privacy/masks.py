"""SecAgg+'s masks, drawn from the whole of each secret.

Flower folds a secret to 32 bits for NumPy's generator, and a server could try all of those.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes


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
    """Make Flower's mod or workflow, which has no hook for this, draw its masks here."""
    vars(sys.modules[half.__module__])["pseudo_rand_gen"] = draw_masks
