"""How a policy meets a log or an env: actions by label, features by name."""

import inspect
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from reweigh._support.labels import Label, label_text
from reweigh._support.row_errors import rows_from
from reweigh._support.validation import SUM_TOLERANCE, as_distributions, as_floats, refuse_rows
from reweigh._support.wording import listed
from reweigh.data.candidates import Candidates, arguments_of, takes_candidates
from reweigh.data.columns import Columns, Contexts, Frame, as_columns, default_names
from reweigh.data.kernel import HasKernel
from reweigh.data.log import (
    BanditLog,
    InLogOrder,
    columns_of,
    header_of,
    naming_rows,
    require_log,
    sample_of,
)
from reweigh.models.observations import one_hot
from reweigh.policy.own_policies import (
    COLUMN,
    CONSTANT,
    PredictedActions,
    action_indices,
    column_name,
    column_of,
)
from reweigh.protocols import AnyPolicy, FittedClassifier, PolicyLike

Given = TypeVar("Given")
_CELLS_AT_ONCE = 2_000_000


class Choice(NamedTuple):
    probabilities: np.ndarray  # (n, K) over the log's actions; rows sum to 1 - unknown
    unknown: np.ndarray | None  # (n,) mass on labels that the log lacks, or None if none can be


class PolicyOnLog:
    """Anything that can be judged, to be asked about a log a block at a time, `by_place`."""

    def __init__(self, policy: AnyPolicy, log: BanditLog) -> None:
        self._log, self._policy = require_log(log), ready(policy, log)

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
        if isinstance(policy, PolicyLike):
            contexts = columns_of(block) if takes_names(policy) else block.contexts
            if header.one_hot_by_position:
                contexts = observed_by(policy, contexts)
            if offers and (scattered or takes_candidates(policy)):
                return ask_on_offer(policy, contexts, offers)
            return ask(policy, contexts, block.masks, block.action_labels)
        if isinstance(policy, np.ndarray):
            given = np.asarray(policy[start : start + rows])
        elif policy == "uniform":
            return Choice(uniform(rows, n_actions, block.masks), None)
        elif policy.startswith(CONSTANT):
            given = np.array([policy.removeprefix(CONSTANT)])
        else:
            given = column_of(block, policy.removeprefix(COLUMN))
        if given.ndim == 2:
            width = n_actions if given.shape[1] == n_actions else len(header.true_labels)
            given = as_distributions("the policy", given, rows, width)
            if scattered is None or width == n_actions:
                return Choice(given, None)
            return _gathered(given, scattered.columns_in(header.true_labels))
        played = action_indices(given, header.true_labels, opening=not start)
        places = scattered.columns_in(header.true_labels) if scattered else np.arange(n_actions)
        one_hot = 1.0 * ((played[:, None] == places) & (places >= 0))
        unknown = 1 - one_hot.sum(axis=1)
        return Choice(
            np.broadcast_to(one_hot, (rows, n_actions)), unknown if unknown.any() else None
        )


def ready(policy: AnyPolicy, log: BanditLog) -> PolicyLike | np.ndarray | str:
    """An object to ask, a checked name, or an array with a row or a label for each round."""
    policy = as_policy(policy)
    if isinstance(policy, PolicyLike):
        return policy
    if not isinstance(policy, str):
        return _as_rows(policy, log).view(InLogOrder)
    if policy.startswith(COLUMN):
        return COLUMN + column_name(log, policy.removeprefix(COLUMN), "of recommended actions")
    if policy != "uniform" and not policy.startswith(CONSTANT):
        raise ValueError(
            "the policies with a name are 'uniform', 'constant:LABEL' and 'column:NAME', not "
            f"{policy!r}; reweigh.load_policy opens a file"
        )
    return policy


def _as_rows(policy: object, log: BanditLog) -> np.ndarray:
    if not isinstance(policy, Sized) or hasattr(policy, "fit"):
        raise ValueError(
            f"a policy needs a `probabilities` method, which {type(policy).__name__} lacks, or "
            "must be a fitted classifier"
        )
    labels, width = header_of(log).true_labels, header_of(log).width
    given = _columns_by_label(policy, labels) if isinstance(policy, Frame) else policy
    rows = np.asarray(given)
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


