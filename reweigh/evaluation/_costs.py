"""What actions cost, and a log whose rewards are net of that.

A cost is a number or a column. A column is either known before the action, so that a policy can
weigh it, or realised: known only afterwards, and only for the action that was played. Judging needs
no more than the played action's cost, so it is the same for both.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Entry, Label, label_text, listed, matched
from reweigh._support.validation import as_floats
from reweigh.data.candidates import Candidates, Catalogue, whole_catalogue
from reweigh.data.columns import Columns
from reweigh.data.log import (
    BanditLog,
    changed_log,
    each_block,
    header_of,
    naming_rows,
    rounds_of,
    sample_of,
)
from reweigh.data.places import by_place, offers_of
from reweigh.data.rounds import Header, Rounds, played_actions
from reweigh.data.views import with_kept_as_features
from reweigh.evaluation._weights import at_places
from reweigh.evaluation.diagnostics._audit import Audit, like_outcomes
from reweigh.policy.costs import OTHERS, ColumnCosts, NamedCosts, cost_columns
from reweigh.policy.learned import LearnedPolicy

Costs: TypeAlias = NamedCosts | str | ArrayLike
_NOT_FOR_AMOUNTS = (
    "actions, but the log's are amounts, which can be neither limited nor priced one by one. A "
    "column can hold what each round cost, as in --action-costs COLUMN"
)


class ActionCosts:
    """Costs in a log's own spelling. An action that a dict leaves out costs nothing.

    Attributes:
        named: Those that are not 0, by label.
        fixed: A number for each of the log's actions, which is 0 where the cost is a column.
        columns: The others.
    """

    def __init__(self, costs: Costs | None, log: BanditLog) -> None:
        self._log, labels = by_place(log), header_of(log).true_labels
        given: Costs = {OTHERS: costs} if isinstance(costs, str) else {} if costs is None else costs
        by_column: dict[Label, str] = {}
        if isinstance(given, Mapping):
            own = dict(given)
            if isinstance(others := own.get(OTHERS), str):
                by_column[OTHERS] = _cost_column(others, log)
                del own[OTHERS]
            entries = by_action("costs name", own, log)
            by_column |= {
                labels[action]: _cost_column(cost, log)
                for action, cost in entries.items()
                if isinstance(cost, str)
            }
            numbers = {a: cost for a, cost in entries.items() if not isinstance(cost, str)}
            given = np.zeros(len(labels))
            given[[*numbers]] = as_floats("costs", [*numbers.values()])
        self.fixed = as_floats("costs", given)
        if header_of(log).grid and self.fixed.any():
            raise ValueError(f"costs are numbers for {_NOT_FOR_AMOUNTS}")
        if self.fixed.shape != (len(labels),) or not np.isfinite(self.fixed).all():
            raise ValueError(f"costs must be {len(labels)} finite numbers, one for each action")
        # Beside a column for all the others, a cost of 0 is worth naming too.
        paying = numbers if OTHERS in by_column else np.flatnonzero(self.fixed)
        self.named: NamedCosts = {labels[a]: float(self.fixed[a]) for a in paying} | by_column
        self.columns = ColumnCosts(self.named, cost_columns(self.named))

    @cached_property
    def realised(self) -> list[str]:
        """The columns that are metrics, or that are blank or always 0 unless they were paid.

        So is one of the log's own that every action pays. Known beforehand, it would cancel.
        """
        return [name for name in self.columns.names if self._is_realised(name)]

    def net(self, log: BanditLog) -> BanditLog:
        """These rounds of its log, with the played action's cost taken off each reward."""
        return _net(log, self.fixed, self.columns)

    def net_of_columns(self, log: BanditLog, names: Collection[str]) -> BanditLog:
        return _net(log, 0 * self.fixed, ColumnCosts(self.named, names))

    def net_range(self, low: float, high: float) -> tuple[float, float]:
        """Of rewards in that range, less any cost that the log shows an action to have."""

        def extremes(block: BanditLog) -> list[float]:
            paid = np.concatenate([np.extract(*self._cells(n, block)[::-1]) for n in names])
            return [each.reduce(paid, initial=np.nan) for each in (np.fmin, np.fmax)]

        names = self.columns.names
        costs = np.append(self.fixed, each_block(self._log, extremes) if names else [])
        return low - float(np.nanmax(costs)), high - float(np.nanmin(costs))

    def at_places(self, log: BanditLog, names: Collection[str]) -> np.ndarray:
        """The numbers and those columns, in a shape that broadcasts to the log's (n, K)."""
        fixed, columns = at_places(self.fixed, log), ColumnCosts(self.named, names)
        if not columns.names:
            return fixed
        with naming_rows(log):
            contexts = _cost_cells(columns, header_of(log), rounds_of(log))
            return fixed + columns.at_places(contexts, offers_of(log))

    def _cells(self, name: str, block: BanditLog) -> tuple[np.ndarray, np.ndarray]:
        """A column's cell for each place, and the places whose cost it is."""
        contexts = _cost_cells(self.columns, header_of(block), rounds_of(block))
        with naming_rows(block):
            cells = self.columns.cells(name, contexts, offers := offers_of(block))
        return cells, self.columns.charged(name, offers)

    def _is_realised(self, name: str) -> bool:
        if name in header_of(self._log).roles.metrics:
            return True
        is_own = name in (*self._log.feature_names, *header_of(self._log).roles.names)
        everyone = whole_catalogue(Catalogue.of(header_of(self._log).true_labels), 1)
        if is_own and self.columns.charged(name, everyone).all():
            return True

        def signs(block: BanditLog) -> tuple[bool, bool, bool]:
            cells, charged = self._cells(name, block)
            is_blank, rows = np.isnan(cells[charged]).any(), np.arange(len(block))
            if is_own:  # one cell serves all of a round's places
                charged[charged[rows, block.actions]] = False
            charged[rows, block.actions] = False
            return bool(is_blank), bool(charged.any()), bool(cells[charged].any())

        is_blank, is_unpaid, is_filled = np.any(each_block(self._log, signs), axis=0)
        return bool(is_blank or (is_unpaid and not is_filled))


