"""The report's plots, as matplotlib figures that pyplot knows nothing of."""

from typing import Any

from matplotlib.figure import Figure

from reweigh._core.log import BanditLog, require_log
from reweigh.evaluation.diagnostics._exploration import Exploration
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.studies.plots import _panels as panels
from reweigh.studies.plots._data import PolicyProfile, Timeline, feature_effects
from reweigh.studies.plots._intervals import difference_mark, plot_marks, value_marks
from reweigh.studies.plots._style import new_figure


def plot_rewards(log: BanditLog) -> Figure:
    """The logger's mean reward over time, and its cumulative regret if the log is simulated."""
    timeline = Timeline(log)
    columns = 1 if timeline.regrets is None else 2
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    panels.draw_rewards(axes[0], timeline)
    if timeline.regrets is not None:
        panels.draw_regrets(axes[1], timeline)
    return figure


def plot_probabilities(log: BanditLog) -> Figure:
    """Each action's mean probability over time: the ten likeliest, and the rest as one.

    With only the chosen propensities logged, it shows each action's share of the plays.
    """
    figure, (axes,) = new_figure()
    panels.draw_probabilities(axes, Timeline(log))
    return figure


def plot_gamma(log: BanditLog) -> Figure:
    """γ_t over time on log-log axes, where exploration that decays like t^-β has slope β."""
    exploration = Exploration(require_log(log))
    for block in stream(log):
        exploration.add(block)
    figure, (axes,) = new_figure()
    panels.draw_gamma(axes, exploration.path(), not log.has_probabilities)
    return figure


def plot_weights(log: BanditLog, policy: Any = None) -> Figure:
    """The tail of the importance weights of `policy`, or of uniform play."""
    figure, (axes,) = new_figure()
    panels.draw_weights(axes, PolicyProfile(log, policy))
    return figure


def plot_policy(policy: Any, log: BanditLog) -> Figure:
    """The policy's share of each action beside the logger's, and the features that it goes by.

    A feature's bar is how far the policy moves when that feature is shuffled, as a share of how
    far it moves when all are. That describes the policy, and not what causes reward.
    """
    play = PolicyProfile(log, policy)
    effects = feature_effects(policy, log)
    columns = 2 if effects else 1
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    panels.draw_shares(axes[0], play)
    if effects:
        panels.draw_effects(axes[1], effects)
    return figure


def plot_estimate(estimate: Estimate) -> Figure:
    """An estimate's interval beside the logger's value, or a comparison's beside zero."""
    if estimate.verdict is None:
        return plot_marks(value_marks(estimate, {}))
    shown = filter(None, (estimate, estimate.against_greedy))
    return plot_marks([difference_mark(comparison) for comparison in shown], differences=True)