def is_sb3(model: object) -> bool:
    return any(base.__module__.startswith("stable_baselines3") for base in type(model).__mro__)


def as_policy(policy: Given) -> Given | PolicyLike:
    """A stable-baselines3 model or a classifier as a policy; anything else as it is."""
    if isinstance(policy, FittedClassifier) and not isinstance(policy, PolicyLike):
        return PredictedActions(policy)
    if is_sb3(policy):
        from reweigh.integrations.sb3 import as_policy

        return as_policy(policy)
    return policy


def uniform(rows: int, n_actions: int, mask: np.ndarray | None) -> np.ndarray:
    if mask is None:
        return np.broadcast_to(1 / n_actions, (rows, n_actions))
    return mask / mask.sum(axis=1, keepdims=True)


def takes_names(policy: object) -> bool:
    return getattr(policy, "feature_names", None) is not None


def shown_to(
    policy: object, observations: np.ndarray, names: Sequence[str]
) -> np.ndarray | Columns:
    """An env's observations by name if the policy knows those names, and else by position."""
    wanted = getattr(policy, "feature_names", None)
    known = wanted is not None and set(wanted) <= set(names)
    return Columns(observations, names) if known else observations


def observed_by(policy: object, observations: Columns) -> np.ndarray | Columns:
    """As `shown_to`, for Dict observations: by position they are Gymnasium's flat vectors."""
    wanted = getattr(policy, "feature_names", None)
    if wanted is not None and tuple(wanted) != default_names(len(wanted)):
        return observations
    return one_hot(observations, observations.names, observations.categories)


def distribution_to_draw(
    agent: PolicyLike,
    contexts: np.ndarray | Columns,
    mask: np.ndarray | None,
    labels: Sequence[Label],
    first_row: int,
    candidates: Candidates | None = None,
) -> np.ndarray:
    """An agent's g_t, checked, as a new array that the agent cannot change afterwards."""
    own_mask = None if mask is None else mask.copy()
    with rows_from(first_row):
        if candidates is not None:
            stated: ArrayLike = probabilities_on_offer(agent, contexts, candidates)
        elif getattr(agent, "action_labels", None) is not None:
            stated = probabilities_by_label(agent, contexts, own_mask, labels)
        else:
            stated = call_with_mask(agent, contexts, own_mask)
        given = as_distributions(type(agent).__name__, stated, len(contexts), len(labels), mask)
    totals = given.sum(axis=1, keepdims=True)
    # float32 rows miss 1 a little, and the log must hold what is really drawn from.
    return np.where(np.abs(totals - 1) > 1e-12, given / totals, np.minimum(given, 1))


def ask(
    policy: PolicyLike,
    contexts: np.ndarray | Columns,
    mask: np.ndarray | None,
    labels: Sequence[Label],
) -> Choice:
    """The policy's distribution over `labels`, whatever order its own labels are in."""
    contexts = as_shown(policy, contexts)
    own = getattr(policy, "action_labels", None)
    if own is None or tuple(own) == tuple(labels):
        return Choice(_call(policy, contexts, mask, len(labels)), None)
    column = {label_text(label): index for index, label in enumerate(labels)}
    columns = np.array([column.get(label_text(label), -1) for label in own])
    shared = columns >= 0
    if not shared.any():
        raise ValueError(
            f"the policy's actions {list(own[:10])} and the actions {list(labels[:10])} "
            "have no label in common"
        )
    if mask is not None:
        mask = np.where(shared, mask[:, columns], True)
    given = _call(policy, contexts, mask, len(own))
    matched = np.zeros((len(given), len(labels)))
    matched[:, columns[shared]] = given[:, shared]
    return Choice(matched, None if shared.all() else given[:, ~shared].sum(axis=1))


def probabilities_by_label(
    policy: PolicyLike,
    contexts: np.ndarray | Columns,
    mask: np.ndarray | None,
    labels: Sequence[Label],
) -> np.ndarray:
    """As `ask`, where the policy must stay within `labels` and the mask."""
    given, unknown = ask(policy, contexts, mask, labels)
    if unknown is not None:
        refuse_rows(
            unknown > 0, lambda _: f"the policy plays an action outside {list(labels[:10])}"
        )
    if mask is not None:
        as_distributions("the policy", given, len(given), len(labels), mask)
    return given


