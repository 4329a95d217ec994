"""Random draws that nobody can repeat without their secret."""

import hmac
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

BLOCK, MOST_AHEAD = 2**17, 16
TAIL = 2.0**-11
"""The share of draws that are made in float64, since float32's end at 5.4 deviations."""


def secret_stream(secret: bytes, purpose: str) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(hmac.digest(secret, purpose.encode(), "sha256")))


class Noise:
    """Gaussian noise from AES in counter mode, which is also faster than NumPy's."""

    def __init__(self, secret: bytes, deviation: float) -> None:
        key = hmac.digest(secret, b"noise", "sha256")
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        self._scale, self._tails = deviation * math.sqrt(2), secret_stream(secret, "tails")
        self._zeros = memoryview(bytes(4 * BLOCK))
        self._bits = bytearray(4 * BLOCK + 16)  # the cipher wants room for 16 bytes more

    def draw(self, size: int) -> Tensor:
        values = np.empty(size, np.float32)
        for start in range(0, size, BLOCK):
            self._fill(values[start : start + BLOCK])
        return torch.from_numpy(values)

    def like(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield new noise in these shapes for ever. Small ones are drawn many at a time."""
        sizes = [tensor.numel() for tensor in tensors]
        count = max(1, min(MOST_AHEAD, 2 * BLOCK // sum(sizes)))
        while True:
            drawn = self.draw(count * sum(sizes)).to(tensors[0])
            parts = drawn.split_with_sizes([count * size for size in sizes])
            rows = (p.view(count, *t.shape).unbind() for p, t in zip(parts, tensors, strict=True))
            yield from map(list, zip(*rows, strict=True))

    def _fill(self, values: np.ndarray) -> None:
        """Draw each from the middle of the distribution, and then a random few from its tails."""
        size, random = len(values), self._tails
        self._cipher.update_into(self._zeros[: 4 * size], self._bits)
        values[:] = np.frombuffer(self._bits, np.int32, size)
        values *= np.float32((1 - TAIL) / 2**31)
        torch.from_numpy(values).erfinv_()
        far = random.integers(size, size=random.poisson(-size * math.log1p(-TAIL)))
        beyond = torch.special.ndtri(torch.from_numpy((1 - random.random(len(far))) * TAIL / 2))
        values[far] = np.copysign(beyond.numpy() / math.sqrt(2), values[far])
        values *= np.float32(self._scale)
