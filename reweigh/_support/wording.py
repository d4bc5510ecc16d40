"""Users' values inside messages."""

from collections.abc import Sequence


def shown(value: object) -> str:
    """Quoted, escaped and short."""
    return repr(value[:60] + "..." if isinstance(value, str) and len(value) > 63 else value)


def listed(items: Sequence[object], limit: int = 5, *, quote: bool = True) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(shown if quote else str, items[:limit])) + more if items else "none"
