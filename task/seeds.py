"""Random streams that depend on nothing but their key."""

import zlib

import numpy as np


def stream(seed: int, purpose: str, server_round: int = 0, client: int = 0) -> np.random.Generator:
    key = (zlib.crc32(purpose.encode()), server_round, client)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
