"""The propensities of a randomised test that recorded none: a stated split, or its own shares.

Shares are counted in cells. A cell is one stratum in one stretch of time.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, xlogy

from reweigh._support.labels import label_text, listed, matched, name_key, shown
from reweigh._support.validation import require_cells
from reweigh.data.log import BanditLog, derived_log, header_of, rounds_of, with_header
from reweigh.data.rounds import Rounds
from reweigh.data.units import find_recurrence, unit_hashes, with_unit
from reweigh.io.ingest.assignment import SPLIT_ADVICE, OwnShares, StatedSplit
from reweigh.io.ingest.clues import DATES, LIKE_DATES, with_clues_settled
from reweigh.io.ingest.counts import row_counts
from reweigh.io.ingest.ramps import SplitHistory, Tosses, log_likelihood
from reweigh.policy.matching import column_name

_ALPHA = 1e-4
_SWITCHES = 0.05  # of the changes of action that fresh draws would give a unit
_FEWEST_FOR_A_RAMP, _CELLS_SHOWN, _ACTIONS_SHOWN = 100, 6, 6


class _Time(NamedTuple):
    name: str
    values: np.ndarray  # for each draw; they sort as the times do
    shown: Callable[[int], str]  # the time of that draw


def with_split(
    log: BanditLog, assignment: StatedSplit | OwnShares, count: str | None, ignored: Collection[str]
) -> BanditLog:
    """With every action's chance in each row, of which `count` may say how many rounds it is."""
    if header_of(log).offer_size:
        raise ValueError(
            "a split cannot say what chance an action had where each round has its own offer. "
            "Name the column of propensities with --propensity"
        )
    test = _Experiment(log, count)
    if isinstance(assignment, StatedSplit):
        return test.as_stated(assignment)
    return test.with_own_shares(
        [column_name(log, n, "of strata") for n in assignment.strata], ignored
    )


