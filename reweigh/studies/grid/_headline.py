"""A grid's headline: who won, and by how much."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from reweigh.studies.runner._statistics import Band, mean_band

_MOST_WINNERS = 3


class Lead(NamedTuple):
    winner: str
    runner_up: str
    margin: Band
    close: list[str]  # the others that these seeds do not separate from the winner


def lead_of(losses: Mapping[str, np.ndarray]) -> Lead:
    """Among two or more, from the loss of each under each seed."""
    winner, *others = sorted(losses, key=lambda name: losses[name].mean())
    # The winner is picked by these same seeds, so the intervals must hold for every pair at once.
    pairs = math.comb(len(losses), 2)
    margins = {name: mean_band(losses[name] - losses[winner], pairs) for name in others}
    close = [name for name in others if not margins[name].lower > 0]
    return Lead(winner, others[0], margins[others[0]], close)


def headline(leads: Mapping[str, tuple[Lead, str]], cases: str) -> str:
    """From each case's lead and what that is measured in. `cases` is their name in the plural."""
    wins = Counter(lead.winner for lead, _ in leads.values())
    sentences = []
    for winner, count in wins.most_common(_MOST_WINNERS):
        won = {case: each for case, each in leads.items() if each[0].winner == winner}
        clear = [case for case, (lead, _) in won.items() if not lead.close]
        if len(leads) > 1:
            share = f"{count} of {len(leads)} {cases}"
            sentences.append(f"{winner} is first in {share}, and clearly in {len(clear)}.")
        case = (clear or [*won])[0]
        sentences.append(f"In {case}, {_in_words(*won[case])}.")
    return " ".join(sentences)


def _in_words(lead: Lead, measure: str) -> str:
    margin = lead.margin.text(",.0f" if lead.margin.mean >= 100 else ".3g")
    if not lead.close:
        return f"{lead.winner} beats {lead.runner_up} by {margin} in {measure}"
    return (
        f"there is no clear winner: {lead.winner} leads {lead.runner_up} by {margin} in {measure}, "
        f"but these seeds do not separate it from {lead.close[0]}"
    )
