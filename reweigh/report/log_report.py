"""One page about a log, and about a policy judged on it, that leads with the decision."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.figure import Figure

from reweigh._support.documents import Document
from reweigh._support.files import PathLike, require_writable
from reweigh._support.labels import listed
from reweigh.data.amounts import BINS
from reweigh.data.kinds import with_kinds
from reweigh.data.log import BanditLog, header_of, require_log
from reweigh.data.places import by_place
from reweigh.evaluation import Estimate, check, evaluate
from reweigh.evaluation._check import diagnose
from reweigh.evaluation._costs import ActionCosts, with_weighed_costs
from reweigh.evaluation._curve import GainCurve
from reweigh.evaluation._judging import Guardrail
from reweigh.evaluation._lift import dates_of
from reweigh.evaluation._response import dose_response
from reweigh.evaluation.diagnostics._diagnosis import HEAVY_COLUMNS, Diagnosis, heavy_rows, number
from reweigh.policy.adapt import as_policy
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import COLUMN, ready
from reweigh.protocols import AnyPolicy, PolicyLike
from reweigh.report import figures
from reweigh.report.explanation import feature_effects, imitate
from reweigh.report.rendering import new_figure, write_page
from reweigh.report.summaries import PolicyProfile, Timeline, difference_mark, value_marks

_HEADLINES = {
    "better": ("The policy beats {}", "good"),
    "ship": ("Ship it: the policy beats {}, and every guardrail holds", "good"),
    "blocked": ("Do not ship: the policy breaks a guardrail", "bad"),
    "worse": ("The policy is worse than {}", "bad"),
    "undecided": ("This log cannot tell the policy from {}", "caution"),
}
_TONES = {"sound": "good", "caution": "caution", "unsound": "bad"}
_STATUSES = {"holds": "✓ Holds", "broken": "✗ Broken", "undecided": "? Not shown to hold"}
_POLICY_ROUNDS = 100_000  # asking a policy is the one slow step
_ACTIONS_SHOWN, _LEAVES_DRAWN, _FEATURES_LISTED = 8, 16, 1_000


def write_report(
    path: PathLike,
    log: BanditLog,
    *,
    command: str,
    diagnosis: Diagnosis | None = None,
    policy: AnyPolicy | None = None,
    estimate: Estimate | None = None,
    comparisons: Sequence[Estimate] = (),
    curve: GainCurve | None = None,
    truth: Mapping[str, float | None] | None = None,
) -> None:
    """Write one self-contained HTML file.

    Args:
        path: The file.
        log: The whole log. The estimates are taken to be about its last rounds.
        command: Shown as it is, at the foot of the page.
        diagnosis: From `check`, which is run if this is left out.
        policy: Any policy. Without one, the page is about the log alone.
        estimate: From `evaluate`.
        comparisons: From `compare`. The first one is the decision.
        curve: From `curve`. Without a policy, it leads the page.
        truth: Values known from a simulation: "true_value", "optimal_value" and "holdout_value".
    """
    require_log(log)
    require_writable(path)
    if any(comparison.verdict is None for comparison in comparisons):
        raise ValueError("comparisons must come from `compare`; pass `evaluate`'s as estimate")
    log = with_weighed_costs(log, [policy])
    judged = [*filter(None, [estimate, *comparisons, curve.whole if curve else None])]
    if diagnosis is None:
        realised = ActionCosts(judged[0].costs if judged else None, log).realised
        diagnosis = diagnose(log, realised=realised)[0] if realised else check(log)
    report = Report(log, diagnosis, policy, estimate, comparisons, truth or {}, curve=curve)
    report.write(path, command)


@dataclass(frozen=True)
class Report:
    """All that a report is about. Its methods give the data of the templates' sections."""

    log: BanditLog
    diagnosis: Diagnosis
    policy: AnyPolicy | None
    estimate: Estimate | None
    comparisons: Sequence[Estimate]  # the first is the decision
    truth: Mapping[str, float | None]
    held_out: BanditLog | None = None  # by default, the log's last rounds
    budgets: Sequence[tuple[float, Estimate]] = ()
    curve: GainCurve | None = None
    caveat: str | None = None  # where the figures are not about `policy` itself
    advice: Sequence[str] = ()  # what to ship, and then why
    recommended: str | None = None
    against_single: Estimate | None = None

    def write(self, path: PathLike, command: str) -> None:
        first, diagnosis = (
            self.comparisons[0] if self.comparisons else self.estimate,
            self.diagnosis,
        )
        # Beside a verdict, the curve's caption says enough, and its warnings are the verdict's.
        estimates = self._estimates or ([self.curve.whole] if self.curve else [])
        has_policy = self.policy is not None
        warnings = [*diagnosis.warnings, *(text for each in estimates for text in each.warnings)]
        warnings = list(dict.fromkeys([*warnings, *self._selection.get("warnings", ())]))
        notes = [*diagnosis.notes, *(note for each in estimates for note in each.notes)]
        write_page(
            path,
            "report.html",
            **self._banner(len(warnings)),
            cards=first and self._cards(first),
            caveat=self.caveat,
            guardrails=first and _guardrails(first),
            shares=has_policy and self._shares(),
            who=has_policy and self._who(),
            metrics=first._table("Metric", first.metrics) if first else [],
            segments=first._table(first.by or "", first.segments) if first else [],
            curve=self.curve and self._curve(self.curve),
            response=self._response(first),
            budgets=self._budgets(),
            warnings=warnings,
            notes=list(dict.fromkeys(notes)),
            worth=self._worth(),
            logger=self._logger(),
            weights=self._weights(),
            policy=has_policy and self._policy(),
            facts=diagnosis._facts(),
            comparability=diagnosis._tables(),
            n_features=len(diagnosis.features),
            features=listed(with_kinds(diagnosis.kinds), _FEATURES_LISTED, quote=False),
            command=command,
        )

    @cached_property
    def _leads(self) -> list[Estimate]:
        """A comparison with the logger may carry one with its greedy rule, which is shown too."""
        leads = list(self.comparisons)
        if leads and leads[0].against_greedy and all(each.baseline != "greedy" for each in leads):
            leads.insert(1, leads[0].against_greedy)
        return leads

    @property
    def _estimates(self) -> list[Estimate]:
        return [*([] if self.estimate is None else [self.estimate]), *self._leads]

    @property
    def _selection(self) -> Document:
        return self.policy.selection if isinstance(self.policy, LearnedPolicy) else {}

    @cached_property
    def _judged(self) -> BanditLog:
        if self.held_out is not None or not self._estimates:
            return by_place(self.held_out or self.log)
        return by_place(self.log[-self._estimates[0].rounds :])

    @cached_property
    def _asked(self) -> tuple[AnyPolicy, BanditLog]:
        """The policy, or uniform play, and the rounds in which it is asked."""
        policy = self.policy
        if policy is None:
            return "uniform", self.log
        rounds = self._judged[-_POLICY_ROUNDS:]
        if isinstance(as_policy(policy), str | PolicyLike) or not isinstance(policy, Sized):
            return policy, rounds
        rows = ready(policy, self.log[-len(policy) :])
        assert isinstance(rows, np.ndarray)
        return rows[-len(rounds) :], rounds

    @cached_property
    def _profile(self) -> PolicyProfile:
        policy, rounds = self._asked
        return PolicyProfile(rounds, policy)

    def _banner(self, warnings: int) -> Document:
        diagnosis, leads = self.diagnosis, self._leads
        about_log = self.policy is None and not (self._estimates or self.curve)
        grave = (f for f in diagnosis.findings if (f.serious if about_log else f.blocks_verdict))
        if (problems := [*map(str, grave)]) or about_log:
            headline, tone = diagnosis.sentence(), _TONES[diagnosis.verdict]
            size = f"{diagnosis.rounds:,} rounds, effective sample size {number(diagnosis.ess)}."
            lines = problems or list(diagnosis.warnings[:3]) or [size]
            warnings -= len(problems or diagnosis.warnings[:3])
        elif leads:
            headline, tone = _headline(leads)
            if self.recommended not in (None, "policy"):
                headline, tone = self.advice[0].rstrip("."), "good"
            lines = [line for line in self.advice if line.rstrip(".") != headline]
            lines += [*(lead.sentence() for lead in leads), str(leads[0].plan or "")]
        elif self.estimate is not None:
            headline, tone = "The policy was evaluated, but not compared with the logger", ""
            lines = [self.estimate.sentence()]
        elif self.curve is not None:
            headline, lines = self.curve.sentence().rstrip("."), []
            tone = "good" if self.curve.best_share else "caution"
        else:
            headline, tone = "The policy has not been evaluated", "caution"
            lines = ["No rounds were held back. Evaluate it on later rounds before you ship it."]
        if warnings:
            lines.append(f"Read the warning{'s' * (warnings != 1)} below before you act.")
        return {"headline": headline, "lines": lines, "tone": tone}

    def _cards(self, first: Estimate) -> list[tuple[str, str, str]]:
        """The large figures, each with its title and a note."""
        name, net = first.outcome, ", net of costs" if first.costs else ""
        cards = []
        for lead in (self.against_single, first):
            if lead and lead.lift and lead.lower < lead.upper:  # or else they are one policy
                value, _, interval = str(lead.lift).partition(" ")
                over = f", over {lead._baseline_name()}" if self.advice else ""
                cards.append((f"Lift in {name}{net}{over}", value, interval.strip("()")))
        for each in self._estimates[:2]:
            if each.baseline != "greedy" or each is first:
                title = f"{'Mean' if each.baseline is None else 'Change in'} {name} a round{net}"
                cards.append((title, each._number(each.value), each._interval()))
        dates = (str(end.astype("datetime64[D]")) for end in dates_of(self._judged) or ())
        return [*cards, ("Judged on", f"{first.rounds:,} rounds", " to ".join(dates))]

    def _shares(self) -> list[tuple[str, float, float]]:
        if grid := header_of(self.log).grid:
            wide, profile = grid.coarser(BINS), self._profile
            own, logged = np.array([profile.shares, profile.logged_shares]) @ grid.onto(wide)
            return [*zip(wide.labels, own, logged, strict=True)]
        order = np.argsort(-self._profile.shares, kind="stable")
        return self._profile.shares_of(order[:_ACTIONS_SHOWN])

    def _who(self) -> Document | None:
        """The rules of a small tree that imitates the policy, and what it earns."""
        (policy, rounds), own = self._asked, self.estimate
        if isinstance(policy, str) and not policy.startswith(COLUMN):
            return None
        if not (small := imitate(policy, rounds)):
            return None
        rules = [(who, action, f"{share:.0%}") for who, action, share in small.rules]
        found: Document = {"rules": rules, "agreement": small.agreement, "value": None}
        if small.agreement is not None and own and own.valid and not self.caveat:
            worth = evaluate(small.policy, self._judged, alpha=own.alpha, costs=own.costs)
            found["value"], found["policy_value"] = map(worth._number, (worth.value, own.value))
            found["interval"] = worth._interval()
        return found

    def _curve(self, curve: GainCurve) -> Document:
        rows = curve._table() if curve.valid else []
        return {"plot": figures.plot_curve(curve), "caption": curve._caption(), "rows": rows}

    def _response(self, first: Estimate | None) -> Document | None:
        if (grid := header_of(self.log).grid) is None:
            return None
        found = dose_response(
            grid, self.log, *((first.alpha, first.costs) if first else (0.05, None))
        )
        rows = [
            (f"{amount:.12g}", e._number(e.value), f"{e._number(e.lower)} to {e._number(e.upper)}")
            for amount, e in zip(found.amounts, found.points, strict=True)
            if found.valid and np.isfinite(e.upper - e.lower)
        ]
        plot = _panel(figures.draw_response, found)
        return {"plot": plot, "caption": found.caption(), "rows": rows}

    def _budgets(self) -> Figure | None:
        budget = self.policy.budget if isinstance(self.policy, LearnedPolicy) else None
        if not self.budgets or budget is None:
            return None
        own = min(float(budget.limits.sum()), 1)
        return _panel(figures.draw_budgets, self.budgets, own)

    def _worth(self) -> Document:
        estimate = self.estimate
        values, leads = value_marks(estimate, self.truth), [*map(difference_mark, self._leads)]
        value = estimate and {
            "plot": figures.plot_marks(values),
            "method": estimate.method,
            "rounds": estimate.rounds,
            "ess": number(estimate.ess),
        }
        return {
            "value": value,
            "differences": leads and figures.plot_marks(leads, differences=True),
            "rows": [
                (each.name, each.text(each.value), each.interval()) for each in values + leads
            ],
        }

    def _logger(self) -> Document:
        timeline, found = Timeline(self.log), self.diagnosis
        return {
            "rewards": _panel(figures.draw_rewards, timeline),
            "regrets": timeline.regrets is not None and _panel(figures.draw_regrets, timeline),
            "probabilities": _panel(figures.draw_probabilities, timeline),
            "has_probabilities": self.log.has_probabilities,
            "gamma": _panel(figures.draw_gamma, found.gamma_path, found.gamma_is_lower_bound),
        }

    def _weights(self) -> Document:
        profile = self._profile
        return {
            "plot": _panel(figures.draw_weights, profile),
            "whose": "uniform play" if profile.tally.is_uniform else "the policy",
            "first": profile.log.first_round,
            "last": profile.log.first_round + len(profile.log) - 1,
            "columns": HEAVY_COLUMNS,
            "heaviest": heavy_rows(profile.tally.weights.heaviest()),
        }

    def _policy(self) -> Document:
        (policy, _), tree = self._asked, None
        if isinstance(policy, LearnedPolicy) and policy.tree:
            tree = policy.plot() if 1 < len(policy.tree[0].leaves) <= _LEAVES_DRAWN else None
        is_described = isinstance(policy, PolicyLike) and type(policy).__str__ is not object.__str__
        effects, tried = feature_effects(policy, self.log), self._selection.get("candidates", ())
        return {
            "reason": self._selection.get("reason"),
            "text": is_described and str(policy),
            "tree": tree,
            "effects": effects and _panel(figures.draw_effects, effects),
            "candidates": [(each["name"], each.get("value")) for each in tried],
        }