class _Experiment:
    def __init__(self, log: BanditLog, count: str | None) -> None:
        self._log = log
        actions = _gathered(log, lambda block: block.actions)
        weights = np.ones(len(log)) if count is None else 1.0 * row_counts(log, count)
        units = _units(log, actions, is_counted=count is not None)
        self._draw_of, self._firsts, weights = _tosses(actions, weights, units)
        rewards = np.bincount(self._draw_of, _gathered(log, lambda block: block.rewards))
        self._draws = Tosses(actions[self._firsts], weights, rewards)
        self._counted = "rounds" if len(self._firsts) == len(log) else "units"

    def as_stated(self, split: StatedSplit) -> BanditLog:
        log, cells, stated = self._log, self._strata([]), self._by_action(split)
        chances = stated * self._allowed(cells)
        chances /= chances.sum(axis=1, keepdims=True)
        plays = self._plays(cells)
        deviance = 2 * (log_likelihood(plays).sum() - xlogy(plays, chances).sum())
        found, time = None, self._own_time()
        if chdtrc(max(np.count_nonzero(chances) - len(chances), 1), max(deviance, 0)) < _ALPHA:
            found = self._described(np.zeros_like(cells), [], None)
        if time and (stretches := self._cut(cells, time, by_rewards=False)).max() > cells.max():
            found = self._described(stretches, [], time)
        if found:
            raise ValueError(
                f"the stated split is {self._shown(stated)}, but the {self._counted} were split "
                f"otherwise, beyond chance: {found}. {SPLIT_ADVICE}"
            )
        return _with_chances(log, chances, cells[self._draw_of])

    def with_own_shares(self, names: Sequence[str], ignored: Collection[str]) -> BanditLog:
        log, cells = self._log, self._strata(names)
        if (time := self._own_time()) is None:
            log, time = self._with_time_guessed(cells, ignored)
        if time:
            # A ramp that all strata share may be too slight to see in any one of them.
            common = self._cut(np.zeros_like(cells), time, by_rewards=True)
            before, cells = cells, _crossed([cells, common])
            cells = self._cut(cells, time, by_rewards=True) if before.any() else cells
            time = time if cells.max() > before.max() else None
        plays = self._plays(cells)
        if np.count_nonzero(plays, axis=1).max() < min(log.n_actions, 2):
            parts = [*(f"level of {name!r}" for name in names), *["stretch of time"] * bool(time)]
            raise ValueError(
                f"each {' and '.join(parts) or 'round'} has one action only, so the actions were "
                "not drawn at random within it, and the log cannot compare them"
            )
        note = (
            f"The actions are taken to have been drawn at random, with their shares of the "
            f"{self._counted} as their chances: {self._described(cells, names, time)}."
        )
        log = with_header(log, notes=(*header_of(log).notes, note))
        return _with_chances(log, _shares(plays), cells[self._draw_of])

    def _by_action(self, split: StatedSplit) -> np.ndarray:
        texts = [*map(label_text, self._log.action_labels)]
        places, stated = matched(split.chances, texts), np.zeros(len(texts))
        for text, place in places.items():
            stated[place] = split.chances[text]
        if np.count_nonzero(stated) < len(split.chances) or not stated[self._draws.actions].all():
            raise ValueError(
                f"the stated split is of {listed([*split.chances], 10)}, but the log's actions are "
                f"{listed(texts, 10)}. State a chance for each of those"
            )
        return stated

    def _strata(self, names: Sequence[str]) -> np.ndarray:
        """For each draw. Rounds that allowed other actions are in other strata."""
        log = self._log
        columns = [_gathered(log, partial(_cells_of, name))[self._firsts] for name in names]
        if log.has_masks:
            columns += [*_gathered(log, lambda block: rounds_of(block).masks)[self._firsts].T]
        return _crossed([np.zeros(len(self._firsts)), *columns])

    def _allowed(self, cells: np.ndarray) -> np.ndarray:
        if not self._log.has_masks:
            return np.ones((1, self._log.n_actions))
        rows = self._firsts[np.unique(cells, return_index=True)[1]]
        return _gathered(self._log, lambda block: rounds_of(block).masks)[rows]

    def _own_time(self) -> _Time | None:
        if (name := header_of(self._log).roles.time) is None:
            return None
        times = _gathered(self._log, partial(_cells_of, name))
        ranks = np.append(0, np.cumsum(times[1:] != times[:-1]))
        return _Time(name, ranks[self._firsts], partial(_shown_time, times[self._firsts]))

    def _dates(self, ignored: Collection[str]) -> Iterator[_Time]:
        """The other columns that may be the time. A unit was assigned at its earliest."""
        roles = header_of(self._log).roles
        for name, clue in (roles.clues(DATES) | roles.clues(LIKE_DATES)).items():
            values = _gathered(self._log, partial(_cells_of, clue))
            if name_key(name) not in map(name_key, ignored) and np.isfinite(values).all():
                np.minimum.at(times := np.full(len(self._firsts), np.inf), self._draw_of, values)
                written = times.astype("datetime64[s]") if clue.startswith(DATES) else times
                yield _Time(name, times, partial(_shown_time, written))

    def _with_time_guessed(
        self, strata: np.ndarray, ignored: Collection[str]
    ) -> tuple[BanditLog, _Time | None]:
        """Shares by a date that came after the action would hide the action's effect."""
        log, header, ramps, doubtful = self._log, header_of(self._log), [], []
        for time in self._dates(ignored):
            histories = self._histories(strata, time, by_rewards=False)
            changed = [(history, cuts) for _, history, cuts in histories if len(cuts) > 2]
            if any(history.is_ramp(cuts) for history, cuts in changed):
                ramps.append(time)
            doubtful += [time.name] * bool(changed)
        if ramps:
            time = max(
                ramps, key=lambda t: log_likelihood(self._plays(self._cut(strata, t, False))).sum()
            )
            warning = (
                f"The split changes abruptly with the dates in {time.name!r}, so those are taken "
                "for the times of a ramp. If they are when the actions were assigned, say so with "
                "--time. If not, leave them out with --ignore."
            )
            return with_header(log, warnings=(*header.warnings, warning)), time
        if doubtful:
            fault = (
                f"The actions' shares change with the dates in {listed(doubtful)}. Name the time "
                "at which the actions were assigned with --time, or dates that came later in "
                "--ignore."
            )
            log = with_header(log, faults={**header.faults, "time of assignment": fault})
        return log, None

    def _histories(
        self, cells: np.ndarray, time: _Time, by_rewards: bool
    ) -> Iterator[tuple[np.ndarray, SplitHistory, np.ndarray]]:
        """For each cell that is large enough: its draws in time order, and their cuts."""
        order = np.lexsort([time.values, cells])
        bounds = np.append(0, np.bincount(cells).cumsum())
        large = np.flatnonzero(np.bincount(cells, self._draws.weights) >= _FEWEST_FOR_A_RAMP)
        for cell in large:
            rows = order[bounds[cell] : bounds[cell + 1]]
            history = SplitHistory(self._draws.take(rows), time.values[rows])
            yield rows, history, history.cuts(len(large), by_rewards)

    def _cut(self, cells: np.ndarray, time: _Time, by_rewards: bool) -> np.ndarray:
        """The cells, each divided into its stretches."""
        stretches = np.zeros_like(cells)
        for rows, history, cuts in self._histories(cells, time, by_rewards):
            for number, (start, stop) in enumerate(pairwise(history.edges[cuts])):
                stretches[rows[start:stop]] = number
        return _crossed([cells, stretches])

    def _plays(self, cells: np.ndarray) -> np.ndarray:
        shape = int(cells.max()) + 1, self._log.n_actions
        require_cells(*shape, "the actions' shares in each stratum")
        pairs = cells * shape[1] + self._draws.actions
        return np.bincount(pairs, self._draws.weights, shape[0] * shape[1]).reshape(shape)

    def _described(self, cells: np.ndarray, names: Sequence[str], time: _Time | None) -> str:
        shares, parts = _shares(self._plays(cells)), []
        for cell, own in enumerate(shares[:_CELLS_SHOWN]):
            draws = np.flatnonzero(cells == cell)
            row = self._log[int(self._firsts[draws[0]]) :][:1]
            where = [f" where {name!r} is {_shown_level(name, row)}" for name in names]
            if time:
                where.append(f" from {time.shown(draws[time.values[draws].argmin()])}")
            parts.append(self._shown(own) + "".join(where))
        more = len(shares) - len(parts)
        return "; ".join(parts) + f"; and so on for {more:,} more" * bool(more)

    def _shown(self, chances: np.ndarray) -> str:
        pairs = zip(self._log.action_labels, chances, strict=True)
        return listed(
            [f"{shown(label)} {p:.1%}" for label, p in pairs], _ACTIONS_SHOWN, quote=False
        )


