"""Where an action had a real chance, in a log whose propensities were estimated.

An estimated chance is never quite 0, so each action has a least one that counts.
"""

import math

import numpy as np

from reweigh._support.labels import label_text
from reweigh.data.log import BanditLog, header_of

_FEWEST_PLAYS = 5
_OF_USUAL = 0.1  # of an action's overall share, so that a rare action can have support
_UNKNOWN = 0.01  # for an action that only another part of a joined log had


def least_chances(log: BanditLog) -> dict[str, float]:
    """By the actions' texts. With more rounds, one of a smaller chance can be borne."""
    borne = 5 / math.sqrt(len(log)) / math.log(len(log) + 1)
    plays = np.bincount(log.actions, minlength=log.n_actions)
    offers = len(log) if log.masks is None else np.maximum(log.masks.sum(axis=0), 1)
    least = np.where(plays < _FEWEST_PLAYS, 1.0, np.minimum(borne, _OF_USUAL * plays / offers))
    return dict(zip(map(label_text, log.action_labels), least.tolist(), strict=True))


def supported(block: BanditLog) -> np.ndarray:
    """An (n, K) matrix of whether the log can speak for each action in each round."""
    if block.probabilities is None:
        raise ValueError(
            "a log with estimated propensities cannot be joined with one that has only the played "
            "action's. Read the original tables together, with --propensity estimate"
        )
    least = header_of(block).least_chances
    return block.probabilities >= [least.get(label_text(a), _UNKNOWN) for a in block.action_labels]
