"""The agents' model for amounts: one curve of the reward, which each context moves.

    reward = curve(amount - shift(x)) + level(x) + tilt(x)·wave₁(amount) + bend(x)·wave₂(amount)

The shift is where a context's best amount lies, so every round on a slope of the curve says where
the peak is. The tilt and the bend serve where no shift would, as when more is better for some and
worse for others.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d

from reweigh._support.compiling import compiled
from reweigh._support.validation import LARGEST
from reweigh.data.amounts import CELLS
from reweigh.models.forecast import Forecast
from reweigh.models.online import WINDOW, Batch
from reweigh.models.online_kernel import FEWEST_TO_FOCUS, KernelBasis, RawModel
from reweigh.models.pairs import Pairs
from reweigh.models.ridge import Ridge

_TERMS, _MOST_LINES, _MOST_BUMPS = 48, 64, 48
# The curve is a sum of cosines over twice the range, so that it can slide by half of it each way.
_POINTS = np.arange(2 * CELLS)
_COSINES = np.cos(np.pi * np.outer(_POINTS + 0.5, np.arange(_TERMS)) / (2 * CELLS))
_WAVES = np.cos(np.pi * np.outer([1, 2], np.arange(CELLS) + 0.5) / CELLS)
_LEVEL, _SHIFT, _TILT, _BEND = range(4)
# Prior deviations, of their lines and of their bumps: in the rewards' deviation, or in ranges.
_LINE_SIZES, _BUMP_SIZES = (0.7, 0.2, 0.05, 0.05), (0.5, 0.12, 0.05)
_GROUPS = 1 + len(_LINE_SIZES) + len(_BUMP_SIZES)
_GROUP_TRUST, _LINE_TRUST = 4.0, 2.0  # as so many coefficients: in a prior, and in a group's size
_STEP, _FIRST_STEPS = 0.7, 3
_SMOOTHING = 3.0  # cells; the slopes of a noisy curve would seem to tell more than they do
_DRAWS = 32  # pairs


class _Surfaces(NamedTuple):
    """Some values of all the coefficients, laid out for `_summarise`."""

    parts: np.ndarray  # (columns of the design, 4 · surfaces)
    curves: np.ndarray  # (surfaces, 2 · CELLS)


class _Slid(NamedTuple):
    """The fit about which the model is taken to be linear, in some rounds."""

    shifts: np.ndarray
    curve: np.ndarray


class CurveModel(RawModel):
    """Each part is a line in the context, with bumps if `curved`. Its actions are cells.

    It takes steps of Gauss and Newton's: on all its rounds while it has them, and then on each new
    batch. The priors' sizes follow the evidence (MacKay, 1992). Its uncertainty is that of draws
    from Laplace's approximation, which are whole curves, since neighbouring cells move together.
    """

    def __init__(self, discount: float, curved: bool) -> None:
        super().__init__(CELLS, discount)
        self._curved = curved
        self._origin = self._unit = 0.0  # the rewards' mean and deviation, once they differ
        self._errors = np.zeros(2)  # the discounted sum of squared errors, and their number
        self._sizes = np.ones(_GROUPS)  # each group's variance, over its prior's

    def forecast(self, pairs: Pairs) -> Forecast:
        centres, deviations, _ = self._summary(pairs.contexts)
        noise = self._unit and self._unit * self._noise**0.5
        centres = self._unit * centres
        return Forecast(self._origin + centres, centres, self._unit * deviations, noise)

    def best_chances(self, pairs: Pairs) -> np.ndarray:
        return self._summary(pairs.contexts)[2]

    def _summary(self, rows: np.ndarray) -> np.ndarray:
        """The means, the deviations and the chances of being best: (3, rows, cells)."""
        out = np.zeros((3, len(rows), CELLS))
        if self._unit:
            _summarise(self._basis.design(rows), *self._surfaces, _WAVES, out)
        else:
            out[2] = 1 / CELLS
        return out

    def _score(self, batch: Batch) -> None:
        if self._unit:
            means = self._summary(batch.rows)[0, np.arange(len(batch.rows)), batch.actions]
            errors = batch.rewards - self._origin - self._unit * means
            self._errors *= self._error_discount ** len(errors)
            self._errors += errors @ errors, len(errors)

    def _is_outdated(self, window: Batch) -> bool:
        return not self._unit or super()._is_outdated(window)

    def _restart(self, window: Batch) -> None:
        if not np.ptp(window.rewards):
            return
        basis, slid = KernelBasis.fit(window.rows), self._slid(window.rows)
        if not self._curved:
            basis = replace(basis, points=basis.points[:0])
        elif len(window.rows) >= FEWEST_TO_FOCUS:
            shift = Ridge(basis.penalty()).add(basis.design(window.rows), slid.shifts).solve()
            basis = basis.focused(shift.coefficients() * [[1], [-1]])
        self._start(basis, _directions(basis, window.rows))
        self._unknown = basis.unknown_share(window.rows)
        self._variances = self._priors * self._sizes[self._groups]
        self._coefficients = np.zeros(len(self._priors))
        self._refit_on(window, slid, 1.0)
        for _ in range(_FIRST_STEPS - 1):
            self._refit_on(window, self._slid(window.rows), _STEP)

    def _absorb(self, batch: Batch) -> None:
        window = self._rounds_at(slice(min(self._added, WINDOW)))
        if not self._unit:
            self._restart(window)
        elif self._added <= WINDOW:
            self._refit_on(window, self._slid(window.rows), _STEP)
        else:
            self._step(batch, self._slid(batch.rows), 1.0)

    def _start(self, basis: KernelBasis, directions: np.ndarray) -> None:
        self._basis, self._directions = basis, directions
        is_bump = np.arange(directions.shape[1]) >= min(len(basis.cell), _MOST_LINES)
        self._has = (np.arange(4)[:, None] != _BEND) | ~is_bump  # by part and direction
        kinds = (np.arange(4)[:, None] + 4 * is_bump)[self._has]
        self._groups = np.append(np.zeros(_TERMS, int), 1 + kinds)
        curve = 2 / (1 + np.arange(_TERMS) ** 2)  # as for a curve that may have a kink
        self._priors = np.append(curve, np.take(_LINE_SIZES + _BUMP_SIZES, kinds)) ** 2

    def _slid(self, rows: np.ndarray) -> _Slid:
        if not self._unit:
            return _Slid(np.zeros(len(rows)), np.zeros(2 * CELLS))
        parts, (curve,) = self._laid_out(self._coefficients[:, None])
        return _Slid((self._basis.design(rows) @ parts[:, _SHIFT]).clip(-0.49, 0.5), curve)

    def _refit_on(self, window: Batch, slid: _Slid, step: float) -> None:
        self._origin, self._unit = window.rewards.mean(), max(window.rewards.std(), 1 / LARGEST)
        self._ridge = Ridge(1 / self._variances)
        self._step(window, slid, step)

    def _step(self, batch: Batch, slid: _Slid, step: float) -> None:
        inputs = self._basis.design(batch.rows) @ self._directions
        at = batch.actions + CELLS * (0.5 - slid.shifts)
        below, beyond = at.astype(int), at[:, None] % 1
        cosines = (1 - beyond) * _COSINES[below] + beyond * _COSINES[below + 1]
        rises = np.gradient(gaussian_filter1d(slid.curve, _SMOOTHING, mode="nearest"))
        slopes = -CELLS * np.interp(at, _POINTS, rises)
        factors = np.ones(len(at)), slopes, *_WAVES[:, batch.actions]
        parts = (f[:, None] * inputs[:, has] for f, has in zip(factors, self._has, strict=True))
        targets = (batch.rewards - self._origin) / self._unit + slopes * slid.shifts
        self._noise = float((self._errors[0] / self._unit**2 + 2) / (self._errors[1] + 2))
        self._ridge.add(np.hstack([cosines, *parts]), targets, discount=self.discount)
        (found,) = self._ridge.penalise(self._noise / self._variances).solve().coefficients()
        self._coefficients = self._coefficients + step * (found - self._coefficients)
        self._weigh_priors(found, self._draw(self._added))

    def _draw(self, rounds: int) -> np.ndarray:
        """The same draws for the same rounds, as nodes of an integral. It gives their variances."""
        root = self._noise**0.5 * self._ridge.covariance_root()
        departures = root @ np.random.default_rng(rounds).standard_normal((len(root), _DRAWS))
        each = np.hstack([np.zeros((len(root), 1)), departures, -departures])
        self._surfaces = self._laid_out(self._coefficients[:, None] + each)
        return np.vecdot(root, root)

    def _weigh_priors(self, coefficients: np.ndarray, variances: np.ndarray) -> None:
        """A group of coefficients has one size, from which each feature's line may depart."""
        squares, known = coefficients**2 / self._priors, (1 - variances / self._variances).clip(0)
        totals, counts = (np.bincount(self._groups, each, _GROUPS) for each in (squares, known))
        self._sizes = (totals + _GROUP_TRUST) / (counts + _GROUP_TRUST)
        sizes = self._sizes[self._groups]
        own = (squares + _LINE_TRUST * sizes) / (known + _LINE_TRUST)
        is_line = (self._groups > 0) & (self._groups <= len(_LINE_SIZES))
        self._variances = self._priors * np.where(is_line, own, sizes)

    def _laid_out(self, coefficients: np.ndarray) -> _Surfaces:
        parts = np.zeros((*self._has.shape, coefficients.shape[1]))
        parts[self._has] = coefficients[_TERMS:]
        return _Surfaces(np.hstack(self._directions @ parts), coefficients[:_TERMS].T @ _COSINES.T)

    def _fitted_state(self) -> dict[str, np.ndarray]:
        state = {"names": np.array(self._names, dtype=str), "sizes": self._sizes}
        if not self._unit:
            return state
        return asdict(self._basis) | {
            **state,
            "units": np.array([self._origin, self._unit, self._noise]),
            "errors": self._errors,
            "unknown": self._unknown,
            "directions": self._directions,
            "coefficients": self._coefficients,
            "variances": self._variances,
            "penalty": self._ridge.penalty.diagonal(),
            "grams": self._ridge.grams,
            "moments": self._ridge.moments,
        }

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._names, self._sizes = tuple(map(str, state["names"])), state["sizes"]
        if "units" not in state:
            return
        basis = KernelBasis(*(state[field.name] for field in fields(KernelBasis)))
        self._start(basis, state["directions"])
        self._origin, self._unit, self._noise = state["units"].tolist()
        self._errors, self._unknown = state["errors"], state["unknown"]
        self._coefficients, self._variances = state["coefficients"], state["variances"]
        self._ridge = Ridge(state["penalty"])
        self._ridge.grams[:], self._ridge.moments[:] = state["grams"], state["moments"]
        self._ridge.solve()
        self._draw(self.rounds)


