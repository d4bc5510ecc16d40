"""The agents' model that needs no tuning: several, from a constant to a curve, in a blend.

It keeps raw rows, since it must encode them anew as it sees more. A raw row has two cells a
feature: its number, or NaN; and a code, which is 0 beside a number, -1 for a missing value, and a
hash for text. So a row means the same whenever it was read. The texts are kept beside it, for
their tokens.
"""

import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Self

import numpy as np
from scipy.linalg import block_diag

from reweigh._support.compiling import compiled
from reweigh._support.sampling import spread_sample
from reweigh._support.validation import LARGEST, refuse_rows
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns, Contexts, as_columns, as_contexts, select_columns
from reweigh.data.words import LONGEST_TEXT
from reweigh.models.basis import Scaling, nystrom_penalty
from reweigh.models.features import level_key
from reweigh.models.forecast import Forecast, require_width
from reweigh.models.online import Batch, BatchedModel, memory_of
from reweigh.models.online_tokens import TokenStack
from reweigh.models.pairs import Pairs
from reweigh.models.ridge import Ridge, least_squares_blend

_LEVELS, _CENTRES = 128, 128  # at most; the first is over all features
_BANDWIDTH = 0.7  # of the mean squared distance between two contexts
_PENALTIES = 0.3, 1.0, 0.2  # the noise's variance over that of the constant, the line and the curve
_MODELS = 6
_RECENT, _LATEST = 500, 1000  # the rounds that the last model remembers, and that it is judged on
_CHANGE = 8.0  # nats, by which it must improve the blend to be let in
_FIRMNESS = 10.0  # of the penalties on the shared level, and on the lines around it
_REVISITS = 2  # earlier rounds that the tokens learn again, for each new one
FEWEST_TO_FOCUS = 64  # rounds
_NEW_LEVELS = 0.2  # the rise in a feature's share of unknown texts at which it starts afresh


def raw_rows(columns: Columns, subject: str = "a context") -> tuple[np.ndarray, np.ndarray | None]:
    """With each cell's text, if any has one."""
    count, width = columns.shape
    rows = np.empty((count, 2 * width))
    rows[:, :width] = columns.matrix
    if np.count_nonzero(infinite := np.isinf(columns.matrix)):
        refuse_rows(infinite.any(axis=1), lambda _: f"{subject} is infinite")
    rows[:, width:] = -1.0 * np.isnan(columns.matrix)
    texts = np.empty((count, width), object) if columns.categories else None
    for name, levels in columns.categories.items():
        at = columns.names.index(name)
        cells = [levels[int(each)] if each == each else None for each in rows[:, at].tolist()]
        codes = {cell: -1 if cell is None else text_code(cell) for cell in {*cells}}
        rows[:, at], rows[:, width + at] = np.nan, [*map(codes.get, cells)]
        assert texts is not None
        # The last character is kept, since it may close a list.
        texts[:, at] = [cell and cell[:-1][:LONGEST_TEXT] + cell[-1] for cell in cells]
    return rows, texts


def text_code(text: str) -> int:
    return 1 + zlib.crc32(str(level_key(text)).encode(errors="replace"))


