"""The one way in which a lower part of the package reaches a higher one: by name, on first use.

`reweigh/__init__.py` says where each name lives.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

_HOMES: dict[str, str] = {}


def register(homes: Mapping[str, str]) -> None:
    """Each home is written "module:attribute"."""
    _HOMES.update(homes)


def lookup(name: str) -> Any:
    return resolve_name(_HOMES[name])


def name_of(kind: type) -> str | None:
    """The name that this very class is registered under."""
    home = f"{kind.__module__}:{kind.__qualname__}"
    return next((name for name in _HOMES if _HOMES[name] == home), None)
