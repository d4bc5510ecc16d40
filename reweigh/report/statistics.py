"""The part of a report that is folded away: the evidence behind the decision."""

from collections.abc import Mapping, Sequence

from reweigh._support.labels import listed
from reweigh._support.strict_json import Document
from reweigh.data.log import BanditLog
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation.diagnostics._diagnosis import HEAVY_COLUMNS, Diagnosis, heavy_rows, number
from reweigh.policy.learned import LearnedPolicy
from reweigh.report import html
from reweigh.report.findings import Findings
from reweigh.report.html import Html, tag
from reweigh.report.plots import panels
from reweigh.report.plots.data import PolicyProfile, Timeline
from reweigh.report.plots.effects import feature_effects
from reweigh.report.plots.intervals import difference_mark, plot_marks, value_marks

_LEAVES_DRAWN, _FEATURES_LISTED = 16, 1_000


def statistics(found: Findings) -> Html:
    return html.join(
        _values(found.estimate, found.comparisons, found.truth),
        _over_time(found.log, found.diagnosis),
        _weights(found.profile),
        None if found.policy is None else _policy(found),
        _the_log(found.diagnosis),
    )


def _values(
    estimate: Estimate | None, comparisons: Sequence[Estimate], truth: Mapping[str, float | None]
) -> Html | None:
    values = value_marks(estimate, truth)
    differences = [difference_mark(comparison) for comparison in comparisons]
    plots = []
    if estimate is not None:
        caption = (
            f"The {estimate.method} estimate from {estimate.rounds:,} rounds (effective "
            f"sample size {number(estimate.ess)}), beside the logger's reward in those rounds."
        )
        plots.append(html.figure(plot_marks(values), caption))
    if differences:
        caption = "The policy minus each baseline. An interval that holds 0 decides nothing."
        plots.append(html.figure(plot_marks(differences, differences=True), caption))
    rows = [(mark.name, mark.text(mark.value), mark.interval()) for mark in values + differences]
    if not rows:
        return None
    table = html.table(("Mean reward", "Value", "Interval"), rows)
    return html.section("What the policy is worth", html.grid(*plots), table)


def _over_time(log: BanditLog, diagnosis: Diagnosis) -> Html:
    timeline = Timeline(log)
    regret = "What the logger lost, against always playing the best action."
    actions = "Each action's probability over time, averaged over contexts."
    if not log.has_probabilities:
        actions = "Each action's share of the plays. Only the chosen probabilities were logged."
    gamma = "γ is 1 for uniform play, and grows as the least likely action loses its chance."
    return html.section(
        "The logger over time",
        html.grid(
            html.panel(panels.draw_rewards, "The logger's reward over time.", timeline),
            timeline.regrets is not None and html.panel(panels.draw_regrets, regret, timeline),
            html.panel(panels.draw_probabilities, actions, timeline),
            html.panel(
                panels.draw_gamma, gamma, diagnosis.gamma_path, diagnosis.gamma_is_lower_bound
            ),
        ),
    )


def _weights(play: PolicyProfile) -> Html:
    whose = "uniform play" if play.tally.is_uniform else "the policy"
    caption = (
        f"The tail of the weights of {whose} in {_rounds(play.log)}. Where a few rounds hold much "
        "of the weight, an estimate rests on those few."
    )
    rows = heavy_rows(play.tally.weights.heaviest())
    heaviest = rows and html.join(tag("p", "The heaviest rows:"), html.table(HEAVY_COLUMNS, rows))
    return html.section(
        "Weights", html.grid(html.panel(panels.draw_weights, caption, play), heaviest)
    )


def _policy(found: Findings) -> Html:
    policy, selection = found.asked[0], found.selection
    described = hasattr(policy, "probabilities") and type(policy).__str__ is not object.__str__
    tree = None
    if (
        isinstance(policy, LearnedPolicy)
        and policy.tree
        and 1 < len(policy.tree[0].leaves) <= _LEAVES_DRAWN
    ):
        drawing = policy.plot()
        tree = html.figure(drawing, "The rules as a tree.")
    effects = feature_effects(policy, found.log)
    shuffled = (
        "Feature effects: how far the policy moves when one feature is shuffled, as a share of how "
        "far when all are. Only those that the log shows to bear on the best action are drawn."
    )
    return html.section(
        "The policy",
        tag("p", selection["reason"]) if selection.get("reason") else None,
        tag("pre", str(policy)) if described else None,
        tree,
        html.grid(effects and html.panel(panels.draw_effects, shuffled, effects)),
        _candidates(selection.get("candidates", ())),
    )


def _candidates(candidates: Sequence[Document]) -> Html | None:
    if len(candidates) < 2:
        return None
    rows = [(candidate["name"], candidate.get("value")) for candidate in candidates]
    note = "These figures guided the choice, so the best of them is too hopeful to be an estimate."
    return tag(
        "details",
        tag("summary", f"The {len(rows)} candidates that were tried"),
        tag("p", note),
        html.table(("Candidate", "Value in training"), rows),
    )


def _the_log(diagnosis: Diagnosis) -> Html:
    features = tag(
        "details",
        tag("summary", f"Features used: {len(diagnosis.features):,}"),
        tag("p", listed(diagnosis.features, _FEATURES_LISTED, quote=False)),
    )
    facts = html.facts(fact for fact in diagnosis._facts() if fact[0] != "Features")
    return html.section("The log", facts, features if diagnosis.features else None)


def _rounds(log: BanditLog) -> str:
    return f"rounds {log.first_round:,} to {log.first_round + len(log) - 1:,}"
