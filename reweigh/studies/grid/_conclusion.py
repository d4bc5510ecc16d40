"""What the results of a user's grid say."""

from collections import Counter

import numpy as np

from reweigh.studies._bands import BANDS, plot_curves
from reweigh.studies.grid._estimators import CASE, ESTIMATES, accuracy
from reweigh.studies.grid._headline import Lead, headline, lead_of
from reweigh.studies.grid._plots import plot_accuracy, plot_play
from reweigh.studies.grid._ranking import agents_losses, ranking, standing
from reweigh.studies.runner._results import Record, Results, Row
from reweigh.studies.runner._statistics import mean_band, share_band
from reweigh.studies.runner._study import CURVES, Conclusion


def conclude(table: Results) -> Conclusion:
    parts = [_of_agents(table)]
    if "learner" in table.columns:
        parts.insert(0, _of_learners(table))
    if ESTIMATES in table.beside:
        parts.insert(0, _of_estimators(table.beside[ESTIMATES]))
    findings = [finding for part in parts for finding in part.findings]
    # Where nothing is compared, the first finding is the news.
    news = " ".join(part.headline for part in parts[::-1] if part.headline) or findings[0]
    return Conclusion(
        f"{news} Each run had {table['rounds'].max():,} rounds.",
        findings,
        {name: rows for part in parts for name, rows in part.tables.items()},
        {name: figure for part in parts for name, figure in part.figures.items()},
    )


def _of_agents(table: Results) -> Conclusion:
    alone = "learner" not in table.columns
    runs = table if alone else table.where(learner=table["learner"][0])
    ranks = {
        (key["env"], key["rounds"]): [key | row for row in ranking(rows)]
        for key, rows in runs.groups("env", "rounds")
    }
    longest = [rows for (_, rounds), rows in ranks.items() if rounds == table["rounds"].max()]
    agents, curves = table.levels("agent"), table.beside[CURVES]
    findings = [standing(rows) for rows in longest if alone or len(agents) > 1]
    if len(longest) > 1 and len(agents) > 1:
        totals: Counter[str] = Counter()
        for row in (row for rows in longest for row in rows):
            totals[row["agent"]] += row["rank"]
        order = [
            f"{a} {totals[a] / len(longest):.3g}" for a in sorted(agents, key=totals.__getitem__)
        ]
        findings.append(f"Mean rank over the envs: {', '.join(order)}.")
    earned = plot_curves(
        runs, "logged_value", "Reward while collecting", panel="env", lines=["agent"], log=False
    )
    figures = {
        "regret": (plot_play(curves), f"The agents' regret so far, or else their reward. {BANDS}"),
        "logged-value": (earned, f"The agent's mean reward over the first T rounds. {BANDS}"),
    }
    tables = {"agents": [row for rows in ranks.values() for row in rows]}
    leads = {
        key["env"]: (lead_of(losses), measure)
        for key, rows in runs.where(rounds=table["rounds"].max()).groups("env")
        for losses, measure in [agents_losses(rows)]
        if len(losses) > 1
    }
    return Conclusion(headline(leads, "envs"), findings, tables, figures)


def _of_learners(table: Results) -> Conclusion:
    longest = table.where(rounds=table["rounds"].max())
    findings, leads = [], {}
    for key, rows in longest.groups("env"):
        values = {
            f"{pair['learner']} on the log of {pair['agent']}": each["value"]
            for pair, each in rows.groups("agent", "learner")
        }
        lead = lead_of({name: -each for name, each in values.items()}) if len(values) > 1 else None
        if lead:
            leads[key["env"]] = lead, "the policy's value"
        findings.append(f"{key['env']}: {_best_learner(values, lead, rows)}")
    # Only what differs between the curves names them.
    lines = [name for name in ("agent", "learner") if len(table.levels(name)) > 1] or ["learner"]
    figure = plot_curves(table, "value", "Policy's value", panel="env", lines=lines, log=False)
    caption = f"The value of the policy learned from the first T rounds. {BANDS}"
    tables = {"means": _means(table, "value", "logged_value")}
    if "verdict" in table.columns:
        tables["verdicts"] = [
            key | {"verdict": verdict} | share_band(rows["verdict"] == verdict).columns("share")
            for key, rows in table.groups("env", "agent", "learner", "rounds")
            for verdict in filter(None, rows.levels("verdict"))
        ]
    return Conclusion(headline(leads, "envs"), findings, tables, {"value": (figure, caption)})


def _of_estimators(table: Results) -> Conclusion:
    groups = table.groups(*CASE, "rounds", "estimator")
    scored = [key | accuracy(rows) for key, rows in groups]
    cases: dict[tuple[str, ...], list[Record]] = {}
    for row in scored:
        if row["rounds"] == table["rounds"].max():
            cases.setdefault(tuple(row[name] for name in CASE), []).append(row)
    findings = [
        f"{env}, the policy {policy} on the log of {agent}: {_best_estimator(rows)}"
        for (env, agent, policy), rows in cases.items()
    ]
    caption = "Each estimator's {}, by the length of the log. Bars are 95% intervals."
    figures = {
        name: (plot_accuracy(Results.of(scored), name, CASE), caption.format(words))
        for name, words in (("rmse", "root mean squared error"), ("coverage", "coverage"))
    }
    leads = {}
    for key, rows in table.where(rounds=table["rounds"].max()).groups(*CASE):
        errors = {
            named["estimator"]: (each["estimate"] - each["true_value"]) ** 2
            for named, each in rows.groups("estimator")
            if np.isfinite(each["estimate"]).all()
        }
        if len(errors) > 1:
            case = "{env}, for the policy {policy} on the log of {agent}".format(**key)
            leads[case] = lead_of(errors), "mean squared error"
    return Conclusion(headline(leads, "cases"), findings, {"estimators": scored}, figures)


def _best_estimator(rows: list[Record]) -> str:
    best = min(rows, key=lambda row: np.nan_to_num(row["rmse"], nan=np.inf))
    short = [
        f"{row['estimator']} ({row['coverage']:.0%})"
        for row in rows
        if row["coverage_upper"] < row["level"]
    ]
    coverage = (
        f"Coverage is clearly below its level for {', '.join(short)}."
        if short
        else "No coverage is clearly below its level."
    )
    return f"the least RMSE is that of {best['estimator']}, {best['rmse']:.3g}. {coverage}"


def _means(table: Results, *values: str) -> list[Row]:
    """A row for each env, agent, learner and length, with the means of `values` over seeds."""
    return [
        key | {k: x for name in values for k, x in mean_band(rows[name]).columns(name).items()}
        for key, rows in table.groups("env", "agent", "learner", "rounds")
    ]


def _best_learner(values: dict[str, np.ndarray], lead: Lead | None, rows: Results) -> str:
    best = lead.winner if lead else next(iter(values))
    optimum = rows.columns.get("optimal_value", np.array([np.nan])).mean()
    ceiling = "" if np.isnan(optimum) else f", where the optimum is {optimum:.4g}"
    worth = f"{mean_band(values[best]).text('.4g')}{ceiling}"
    if lead is None:
        return f"{best} has the value {worth}."
    more = f", nor from {len(lead.close) - 1} more" if len(lead.close) > 1 else ""
    verdict = (
        f"These seeds do not separate it from {lead.close[0]}{more}."
        if lead.close
        else "It is ahead of each of the others in paired 95% intervals that hold at once."
    )
    return f"the highest value is that of {best}, {worth}. {verdict}"
