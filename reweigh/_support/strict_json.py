"""Results as strict JSON, which has no infinity and no NaN."""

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
