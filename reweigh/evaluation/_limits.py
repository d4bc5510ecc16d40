"""The numbers and sizes that can be worked with. `check` names what these would refuse."""

from collections.abc import Collection

import numpy as np

from reweigh._support.validation import LARGEST, MAX_CELLS, refuse_rows, require_cells
from reweigh.data.kinds import MAX_LEVELS, date_warnings
from reweigh.data.log import BanditLog, header_of, naming_rows, require_loadable, rounds_of
from reweigh.data.places import by_place
from reweigh.data.views import without_features

_LEAST_PROPENSITY = 1e-100  # so that the powers of its weight stay finite
_MAX_SLOTS = 100
_LEARNED_ROUNDS, _LEARNED_CELLS = (300_000, 500_000), 24_000_000


def require_workable(block: BanditLog, stated: tuple[float, float] | None = None) -> None:
    """`stated` is the user's range of the rewards."""
    workable = "the range that can be worked with,", -LARGEST, LARGEST
    with naming_rows(block):
        _require_within(
            "the reward", block.rewards, *(("reward_range", *stated) if stated else workable)
        )
        for name in header_of(block).roles.metrics:
            _require_within(f"the metric {name!r} of", block.extras[name], *workable)
        refuse_rows(
            block.propensities < _LEAST_PROPENSITY,
            lambda row: (
                f"an action of propensity {block.propensities[row]:g} cannot have been drawn"
            ),
        )


def _require_within(what: str, values: np.ndarray, limit: str, least: float, most: float) -> None:
    refuse_rows(
        (values < least) | (values > most),
        lambda row: f"{what} {values[row]:g} is outside {limit} ({least:g}, {most:g})",
    )


def most_rounds_learned(log: BanditLog) -> int:
    """By default. A policy is learned from a sample of any more."""
    width = len(log.feature_names) + header_of(log).width
    return int(np.clip(_LEARNED_CELLS // width, *_LEARNED_ROUNDS))


def require_scorable(log: BanditLog) -> None:
    require_cells(len(log), log.n_actions, "the scores", "Learn from fewer, with --max-rounds.")


def on_unread_dates(log: BanditLog, left_out: Collection[str]) -> list[str]:
    header = header_of(without_features(log[:0], left_out))
    own = header.catalogue.features.categories if header.catalogue else {}
    return [*date_warnings({**header.categories, **own}, header.kinds)]


def require_learnable(log: BanditLog, left_out: Collection[str]) -> None:
    """`left_out` are the features that the policy will not read."""
    log, position = by_place(log), header_of(log).position
    require_scorable(log)
    require_loadable(log, "Learn from a slice.")
    if (
        position
        and position not in left_out
        and (count := len(log.categories[position])) > _MAX_SLOTS
    ):
        raise ValueError(
            f"the position {position!r} has {count:,} values, and a page may have {_MAX_SLOTS} "
            "slots. Name the column that says where on the page an action was shown"
        )
    described = header_of(without_features(log[:0], left_out)).described_actions
    own = len(described.features.names) if described else 0  # of the played action
    most = len(log.feature_names) * 2 + sum(map(len, log.categories.values()))
    if len(log) * (most + own) > MAX_CELLS:
        width = _encoded_width(without_features(log, left_out)) + own
        require_cells(len(log), width, "the encoded contexts", "Use fewer features or rounds.")


def _encoded_width(log: BanditLog) -> int:
    """About the columns that `Featurizer.fit` would make, from a block at a time."""
    missing = np.zeros(len(log.feature_names), dtype=bool)
    levels = {log.feature_names.index(name): set[float]() for name in log.categories}
    for block in log.blocks():
        contexts = rounds_of(block).contexts
        missing |= np.isnan(contexts).any(axis=0)
        for column, seen in levels.items():
            codes = np.unique(contexts[:, column])
            seen.update(codes[~np.isnan(codes)][:MAX_LEVELS].tolist())
    one_hot = sum(min(len(seen), MAX_LEVELS) for seen in levels.values())
    return len(missing) - len(levels) + one_hot + int(missing.sum())