@dataclass(frozen=True)
class KernelBasis:
    """A constant, standardised inputs, and Gaussian bumps on past contexts.

    Input i is raw cell `cell[i]`, or where `code[i]` is not 0, whether that cell holds it.
    """

    cell: np.ndarray
    code: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    stretch: np.ndarray  # of each input, within the kernel
    points: np.ndarray  # the bumps' centres, as standardised inputs

    @classmethod
    def fit(cls, rows: np.ndarray) -> Self:
        cell, code = _common_inputs(rows)
        kept, centre, scale, _ = Scaling.fit(_inputs(rows, cell, code))
        basis = cls(cell[kept], code[kept], centre, scale, np.empty(0), np.empty((0, 0)))
        points = basis._standardised(rows[spread_sample(rows, 8 * _CENTRES)])
        firsts = np.sort(np.unique(points, axis=0, return_index=True)[1])
        chosen = firsts[spread_sample(firsts, _CENTRES if len(kept) else 0)]
        return replace(basis, points=points[chosen])._stretched(np.ones(len(kept)))

    @property
    def widths(self) -> list[int]:
        """The columns of the constant, the linear and the whole model."""
        return [1, 1 + len(self.cell), 1 + len(self.cell) + len(self.points)]

    def design(self, rows: np.ndarray) -> np.ndarray:
        return self._expanded(self._standardised(rows))

    def penalty(self) -> np.ndarray:
        """That of a Gaussian process, as far as the bumps can express it."""
        bumps = self._expanded(self.points)[:, self.widths[1] :]
        parts = np.eye(1), np.eye(self.widths[1] - 1), nystrom_penalty(bumps)
        return block_diag(*(each * part for each, part in zip(_PENALTIES, parts, strict=True)))

    def focused(self, coefficients: np.ndarray) -> Self:
        """With each input stretched by how much the differences between actions turn on it."""
        if not len(self.points):
            return self
        _, linear, _ = self.widths
        weighted = self._expanded(self.points)[:, None, linear:] * coefficients[:, linear:]
        pulls = weighted @ self.points - weighted.sum(axis=2)[..., None] * self.points[:, None]
        slopes = 2 * pulls * self.stretch**2 + coefficients[:, 1:linear] / np.sqrt(linear - 1)
        relevance = np.sqrt(slopes.var(axis=1).mean(axis=0))
        return self._stretched(np.sqrt(relevance / max(relevance.mean(), 1e-9) + 0.05))

    def unknown_share(self, rows: np.ndarray) -> np.ndarray:
        """For each feature, the share of rows with a text that no input stands for."""
        width = rows.shape[1] // 2
        unknown = rows[:, width:] > 0
        for cell, code in zip(self.cell[self.code > 0], self.code[self.code > 0], strict=True):
            unknown[:, cell - width] &= rows[:, cell] != code
        return unknown.mean(axis=0)

    def _stretched(self, weights: np.ndarray) -> Self:
        return replace(self, stretch=weights / np.sqrt(2 * _BANDWIDTH * (weights @ weights) or 1))

    def _standardised(self, rows: np.ndarray) -> np.ndarray:
        scaling = Scaling(np.arange(len(self.cell)), self.centre, self.scale)
        scores = scaling.scores(_inputs(rows, self.cell, self.code))
        return np.where(np.isnan(scores), 0, scores)

    def _line(self, inputs: np.ndarray) -> np.ndarray:
        return inputs / np.sqrt(len(self.cell) or 1)

    def _expanded(self, inputs: np.ndarray) -> np.ndarray:
        design = np.ones((len(inputs), self.widths[2]))
        design[:, 1 : self.widths[1]] = self._line(inputs)
        near = _nearness(inputs * self.stretch, (self.points * self.stretch).T.copy())
        design[:, self.widths[1] :] = np.exp(near, out=near)
        return design


def _common_inputs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the code of every number, and of the commonest texts and gaps."""
    width = rows.shape[1] // 2
    codes, features = rows[:, width:], np.nonzero(rows[:, width:])[1]
    # A code has 33 bits at most, so this number names the pair exactly.
    keys, counts = np.unique(features * 2.0**34 + codes[codes != 0] + 1, return_counts=True)
    common = np.argsort(-counts, kind="stable")[: min(_LEVELS, (counts > 1).sum())]
    feature, level = np.divmod(keys[np.sort(common)], 2.0**34)
    return np.r_[np.arange(width), width + feature.astype(int)], np.r_[np.zeros(width), level - 1]


def _inputs(rows: np.ndarray, cell: np.ndarray, code: np.ndarray) -> np.ndarray:
    cells = rows[:, cell]
    return np.where(code == 0, cells, cells == code)


@compiled()
def _nearness(inputs: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Minus the squared distance from each row of `inputs` to each column of `points`."""
    out = np.zeros((len(inputs), points.shape[1]))
    for row in range(len(inputs)):
        for column in range(len(points)):
            value = inputs[row, column]
            for point in range(points.shape[1]):
                out[row, point] -= (value - points[column, point]) ** 2
    return out


class RawModel(BatchedModel):
    """A model that keeps raw rows, and fits a basis to them whenever it starts afresh."""

    takes_gaps = takes_text = True
    _cells_a_feature = 2
    _names: tuple[str, ...] = ()
    _basis: KernelBasis
    _unknown: np.ndarray  # the basis's `unknown_share` of the rows that it was fitted to

    def encode(self, contexts: Contexts, offers: Candidates | None) -> Pairs:
        raw = as_contexts(contexts)
        if self._names and isinstance(raw, Columns):
            raw = select_columns(self._names, raw)
        columns = as_columns(raw)
        require_width(self.n_features, len(columns.names))
        rows, texts = raw_rows(columns)
        return Pairs.fixed(rows, self.n_actions, None, texts)

    def adopt_names(self, contexts: Contexts, offers: Candidates | None) -> None:
        """From the first rounds on, a frame's columns are found by name."""
        if not self._added and isinstance(raw := as_contexts(contexts), Columns):
            self._names = raw.names

    def _is_outdated(self, window: Batch) -> bool:
        return bool((self._basis.unknown_share(window.rows) > self._unknown + _NEW_LEVELS).any())


