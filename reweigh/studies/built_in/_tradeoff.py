"""What does exploring cost while collecting, and what does it buy afterwards?"""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reweigh.evaluation import NestedLearner, Scores, SoftmaxLearner, TreeLearner
from reweigh.report.rendering import BLUE, GREY
from reweigh.studies import _plots as plots
from reweigh.studies._results import Record, Results, paired_verdict
from reweigh.studies._study import Conclusion, Study
from reweigh.studies.grid._reading import grid_study

_BETAS = (0.1, 0.2, 1 / 3, 0.5, 0.75, 1.0)
_HORIZONS = (1, 10, 100)  # rounds that the policy is served for, as multiples of the log's length
_GREEDY = "ε-greedy β="


def tradeoff_study(large: bool) -> Study:
    greedy = [{"label": f"{_GREEDY}{b:.2g}", "name": "epsilon-greedy", "beta": b} for b in _BETAS]
    # The default learner costs many times as much. This one has its weight clip, about T^(1/4).
    quick = {
        "label": "a linear policy or a tree of depth 2, on clipped doubly robust scores",
        "name": NestedLearner([SoftmaxLearner(), TreeLearner(2, threads=1)]),
        "scores": Scores("dr", clip=7.0),
    }
    grid = {
        "name": "tradeoff",
        "envs": [{"label": "linear", "name": "linear", "n_features": 5}, "quadratic"],
        "agents": [*greedy, "uniform", "thompson", "squarecb", "linucb"],
        "learners": "auto" if large else quick,
        "rounds": 20_000 if large else 2000,
        "seeds": 50 if large else 40,
    }
    about = (
        "Each agent collects a log, from which a policy is learned "
        f"({'by the default learner' if large else quick['label']}). Both regrets "
        "are per round, against the best policy. The agents' linear models are right in Linear-v0 "
        "and wrong in Quadratic-v0. The total for a horizon of H is the regret while collecting "
        "plus H times the policy's: the policy is served for H times as long as the log."
    )
    return grid_study(grid, about=about, conclude=conclude)


def conclude(table: Results) -> Conclusion:
    points = table.means(["env", "agent"], collecting="logged_regret", afterwards="regret")
    choices = [choice for env in table.levels("env") for choice in _choices(table, env)]
    findings = [
        f"{choice['env'].capitalize()}, served {choice['horizon']} × as long as the log: the least "
        f"total regret is by {choice['best']}; among ε-greedy, by β = {choice['best_beta']:.2g}"
        + (f" (not separated from β = {choice['close_betas']})." if choice["close_betas"] else ".")
        for choice in choices
    ]
    if losses := [
        f"{p['agent']} in {p['env']}" for p in points if p["afterwards"] > p["collecting"]
    ]:
        findings.append(f"The learned policy is worse than its logger for {', '.join(losses)}.")
    betas = [choice["best_beta"] for choice in choices]
    wins = sum(choice["best"].startswith(_GREEDY) for choice in choices)
    headline = (
        f"The best β runs from {min(betas):.2g} to {max(betas):.2g}, by env and horizon. "
        f"ε-greedy has the least total regret in {wins} of {len(choices)} cases."
    )
    caption = "Down and to the left is better. Bars are 95% intervals for the mean over seeds."
    figures = {"tradeoff": (_plot(table.levels("env"), points), caption)}
    return Conclusion(headline, findings, {"choices": choices, "regrets": points}, figures)


def _choices(table: Results, env: str) -> Iterator[Record]:
    agents = {key["agent"]: rows for key, rows in table.where(env=env).groups("agent")}
    betas = {k: rows["agent.beta"][0] for k, rows in agents.items() if k.startswith(_GREEDY)}
    for horizon in _HORIZONS:
        totals = {k: rows["logged_regret"] + horizon * rows["regret"] for k, rows in agents.items()}
        means = {name: total.mean() for name, total in totals.items()}
        best = min(betas, key=means.__getitem__)
        close = [
            f"{beta:.2g}"
            for name, beta in betas.items()
            if name != best and paired_verdict(totals[best], totals[name]) != "better"
        ]
        yield {
            "env": env,
            "horizon": horizon,
            "best": min(means, key=means.__getitem__),
            "total": min(means.values()),
            "best_beta": betas[best],
            "best_beta_total": means[best],
            "close_betas": ", ".join(close),
        }


def _plot(envs: list[str], points: list[Record]) -> Figure:
    figure, panels = plots.new_panels(envs)
    for axes, env in zip(panels, envs, strict=True):
        greedy = [p for p in points if p["env"] == env and p["agent"].startswith(_GREEDY)]
        others = [p for p in points if p["env"] == env and p not in greedy]
        _draw(axes, greedy, color=BLUE, marker="o", label="ε-greedy, by β")
        for point in greedy:
            place, text = (point["collecting"], point["afterwards"]), point["agent"][len(_GREEDY) :]
            axes.annotate(text, place, (4, 4), textcoords="offset points", fontsize=8, color=GREY)
        for index, point in enumerate(others, 1):
            _draw(axes, [point], linestyle="", label=point["agent"], **plots.line_style(index))
        axes.set_xlabel("Regret a round while collecting")
        axes.set_ylim(bottom=0)
    panels[0].set_ylabel("Regret of the learned policy")
    plots.shared_legend(figure, panels[0])
    return figure


def _draw(axes: Axes, points: list[Record], **style: Any) -> None:
    x, y = ([point[name] for point in points] for name in ("collecting", "afterwards"))
    across, up = (
        [point[f"{name}_upper"] - point[name] for point in points]
        for name in ("collecting", "afterwards")
    )
    axes.errorbar(x, y, up, across, elinewidth=0.8, markersize=4.5, **style)
