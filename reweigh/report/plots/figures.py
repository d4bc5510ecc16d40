"""The report's plots, as matplotlib figures that pyplot knows nothing of."""

from matplotlib.figure import Figure

from reweigh.data.log import BanditLog, require_log
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._exploration import Exploration
from reweigh.evaluation.diagnostics._sampling import stream
from reweigh.protocols import AnyPolicy
from reweigh.report.plots import panels
from reweigh.report.plots.data import PolicyProfile, Timeline
from reweigh.report.plots.effects import feature_effects
from reweigh.report.plots.intervals import difference_mark, plot_marks, value_marks
from reweigh.report.plots.style import new_figure


def plot_rewards(log: BanditLog) -> Figure:
    """Draw the logger's mean reward over time, and its cumulative regret in a simulation.

    Args:
        log: The rounds.

    Returns:
        The figure.
    """
    timeline = Timeline(log)
    columns = 1 if timeline.regrets is None else 2
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    panels.draw_rewards(axes[0], timeline)
    if timeline.regrets is not None:
        panels.draw_regrets(axes[1], timeline)
    return figure


def plot_probabilities(log: BanditLog) -> Figure:
    """Draw each action's mean probability over time: the ten likeliest, and the rest as one.

    Args:
        log: The rounds. If it has only the chosen propensities, shares of the plays are drawn.

    Returns:
        The figure.
    """
    figure, (axes,) = new_figure()
    panels.draw_probabilities(axes, Timeline(log))
    return figure


def plot_gamma(log: BanditLog) -> Figure:
    """Draw γ_t over time on log-log axes, where exploration that decays like t^-β has slope β.

    Args:
        log: The rounds.

    Returns:
        The figure.
    """
    exploration = Exploration(require_log(log))
    for block in stream(log):
        exploration.add(block)
    figure, (axes,) = new_figure()
    panels.draw_gamma(axes, exploration.path(), not log.has_probabilities)
    return figure


def plot_weights(log: BanditLog, policy: AnyPolicy | None = None) -> Figure:
    """Draw the tail of the importance weights.

    Args:
        log: The rounds.
        policy: Whose weights they are. By default they are those of uniform play.

    Returns:
        The figure.
    """
    figure, (axes,) = new_figure()
    panels.draw_weights(axes, PolicyProfile(log, policy))
    return figure


def plot_policy(policy: AnyPolicy, log: BanditLog) -> Figure:
    """Draw the policy's share of each action beside the logger's, and the features that it goes by.

    A feature's bar is how far the policy moves when that feature is shuffled, as a share of how
    far it moves when all are. That describes the policy, and not what causes reward. Only
    features on which the log shows the best action to depend are drawn.

    Args:
        policy: Any policy that `evaluate` takes.
        log: The rounds in which it is asked.

    Returns:
        The figure.
    """
    profile = PolicyProfile(log, policy)
    effects = feature_effects(policy, log)
    columns = 2 if effects else 1
    figure, axes = new_figure(1, columns, width=5.2 * columns)
    panels.draw_shares(axes[0], profile)
    if effects:
        panels.draw_effects(axes[1], effects)
    return figure


def plot_estimate(estimate: Estimate) -> Figure:
    """Draw an estimate's interval beside the logger's value, or a comparison's beside zero.

    Args:
        estimate: What `evaluate` or `compare` returned.

    Returns:
        The figure.
    """
    if estimate.verdict is None:
        return plot_marks(value_marks(estimate, {}))
    shown = filter(None, (estimate, estimate.against_greedy))
    return plot_marks([difference_mark(comparison) for comparison in shown], differences=True)
