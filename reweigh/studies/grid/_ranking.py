"""Agents in order of regret. They meet the same seeds, so their differences are paired."""

import math

import numpy as np

from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._statistics import Band, mean_band

_MOST_NAMED = 5


def agents_losses(runs: Results) -> tuple[dict[str, np.ndarray], str]:
    """By seed, and what they measure. Where the env states no regret, the reward decides."""
    known = not np.isnan(runs["logged_regret"]).any()
    losses = {
        key["agent"]: rows["rounds"] * (rows["logged_regret"] if known else -rows["logged_value"])
        for key, rows in runs.groups("agent")
    }
    return losses, "cumulative regret" if known else "total reward"


def ranking(runs: Results) -> list[Record]:
    """For one env and length."""
    totals = {
        key["agent"]: {
            "reward": rows["rounds"] * rows["logged_value"],
            "regret": rows["rounds"] * rows["logged_regret"],
        }
        for key, rows in runs.groups("agent")
    }
    losses, _ = agents_losses(runs)
    means = {name: loss.mean() for name, loss in losses.items()}
    order = sorted(means, key=means.__getitem__)
    # The leader is picked by these same seeds, so the intervals must hold for every pair at once.
    pairs = max(math.comb(len(order), 2), 1)
    ranked = []
    for name in order:
        behind = mean_band(losses[name] - losses[order[0]], pairs)
        verdict = "leader" if name == order[0] else "behind" if behind.lower > 0 else "undecided"
        ranked.append(
            {
                "agent": name,
                "rank": 1 + sum(int(mean < means[name]) for mean in means.values()),
                **mean_band(totals[name]["regret"]).columns("cumulative_regret"),
                "cumulative_reward": totals[name]["reward"].mean(),
                **behind.columns("behind"),
                "verdict": verdict,
            }
        )
    return ranked


def standing(ranked: list[Record]) -> str:
    """One env's ranking, in words."""
    leader, *others = ranked
    if math.isnan(leader["cumulative_regret"]):
        best, total = "highest", f"total reward of {leader['cumulative_reward']:.4g}"
    else:
        best, total = "least", f"cumulative regret of {_band(leader, 'cumulative_regret')}"
    opening = f"{leader['env']}: {leader['agent']} has a {total}"
    if not others:
        return f"{opening}."
    named = [
        f"{row['agent']} by {_band(row, 'behind')}" + " (undecided)" * (row["verdict"] != "behind")
        for row in others[:_MOST_NAMED]
    ]
    more = f"; and {len(others) - len(named)} more" * (len(others) > len(named))
    return (
        f"{opening}, the {best}. Behind it, in paired 95% intervals that "
        f"hold at once: {'; '.join(named)}{more}."
    )


def _band(row: Record, name: str) -> str:
    band = Band(row[name], row[f"{name}_lower"], row[f"{name}_upper"])
    return band.text(",.0f" if abs(band.mean) >= 100 else ".3g")
