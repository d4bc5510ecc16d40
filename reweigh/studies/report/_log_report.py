"""One page about a log, and about the policy learned from it, that leads with the verdict."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reweigh._core.log import BanditLog, require_log
from reweigh._core.policy import LearnedPolicy
from reweigh._support.files import PathLike, require_writable
from reweigh._support.wording import listed
from reweigh.evaluation.diagnostics._check import check
from reweigh.evaluation.diagnostics._diagnosis import HEAVY_COLUMNS, Diagnosis, heavy_rows, number
from reweigh.evaluation.intervals._estimate import Estimate
from reweigh.studies.plots import _panels as panels
from reweigh.studies.plots._data import PolicyProfile, Timeline, feature_effects
from reweigh.studies.plots._intervals import baseline_name, difference_mark, plot_marks, value_marks
from reweigh.studies.plots._style import new_figure
from reweigh.studies.report import _html as html
from reweigh.studies.report._html import Html, tag

_POLICY_ROUNDS = 100_000  # asking a policy is the one slow step
_LEAVES_DRAWN, _FEATURES_LISTED = 16, 1_000
_HEADLINES = {
    "better": ("The policy beats {}", "good"),
    "worse": ("The policy is worse than {}", "bad"),
    "undecided": ("This log cannot tell the policy from {}", "caution"),
}
_TONES = {"sound": "good", "caution": "caution", "unsound": "bad"}


def write_report(
    path: PathLike,
    log: BanditLog,
    *,
    command: str,
    diagnosis: Diagnosis | None = None,
    policy: Any = None,
    estimate: Estimate | None = None,
    comparisons: Sequence[Estimate] = (),
    truth: Mapping[str, float | None] | None = None,
) -> None:
    """Write one self-contained HTML file. The log is checked unless `diagnosis` is given.

    `estimate` is from `evaluate` and `comparisons` are from `compare`, the one against the logger
    first; they are taken to be about the last rounds of `log`. `truth` holds values known from a
    simulation: "true_value", "optimal_value" and "holdout_value".
    """
    require_log(log)
    require_writable(path)
    diagnosis = diagnosis or check(log)
    comparisons = _with_greedy(comparisons)
    estimates = [*([] if estimate is None else [estimate]), *comparisons]
    warnings = _warnings(diagnosis, policy, estimates)
    play = _play(log, policy, estimates[0].rounds if estimates else len(log))
    html.write_page(
        path,
        "reweigh report",
        _verdict(diagnosis, policy, estimate, comparisons, len(warnings)),
        _values(estimate, comparisons, truth or {}),
        _over_time(log, diagnosis),
        _weights(play),
        None if policy is None else _policy(policy, play),
        html.section("Warnings", html.bullets(warnings) if warnings else tag("p", "None.")),
        _the_log(diagnosis),
        html.section("Command", tag("pre", command)),
    )


def _with_greedy(comparisons: Sequence[Estimate]) -> list[Estimate]:
    """A comparison with the logger may carry one with its greedy rule, which is shown too."""
    given = list(comparisons)
    if any(comparison.verdict is None for comparison in given):
        raise ValueError("comparisons must come from `compare`; pass `evaluate`'s as estimate")
    if given and given[0].against_greedy and all(c.baseline != "greedy" for c in given):
        given.insert(1, given[0].against_greedy)
    return given


def _warnings(diagnosis: Diagnosis, policy: Any, estimates: Sequence[Estimate]) -> list[str]:
    found = [
        *diagnosis.warnings,
        *(warning for estimate in estimates for warning in estimate.warnings),
        *_selection(policy).get("warnings", ()),
    ]
    return list(dict.fromkeys(found))


def _selection(policy: Any) -> Mapping[str, Any]:
    return policy.selection if isinstance(policy, LearnedPolicy) else {}


def _play(log: BanditLog, policy: Any, evaluated: int) -> PolicyProfile:
    if policy is None or isinstance(policy, str):
        return PolicyProfile(log if policy is None else log[-evaluated:], policy)
    if hasattr(policy, "probabilities"):
        return PolicyProfile(log[-min(evaluated, _POLICY_ROUNDS) :], policy)
    return PolicyProfile(log[-evaluated:], policy[-evaluated:])


def _verdict(
    diagnosis: Diagnosis,
    policy: Any,
    estimate: Estimate | None,
    comparisons: Sequence[Estimate],
    warnings: int,
) -> Html:
    lines = [comparison.sentence() for comparison in comparisons]
    problems = [str(finding) for finding in diagnosis.findings if finding.serious]
    if problems or (policy is None and estimate is None and not comparisons):
        headline, tone = diagnosis.sentence(), _TONES[diagnosis.verdict]
        size = f"{diagnosis.rounds:,} rounds, effective sample size {number(diagnosis.ess)}."
        lines = problems or list(diagnosis.warnings[:3]) or [size]
        warnings -= len(problems or diagnosis.warnings[:3])
    elif comparisons:
        headline, tone = _HEADLINES[comparisons[0].verdict or "undecided"]
        headline = headline.format(baseline_name(comparisons[0]))
        unbeaten = [other for other in comparisons if other.verdict != "better"]
        if tone == "good" and unbeaten:
            doubt = "not" if unbeaten[0].verdict == "worse" else "not clearly"
            headline += f", but {doubt} {baseline_name(unbeaten[0])}"
            tone = "caution"
    elif estimate is not None:
        headline, tone = "The policy was evaluated, but not compared with the logger", ""
        lines = [estimate.sentence()]
    else:
        headline, tone = "The policy has not been evaluated", "caution"
        lines = ["No rounds were held back. Evaluate it on later rounds before you ship it."]
    if warnings:
        lines.append(f"Read the {'warning' if warnings == 1 else 'warnings'} below before you act.")
    return html.banner(headline, *lines, tone=tone)


def _values(
    estimate: Estimate | None, comparisons: Sequence[Estimate], truth: Mapping[str, Any]
) -> Html | None:
    values = value_marks(estimate, truth)
    differences = [difference_mark(comparison) for comparison in comparisons]
    plots = []
    if estimate is not None:
        caption = (
            f"The {estimate.method} estimate from the last {estimate.rounds:,} rounds (effective "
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
            _panel(panels.draw_rewards, "The logger's reward over time.", timeline),
            timeline.regrets is not None and _panel(panels.draw_regrets, regret, timeline),
            _panel(panels.draw_probabilities, actions, timeline),
            _panel(panels.draw_gamma, gamma, diagnosis.gamma_path, diagnosis.gamma_is_lower_bound),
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
    return html.section("Weights", html.grid(_panel(panels.draw_weights, caption, play), heaviest))


def _policy(policy: Any, play: PolicyProfile) -> Html:
    selection = _selection(policy)
    described = hasattr(policy, "probabilities") and type(policy).__str__ is not object.__str__
    tree = None
    if (
        isinstance(policy, LearnedPolicy)
        and 1 < len(getattr(policy.rule, "leaves", ())) <= _LEAVES_DRAWN
    ):
        drawing = policy.plot()
        tree = html.figure(drawing, "The rules as a tree.")
    effects = feature_effects(policy, play.log)
    shares = f"How often each action is played in {_rounds(play.log)}."
    shuffled = (
        "Feature effects: how far the policy moves when one feature is shuffled, as a share of how "
        "far when all are. It describes the policy, and not what causes reward."
    )
    return html.section(
        "The policy",
        tag("p", selection["reason"]) if selection.get("reason") else None,
        tag("pre", str(policy)) if described else None,
        tree,
        html.grid(
            _panel(panels.draw_shares, shares, play),
            effects and _panel(panels.draw_effects, shuffled, effects),
        ),
        _candidates(selection.get("candidates", ())),
    )


def _candidates(candidates: Sequence[Mapping[str, Any]]) -> Html | None:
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


def _panel(draw: Callable[..., None], caption: str, *data: Any) -> Html:
    figure, (axes,) = new_figure(height=3.0)
    draw(axes, *data)
    return html.figure(figure, caption)
