"""Checks of arguments and arrays, each raising a ValueError that names the cause.

An error about one row names it as the user counts. Code that is given a block or a subset counts
its rows from 0, and the code that cut the part out says what they are, with `rows_from` or
`rows_named`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from numbers import Integral, Real

import numpy as np

SUM_TOLERANCE = 1e-5  # lets float32 distributions through
MAX_CELLS = 500_000_000  # 4 GB of float64 in one matrix
LARGEST = 1e50  # of a reward or a feature that an agent learns from, so that its powers stay finite


def whole_number(name: str, value: object, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def real_number(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    strict: bool = False,
) -> float:
    """A finite number in [low, high], or in (low, high) if `strict`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not math.isfinite(number) or not (low < number < high if strict else low <= number <= high):
        span = f"({low:g}, {high:g})" if strict else f"[{low:g}, {high:g}]"
        raise ValueError(f"{name} must be a finite number in {span}, not {value!r}")
    return number


def require_cells(rows: int, columns: int, what: str, advice: str = "") -> None:
    """Refuse, before it is allocated, a matrix too large to hold."""
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{what} would hold {rows:,} × {columns:,} numbers, past the limit of "
            f"{MAX_CELLS:,}. {advice}".strip()
        )


def require_probabilities(rows: int, n_actions: int) -> None:
    require_cells(rows, n_actions, "the probabilities", "Ask about fewer rows at a time.")


def refuse_rows(
    bad: np.ndarray | np.bool, message: Callable[[int], str], first_row: int = 0
) -> None:
    """Raise for the first row that `bad` marks; `message` gets that row's index."""
    if bad.any():
        row = int(bad.argmax())
        raise RowError(first_row + row, message(row))


def as_floats(name: str, values: object) -> np.ndarray:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error


def as_vector(name: str, values: object, rows: int | None = None) -> np.ndarray:
    vector = as_floats(name, values)
    if vector.ndim != 1 or (rows is not None and len(vector) != rows):
        expected = "one number a round" if rows is None else f"shape ({rows},)"
        raise ValueError(f"{name} must have {expected}, not shape {vector.shape}")
    return vector


def as_mask(mask: object, rows: int, n_actions: int) -> np.ndarray | None:
    """Allowed actions as booleans of shape (rows, K). One row of K stands for every row."""
    if mask is None:
        return None
    allowed = np.asarray(mask)
    if allowed.shape not in ((rows, n_actions), (n_actions,)):
        raise ValueError(f"the mask must have shape ({rows}, {n_actions}), not {allowed.shape}")
    if allowed.dtype != bool and not ((allowed == 0) | (allowed == 1)).all():
        raise ValueError("the mask must hold only 0 and 1, or booleans")
    require_cells(rows, n_actions, "the mask")
    allowed = np.broadcast_to(allowed, (rows, n_actions)).astype(bool, order="C")
    refuse_rows(~allowed.any(axis=1), lambda _: "the mask allows no action")
    return allowed


def as_distributions(
    owner: str, values: object, rows: int, n_actions: int, mask: np.ndarray | None = None
) -> np.ndarray:
    """`values` as a (rows, K) matrix whose rows are distributions over the allowed actions."""
    matrix = as_floats(f"the probabilities of {owner}", values)
    if matrix.shape != (rows, n_actions):
        raise ValueError(
            f"the probabilities of {owner} must have shape ({rows}, {n_actions}), "
            f"a row a round and a column an action, not {matrix.shape}"
        )
    if rows == 0:
        return matrix
    totals = matrix @ np.ones(n_actions)
    if not (matrix.min() >= 0 and max(totals.max() - 1, 1 - totals.min()) <= SUM_TOLERANCE):
        refuse_rows(
            ~((matrix >= 0).all(axis=1) & (np.abs(totals - 1) <= SUM_TOLERANCE)),
            lambda row: (
                f"the probabilities of {owner} are not a distribution: they must be non-negative "
                f"and sum to 1, but {np.array2string(matrix[row], threshold=12)} "
                f"sums to {totals[row]:.6g}"
            ),
        )
    if mask is not None:
        refuse_rows(
            ((matrix > 0) & ~mask).any(axis=1),
            lambda _: f"{owner} gives probability to an action that the mask forbids",
        )
    return matrix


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


class MissingExtraError(ImportError, ValueError):
    """An ImportError to code that probes for the extra, and bad input to everything else."""


def missing_extra(package: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"this needs {package}, which is not installed. In your checkout of reweigh, run: "
        f'pip install ".[{extra}]"'
    )