def _units(log: BanditLog, actions: np.ndarray, is_counted: bool) -> np.ndarray | None:
    """A number for each row's unit: one that was named, or that seems to have been assigned."""
    if header_of(log).roles.unit is None:
        if is_counted:
            return None
        shares = np.bincount(actions, minlength=log.n_actions)[None] / len(log)
        log = with_clues_settled(_with_chances(log, shares, np.zeros_like(actions)))
        if (found := find_recurrence(log)) is None or not found.drawn_once:
            return None
        log = with_unit(log, found)
    return _crossed([_gathered(log, unit_hashes)])


def _tosses(
    actions: np.ndarray, weights: np.ndarray, units: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's draw, and each draw's first row and weight.

    Units that keep their action are one draw each. How often they came back may be an effect of
    it. Others' rounds count for as much less as they are alike.
    """
    rows = np.arange(len(actions))
    if units is None:
        return rows, rows, weights
    draw_of = _crossed([units, actions])
    firsts = np.unique(draw_of, return_index=True)[1]
    shares, sizes = np.bincount(actions, weights) / weights.sum(), np.bincount(units, weights)
    if len(firsts) - len(sizes) <= _SWITCHES * (1 - shares @ shares) * (sizes > 1).sum():
        return draw_of, firsts, np.ones(len(firsts))
    surplus = (actions == shares.argmax()) - shares.max()
    alike = (np.bincount(units, weights * surplus) ** 2).sum() / (weights @ surplus**2)
    return rows, rows, weights / max(alike, 1)


def _crossed(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers from 0 for the combinations of these columns' values, in their order."""
    codes = np.zeros(len(columns[0]), dtype=np.int64)
    for values in columns:
        values = values.astype(str) if values.dtype == object else values
        levels, own = np.unique(values, return_inverse=True)
        codes = np.unique(codes * len(levels) + own, return_inverse=True)[1] if codes.any() else own
    return codes


def _shares(plays: np.ndarray) -> np.ndarray:
    return plays / np.maximum(plays.sum(axis=1, keepdims=True), 1e-300)


def _gathered(log: BanditLog, part: Callable[[BanditLog], np.ndarray | None]) -> np.ndarray:
    return np.concatenate([np.asarray(part(block)) for block in log.blocks()])


def _cells_of(name: str, block: BanditLog) -> np.ndarray:
    rounds = rounds_of(block)
    if name in rounds.extras:
        return rounds.extras[name]
    return rounds.contexts[:, block.feature_names.index(name)].copy()


def _shown_level(name: str, row: BanditLog) -> str:
    (cell,), levels = _cells_of(name, row), row.categories.get(name)
    if cell is None or cell != cell:
        return "missing"
    return shown(levels[int(cell)] if levels else label_text(cell))


def _shown_time(times: np.ndarray, row: int) -> str:
    if times.dtype.kind != "M":
        return label_text(times[row])
    return str(times[row].astype("datetime64[m]")).replace("T", " ").removesuffix(" 00:00")


def _with_chances(log: BanditLog, chances: np.ndarray, cells: np.ndarray) -> BanditLog:
    """`chances` has a row for each cell, and `cells` says which each round is in."""
    read = partial(_read_with_chances, log, chances, cells)
    return derived_log(header_of(log), read, len(log), log.first_round, [log])


def _read_with_chances(
    log: BanditLog, chances: np.ndarray, cells: np.ndarray, start: int, stop: int
) -> Rounds:
    rows = slice(start - log.first_round, stop - log.first_round)
    rounds, own = rounds_of(log[rows]), chances[cells[rows]]
    return rounds._replace(probabilities=own, propensities=own[np.arange(len(own)), rounds.actions])