class KernelModel(RawModel):
    """Three models for each action: a constant, a line, and a line with bumps. Two more add a
    constant or a line to a level that all actions share, which suits small effects. The last is a
    line through recent rounds, for when rewards drift. Only if `curved` has it bumps. Whatever
    columns have tokens are stacked on their blend.

    Each batch is predicted before it is learned from, and those errors set the weights. Rewards are
    held less the first one and over the first difference, so their units change nothing.
    """

    _basis_type: type[KernelBasis] = KernelBasis

    def __init__(self, n_actions: int, discount: float, curved: bool = True) -> None:
        super().__init__(n_actions, discount)
        self._curved, self._tokens = curved, TokenStack(n_actions, discount)
        self._origin = self._unit = 0.0  # a reward, and a difference between two
        # Products of the models' errors and of 1: over all rounds, and over the latest.
        self._errors = np.zeros((2, _MODELS + 1, _MODELS + 1))

    def forecast(self, pairs: Pairs) -> Forecast:
        return self._blended(pairs.contexts, pairs.texts)

    @property
    def _lag(self) -> tuple[float, int]:
        """Each round brings tokens that are new, so waiting costs more."""
        return (1 / 32, 128) if self._tokens.is_active else super()._lag

    @property
    def _own_columns(self) -> int | None:
        """Where those of a candidate start."""
        return None

    def _blended(self, rows: np.ndarray, texts: np.ndarray | None) -> Forecast:
        if not self._unit:
            nothing = np.zeros((len(rows), self.n_actions))
            return Forecast(nothing + self._origin, nothing, nothing + 1, 0.0)
        plain = self._plain(rows) if self._flat is None else self._flat.repeat(len(rows), axis=1)
        noise = self._tokens.noise if self._tokens.is_active else self._noise
        if self._tokens.is_active:
            self._tokens.stack_on(plain, rows, texts)
        centres, noise = self._unit * plain[1], float(self._unit * noise)
        return Forecast(self._origin + centres, centres, noise * plain[2], noise, self._evenness)

    def _plain(self, rows: np.ndarray) -> np.ndarray:
        """Each action's mean, the blend's, and its deviation over the noise's: (3, rows, K)."""
        design, parts = self._basis.design(rows), []
        for ridge, widths, level in self._parts(design):
            parts.append(ridge.forecast(design, widths))
            parts[-1][0] += np.reshape(level, (-1, 1))
        each = np.concatenate(parts, axis=1)  # (means and leverages, models, rows, K)
        each[1] **= 0.5
        return np.concatenate([each[0, :1], (each * self._weights[:, None, None]).sum(axis=1)])

    def _parts(self, design: np.ndarray) -> list[tuple[Ridge, list[int], np.ndarray | float]]:
        """The models, as ridges cut to some widths, with the level that they depart from."""
        widths = self._basis.widths
        return [
            (self._lasting, widths, self._priors[0][0]),
            (self._effects, widths[:2], (design * self._level).sum(axis=1)),
            (self._recent, widths[1:2], self._priors[1][0]),
        ]

    def _score(self, batch: Batch) -> None:
        design = self._basis.design(batch.rows)
        played = np.vstack(
            [
                ridge.own_means(design, batch.actions, widths) + level
                for ridge, widths, level in self._parts(design)
            ]
        )
        terms = np.vstack([played - self._scaled(batch.rewards), np.ones(len(batch.rows))])
        memory = min(2 * self.rounds + 20, memory_of(self.discount))
        self._errors[0] *= np.exp(-len(batch.rows) / memory)
        self._errors[1] *= np.exp(-len(batch.rows) / min(memory, _LATEST))
        self._errors += terms @ terms.T
        if self._tokens:
            new, again = map(self._in_units, (batch, self._revisited(_REVISITS)))
            self._tokens.add(new, played[0], self._weights @ played, again, self.rounds)

    def _review(self, window: Batch) -> None:
        if not self.rounds:
            self._origin = window.rewards[0]
        self._tokens.review(self._in_units(window), self._own_columns)

    def _in_units(self, batch: Batch) -> Batch:
        return batch._replace(rewards=self._scaled(batch.rewards))

    def _restart(self, batch: Batch) -> None:
        rows = batch.rows.copy()
        wide = np.array(self._tokens.wide, dtype=int) + rows.shape[1] // 2
        rows[:, wide] = rows[:, wide].clip(max=0)  # their texts are left to the tokens
        basis = self._fitted_basis(rows)
        self._start(basis if self._curved else replace(basis, points=basis.points[:0]))
        self._absorb(batch)
        if len(batch.rows) >= FEWEST_TO_FOCUS:
            self._start(self._basis.focused(self._lasting.departures()))
            self._absorb(batch)
        self._unknown = self._basis.unknown_share(batch.rows)

    def _fitted_basis(self, rows: np.ndarray) -> KernelBasis:
        return KernelBasis.fit(rows)

    def _start(self, basis: KernelBasis) -> None:
        self._basis, penalty, linear = basis, basis.penalty(), basis.widths[1]
        self._lasting = Ridge(penalty, self.n_actions)
        self._recent = Ridge(penalty[:linear, :linear], self.n_actions)
        self._totals = np.zeros(3)  # of 1, the reward and its square

    def _absorb(self, batch: Batch) -> None:
        design, rewards = self._basis.design(batch.rows), self._scaled(batch.rewards)
        self._lasting.add(design, rewards, batch.actions, discount=self.discount)
        forgetting = min(self.discount, 1 - 1 / _RECENT)
        line = design[:, : self._basis.widths[1]]
        self._recent.add(line, rewards, batch.actions, discount=forgetting)
        self._totals += len(rewards), rewards.sum(), rewards @ rewards
        self._solve()

    def _solve(self) -> None:
        self._priors = [_overall_mean(each) for each in (self._lasting, self._recent)]
        self._lasting.solve(self._priors[0])
        self._recent.solve(self._priors[1])
        pooled = self._lasting.pooled(_FIRMNESS * self._lasting.penalty)
        (self._level,) = pooled.solve(self._priors[0]).coefficients()
        firm_slopes = self._recent.penalty.copy()
        firm_slopes[1:] *= _FIRMNESS
        self._effects = self._lasting.of_residuals(self._level, firm_slopes).solve()
        self._weigh_models()
        # With no inputs, as where the only column is a text, it says the same of every row.
        self._flat = None if len(self._basis.cell) else self._plain(np.empty((1, 0)))

    def _weigh_models(self) -> None:
        count, total, squares = self._totals
        variance = max(squares / count - (total / count) ** 2, 1e-12)
        self._evenness = abs(self._origin / (self._unit or 1) + total / count) / np.sqrt(variance)
        lasting, everyone = np.arange(_MODELS) < _MODELS - 1, np.ones(_MODELS, dtype=bool)
        self._weights, self._noise = _blend(self._errors[0], lasting, variance)
        before = _blend(self._errors[1], lasting, variance)[1]
        weights, after = _blend(self._errors[1], everyone, variance)
        if self._errors[1, -1, -1] * np.log(before / after) > _CHANGE:
            self._weights, self._noise = weights, after

    def _scaled(self, rewards: np.ndarray) -> np.ndarray:
        departures = rewards - self._origin
        if not self._unit and departures.any():
            # In a smaller unit, the squares of later rewards could overflow.
            self._unit = max(abs(departures[departures != 0][0]), 1 / LARGEST)
        return departures / (self._unit or 1)

    def _fitted_state(self) -> dict[str, np.ndarray]:
        state = asdict(self._basis) | {"names": np.array(self._names, dtype=str)}
        for name, ridge in (("lasting", self._lasting), ("recent", self._recent)):
            state |= {f"{name}_grams": ridge.grams, f"{name}_moments": ridge.moments}
        state |= {"units": np.array([self._origin, self._unit])} | self._tokens.get_state()
        return state | {"errors": self._errors, "totals": self._totals, "unknown": self._unknown}

    def _restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._start(self._basis_type(*(state[field.name] for field in fields(self._basis_type))))
        for name, ridge in (("lasting", self._lasting), ("recent", self._recent)):
            ridge.grams[:], ridge.moments[:] = state[f"{name}_grams"], state[f"{name}_moments"]
        self._names, (self._origin, self._unit) = tuple(map(str, state["names"])), state["units"]
        self._errors, self._totals = state["errors"], state["totals"]
        self._unknown = state["unknown"]
        self._tokens.set_state(state)
        self._solve()


def _overall_mean(ridge: Ridge) -> np.ndarray:
    """As coefficients. Where an action has not been tried, it is expected to pay this."""
    coefficients = np.zeros(ridge.moments.shape[1])
    coefficients[0] = ridge.moments[:, 0].sum() / ridge.grams[:, 0, 0].sum()
    return coefficients


def _blend(errors: np.ndarray, among: np.ndarray, variance: float) -> tuple[np.ndarray, float]:
    """The best weights, and the deviation of the errors that they leave."""
    products, weights = errors[:-1, :-1][among][:, among], np.zeros(len(among))
    weights[among] = least_squares_blend(products + variance * np.eye(len(products)))
    squared = weights[among] @ products @ weights[among]
    return weights, float(np.sqrt((squared + variance) / (errors[-1, -1] + 1)))
