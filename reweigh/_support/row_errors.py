"""Errors about one row, which name it as the user counts, whatever part was being worked on.

Code that is given a block or a subset counts its rows from 0. The code that cut the part out says
what they are, with `rows_from` or `rows_named`.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress


class RowError(ValueError):
    """`row` is an index, or else the place in words, which no caller changes."""

    def __init__(self, row: int | str, problem: str, lead: str = "") -> None:
        super().__init__(row, problem, lead)
        self.row, self.problem, self.lead = row, problem, lead

    def __str__(self) -> str:
        place = self.row if isinstance(self.row, str) else f"row {self.row}"
        return f"{self.lead}{place}: {self.problem}"


@contextmanager
def rows_named(name: Callable[[int], int | str]) -> Iterator[None]:
    """Within this, an error about row i is about `name(i)`."""
    try:
        yield
    except RowError as error:
        if not isinstance(error.row, str):
            with suppress(IndexError):  # a user's object was at work on rows of its own
                error.row = name(error.row)
            error.args = error.row, *error.args[1:]
        raise


def rows_from(start: int) -> AbstractContextManager[None]:
    # A single decision starts at 0, and its time counts.
    return rows_named(lambda row: start + row) if start else nullcontext()
