"""How a policy of any form meets a log: an object, a column, one action, or an array."""

from collections.abc import Sequence, Sized
from typing import TypeAlias

import numpy as np

from reweigh._support.labels import Label, label_text, listed, matched
from reweigh._support.validation import as_distributions, as_floats, refuse_rows, rows_from
from reweigh.data.amounts import POINT_BAND, Grid
from reweigh.data.columns import as_columns
from reweigh.data.extras import CHOICES
from reweigh.data.log import (
    BanditLog,
    InLogOrder,
    columns_of,
    header_of,
    naming_rows,
    require_log,
    rounds_of,
    sample_of,
)
from reweigh.data.table import Frame
from reweigh.policy.adapt import Choice, Chooser, PredictedAmounts, adapt, as_policy
from reweigh.protocols import AnyPolicy, PolicyLike

COLUMN, CONSTANT = "column:", "constant:"
Ready: TypeAlias = PolicyLike | PredictedAmounts | np.ndarray | str


class PolicyOnLog:
    """Anything that can be judged, to be asked about a log a block at a time, `by_place`."""

    def __init__(self, policy: AnyPolicy, log: BanditLog) -> None:
        self._log, given = require_log(log), ready(policy, log)
        self._policy = adapt(given) if isinstance(given, PolicyLike) else given

    def on(self, block: BanditLog) -> Choice:
        """What the policy does in `block`, which is the log or a slice of it.

        Mass on an action that a round's mask forbids is left in place: it has no support.
        """
        start = block.first_round - self._log.first_round
        # An array has rows of its own, unless `align` has moved them.
        own_rows = isinstance(self._policy, np.ndarray) and sample_of(block).source_rows is None
        with rows_from(start) if own_rows else naming_rows(block):
            return self._choice(block, start)

    def _choice(self, block: BanditLog, start: int) -> Choice:
        policy, rows, n_actions = self._policy, len(block), block.n_actions
        header = header_of(block)
        offers = block.candidates
        scattered = offers if header.offer_size else None  # where a place is not an action
        if isinstance(policy, Chooser):
            contexts = block.contexts if policy.feature_names is None else columns_of(block)
            if header.one_hot_by_position:
                contexts = policy.observed_dict(contexts)
            if header.grid and (own := policy.grid) and own != header.grid:
                given = policy.ask(contexts, None, own.labels).probabilities
                return Choice.of(given @ own.onto(header.grid))
            if offers and (scattered or policy.takes_candidates):
                return policy.ask_on_offer(contexts, offers)
            return policy.ask(contexts, block.masks, block.action_labels)
        if isinstance(policy, PredictedAmounts):
            given = policy.predict(columns_of(block))
        elif isinstance(policy, np.ndarray):
            given = np.asarray(policy[start : start + rows])
        elif policy == "uniform" and header.grid:
            return Choice(np.broadcast_to(header.grid.uniform, (rows, n_actions)), None)
        elif policy == "uniform":
            return Choice(uniform(rows, n_actions, block.masks), None)
        elif policy.startswith(CHOICES):
            given = rounds_of(block).extras[policy]
        elif policy.startswith(CONSTANT):
            given = np.array([policy.removeprefix(CONSTANT)])
        else:
            given = column_of(block, policy.removeprefix(COLUMN))
        if given.ndim == 2:
            width = n_actions if given.shape[1] == n_actions else len(header.true_labels)
            given = as_distributions("the policy", given, rows, width)
            if scattered is None or width == n_actions:
                return Choice(given, None)
            columns = scattered.columns_in(header.true_labels)
            return Choice.of(np.take_along_axis(given, columns, axis=1) * (columns >= 0))
        if header.grid:
            bands = _bands_around(given, header.grid, opening=not start)
            return Choice.of(np.broadcast_to(bands, (rows, n_actions)))
        played = action_indices(given, header.true_labels, opening=not start)
        places = scattered.columns_in(header.true_labels) if scattered else np.arange(n_actions)
        one_hot = 1.0 * ((played[:, None] == places) & (places >= 0))
        unknown = 1 - one_hot.sum(axis=1)
        return Choice(
            np.broadcast_to(one_hot, (rows, n_actions)), unknown if unknown.any() else None
        )


def ready(policy: AnyPolicy, log: BanditLog) -> Ready:
    """An object to ask, a checked name, or an array with a row or a label for each round."""
    if header_of(log).grid and PredictedAmounts.suits(policy):
        return PredictedAmounts(policy)
    policy = as_policy(policy)
    if isinstance(policy, PolicyLike | PredictedAmounts):
        return policy
    if not isinstance(policy, str):
        return _as_rows(policy, log).view(InLogOrder)
    if policy.startswith(COLUMN):
        return COLUMN + column_name(log, policy.removeprefix(COLUMN), "of recommended actions")
    is_chosen = policy.startswith(CHOICES) and policy in sample_of(log).extras
    if policy != "uniform" and not (is_chosen or policy.startswith(CONSTANT)):
        raise ValueError(
            "the policies with a name are 'uniform', 'constant:LABEL' and 'column:NAME', not "
            f"{policy!r}; reweigh.load_policy opens a file"
        )
    return policy


