"""What the results of a user's grid say."""

from collections.abc import Iterator

import numpy as np

from reweigh.studies.plots._bands import BANDS, plot_curves
from reweigh.studies.runner._results import Results, Row
from reweigh.studies.runner._statistics import mean_band, paired_verdict
from reweigh.studies.runner._study import Conclusion


def conclude(table: Results) -> Conclusion:
    longest = table.where(rounds=table["rounds"].max())
    leads = [_lead(key["env"], rows) for key, rows in longest.groups("env")]
    findings = [sentence for lead in leads for sentence in lead]
    # Only what differs between the curves names them.
    lines = [name for name in ("agent", "learner") if len(table.levels(name)) > 1] or ["learner"]
    first_learner = table.where(learner=table["learner"][0])
    figures = {
        "value": (
            plot_curves(table, "value", "Policy's value", panel="env", lines=lines, log=False),
            f"The value of the policy learned from the first T rounds. {BANDS}",
        ),
        "logged-value": (
            plot_curves(
                first_learner,
                "logged_value",
                "Reward while collecting",
                panel="env",
                lines=["agent"],
                log=False,
            ),
            f"The agent's mean reward over the first T rounds. {BANDS}",
        ),
    }
    envs, agents, learners = (len(table.levels(name)) for name in ("env", "agent", "learner"))
    headline = (
        f"{envs} env(s), {agents} agent(s) and {learners} learner(s), "
        f"after {table['rounds'].max():,} rounds."
    )
    return Conclusion(
        headline, findings, {"means": _means(table, "value", "logged_value")}, figures
    )


def _means(table: Results, *values: str) -> list[Row]:
    """A row for each env, agent, learner and length, with the means of `values` over seeds."""
    return [
        key | {k: x for name in values for k, x in mean_band(rows[name]).columns(name).items()}
        for key, rows in table.groups("env", "agent", "learner", "rounds")
    ]


def _lead(env: str, rows: Results) -> Iterator[str]:
    values = {
        f"{key['learner']} on the log of {key['agent']}": each["value"]
        for key, each in rows.groups("agent", "learner")
    }
    best, *others = sorted(values, key=lambda name: -np.mean(values[name]))
    optimum = rows.columns.get("optimal_value", np.array([np.nan]))[0]
    ceiling = "" if np.isnan(optimum) else f", where the optimum is {optimum:.4g}"
    worth = f"{mean_band(values[best]).text('.4g')}{ceiling}"
    if not others:
        yield f"{env}: {best} has the value {worth}."
        return
    close = [name for name in others if paired_verdict(-values[best], -values[name]) != "better"]
    more = f", nor from {len(close) - 1} more" if len(close) > 1 else ""
    lead = (
        f"These seeds do not separate it from {close[0]}{more}."
        if close
        else "It is ahead of each of the others in a paired 95% interval."
    )
    yield f"{env}: the highest value is that of {best}, {worth}. {lead}"
