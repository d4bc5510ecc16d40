"""Results as strict JSON, which has no infinity and no NaN."""

import math
from collections.abc import Mapping
from typing import Any, overload

import numpy as np


@overload
def json_safe(value: Mapping[str, object]) -> dict[str, Any]: ...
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
