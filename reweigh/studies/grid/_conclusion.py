"""What the results of a user's grid say: which agent, learner or estimator won, and by how much."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from reweigh.studies._plots import BANDS, plot_accuracy, plot_curves, plot_play
from reweigh.studies._results import Band, Record, Results, mean_band, resampled, share_band
from reweigh.studies._study import CURVES, Conclusion
from reweigh.studies.grid._measure import ESTIMATES

_CASE = ("env", "agent", "policy")  # in which estimators are compared
_MOST_WINNERS, _MOST_NAMED = 3, 5
_ROUNDING = 1e-9


class Standings:
    """Rivals in order of their mean loss. They meet the same seeds, so differences are paired."""

    def __init__(self, losses: Mapping[str, np.ndarray], measure: str) -> None:
        self.measure, self.means = measure, {name: each.mean() for name, each in losses.items()}
        self.winner, *self.others = order = sorted(losses, key=self.means.__getitem__)
        # The winner is picked by these same seeds, so the intervals hold for all pairs at once.
        pairs = max(math.comb(len(order), 2), 1)
        self.behind = {name: mean_band(losses[name] - losses[self.winner], pairs) for name in order}
        self.close = [name for name in self.others if not self.behind[name].lower > 0]

    def __str__(self) -> str:
        second = self.others[0]
        margin = f"{second} by {_text(self.behind[second])} in {self.measure}"
        if not self.close:
            return f"{self.winner} beats {margin}"
        return (
            f"there is no clear winner: {self.winner} leads {margin}, "
            f"but these seeds do not separate it from {self.close[0]}"
        )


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


def _headline(by_case: Mapping[str, Standings], cases: str) -> str:
    """`cases` is what they are called in the plural."""
    contests = {case: each for case, each in by_case.items() if each.others}
    sentences = []
    for winner, count in Counter(x.winner for x in contests.values()).most_common(_MOST_WINNERS):
        won = [case for case, each in contests.items() if each.winner == winner]
        clear = [case for case in won if not contests[case].close]
        if len(contests) > 1:
            share = f"{count} of {len(contests)} {cases}"
            sentences.append(f"{winner} is first in {share}, and clearly in {len(clear)}.")
        case = (clear or won)[0]
        sentences.append(f"In {case}, {contests[case]}.")
    return " ".join(sentences)


def _of_agents(table: Results) -> Conclusion:
    alone = "learner" not in table.columns
    runs = table if alone else table.where(learner=table["learner"][0])
    ranked, final, findings, ranks = [], {}, [], Counter[str]()
    for key, rows in runs.groups("env", "rounds"):
        standings, agents = _ranking(rows)
        ranked += [key | row for row in agents]
        if key["rounds"] == table["rounds"].max():
            final[key["env"]] = standings
            ranks.update({row["agent"]: row["rank"] for row in agents})
            if alone or standings.others:
                findings.append(f"{key['env']}: {_best_agent(standings, agents[0])}")
    if len(final) > 1 and len(ranks) > 1:
        order = sorted(table.levels("agent"), key=ranks.__getitem__)
        means = ", ".join(f"{agent} {ranks[agent] / len(final):.3g}" for agent in order)
        findings.append(f"Mean rank over the envs: {means}.")
    played = plot_play(table.beside[CURVES])
    earned = plot_curves(
        runs, "logged_value", "Reward while collecting", panel="env", lines=["agent"], log=False
    )
    figures = {
        "regret": (played, f"The agents' regret so far, or else their reward. {BANDS}"),
        "logged-value": (earned, f"The agent's mean reward over the first T rounds. {BANDS}"),
    }
    return Conclusion(_headline(final, "envs"), findings, {"agents": ranked}, figures)


def _ranking(runs: Results) -> tuple[Standings, list[Record]]:
    """The agents in one env, at one length. Where the env states no regret, the reward decides."""
    rewards, regrets = (
        {agent: runs["rounds"][0] * means for agent, means in runs.by("agent", column).items()}
        for column in ("logged_value", "logged_regret")
    )
    if np.isnan(runs["logged_regret"]).any():
        standings = Standings({agent: -total for agent, total in rewards.items()}, "total reward")
    else:
        standings = Standings(regrets, "cumulative regret")
    verdicts = dict.fromkeys(standings.close, "undecided") | {standings.winner: "leader"}
    rows = [
        {
            "agent": agent,
            "rank": 1
            + sum(int(mean < standings.means[agent]) for mean in standings.means.values()),
            **mean_band(regrets[agent]).columns("cumulative_regret"),
            "cumulative_reward": rewards[agent].mean(),
            **behind.columns("behind"),
            "verdict": verdicts.get(agent, "behind"),
        }
        for agent, behind in standings.behind.items()
    ]
    return standings, rows


def _best_agent(standings: Standings, leader: Record) -> str:
    if standings.measure == "total reward":
        best, total = "highest", f"{leader['cumulative_reward']:.4g}"
    else:
        best, total = "least", _text(Band.of(leader, "cumulative_regret"))
    opening, others = f"{standings.winner} has a {standings.measure} of {total}", standings.others
    if not others:
        return f"{opening}."
    named = [
        f"{agent} by {_text(standings.behind[agent])}" + " (undecided)" * (agent in standings.close)
        for agent in others[:_MOST_NAMED]
    ]
    more = f"; and {len(others) - len(named)} more" * (len(others) > len(named))
    return (
        f"{opening}, the {best}. Behind it, in paired 95% intervals that "
        f"hold at once: {'; '.join(named)}{more}."
    )


def _of_learners(table: Results) -> Conclusion:
    findings, final = [], {}
    for key, rows in table.where(rounds=table["rounds"].max()).groups("env"):
        runs = {
            "{learner} on the log of {agent}".format(**pair): each
            for pair, each in rows.groups("agent", "learner")
        }
        losses = {name: -each["value"] for name, each in runs.items()}
        final[key["env"]] = standings = Standings(losses, "the policy's value")
        findings.append(f"{key['env']}: {_best_learner(standings, runs[standings.winner])}")
    # Only what differs between the curves names them.
    lines = [name for name in ("agent", "learner") if len(table.levels(name)) > 1] or ["learner"]
    figure = plot_curves(table, "value", "Policy's value", panel="env", lines=lines, log=False)
    caption = f"The value of the policy learned from the first T rounds. {BANDS}"
    place = "env", "agent", "learner", "rounds"
    tables = {"means": table.means(place, value="value", logged_value="logged_value")}
    if "verdict" in table.columns:
        tables["verdicts"] = [
            key | {"verdict": verdict} | share_band(rows["verdict"] == verdict).columns("share")
            for key, rows in table.groups(*place)
            for verdict in filter(None, rows.levels("verdict"))
        ]
    return Conclusion(_headline(final, "envs"), findings, tables, {"value": (figure, caption)})


def _best_learner(standings: Standings, runs: Results) -> str:
    """`runs` are the winner's own, since the optimum depends on a learner's costs and holdout."""
    optimum = runs.columns.get("optimal_value", np.array([np.nan])).mean()
    ceiling = "" if np.isnan(optimum) else f", where the optimum is {optimum:.4g}"
    worth, close = f"{mean_band(runs['value']).text('.4g')}{ceiling}", standings.close
    if not standings.others:
        return f"{standings.winner} has the value {worth}."
    more = f", nor from {len(close) - 1} more" if len(close) > 1 else ""
    verdict = (
        f"These seeds do not separate it from {close[0]}{more}."
        if close
        else "It is ahead of each of the others in paired 95% intervals that hold at once."
    )
    return f"the highest value is that of {standings.winner}, {worth}. {verdict}"


def _of_estimators(table: Results) -> Conclusion:
    scored, findings, final = [], [], {}
    for case, rows in table.groups(*_CASE, "rounds"):
        answers = {key["estimator"]: each for key, each in rows.groups("estimator")}
        scores = [case | {"estimator": name} | _accuracy(each) for name, each in answers.items()]
        scored += scores
        if case["rounds"] < table["rounds"].max():
            continue
        policy = "the policy {policy} on the log of {agent}".format(**case)
        findings.append(f"{case['env']}, {policy}: {_best_estimator(scores)}")
        errors = {
            name: (each["estimate"] - each["true_value"]) ** 2
            for name, each in answers.items()
            if np.isfinite(each["estimate"]).all()
        }
        if errors:
            final[f"{case['env']}, for {policy}"] = Standings(errors, "mean squared error")
    caption = "Each estimator's {}, by the length of the log. Bars are 95% intervals."
    figures = {
        name: (plot_accuracy(Results.of(scored), name, _CASE), caption.format(words))
        for name, words in (("rmse", "root mean squared error"), ("coverage", "coverage"))
    }
    return Conclusion(_headline(final, "cases"), findings, {"estimators": scored}, figures)


def _accuracy(rows: Results) -> Record:
    """Of one estimator in one case. An infinite interval covers, and is left out of the width."""
    truth, width = rows["true_value"], rows["upper"] - rows["lower"]
    error, slack = rows["estimate"] - truth, _ROUNDING * np.abs(truth)
    covered = (rows["lower"] - slack <= truth) & (truth <= rows["upper"] + slack)
    bounded = np.isfinite(width)
    return {
        "true_value": truth.mean(),
        **mean_band(error).columns("bias"),
        **resampled(np.sqrt, error**2).columns("rmse"),
        **share_band(covered).columns("coverage"),
        "level": rows["level"][0],
        "width": width[bounded].mean() if bounded.any() else np.nan,
        "unbounded": 1 - bounded.mean(),
        "warned": np.mean([isinstance(note, str) for note in rows["warning"]]),
    }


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


def _text(band: Band) -> str:
    return band.text(",.0f" if abs(band.mean) >= 100 else ".3g")