def _headline(leads: Sequence[Estimate]) -> tuple[str, str]:
    """And its tone."""
    lead, verdict = leads[0], leads[0].verdict or "undecided"
    if verdict == "undecided" and lead.guardrails and lead._direction() == "better":
        return f"The policy beats {lead._baseline_name()}, but a guardrail is in doubt", "caution"
    headline, tone = _HEADLINES[verdict]
    headline = headline.format(lead._baseline_name())
    unbeaten = [other for other in leads[1:] if other.verdict in ("worse", "undecided")]
    if verdict == "better" and unbeaten:
        doubt = "not" if unbeaten[0].verdict == "worse" else "not clearly"
        return f"{headline}, but {doubt} {unbeaten[0]._baseline_name()}", "caution"
    return headline, tone


def _guardrails(lead: Estimate) -> list[tuple[str, str, str]]:
    """Each limit, its status, and the metric's change in the limit's own terms."""
    table = dict(zip(lead.metrics, lead._table("Metric", lead.metrics)[1:], strict=True))
    rows = []
    for each in lead.guardrails:
        _, _, change, interval, _, lift = table[each.metric]
        shown = lift if Guardrail.parse(each.limit).in_percent else f"{change} ({interval})"
        rows.append((each.limit, _STATUSES[each.status], shown))
    return rows


def _panel(draw: Callable[..., None], *data: object) -> Figure:
    figure, (axes,) = new_figure(height=3.0)
    draw(axes, *data)
    return figure
