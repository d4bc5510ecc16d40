"""The part of a report for the person who decides: no statistics beyond an interval."""

import numpy as np

from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._evaluate import evaluate
from reweigh.evaluation._lift import dates_of
from reweigh.evaluation.diagnostics._diagnosis import number
from reweigh.policy.learned import LearnedPolicy
from reweigh.report import html
from reweigh.report.findings import Findings
from reweigh.report.html import Html, tag
from reweigh.report.imitation import imitate
from reweigh.report.plots import panels

_HEADLINES = {
    "better": ("The policy beats {}", "good"),
    "ship": ("Ship it: the policy beats {}, and every guardrail holds", "good"),
    "blocked": ("Do not ship: the policy breaks a guardrail", "bad"),
    "worse": ("The policy is worse than {}", "bad"),
    "undecided": ("This log cannot tell the policy from {}", "caution"),
}
_TONES = {"sound": "good", "caution": "caution", "unsound": "bad"}
_STATUSES = {"holds": "✓ Holds", "broken": "✗ Broken", "undecided": "? Not shown to hold"}
_ACTIONS_SHOWN = 8


def decision(found: Findings) -> Html:
    lead = found.comparisons[0] if found.comparisons else None
    first = lead or found.estimate
    return html.join(
        _banner(found),
        first and _figures(found, first),
        tag("p", f"The figures are from held-out rounds. {found.caveat}") if found.caveat else None,
        html.grid(
            html.join(
                _guardrails(lead) if lead and lead.guardrails else None,
                None if found.policy is None else _shares(found),
            ),
            found.policy is not None and _who(found),
        ),
        _table("Other metrics", first._table("Metric", first.metrics)) if first else None,
        _table("Segments", first._table(first.by or "", first.segments)) if first else None,
        _budgets(found),
    )


def _banner(found: Findings) -> Html:
    diagnosis, comparisons, warnings = found.diagnosis, found.comparisons, len(found.warnings)
    lines = [comparison.sentence() for comparison in comparisons]
    about_log = found.policy is None and not found.estimates
    grave = (f for f in diagnosis.findings if (f.serious if about_log else f.blocks_verdict))
    if (problems := [*map(str, grave)]) or about_log:
        headline, tone = diagnosis.sentence(), _TONES[diagnosis.verdict]
        size = f"{diagnosis.rounds:,} rounds, effective sample size {number(diagnosis.ess)}."
        lines = problems or list(diagnosis.warnings[:3]) or [size]
        warnings -= len(problems or diagnosis.warnings[:3])
    elif comparisons:
        headline, tone = _headline(comparisons)
        if found.recommended not in (None, "policy"):
            headline, tone = found.advice[0].rstrip("."), "good"
        lines = [*(line for line in found.advice if line.rstrip(".") != headline), *lines]
        lines += [str(comparisons[0].plan or "")]
    elif found.estimate is not None:
        headline, tone = "The policy was evaluated, but not compared with the logger", ""
        lines = [found.estimate.sentence()]
    else:
        headline, tone = "The policy has not been evaluated", "caution"
        lines = ["No rounds were held back. Evaluate it on later rounds before you ship it."]
    if warnings:
        lines.append(f"Read the {'warning' if warnings == 1 else 'warnings'} below before you act.")
    return html.banner(headline, *lines, tone=tone)


def _headline(comparisons: list[Estimate]) -> tuple[str, str]:
    lead, verdict = comparisons[0], comparisons[0].verdict or "undecided"
    if verdict == "undecided" and lead.guardrails and lead._direction() == "better":
        return f"The policy beats {lead._baseline_name()}, but a guardrail is in doubt", "caution"
    headline, tone = _HEADLINES[verdict]
    headline = headline.format(lead._baseline_name())
    unbeaten = [other for other in comparisons[1:] if other.verdict in ("worse", "undecided")]
    if verdict == "better" and unbeaten:
        doubt = "not" if unbeaten[0].verdict == "worse" else "not clearly"
        return f"{headline}, but {doubt} {unbeaten[0]._baseline_name()}", "caution"
    return headline, tone


