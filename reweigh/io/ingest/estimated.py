"""Propensities that nobody recorded: fitted here on request, or declared to have been elsewhere."""

from dataclasses import replace

import numpy as np

from reweigh._support.labels import listed
from reweigh._support.validation import require_cells
from reweigh.data.log import BanditLog, header_of, held_log, rounds_of
from reweigh.data.units import find_recurrence, with_unit
from reweigh.io.ingest.clues import with_clues_settled
from reweigh.policy.support import least_chances

_FEWEST_ROUNDS = 20
_ASSUMED = "The propensities are estimates. Every result assumes no hidden cause:"


def with_estimated_propensities(log: BanditLog, fit: bool) -> BanditLog:
    """Unless it is to `fit` them, the log's own are such estimates. Its clues are settled too."""
    _require_estimable(log)
    if fit:  # a customer who keeps one action is told by how far that is from the overall shares
        shares = (np.bincount(log.actions) / len(log))[log.actions]
        rounds = rounds_of(log)._replace(propensities=shares, probabilities=None)
        log = held_log(header_of(log), rounds, log.first_round)
    log = with_clues_settled(log)
    header, rounds = header_of(log), rounds_of(log)
    chances = _fitted(log) if fit else _declared(log)
    rounds = rounds._replace(
        probabilities=chances, propensities=chances[np.arange(len(log)), rounds.actions]
    )
    causes = listed([*log.feature_names, *filter(None, [header.roles.time])], 20)
    note = (
        f"{_ASSUMED} nothing but {causes} bore on both the action and the reward, and all of that "
        "was known before the action."
    )
    header = replace(
        header,
        least_chances=least_chances(log),
        notes=(*(each for each in header.notes if not each.startswith(_ASSUMED)), note),
    )
    return held_log(header, rounds, log.first_round)


def _require_estimable(log: BanditLog) -> None:
    header = header_of(log)
    if header.unvouched or not (log.feature_names or header.roles.time):
        others = f" Its columns are {listed(header.unvouched, 20)}." * bool(header.unvouched)
        raise ValueError(
            "with estimated propensities the answer rests on the features, so name them in "
            "--features: all that the action may have depended on, and nothing that was recorded "
            f"after it.{others}"
        )
    if header.catalogue is not None:
        raise ValueError(
            "propensities cannot be estimated for candidates. Mark what each round had on offer "
            "with allowed_<action> columns"
        )
    if len(log) < _FEWEST_ROUNDS or log.n_actions < 2:
        raise ValueError(
            f"estimated propensities need {_FEWEST_ROUNDS} rounds and two actions, but the log "
            f"has {len(log):,} and {log.n_actions}"
        )
    advice = "Read fewer rows, or pool the rare actions."
    require_cells(len(log), log.n_actions, "the estimated propensities", advice)


def _fitted(log: BanditLog) -> np.ndarray:
    from reweigh.models.nuisance import fitted_logger  # it loads numba

    found = find_recurrence(log, among=header_of(log).roles.keep)
    return fitted_logger(with_unit(log, found) if found else log)


def _declared(log: BanditLog) -> np.ndarray:
    if log.probabilities is not None:
        return log.probabilities
    if log.n_actions > 2:
        raise ValueError(
            "with more than two actions, the played action's propensity cannot show where the "
            "others had no chance. Add a prob_<action> column for each, or use --propensity "
            "estimate"
        )
    own = log.propensities[:, None]
    return np.where(log.actions[:, None] == np.arange(2), own, 1 - own)