def ask_on_offer(
    policy: PolicyLike, contexts: np.ndarray | Columns, candidates: Candidates
) -> Choice:
    """The policy's distribution over the places. One that takes no candidates goes by label."""
    rows, places = candidates.shape
    if takes_candidates(policy):
        options: dict[str, object] = {"candidates": candidates}
        if not candidates.mask.all() and "mask" in arguments_of(policy.probabilities):
            options["mask"] = candidates.mask
        given = policy.probabilities(as_shown(policy, contexts), **options)
        name = type(policy).__name__
        return Choice(as_distributions(name, given, rows, places, candidates.mask), None)
    labels = getattr(policy, "action_labels", None) or candidates.catalogue.labels
    columns, step = candidates.columns_in(labels), _CELLS_AT_ONCE // len(labels) + 1
    gathered = np.empty((rows, places))
    for start in range(0, rows, step):
        own = columns[start : start + step]
        mask = np.zeros((len(own), len(labels)), dtype=bool)
        mask[np.nonzero(own >= 0)[0], own[own >= 0]] = True
        mask[~mask.any(axis=1)] = True  # whatever it then plays is not on offer
        asked = as_shown(policy, contexts[start : start + step]), None if mask.all() else mask
        with rows_from(start):
            given = _call(policy, *asked, len(labels))
        gathered[start : start + step] = _gathered(given, own).probabilities
    return _with_unknown(gathered)


def probabilities_on_offer(
    policy: PolicyLike, contexts: np.ndarray | Columns, candidates: Candidates
) -> np.ndarray:
    """As `ask_on_offer`, where the policy must stay within the offer."""
    given, unknown = ask_on_offer(policy, contexts, candidates)
    if unknown is not None:
        refuse_rows(
            unknown > 0,
            lambda row: (
                f"the policy knows actions by their labels alone, and can play none of "
                f"{listed(candidates.take([row]).to_dict()['action'].tolist())}"
            ),
        )
    return given


def _gathered(by_label: np.ndarray, columns: np.ndarray) -> Choice:
    return _with_unknown(np.take_along_axis(by_label, columns, axis=1) * (columns >= 0))


def _with_unknown(given: np.ndarray) -> Choice:
    unknown = 1 - given.sum(axis=1)
    unknown[unknown <= SUM_TOLERANCE] = 0
    return Choice(given, unknown if unknown.any() else None)


def as_shown(policy: PolicyLike, contexts: np.ndarray | Columns) -> np.ndarray | Columns:
    """Numeric columns as an array, unless the policy goes by their names."""
    by_name = takes_names(policy) or (isinstance(policy, HasKernel) and takes_candidates(policy))
    if isinstance(contexts, Columns) and not contexts.categories and not by_name:
        return contexts.matrix.view(_NamedArray).with_names(contexts.names)
    return contexts


class _NamedArray(np.ndarray):
    """Numeric columns as a true array for users' policies. It still answers `contexts["age"]`."""

    names: tuple[str, ...] = ()

    def with_names(self, names: tuple[str, ...]) -> "_NamedArray":
        self.names = names
        return self

    def __getitem__(self, key: Any) -> Any:
        plain = self.view(np.ndarray)
        return Columns(plain, self.names)[key] if isinstance(key, str) else plain[key]


def _call(
    policy: PolicyLike,
    contexts: np.ndarray | Columns,
    mask: np.ndarray | None,
    n_actions: int,
) -> np.ndarray:
    given = call_with_mask(policy, contexts, mask)
    return as_distributions("the policy", given, len(contexts), n_actions)


def call_with_mask(chooser: PolicyLike, contexts: Contexts, mask: ArrayLike | None) -> ArrayLike:
    """`probabilities` of an agent or a policy, which is given a mask only if there is one."""
    if isinstance(chooser, type):
        raise ValueError(f"{chooser.__name__} is a class, and an instance of it is needed")
    if mask is None:
        return chooser.probabilities(contexts)
    try:
        return chooser.probabilities(contexts, mask)  # type: ignore[call-arg]
    except TypeError as error:
        if len(inspect.signature(chooser.probabilities).parameters) > 1:
            raise
        raise ValueError(
            f"some actions are masked, so {type(chooser).__name__}.probabilities must take a "
            "second argument, mask"
        ) from error
