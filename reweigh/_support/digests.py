"""Short, stable names for values."""

import hashlib

import numpy as np


def fingerprint(*parts: object) -> str:
    """Of arrays and plain values."""
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()