def as_judged(policy: Ready, grid: Grid | None, subject: str) -> list[str]:
    """What to say where a log of amounts judges something a little other than this policy."""
    if grid is None or (isinstance(policy, str) and not policy.startswith((CONSTANT, COLUMN))):
        return []
    if isinstance(policy, PolicyLike):
        own = adapt(policy).grid or grid
        if grid.refines(own):
            return []
        return [
            f"The {subject} was made for amounts {own}, cut up otherwise than this log's. It is "
            f"judged as if its density were even within each {grid.length / grid.cells:.3g}."
        ]
    if isinstance(policy, np.ndarray) and policy.ndim == 2:
        return []
    if grid.step > (width := POINT_BAND * grid.length):  # so the band holds no other amount
        return []
    return [
        "A single amount is all but never played, so it is judged as a uniform draw from the "
        f"band of width {width:.3g} around it, which narrows near a bound."
    ]


def _bands_around(given: np.ndarray, grid: Grid, opening: bool) -> np.ndarray:
    """A log's `opening` must have some amount within its range."""
    amounts = as_floats("on a log of amounts, a policy's actions", given)
    refuse_rows(np.isnan(amounts), lambda _: "the policy names no amount")
    if opening and not grid.holds(amounts).any():
        raise ValueError(f"the policy plays {amounts[0]:g}, but the log's amounts go {grid}")
    return grid.around(amounts)


def _as_rows(policy: object, log: BanditLog) -> np.ndarray:
    if not isinstance(policy, Sized) or adapt(policy).has("fit"):
        raise ValueError(
            f"a policy needs a `probabilities` method, which {type(policy).__name__} lacks, or "
            "must be a fitted classifier"
        )
    labels, width = header_of(log).true_labels, header_of(log).width
    given = _columns_by_label(policy, labels) if isinstance(policy, Frame) else policy
    rows = np.asarray(given)
    if header_of(log).grid and rows.shape == (len(log), 1):
        rows = rows[:, 0]
    if rows.ndim != 1:
        rows = as_floats("a policy without a `probabilities` method", rows)
    if rows.shape not in ((len(log), len(labels)), (len(log), width), (len(log),)):
        raise ValueError(
            f"a policy given as an array must have shape ({len(log)}, {len(labels)}), the log's "
            f"rounds by its n_actions, or be a label for each round, not {rows.shape}"
        )
    if doubt := order_doubt("policy", policy, rows, log):
        raise ValueError(doubt)
    return rows


def order_doubt(name: str, given: object, rows: np.ndarray, log: BanditLog) -> str | None:
    """What to say if `rows`, made from `given`, could be in the order of the log's source."""
    if (
        sample_of(log).source_rows is None
        or isinstance(given, InLogOrder)
        or (rows == rows[0]).all()
    ):
        return None
    return (
        f"the reader sorted this log by time, so the rows of the {name} may belong to other "
        f"rounds. Pass log.align({name}) if they are in the file's order, or "
        f"log.align({name}, order='log') if they were computed from the log"
    )


def _columns_by_label(frame: Frame, labels: Sequence[Label]) -> np.ndarray:
    """A frame of probabilities, with a column `<action>` or `prob_<action>` for each action."""
    table = as_columns(frame)
    for prefix in ("prob_", ""):
        wanted = [prefix + label_text(label) for label in labels]
        if set(wanted) <= set(table.names):
            return np.column_stack([table[name] for name in wanted])
    raise ValueError(
        f"a policy given as a frame needs a column named after each action, {list(labels[:10])}, "
        f"not {list(table.names[:10])}; an array goes by position"
    )


def uniform(rows: int, n_actions: int, mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return np.broadcast_to(1 / n_actions, (rows, n_actions))
    return mask / mask.sum(axis=1, keepdims=True)


def column_name(log: BanditLog, name: str, use: str) -> str:
    """The log's own spelling of the name of a feature or an extra column."""
    names = [*header_of(log).roles.shown, *log.feature_names]
    if name not in (places := matched([name], names)):
        raise ValueError(
            f"the log has no column {name!r} {use}; it has {listed(names, 20)}. "
            "Name the column in `keep` (--keep) when the log is read"
        )
    return names[places[name]]


def column_of(block: BanditLog, name: str) -> np.ndarray:
    return block.extras[name] if name in sample_of(block).extras else columns_of(block)[name]


def action_indices(named: np.ndarray, labels: Sequence[Label], opening: bool = True) -> np.ndarray:
    """Where each of these actions is among `labels`, or -1. A log's `opening` must have some."""
    cells = named.tolist()
    absent = np.array(
        [cell is None or type(cell).__name__ == "NAType" or cell != cell for cell in cells]
    )
    refuse_rows(absent, lambda _: "the policy names no action")
    texts = {cell: label_text(cell) for cell in set(cells)}
    places = matched(texts.values(), [label_text(label) for label in labels])
    if not places and opening:
        raise ValueError(
            f"the policy's actions {listed(sorted(texts.values()), 10)} and the log's "
            f"{listed(labels, 10)} have no label in common"
        )
    return np.array([places.get(texts[cell], -1) for cell in cells])