def fixed_costs(costs: Costs | None, log: BanditLog) -> np.ndarray:
    """A number for each action, which is all that an env's true values can be net of."""
    if cost_columns(costs):
        raise ValueError(
            "on an env, each action's cost must be a number. For a column, collect a log and "
            "learn from that"
        )
    return ActionCosts(costs, log).fixed


def by_action(what: str, given: Mapping[Label, Entry], log: BanditLog) -> dict[int, Entry]:
    """A dict's entries, by the indices of the log's actions and in their order."""
    labels = header_of(log).true_labels
    if given and header_of(log).grid:
        raise ValueError(f"{what} {_NOT_FOR_AMOUNTS}")
    places = matched(map(label_text, given), [*map(label_text, labels)] if given else [])
    for text in map(label_text, given):
        if text not in places:
            raise ValueError(
                f"{what} the action {text!r}, but the log's actions are {list(labels[:10])}"
            )
    entries = {places[label_text(label)]: entry for label, entry in given.items()}
    return {action: entries[action] for action in sorted(entries)}


def learned_costs(policies: Sequence[object], log: BanditLog) -> NamedCosts:
    """The costs that any of these policies was learned with, on which they must agree."""
    stated = [each.costs for each in policies if isinstance(each, LearnedPolicy) and each.costs]
    texts = {OTHERS, *map(label_text, header_of(log).true_labels)} if stated else ()
    own: list[NamedCosts] = [
        {label_text(a): cost for a, cost in each.items() if label_text(a) in texts}
        for each in stated
    ]
    if any(each != own[0] for each in own):
        raise ValueError(
            f"the policies were learned with different costs, {' and '.join(map(str, stated))}. "
            "Say which to judge them by, with costs= or --action-costs"
        )
    return own[0] if own else {}


def with_known_costs(log: BanditLog, costs: Costs | None) -> tuple[BanditLog, list[str]]:
    """The log to learn from, and the realised costs, which no policy may read.

    A policy may weigh a kept column of costs, unless that behaves like an outcome.
    """
    stated = ActionCosts(costs, log)
    kept = [name for name in stated.columns.names if name in header_of(log).roles.keep]
    kept = [name for name in kept if name not in stated.realised]
    late = like_outcomes(Audit(log).sample, by_place(log).n_actions, kept) if kept else ()
    return with_kept_as_features(log, {*kept} - {*late}), [*stated.realised, *late]


def with_weighed_costs(log: BanditLog, policies: Iterable[object]) -> BanditLog:
    """With the kept columns as features that these policies read their costs from."""
    learned = [each for each in policies if isinstance(each, LearnedPolicy)]
    weighed = [name for policy in learned for name in policy.weighed_costs.names]
    extras = sample_of(log).extras
    kept = [name for name in header_of(log).roles.keep if extras[name].dtype.kind in "if"]
    return with_kept_as_features(log, {kept[place] for place in matched(weighed, kept).values()})


def _cost_column(name: str, log: BanditLog) -> str:
    """The log's own spelling of it."""
    header, extras = header_of(log), sample_of(log).extras
    described = header.catalogue.features if header.catalogue else Columns(np.empty((0, 0)), ())
    own = [*header.roles.shown, *header.feature_names]
    names = [*own, *described.names]
    if name not in (places := matched([name], names)):
        raise ValueError(
            f"the cost {name!r} is neither a number nor a column of the log, which has "
            f"{listed(names, 20)}. Name the column in --features or --keep when the log is read"
        )
    name = names[places[name]]
    if name in own and name in described.names:
        raise ValueError(f"the log and its candidates both have the cost {name!r}. Rename one")
    is_text = name in header.categories or name in described.categories
    if is_text or (name in extras and extras[name].dtype.kind not in "if"):
        raise ValueError(f"the column {name!r} is a cost, so it must hold only numbers")
    return name


def _cost_cells(columns: ColumnCosts, header: Header, rounds: Rounds) -> Columns:
    """Those of the columns that are the rounds' own, and not the candidates'."""
    own = dict(zip(header.feature_names, rounds.contexts.T, strict=True)) | {**rounds.extras}
    names = [name for name in columns.names if name in own]
    matrix = np.array([own[name] for name in names], dtype=float)
    return Columns(matrix.reshape(len(names), rounds.size).T, names)


def _net(log: BanditLog, fixed: np.ndarray, columns: ColumnCosts) -> BanditLog:
    if not (fixed.any() or columns.names):
        return log
    header = header_of(log)
    header = replace(header, catalogue=header.catalogue or Catalogue.of(header.true_labels))
    less = partial(_less, fixed, columns, header)

    def try_on(block: BanditLog) -> None:
        with naming_rows(block):  # a stored log is changed only later, where no row has its name
            less(rounds_of(block))

    if columns.names:
        each_block(log, try_on)
    return changed_log(log, header_of(log), less)


def _less(fixed: np.ndarray, columns: ColumnCosts, header: Header, rounds: Rounds) -> Rounds:
    assert header.catalogue is not None
    rows = rounds.actions
    if rounds.offers is not None:
        rows = rounds.offers[np.arange(rounds.size), rows]
    played = Candidates(header.catalogue, rows[:, None])
    paid = columns.at_places(_cost_cells(columns, header, rounds), played)[:, 0]
    paid += fixed[played_actions(header, rounds)]
    return rounds._replace(rewards=rounds.rewards - paid, regrets=None)
