"""The numbers that an interval can be worked out from."""

import numpy as np

from reweigh._support.validation import refuse_rows
from reweigh.data.log import BanditLog, header_of, naming_rows

_LARGEST_REWARD, _LEAST_PROPENSITY = 1e50, 1e-100  # so that their powers stay finite


def require_workable(block: BanditLog, stated: tuple[float, float] | None = None) -> None:
    """`stated` is the user's range of the rewards."""
    workable = "the range that can be worked with,", -_LARGEST_REWARD, _LARGEST_REWARD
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
