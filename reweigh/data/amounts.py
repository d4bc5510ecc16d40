"""Actions that are numbers. An amount is a place on a grid, which cuts its range into narrow cells.

A place's propensity is the density at the played amount, times the place's width. That gives exact
weights to any policy that is uniform within each cell, whatever the logger does inside one. But it
is not the place's chance, and it can pass 1.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from reweigh._support.documents import Document
from reweigh._support.sampling import draw_actions
from reweigh._support.validation import as_floats, real_number, refuse_rows
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns

CELLS, BINS = 100, 10
POINT_BAND = 0.05  # of the range: a single amount is judged as a band of this width
_WAVES = 6
_SINGLE_ERROR = 1.2e-7  # of a number that has been through single precision
_FEWEST_ROUNDED, _FEWEST_IN_HEAP = 50, 3
_TOO_SMALL, _EVIDENCE = 1.5, 14.0  # a factor, and nats


@dataclass(frozen=True)
class Grid:
    """The places are the cells between the `edges`, and after them the `heaps`.

    A heap is a bound that has a chance of its own, as where a logger clips, and its width counts
    as 1. If amounts are rounded to a `step`, the edges lie midway between two of them, so that a
    cell's width is the length that rounds into it.
    """

    low: float
    high: float
    edges: tuple[float, ...]
    heaps: tuple[float, ...] = ()
    step: float = 0.0

    def __post_init__(self) -> None:
        is_cut = len(self.edges) > 1 and (np.diff(self.edges) > 0).all()
        if not (is_cut and {*self.heaps} <= {self.low, self.high} and self.step >= 0):
            raise ValueError(f"the range from {self.low!r} to {self.high!r} cannot be cut up so")

    @classmethod
    def over(
        cls, action_range: Sequence[float], cells: int = CELLS, heaps: Sequence[float] = ()
    ) -> Self:
        """With equal cells."""
        if np.shape(action_range) != (2,):
            raise ValueError(f"action_range must be a pair (lowest, highest), not {action_range!r}")
        low, high = (real_number("each end of action_range", end) for end in action_range)
        if not 1e-9 * abs(low) + 1e-50 < high - low < 1e50:
            raise ValueError(f"action_range must go from lower to higher, not {action_range!r}")
        return cls(low, high, tuple(np.linspace(low, high, cells + 1).tolist()), tuple(heaps))

    def state(self) -> Document:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Document) -> Self:
        low, high, step = state["low"], state["high"], state["step"]
        return cls(low, high, tuple(state["edges"]), tuple(state["heaps"]), step)

    def fitted_to(self, amounts: np.ndarray) -> Self:
        """With the rounding and the heaps that these amounts show."""
        amounts = amounts[self.holds(amounts)]
        inner = amounts[~(self._is_at(amounts, self.low) | self._is_at(amounts, self.high))]
        step, origin = _rounding(inner, self.length)
        heaps = []
        for bound in self.ends:
            # Rounding alone leaves about half as many on a bound as on each amount beside it.
            beside = np.count_nonzero(np.abs(inner - bound) < 3.5 * (step or self._slack))
            hits = np.count_nonzero(self._is_at(amounts, bound))
            if bound in self.heaps or hits >= _FEWEST_IN_HEAP * (1 + bool(step)) + beside:
                heaps.append(bound)
        return replace(self, heaps=tuple(heaps))._on_steps(step, origin)

    def _on_steps(self, step: float, origin: float) -> Self:
        if not step:
            return self
        # The first and the last amount of the cells, counted in steps from the origin.
        inward = [1e-3 if bound in self.heaps else -1e-3 for bound in self.ends]
        first = math.ceil((self.low - origin) / step + inward[0])
        last = math.floor((self.high - origin) / step - inward[1])
        cuts = np.ceil((np.array(self.edges[1:-1]) - origin) / step - 1e-3).clip(first, last + 1)
        edges = origin + step * (np.unique([first, *cuts, last + 1]) - 0.5)
        edges = edges.clip(self.low, self.high)
        return replace(self, edges=tuple(edges.tolist()), step=step)

    def coarser(self, count: int) -> Self:
        """With its cells joined into at most so many."""
        kept = np.unique(np.linspace(0, self.cells, count + 1).round().astype(int))
        return replace(self, edges=tuple(self.edges[edge] for edge in kept))

    @cached_property
    def finer(self) -> "Grid":
        """With its cells cut into about as many as usual, each within one of its own."""
        for cells in (CELLS, self.cells * max(CELLS // self.cells, 1)):
            fine = Grid.over(self.ends, cells, self.heaps)
            if (fine := fine._on_steps(self.step, self.edges[1] + self.step / 2)).refines(self):
                return self if fine.cells == self.cells else fine
        return self

    def refines(self, other: "Grid") -> bool:
        """Whether none of its places is split between two of the other's."""
        return bool(np.isin(np.round(self.onto(other), 6), (0, 1)).all())

    @property
    def ends(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def length(self) -> float:
        return self.high - self.low

    @property
    def reach(self) -> tuple[float, float]:
        """The range, with room for a bound that has been through single precision."""
        return self.low - self._slack, self.high + self._slack

    @property
    def cells(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def widths(self) -> np.ndarray:
        return np.append(np.diff(self.edges), np.ones(len(self.heaps)))

    @cached_property
    def centres(self) -> np.ndarray:
        return np.append(np.convolve(self.edges, [0.5, 0.5], "valid"), self.heaps)

    @property
    def positions(self) -> np.ndarray:
        """How far along the range each place's centre lies."""
        return self.shares_of(self.centres)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """What each place is called, such as "12.2 to 12.65"."""
        return self._named([*pairwise(self.edges)], self.heaps)

    @cached_property
    def catalogue(self) -> Catalogue:
        """The places, with features on which a linear model is a smooth curve in the amount."""
        waves = np.cos(np.pi * np.outer(self.positions, np.arange(2, _WAVES + 1)))
        names = ["amount", *(f"wave {wave}" for wave in range(2, _WAVES + 1))]
        return Catalogue.of(self.labels, Columns(np.column_stack([self.centres, waves]), names))

    @cached_property
    def uniform(self) -> np.ndarray:
        """The chance of each place, if every amount of the range is as likely."""
        return self.bands(self.cells)[0]

    def shares_of(self, amounts: np.ndarray) -> np.ndarray:
        """How far along the range each lies, from 0 to 1."""
        return (amounts - self.low) / self.length

    def holds(self, amounts: np.ndarray) -> np.ndarray:
        return (amounts >= self.reach[0]) & (amounts <= self.reach[1])

    def checked(self, amounts: np.ndarray) -> np.ndarray:
        refuse_rows(
            ~self.holds(amounts),
            lambda row: f"the action {amounts[row]} is outside the range {self}",
        )
        return amounts

    def places(self, amounts: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.edges[1:-1], amounts, "right")
        for place, heap in enumerate(self.heaps, self.cells):
            places[self._is_at(amounts, heap)] = place
        return places

    def bands(self, cells: int) -> np.ndarray:
        """The chances of the places: a row for each run of so many cells, and for each heap."""
        runs, size = self.cells - cells + 1, len(self.widths)
        inside = np.tri(runs, size, cells - 1) - np.tri(runs, size, -1)
        rows = np.vstack([inside * self.widths, np.eye(size)[self.cells :]])
        return rows / rows.sum(axis=1, keepdims=True)

    def around(self, amounts: np.ndarray) -> np.ndarray:
        """The chances of the places in a band around each amount, which narrows near a bound.

        A heap is itself, and an amount outside the range has zeros.
        """
        within = amounts.clip(self.low, self.high)
        room = np.minimum(within - self.low, self.high - within)
        reach = room.clip(1e-6 * self.length, POINT_BAND * self.length / 2)
        chances = self._overlaps(within - reach, within + reach, [-np.inf, np.inf])
        if self.heaps:
            places = self.places(amounts)
            chances[places >= self.cells] = np.eye(len(self.widths))[places[places >= self.cells]]
        return chances * self.holds(amounts)[:, None]

    @lru_cache(maxsize=16)  # noqa: B019
    def onto(self, other: "Grid") -> np.ndarray:
        """For each of its places, the share that lies in each of the other's."""
        starts, stops = np.array(self.edges[:-1]), np.array(self.edges[1:])
        heaps = np.array(self.heaps)
        points = np.eye(len(other.widths))[other.places(heaps)] * other.holds(heaps)[:, None]
        return np.vstack([other._overlaps(starts, stops, [other.low, other.high]), points])

    def draw(self, probabilities: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """An amount for each row, by inverting its cdf. Within a cell it is uniform."""
        return self._within(draw_actions(probabilities, uniforms), probabilities, uniforms)

    def _within(
        self, places: np.ndarray, probabilities: np.ndarray, uniforms: np.ndarray
    ) -> np.ndarray:
        """The amounts, in the places that these uniforms drew."""
        rows, cumulative = np.arange(len(uniforms)), probabilities.cumsum(axis=1)
        beyond = cumulative[rows, places] - uniforms * cumulative[:, -1]
        # Never quite on an edge, where rounding could move it into the next place.
        offsets = (0.5 - beyond / probabilities[rows, places]) * (1 - 1e-6)
        return self.at(places, offsets)

    def at(self, places: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The amounts that lie so far from the middles of these places, in their widths."""
        amounts = self.centres[places] + offsets * self.widths[places]
        return np.where(places < self.cells, self._rounded(amounts), self.centres[places])

    def play(
        self, probabilities: np.ndarray, uniforms: np.ndarray, dtype: DTypeLike = np.float64
    ) -> tuple[np.ndarray, np.ndarray]:
        """The places and the amounts of `draw`, as numbers of that type that are still in them."""
        places = draw_actions(probabilities, uniforms)
        amounts = self._within(places, probabilities, uniforms).astype(dtype).astype(np.float64)
        if (moved := self.places(amounts) != places).any():
            amounts[moved] = self.at(places[moved], np.zeros(1)).astype(dtype)
        return places, amounts

    def densities(self, probabilities: np.ndarray, amounts: ArrayLike) -> np.ndarray:
        """Of each row at its amount, or on a heap its chance. One row or amount serves all."""
        given = as_floats("amounts", amounts).ravel()
        if 1 not in (len(given), len(probabilities)) and len(given) != len(probabilities):
            raise ValueError(f"{len(given):,} amounts do not fit {len(probabilities):,} contexts")
        refuse_rows(np.isnan(given), lambda _: "the amount is missing")
        places = self.places(given)
        chances = probabilities[np.arange(len(probabilities)), places]
        return chances / self.widths[places] * self.holds(given)

    def tidy(self, amount: float) -> float:
        """A nearby amount that can be played, with few digits."""
        if amount in self.heaps or self.step:
            return amount if amount in self.heaps else float(self._rounded(np.array(amount)))
        return round(float(amount), -math.floor(math.log10(self.length / CELLS / 2)))

    def stretches(self, marked: np.ndarray) -> tuple[str, ...]:
        """The marked places in words, with neighbours joined."""
        turns = np.flatnonzero(np.diff(marked[: self.cells], prepend=False, append=False))
        heaps = np.compress(marked[self.cells :], self.heaps).tolist()
        return self._named(np.take(self.edges, turns).reshape(-1, 2).tolist(), heaps)

    def require_densities(self, amounts: np.ndarray, densities: np.ndarray) -> None:
        """Over any logger's draws, 1/density averages at most the length of the range."""
        weights = (self.places(amounts) < self.cells) / (densities * self.length + 1e-100)
        if np.log(0.5 + 0.5 * weights / _TOO_SMALL).sum() > _EVIDENCE:
            raise ValueError(
                f"the propensities are about {np.median(weights):.2g} times too small to be "
                f"densities on the range {self}. {WHAT_A_DENSITY_IS}"
            )

    def overfills(self, amounts: np.ndarray, densities: np.ndarray) -> np.ndarray:
        """Which rounds give a heap a chance above 1."""
        return (self.places(amounts) >= self.cells) & (densities > 1)

    def on_overfill(self, density: float) -> str:
        return (
            f"many actions lie exactly on a bound of the range {self}, as when a logger clips. "
            f"There the propensity must be the chance of that bound, and not a density such as "
            f"{density:.6g}"
        )

    def __str__(self) -> str:
        return f"from {self.low:.12g} to {self.high:.12g}"

    @property
    def _slack(self) -> float:
        return min(_SINGLE_ERROR * max(-self.low, self.high), 1e-5 * self.length)

    def _is_at(self, amounts: np.ndarray, bound: float) -> np.ndarray:
        return np.abs(amounts - bound) <= min(_SINGLE_ERROR * abs(bound), self._slack)

    def _overlaps(self, starts: np.ndarray, stops: np.ndarray, ends: list[float]) -> np.ndarray:
        """The share of each span in each place, where the outer cells reach to these `ends`."""
        edges = np.array([ends[0], *self.edges[1:-1], *[ends[1]] * (1 + len(self.heaps))])
        below = ((edges - starts[:, None]) / (stops - starts)[:, None]).clip(0, 1)
        return np.diff(below.round(9))

    def _rounded(self, amounts: np.ndarray) -> np.ndarray:
        if not self.step:
            return amounts
        origin = self.edges[1] + self.step / 2
        stepped = origin + self.step * np.round((amounts - origin) / self.step)
        return stepped.round(8 - math.floor(math.log10(self.length))) + 0.0

    def _named(self, spans: Sequence[Sequence[float]], heaps: Sequence[float]) -> tuple[str, ...]:
        ends = self._rounded(np.reshape(spans, (-1, 2)) + np.array([1, -1]) * self.step / 100)
        if not self.step:
            ends = ends.round(2 - math.floor(math.log10(self.length / max(self.cells, CELLS))))
        texts = [dict.fromkeys(f"{end + 0.0:.12g}" for end in span) for span in ends]
        return *map(" to ".join, texts), *(f"{heap:.12g}" for heap in heaps)


WHAT_A_DENSITY_IS = (
    "The propensity of an amount is its density, in the amount's own units: for a uniform draw, 1 "
    "over the length of the range. Divide a bin's probability by the bin's width, and a density on "
    "a scale of 0 to 1 by the range's length"
)


def _rounding(amounts: np.ndarray, length: float) -> tuple[float, float]:
    """The step that all the amounts are a whole number of apart, or 0, and one of them."""
    distinct, coarsest = np.unique(amounts), -math.floor(math.log10(length))
    if len(amounts) >= _FEWEST_ROUNDED and len(distinct) > 1:
        for decimals in range(coarsest, coarsest + 6):
            units = distinct * 10.0**decimals
            whole = units.round()
            if (np.abs(units - whole) <= np.minimum(_SINGLE_ERROR * np.abs(units), 0.01)).all():
                step = np.gcd.reduce(np.diff(whole).astype(np.int64))
                return float(step / 10.0**decimals), float(whole[0] / 10.0**decimals)
    return 0.0, 0.0