def _directions(basis: KernelBasis, rows: np.ndarray) -> np.ndarray:
    """From the basis's design to a few centred inputs, which are alike under the prior."""
    design, (_, linear, width) = basis.design(rows), basis.widths
    centre, penalty = design.mean(axis=0), basis.penalty()[linear:, linear:]
    lines, bumps = np.eye(width)[:, 1:linear], np.eye(width)[:, linear:]
    if len(penalty):
        bumps = bumps @ np.linalg.inv(np.linalg.cholesky(penalty / penalty[0, 0])).T

    def main(among: np.ndarray, most: int) -> np.ndarray:
        if among.shape[1] <= most:
            return among
        inputs = (design - centre) @ among
        return among @ np.linalg.eigh(inputs.T @ inputs)[1][:, -most:]

    directions = np.hstack([main(lines, _MOST_LINES), main(bumps, _MOST_BUMPS)])
    directions[0] = -centre @ directions
    return directions


@compiled(error_model="numpy")
def _summarise(
    design: np.ndarray, parts: np.ndarray, curves: np.ndarray, waves: np.ndarray, out: np.ndarray
) -> None:
    """The first surface is the fit. No digit depends on the other rows that are asked about."""
    count, cells = len(curves), waves.shape[1]
    own, values = np.empty(parts.shape[1]), np.empty(cells)
    for row in range(len(design)):
        own[:] = 0.0
        for column in range(len(parts)):
            value, line = design[row, column], parts[column]
            for part in range(len(own)):
                own[part] += value * line[part]
        means, deviations, chances = out[0, row], out[1, row], out[2, row]
        for surface in range(count):
            level, shift = own[_LEVEL * count + surface], own[_SHIFT * count + surface]
            tilt, bend = own[_TILT * count + surface], own[_BEND * count + surface]
            at = cells * min(0.5 - shift, 0.99) if shift < 0.5 else 0.0
            curve, beyond = curves[surface, int(at) :], at - int(at)
            for cell in range(cells):
                slid = curve[cell] + beyond * (curve[cell + 1] - curve[cell])
                values[cell] = level + slid + tilt * waves[0, cell] + bend * waves[1, cell]
            for cell in range(cells):
                if surface == 0:
                    means[cell] = values[cell]
                deviations[cell] += (values[cell] - means[cell]) ** 2 / (count - 1)
            best = values.argmax()
            for near in (max(best - 1, 0), best, best, min(best + 1, cells - 1)):
                chances[near] += 0.25 / count
        for cell in range(cells):
            deviations[cell] **= 0.5
