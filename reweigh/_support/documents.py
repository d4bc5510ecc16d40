"""Plain values: as strict JSON, which has no infinity and no NaN, and as short digests."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, TypeAlias, overload

import numpy as np

Document: TypeAlias = dict[str, Any]
"""A JSON object, perhaps with arrays in it. Its shape is known only when the program runs."""


@overload
def json_safe(value: Mapping[str, object]) -> Document: ...
@overload
def json_safe(value: object) -> object: ...
def json_safe(value: object) -> object:
    """Dicts, lists and plain values, with None for each number that is not finite."""
    if isinstance(value, Mapping):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def fingerprint(*parts: object) -> str:
    """Of arrays and plain values."""
    digest = hashlib.blake2b(digest_size=12)
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()
