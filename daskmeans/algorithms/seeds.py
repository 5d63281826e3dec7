"""Independent random streams from one seed."""

import hashlib

import numpy as np


def derive_seed(seed: int, *labels: object) -> int:
    """Return a 63-bit seed for the stream that `labels` name."""
    digest = hashlib.blake2b(" ".join(map(str, (seed, *labels))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def create_generator(seed: int, *labels: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *labels))
