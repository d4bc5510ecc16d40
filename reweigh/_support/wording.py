"""Users' values inside messages."""

from collections.abc import Sequence


def shown(value: object) -> str:
    """Quoted, escaped and short."""
    return repr(value[:60] + "..." if isinstance(value, str) and len(value) > 63 else value)


def listed(items: Sequence[object], limit: int = 5, *, quote: bool = True) -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(shown if quote else str, items[:limit])) + more if items else "none"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table as indented lines. Control codes in a cell would steer the terminal."""
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