def _figures(found: Findings, first: Estimate) -> Html:
    name, net = first.outcome, ", net of costs" if first.costs else ""
    cards = []
    for lead in (found.against_single, first):
        if lead and lead.lift:
            value, _, interval = str(lead.lift).partition(" ")
            title = f"Lift in {name}{net}" + f", over {lead._baseline_name()}" * bool(found.advice)
            cards.append((title, value, interval.strip("()")))
    for estimate in found.estimates[:2]:
        if estimate.baseline != "greedy" or estimate is first:
            title = f"{'Mean' if estimate.baseline is None else 'Change in'} {name} a round{net}"
            cards.append((title, estimate._number(estimate.value), estimate._interval()))
    dates = dates_of(found.judged)
    period = " to ".join(str(end.astype("datetime64[D]")) for end in dates or ())
    return html.cards([*cards, ("Judged on", f"{first.rounds:,} rounds", period)])


def _guardrails(lead: Estimate) -> Html:
    changes = dict(zip(lead.metrics, lead._table("Metric", lead.metrics)[1:], strict=True))
    rows = [
        (
            each.limit,
            _STATUSES[each.status],
            changes[each.metric][-1]
            if each.limit.endswith("%")
            else "{2} ({3})".format(*changes[each.metric]),
        )
        for each in lead.guardrails
    ]
    return html.section("Guardrails", html.table(("Limit", "Status", "Change"), rows))


def _shares(found: Findings) -> Html:
    profile = found.profile
    order = np.argsort(-profile.shares, kind="stable")
    rows = [
        (str(profile.labels[a]), profile.shares[a], profile.logged_shares[a])
        for a in order[:_ACTIONS_SHOWN]
    ]
    if len(rest := order[_ACTIONS_SHOWN:]):
        rows.append(
            (f"{len(rest):,} more", profile.shares[rest].sum(), profile.logged_shares[rest].sum())
        )
    cells = [(name, html.bar(policy), f"{logger:.0%}") for name, policy, logger in rows]
    return html.section(
        "How often each action is played", html.table(("Action", "Policy", "Logger"), cells)
    )


def _who(found: Findings) -> Html | None:
    policy, rounds = found.asked
    if isinstance(policy, str) and not policy.startswith("column:"):
        return None
    if not (small := imitate(policy, rounds)):
        return None
    rows = [(who, action, f"{share:.0%}") for who, action, share in small.rules]
    note = "These rules are the policy itself."
    if small.agreement is not None:
        note = f"This tree imitates the policy, and agrees in {small.agreement:.0%} of rounds."
        if found.estimate and found.estimate.valid and not found.caveat:
            own = found.estimate
            worth = evaluate(small.policy, found.judged, alpha=own.alpha, costs=own.costs)
            note += (
                f" It earns about {worth._number(worth.value)} a round ({worth._interval()}), "
                f"where the policy earns {worth._number(own.value)}."
            )
    table = html.table(("Who", "Action", "Share"), rows)
    return html.section("Who gets which action", table, tag("p", note, css="note"))


def _table(title: str, rows: list[list[str]]) -> Html | None:
    return html.section(title, html.table(rows[0], rows[1:])) if rows[1:] else None


def _budgets(found: Findings) -> Html | None:
    budget = found.policy.budget if isinstance(found.policy, LearnedPolicy) else None
    if not found.budgets or budget is None:
        return None
    caption = (
        "The policy's value when all the limits are scaled together. The band is each point's own "
        "interval, so the best-looking point is somewhat flattered."
    )
    own = min(float(budget.limits.sum()), 1)
    plot = html.panel(panels.draw_budgets, caption, found.budgets, own)
    return html.section("Value against budget", html.grid(plot))
