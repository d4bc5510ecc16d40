"""The record of a bandit's rounds, which everything else reads or writes.

Users have the methods of `BanditLog`. The package's other parts have those, and the functions
that follow the class, such as `header_of` and `rounds_of`. No other file touches its attributes.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import FrozenInstanceError, replace
from functools import partial
from html import escape
from itertools import pairwise
from types import EllipsisType
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.files import PathLike
from reweigh._support.labels import Label, label_array, listed, refuse_repeats, shown
from reweigh._support.spreading import spread
from reweigh._support.validation import (
    as_vector,
    refuse_rows,
    require_cells,
    rows_named,
    whole_number,
)
from reweigh.data.amounts import CELLS, Grid
from reweigh.data.arrays import given_labels, named_columns, validated_rounds
from reweigh.data.candidates import Candidates, ContextsOnOffer, whole_catalogue
from reweigh.data.columns import Columns, Contexts, as_contexts
from reweigh.data.extras import CLUE, key_hashes, validated_extras
from reweigh.data.kinds import Kinds, as_kinds
from reweigh.data.repeats import repeated_hashes
from reweigh.data.rounds import (
    FileRows,
    Header,
    Rounds,
    as_written,
    column_names,
    content_id,
    labelled_columns,
)
from reweigh.data.table import Table

STRETCH = 2**20  # rounds. It is fixed, so that no answer depends on who counts the stretches
_BLOCK_CELLS = 2_000_000
_NEARBY = 4096  # rounds

Found = TypeVar("Found")

Reader = Callable[[int, int], Rounds]
"""Gives the rounds between two round numbers. It must be picklable."""


class InLogOrder(np.ndarray):
    """An array whose rows are known to be in a log's order, and not in its source's."""


class BanditLog:
    """Rounds of a bandit in time order, with the probability that each choice had.

    A log is frozen. Slices, written `log[a:b]`, keep the labels, the run's identity and the round
    numbers. `reweigh.read_log` makes a log from a file or a frame.

    Args:
        contexts: What was known before each action: an (n, p) array, a frame or a dict of columns.
            None means no features.
        actions: The played actions, as indices into `action_labels`.
        rewards: What each round paid.
        probabilities: All of g_t, with shape (n, K).
        propensities: The played action's probability, if `probabilities` is not given.
        n_actions: K, where neither the labels nor a matrix tell it.
        action_labels: The actions' names. By default they are 0 to K - 1.
        feature_names: Names for the columns of `contexts`.
        masks: Which actions each round allowed, with shape (n, K).
        batches: Numbers the stretches within which the logger did not learn. By default each
            round is its own.
        regrets: The best allowed action's mean reward minus the played one's, in simulations.
        shared_draws: Whether the rounds of a batch were drawn with a common coin, so that
            intervals must treat them as dependent.
        id: Each round's id, as whole numbers or text. No id may appear twice.
        time: Each round's time, as numbers or datetimes that never go back.
        unit: Who each round was about, such as a customer.
        metrics: Further outcomes, as a dict of numeric columns.
        keep: Any other columns to carry along, as a dict.
        kinds: What some of the features are, as for `reweigh.read_log`.
        action_range: The lowest and the highest amount, if the actions are numbers. `actions` are
            then the amounts, and `propensities` their densities. Any `probabilities` are those of
            K equal stretches of the range.

    Examples:
        >>> log = BanditLog(
        ...     {"age": [31, 45]}, [0, 1], [0.0, 1.0], propensities=[0.5, 0.5],
        ...     id=[9007199254740993, 9007199254740995], metrics={"spend": [0, 12.5]},
        ... )
        >>> log[1:].extras["id"].tolist(), log.with_reward("spend").rewards.tolist()
        ([9007199254740995], [0.0, 12.5])
    """

    _header: Header
    _first_round: int
    _length: int
    _held: Rounds | None
    _read: Reader | None
    _sample: Rounds

    def __init__(
        self,
        contexts: Contexts | None = None,
        actions: ArrayLike | None = None,
        rewards: ArrayLike | None = None,
        probabilities: ArrayLike | None = None,
        propensities: ArrayLike | None = None,
        n_actions: int | None = None,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
        masks: ArrayLike | None = None,
        batches: ArrayLike | None = None,
        *,
        regrets: ArrayLike | None = None,
        shared_draws: bool = False,
        id: ArrayLike | None = None,
        time: ArrayLike | None = None,
        unit: ArrayLike | None = None,
        metrics: Mapping[str, ArrayLike] | None = None,
        keep: Mapping[str, ArrayLike] | None = None,
        kinds: str | Kinds | None = None,
        action_range: tuple[float, float] | None = None,
    ) -> None:
        if np.asarray(actions).dtype.kind in "US":
            raise ValueError(
                "actions must be indices into action_labels; reweigh.read_log takes them as text"
            )
        if probabilities is not None and np.ndim(probabilities) == 1:
            raise ValueError("probabilities has shape (n, K); one number a round is `propensities`")
        played = as_vector("actions (indices into action_labels)", actions)
        if not len(played):
            raise ValueError("a log needs at least one round, and this one is empty")
        raw = as_contexts(np.empty((len(played), 0)) if contexts is None else contexts)
        if len(raw) != len(played):
            raise ValueError(f"there are {len(raw)} contexts for {len(played)} actions")
        columns = named_columns(raw, feature_names)
        grid = None
        if action_range is not None:
            if not (action_labels is None and n_actions is None and masks is None):
                raise ValueError("amounts in an action_range take no labels, n_actions or masks")
            grid = Grid.over(
                action_range, np.shape(probabilities)[-1] if probabilities is not None else CELLS
            )
            grid = grid.fitted_to(played) if probabilities is None else grid
        labels = (
            grid.labels
            if grid
            else given_labels(action_labels, n_actions, played, probabilities, masks)
        )
        rounds = validated_rounds(
            columns.matrix,
            actions,
            rewards,
            len(labels),
            probabilities=probabilities,
            propensities=propensities,
            masks=masks,
            batches=batches,
            regrets=regrets,
            grid=grid,
        )
        if grid is not None and rounds.densities is not None:
            grid.require_densities(played, rounds.densities)
        roles, extras = validated_extras(rounds.size, id, time, unit, metrics, keep)
        refuse_repeats("column", [*columns.names, *roles.names])
        stated = as_kinds(kinds)
        if unknown := [name for name in stated if name not in columns.names]:
            raise ValueError(f"kinds names {listed(unknown)}, which is not among the features")
        header = Header(
            labels,
            columns.names,
            content_id(rounds, rounds.size),
            columns.categories,
            isinstance(raw, Columns),
            bool(shared_draws),
            roles=roles,
            kinds=stated,
            grid=grid,
        )
        # Copies, so that the caller's arrays stay writable and cannot change the log.
        vars(self).update(vars(held_log(header, rounds.map(np.copy)._replace(extras=extras))))
        refuse_repeated_ids(self)

    @property
    def contexts(self) -> Any:
        """Raw contexts: an (n, p) array, or named columns if they came from a frame or a table."""
        if not self._header.named_contexts:
            return rounds_of(self).contexts
        offers = self.candidates
        return columns_of(self) if offers is None else ContextsOnOffer(columns_of(self), offers)

    @property
    def candidates(self) -> Candidates | None:
        """What each round had on offer, as a `CandidatesLike`, if the log says."""
        if (catalogue := self._header.catalogue) is None:
            return None
        rounds = rounds_of(self)
        if rounds.offers is None:
            return whole_catalogue(catalogue, len(self)).within(rounds.masks)
        return Candidates(catalogue, rounds.offers)

    @property
    def actions(self) -> np.ndarray:
        """The played actions, as indices into `action_labels`, or else the amounts."""
        return _as_shown(self).actions

    @property
    def rewards(self) -> np.ndarray:
        """What each round paid."""
        return rounds_of(self).rewards

    @property
    def propensities(self) -> np.ndarray:
        """The probability that each played action had, or the density of each amount."""
        return _as_shown(self).propensities

    @property
    def probabilities(self) -> np.ndarray | None:
        """Every action's probability in each round, if that was logged."""
        return _by_label(self, rounds_of(self).probabilities)

    @property
    def masks(self) -> np.ndarray | None:
        """Which actions each round allowed, or None if all always were."""
        return _by_label(self, rounds_of(self).masks)

    @property
    def batches(self) -> np.ndarray:
        """Each round's batch. The logger did not learn within one."""
        return rounds_of(self).batches

    @property
    def regrets(self) -> np.ndarray | None:
        """The best allowed action's mean reward minus the played one's, in simulated logs."""
        return rounds_of(self).regrets

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """The id, the time, the unit, the metrics and the kept columns, by name.

        Each is an array of 64-bit integers, of floats, of datetimes in UTC, or of text.
        """
        return {name: rounds_of(self).extras[name] for name in self._header.roles.shown}

    @property
    def has_probabilities(self) -> bool:
        """Whether `probabilities` is there. Asking does not load a stored log."""
        return self._sample.probabilities is not None

    @property
    def has_masks(self) -> bool:
        """Whether `masks` is there. Asking does not load a stored log."""
        return self._sample.masks is not None

    @property
    def n_actions(self) -> int:
        """The number of actions, K."""
        return len(self.action_labels)

    @property
    def action_labels(self) -> tuple[Label, ...]:
        """The actions' names. For amounts they name narrow stretches, such as "12.2 to 12.65"."""
        return self._header.action_labels

    @property
    def action_range(self) -> tuple[float, float] | None:
        """The lowest and the highest amount that could be played, if the actions are numbers."""
        return grid.ends if (grid := self._header.grid) else None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of the contexts' columns."""
        return self._header.feature_names

    @property
    def categories(self) -> Mapping[str, tuple[str, ...]]:
        """The levels of each feature that is not a number."""
        return dict(self._header.categories)

    @property
    def shared_draws(self) -> bool:
        """Whether the rounds of a batch were drawn with a common coin."""
        return self._header.shared_draws

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the reader of the log's file left out or changed, and what looks suspect."""
        return (*self._header.faults.values(), *self._header.warnings)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the reader did that was to be expected, such as its account of a join."""
        return self._header.notes

    @property
    def run_id(self) -> str:
        """Names the run that these rounds are from."""
        return self._header.run_id

    @property
    def first_round(self) -> int:
        """Where this slice starts in its run, counting from 0."""
        return self._first_round

    def __len__(self) -> int:
        return self._length

    @property
    def shape(self) -> tuple[int]:
        """With this, scikit-learn's model selection can cut a log as it cuts an array."""
        return (len(self),)

    def __getitem__(
        self, rows: slice | np.ndarray | tuple[np.ndarray, EllipsisType]
    ) -> "BanditLog":
        start, stop, _ = _as_slice(rows).indices(len(self))
        stop, first = max(start, stop), self.first_round + start
        if self._held is None:
            return _new_log(self._header, first, stop - start, self._sample, None, self._read)
        part = self._held.cut(start, stop)
        return _new_log(self._header, first, stop - start, part, part, None)

    def blocks(self, size: int | None = None) -> Iterator["BanditLog"]:
        """Go through the log in consecutive slices. A stored log is read a piece at a time.

        Args:
            size: The rounds in a block. By default they are few enough for a matrix with a
                column for each action on offer.

        Yields:
            Each block, as a log in memory.
        """
        if size is None:
            cells = self._header.width + len(self.feature_names)
            size = min(max(_BLOCK_CELLS // cells, 1), 2**17)
        whole_number("size", size, 1)
        # Each read from disk has a fixed cost, so one read serves several blocks.
        piece = size * max(2 * _BLOCK_CELLS // (_width(self) + 4) // size, 1)
        for start in range(0, len(self), piece):
            part = self[start : start + piece]
            rounds_of(part)
            for offset in range(0, len(part), size):
                yield part[offset : offset + size]

    def with_reward(self, name: str) -> "BanditLog":
        """Take another outcome as the reward.

        Args:
            name: A metric, or a kept column of numbers. It must have a value in every round.

        Returns:
            The same rounds of the same run, with those rewards and without regrets.
        """
        roles = self._header.roles
        outcomes = [
            name
            for name in roles.metrics + roles.keep
            if name in roles.shown and self._sample.extras[name].dtype.kind in "if"
        ]
        if name not in outcomes:
            raise ValueError(
                f"the log has no metric {name!r}; it has {listed(outcomes, 20)}. "
                "Name such columns in `metrics` when the log is read"
            )
        each_block(self, partial(_require_filled, name))
        return changed_log(
            self, replace(self._header, reward_name=name), partial(_rewarded_by, name)
        )

    def align(self, values: ArrayLike, order: Literal["source", "log"] = "source") -> np.ndarray:
        """Match an array's rows with the rounds, where the reader has sorted those by time.

        A plain array is refused on such a log, since nothing tells which order it is in.

        Args:
            values: An array with a row for each round, such as a policy's probabilities.
            order: "source" if it has a row for each row of the table that was read, in that
                order. "log" if it was computed from this log, and so is in order already.

        Returns:
            The rows for this log's rounds, in its order, marked as such. Slices keep the mark.
        """
        if order not in ("source", "log"):
            raise ValueError(f"order must be 'source' or 'log', not {order!r}")
        array, needed = np.atleast_1d(values), len(self)
        if order == "source" and self._sample.source_rows is not None:
            rows = np.concatenate([rounds_of(block).source_rows for block in self.blocks()])
            needed = int(rows.max()) + 1
            if len(array) >= needed:
                return array[rows].view(InLogOrder)
        if len(array) != needed:
            raise ValueError(f"the array has {len(array):,} rows, and {needed:,} are needed")
        return array.view(InLogOrder)

    def to_dict(self) -> dict[str, np.ndarray]:
        """Give the log as a table, ready for any data frame's constructor.

        Returns:
            The columns of the log's file, by name: `action` (the labels), `reward`, `propensity`
            and `batch`; any of `regret`, `prob_<action>` and `allowed_<action>`; the extras; and
            the features. A name that is already taken gets `_` appended. Offers from a large
            catalogue are one column of lists, `offered`. The actions' features are in `candidates`.
        """
        table = {n: np.array(c) for n, c in table_of(self).items() if not n.startswith(CLUE)}
        if hides_places(self) and (offers := self.candidates):
            pairs = zip(offers.actions, offers.mask, strict=True)
            lists = np.fromiter((row[mask].tolist() for row, mask in pairs), object)
            table["offered" + "_" * ("offered" in table)] = lists
        return table

    def save(self, path: PathLike) -> None:
        """Write the log as Parquet, which `reweigh.read_log` opens.

        Args:
            path: The file. One that is there is replaced only once the new one is whole.
        """
        from reweigh.io.stored.log_file import write_log

        write_log(self, path)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"a BanditLog is frozen, so {name!r} cannot be set")

    def __reduce__(self) -> tuple[Callable[..., "BanditLog"], tuple[object, ...]]:
        if self._held is not None:
            return held_log, (self._header, self._held, self.first_round)
        return _new_log, (self._header, self.first_round, len(self), self._sample, None, self._read)

    def __repr__(self) -> str:
        known = "all probabilities" if self.has_probabilities else "chosen propensities only"
        start = f" from round {self.first_round:,}" if self.first_round else ""
        extras, catalogue = self._header.roles.shown, self._header.catalogue
        if catalogue is not None:
            known = f"{len(catalogue.features.names):,} features of actions, {known}"
        actions = (
            f"amounts {grid}" if (grid := self._header.grid) else f"{self.n_actions:,} actions"
        )
        return (
            f"BanditLog({len(self):,} rounds{start}, {actions}, "
            f"{len(self.feature_names):,} features, {known}"
            f"{f', extras {listed(extras)}' if extras else ''})"
        )

    def _repr_html_(self) -> str:
        head = self[:5]
        columns = [
            ("round", np.arange(len(head)) + self.first_round),
            ("action", _played(head)),
            ("reward", head.rewards),
            ("propensity", head.propensities),
            *list(head.extras.items())[:8],
            *list(columns_of(head).to_dict().items())[:8],
        ]
        titles = "".join(f"<th>{escape(name)}</th>" for name, _ in columns)
        rows = "".join(
            "<tr>" + "".join(f"<td>{_cell_html(cells[row])}</td>" for _, cells in columns) + "</tr>"
            for row in range(len(head))
        )
        return f"<p>{escape(repr(self))}</p><table><tr>{titles}</tr>{rows}</table>"


def header_of(log: BanditLog) -> Header:
    return log._header


def rounds_of(log: BanditLog) -> Rounds:
    """All of the log's arrays. This loads a stored log, so ask it of blocks."""
    if log._held is None:
        assert log._read is not None
        require_loadable(log, "Take a slice, or use `log.blocks()`.")
        rounds = log._read(log.first_round, log.first_round + len(log))
        vars(log)["_held"] = rounds.map(_frozen)
    assert log._held is not None
    return log._held


def require_loadable(log: BanditLog, advice: str) -> None:
    if log._held is None:
        require_cells(len(log), _width(log), "the log", advice)


def sample_of(log: BanditLog) -> Rounds:
    """Enough of the log, perhaps no rounds at all, to tell which arrays it has and their types."""
    return log._sample


def columns_of(log: BanditLog) -> Columns:
    """The contexts by name, however they were given."""
    rounds, roles = rounds_of(log), log._header.roles
    extras = {n: rounds.extras[n] for n in roles.keep if rounds.extras[n].dtype.kind in "OM"}
    if roles.time and rounds.extras[roles.time].dtype != object:
        extras[roles.time] = rounds.extras[roles.time]
    return Columns(rounds.contexts, log.feature_names, log._header.categories, extras)


def table_of(log: BanditLog) -> Table:
    """The columns of `to_dict` and the hidden ones, without those that go by place in an offer."""
    rounds = rounds_of(log)._replace(offers=None)
    if hides_places(log):
        rounds = rounds._replace(masks=None, probabilities=None)
    columns: dict[str, Iterable[np.ndarray]] = {
        **{part: np.atleast_2d(array.T) for part, array in rounds.arrays().items()},
        "actions": [_played(log)],
        "propensities": [log.propensities],
        "extras": [rounds.extras[name] for name in log._header.roles.names],
        "contexts": list(columns_of(log).to_dict().values()),
    }
    return {
        name: column
        for part, names in column_names(log._header, rounds).items()
        for name, column in zip(names, columns[part], strict=True)
    }


def is_held(log: BanditLog) -> bool:
    """Whether the rounds are in memory."""
    return log._held is not None


def hides_places(log: BanditLog) -> bool:
    """Whether its methods must turn the rounds' places into actions."""
    return log._header.width != log.n_actions


def held_log(header: Header, rounds: Rounds, first_round: int = 0) -> BanditLog:
    """A log over rounds that are already valid, and that nothing else will write to."""
    rounds = rounds.map(_frozen)
    return _new_log(header, first_round, rounds.size, rounds, rounds, None)


def stored_log(header: Header, read: Reader, length: int, first_round: int = 0) -> BanditLog:
    """A log that stays on disk."""
    sample = read(first_round, first_round).map(np.copy)
    return _new_log(header, first_round, length, sample, None, read)


def derived_log(
    header: Header, read: Reader, length: int, first_round: int, sources: Sequence[BanditLog]
) -> BanditLog:
    """A log that `read` makes of others. It is in memory if they are."""
    if all(map(is_held, sources)):
        return held_log(header, read(first_round, first_round + length), first_round)
    return stored_log(header, read, length, first_round)


def changed_log(log: BanditLog, header: Header, change: Callable[[Rounds], Rounds]) -> BanditLog:
    """The same rounds, with each block passed through `change`, which must be picklable."""
    read = partial(_read_changed, log, change)
    return derived_log(header, read, len(log), log.first_round, [log])


def with_header(log: BanditLog, **changes: Any) -> BanditLog:
    """The same rounds, with these fields of the header changed."""
    header = replace(log._header, **changes)
    return _new_log(header, log.first_round, len(log), log._sample, log._held, log._read)


def row_numbers(log: BanditLog, rows: np.ndarray) -> np.ndarray:
    """Where these rounds stand in the log that was read or made, of which `log` may be a part."""
    numbering, rounds = log._header.numbering, log.first_round + rows
    if numbering is None or numbering.run_id != log.run_id:
        return rounds
    places = rounds - numbering.first
    return places if numbering.rows is None else numbering.rows[places]


def files_of(log: BanditLog) -> FileRows | None:
    """Those that `row_numbers` count through, if that is known."""
    numbering = log._header.numbering
    return numbering.files if numbering and numbering.run_id == log.run_id else None


def naming_rows(log: BanditLog) -> AbstractContextManager[None]:
    """Within this, an error about a row of `log` names the row of the user's own table."""

    def name(row: int) -> str:
        (number,) = row_numbers(log, np.array([row]))
        files = files_of(log)
        place = files.place if files and len(files.names) > 1 else "row {}".format
        if (source := rounds_of(log[row : row + 1]).source_rows) is None:
            return place(number)
        return f"{place(source[0])} (round {number} in time order)"

    return rows_named(name)


def is_long(log: BanditLog) -> bool:
    """Whether it has several stretches. Nothing may then be held for each of its rounds."""
    return len(log) > STRETCH


def each_stretch(log: BanditLog, function: Callable[[BanditLog], Found]) -> Iterator[Found]:
    """What it gives for each stretch, in order. Workers read a long stored log for themselves.

    Rounds that share a coin are in one stretch.
    """

    def on(edges: tuple[int, int]) -> list[Found]:
        start, stop = (batch_start(log, row) for row in edges) if log.shared_draws else edges
        return [function(log[start:stop])] if start < stop else []

    starts = range(0, len(log), STRETCH)
    edges = [(start, min(start + STRETCH, len(log))) for start in starts]
    for found in spread(on, edges, len(starts) > 2 and not is_held(log)):
        yield from found


def each_block(log: BanditLog, function: Callable[[BanditLog], Found]) -> list[Found]:
    """What it gives for each block, which must be small."""
    stretches = each_stretch(log, lambda stretch: [*map(function, stretch.blocks())])
    return [found for stretch in stretches for found in stretch]


def batch_start(log: BanditLog, row: int) -> int:
    """The first row of that row's batch. The log's end counts as the start of one."""
    if row in (0, len(log)):
        return row
    nearby = log[(low := max(row - _NEARBY, 0)) : row + 1].batches
    if nearby[0] != nearby[-1] or not low:
        return low + int(nearby.searchsorted(nearby[-1]))
    return first_row_of(log, int(nearby[-1]), low)


def first_row_of(log: BanditLog, batch: int, stop: int) -> int:
    """The first row before `stop` that is in that batch or in a later one, or else `stop`."""
    if log[:1].batches[0] >= batch:
        return 0
    return bisect_left(range(stop), batch, key=lambda row: log[row : row + 1].batches[0])


def first_repeated_id(log: BanditLog) -> tuple[object, int, int] | None:
    """An id that two rounds have, and their rows."""
    if (name := log._header.roles.id) is None or _rises(log, name):
        return None

    def hashes(part: BanditLog) -> np.ndarray:
        return np.sort(np.concatenate([key_hashes(each.extras[name]) for each in part.blocks()]))

    def holders(block: BanditLog) -> list[tuple[int, object]]:
        ids, start = block.extras[name], block.first_round - log.first_round
        rows = np.flatnonzero(np.isin(key_hashes(ids), suspects))
        return [*zip((start + rows).tolist(), ids[rows].tolist(), strict=True)][: 2 * len(suspects)]

    suspects, rows = repeated_hashes(each_stretch(log, hashes), len(log)), dict[object, int]()
    for found in each_block(log, holders) if len(suspects) else ():
        for row, id in found:  # among billions of texts, a few share a hash by chance
            if rows.setdefault(id, row) != row:
                return id, rows[id], row
    return None


def refuse_repeated_ids(log: BanditLog) -> None:
    if repeat := first_repeated_id(log):
        id, first, second = repeat
        raise ValueError(
            f"rows {first} and {second} have the same id, {shown(id)}, "
            "so one round would be counted twice"
        )


def _rises(log: BanditLog, name: str) -> bool:
    """Whether that column holds whole numbers, each above the one before."""

    def ends(block: BanditLog) -> tuple[bool, int, int]:
        numbers = block.extras[name]
        return bool((numbers[1:] > numbers[:-1]).all()), numbers[0], numbers[-1]

    if log._sample.extras[name].dtype.kind != "i":
        return False
    spans = each_block(log, ends)
    return all(rises for rises, *_ in spans) and all(a[2] < b[1] for a, b in pairwise(spans))


def _require_filled(name: str, block: BanditLog) -> None:
    with naming_rows(block):
        refuse_rows(
            ~np.isfinite(block.extras[name]),
            lambda _: f"{name!r} is missing, and a reward cannot be. If that means 0, fill it in",
        )


def _new_log(
    header: Header,
    first_round: int,
    length: int,
    sample: Rounds,
    held: Rounds | None,
    read: Reader | None,
) -> BanditLog:
    log = object.__new__(BanditLog)
    vars(log).update(_header=header, _first_round=first_round, _length=length)
    vars(log).update(_sample=sample, _held=held, _read=read)
    return log


def _as_shown(log: BanditLog) -> Rounds:
    header, rounds = log._header, rounds_of(log)
    is_inner = header.shows_places if header.grid else not hides_places(log)
    return rounds if is_inner else as_written(header, rounds)


def _played(log: BanditLog) -> np.ndarray:
    """The labels or the amounts."""
    amounts = rounds_of(log).amounts
    return label_array(log.action_labels)[log.actions] if amounts is None else amounts


def _by_label(log: BanditLog, matrix: np.ndarray | None) -> np.ndarray | None:
    return labelled_columns(log._header, rounds_of(log), matrix) if hides_places(log) else matrix


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _width(log: BanditLog) -> int:
    # A short text takes the room of about eight numbers.
    extras = sum(8 if column.dtype == object else 1 for column in log._sample.extras.values())
    matrices = log.has_probabilities + (log._sample.offers is not None)
    matrices += sum(column.ndim > 1 for column in log._sample.extras.values())
    return len(log.feature_names) + extras + log._header.width * matrices


def _read_changed(
    log: BanditLog, change: Callable[[Rounds], Rounds], start: int, stop: int
) -> Rounds:
    return change(rounds_of(log[start - log.first_round : stop - log.first_round]))


def _rewarded_by(name: str, rounds: Rounds) -> Rounds:
    return rounds._replace(rewards=rounds.extras[name].astype(np.float64), regrets=None)


def _as_slice(rows: object) -> slice:
    """A slice, or the consecutive row numbers that a splitter gives."""
    if isinstance(rows, tuple) and len(rows) == 2 and rows[1] is ...:
        rows = rows[0]
    if isinstance(rows, slice) and rows.step in (None, 1):
        return rows
    numbers = rows if isinstance(rows, np.ndarray) and rows.dtype.kind in "iu" else np.empty(0)
    if numbers.ndim == 1 and len(numbers) and numbers[0] >= 0 and (np.diff(numbers) == 1).all():
        return slice(int(numbers[0]), int(numbers[-1]) + 1)
    raise ValueError(f"a log keeps its time order: slice it as log[a:b], not by {rows!r:.80}")


def _cell_html(cell: object) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else escape(str(cell))


def require_log(log: object) -> BanditLog:
    if not isinstance(log, BanditLog):
        raise ValueError(
            f"a BanditLog is needed, not a {type(log).__name__}: reweigh.read_log makes one "
            "from a file or a frame"
        )
    if not len(log):
        raise ValueError("the log is empty: this slice holds no rounds")
    return log
