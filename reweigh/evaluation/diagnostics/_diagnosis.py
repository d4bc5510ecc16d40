"""What the checks find, what `check` returns, and how it prints."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from html import escape

import numpy as np

from reweigh._support.documents import json_safe
from reweigh._support.labels import Label, aligned, listed
from reweigh.data.kinds import Kinds, with_kinds
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation._weights import HeavyRow

REFUSED = "learn_refuses"
GIVE_A_FLOOR = "Give the logger a floor, so that every allowed action keeps a real chance."
LOG_THE_TRUTH = (
    "Estimates from this log are biased. Log the very distribution that the action is drawn "
    "from, after any rule that overrides it, and check that no rows were filtered out."
)
_CORRECTED = {"not_in_time_order", "feature_after_action", "no_support"}
_ROWS_SHOWN = 20
HEAVY_COLUMNS = ("Round", "Action", "Propensity", "Reward", "Weight", "Share")
_CONTROL_CODES = r"[\x00-\x09\x0b-\x1f\x7f-\x9f]"  # in a name, they would steer the terminal


@dataclass(frozen=True)
class Finding:
    code: str  # stable, for programs; docs/check.md lists them
    message: str
    advice: str = ""
    serious: bool = False

    @property
    def blocks_verdict(self) -> bool:
        """Whether it makes estimates wrong in a way that `evaluate` cannot correct for."""
        return self.serious and self.code not in _CORRECTED

    def __str__(self) -> str:
        return f"{self.message} {self.advice}".strip()


@dataclass(frozen=True)
class GammaWindow:
    """γ_t over the rounds `start` to `stop`, the last excluded."""

    start: int
    stop: int
    mean: float
    max: float


@dataclass(frozen=True)
class ActionOverlap:
    action: Label
    plays: int
    supported: float  # the share of the rounds that allowed it in which it had a real chance


@dataclass(frozen=True)
class Balance:
    """The widest gap between two actions' means of a feature, in its standard deviations."""

    feature: str
    before: float
    after: float | None  # weighting, where there is overlap


@dataclass(frozen=True)
class Diagnosis:
    """The state of a log. `findings` hold what is wrong and what to do, serious ones first.

    γ_t is taken at the logged contexts only, and `rate_exponent` is that of a worst-case bound
    with an unknown constant: it says how fast more rounds help, and guarantees nothing.
    Rounds count from 0, in time order.

    Attributes:
        rounds: How many the log has.
        n_actions: K.
        features: The names of those that were read. `kinds` says what each is taken for, and
            `action_features` and `action_kinds` are the same for any candidates.
        logged_value: The mean reward.
        gamma_avg: The mean of γ_t, which is 1/K over the least chance of an allowed action.
        gamma_max: Its largest value. It is infinite where an allowed action had no chance.
        gamma_is_lower_bound: True where only the chosen propensities are known.
        gamma_path: γ_t in up to 80 windows of growing length.
        beta: The slope of ln γ_t on ln t, over the last 99% of the run.
        rate_exponent: -(1 - β)/2.
        weights_for: Whose weights w = f/g follow: "uniform", or "policy" if one was given.
        ess: The effective sample size (Σw)²/Σw².
        heaviest: The five rounds of most weight.
        unsupported_actions: Those that had probability 0 in a round that allowed them.
        unplayed_actions: Those that were allowed and never played.
        log_e_value: ln of the evidence that the logged probabilities are false.
        alpha: Each test's rate of false alarms. That evidence raises one at ln(1/α).
        findings: Each one's `code`, `message`, `advice` and `serious`.
        action_range: The lowest and the highest amount, if the actions are amounts.
        notes: What the reader did that was to be expected.
        overlap: With estimated propensities, each action's share of rounds with support.
        balance: With those, each feature's widest gap between two actions.
    """

    rounds: int
    n_actions: int
    features: tuple[str, ...]
    logged_value: float
    gamma_avg: float
    gamma_max: float
    gamma_is_lower_bound: bool
    gamma_path: tuple[GammaWindow, ...] = field(repr=False)
    beta: float | None
    rate_exponent: float | None
    weights_for: str
    ess: float
    heaviest: tuple[HeavyRow, ...] = field(repr=False)
    unsupported_actions: tuple[Label, ...]
    unplayed_actions: tuple[Label, ...]
    log_e_value: float
    alpha: float
    findings: tuple[Finding, ...]
    action_features: tuple[str, ...] = ()
    action_range: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()
    overlap: tuple[ActionOverlap, ...] = ()
    balance: tuple[Balance, ...] = ()
    kinds: Kinds = field(default_factory=dict)
    action_kinds: Kinds = field(default_factory=dict)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(str, self.findings))

    @property
    def verdict(self) -> str:
        """One of "sound", "caution" and "unsound"."""
        if any(finding.serious for finding in self.findings):
            return "unsound"
        return "caution" if self.findings else "sound"

    def sentence(self) -> str:
        """Put the verdict in words.

        Returns:
            One sentence.
        """
        if self.verdict == "sound":
            proviso = ", if there is no hidden cause" * bool(self.overlap)
            return f"This log can be learned from{proviso}: the checks found nothing wrong."
        if self.verdict == "unsound":
            return "Do not rely on this log as it stands."
        see = f"see the {_count(len(self.findings), 'warning')}."
        if any(finding.code == "small_sample" for finding in self.findings):
            return f"Little can be learned from this log so far: {see}"
        if any(finding.code == REFUSED for finding in self.findings):
            return f"This log cannot be learned from as it stands: {see}"
        return f"This log can be learned from, with care: {see}"

    def to_dict(self) -> dict[str, object]:
        """Give the diagnosis as data.

        Returns:
            Plain JSON values, with None for what is infinite or unknown.
        """
        return json_safe({"verdict": self.verdict, **asdict(self), "warnings": self.warnings})

    def _facts(self) -> list[tuple[str, str]]:
        bound = "at least " * (self.gamma_is_lower_bound and math.isfinite(self.gamma_max))
        gamma = f"average {bound}{number(self.gamma_avg)}, largest {bound}{number(self.gamma_max)}"
        if bound:
            gamma += " (lower bounds: only the chosen propensities are known)"
        whose = "uniform play" if self.weights_for == "uniform" else "the policy"
        return [
            ("Rounds", f"{self.rounds:,}"),
            ("Actions", f"{self.n_actions:,}")
            if self.action_range is None
            else ("Amounts", "{:.12g} to {:.12g}".format(*self.action_range)),
            ("Features", listed(with_kinds(self.kinds), 100, quote=False)),
            *[("Features of actions", listed(with_kinds(self.action_kinds), 100, quote=False))]
            * bool(self.action_features),
            ("Mean reward", number(self.logged_value)),
            ("γ (1 is uniform)", gamma),
            *[("Decay of exploration", self._decay())] * (not self.overlap),
            ("Effective sample size", f"{number(self.ess)} for {whose}"),
            (
                "Estimated propensities" if self.overlap else "Logged probabilities",
                self._calibration(),
            ),
        ]

    def _tables(self) -> dict[str, list[list[str]]]:
        """The overlap and the balance, each by its title and under a header."""
        overlap = sorted(self.overlap, key=lambda each: each.supported)[:_ROWS_SHOWN]
        tables = {
            "Overlap": [
                ["Action", "Plays", "Rounds with support"],
                *([str(a.action), f"{a.plays:,}", f"{a.supported:.1%}"] for a in overlap),
            ],
            "Balance": [
                ["Feature", "Gap between actions, in standard deviations", "After weighting"],
                *(
                    [
                        b.feature,
                        f"{b.before:.2f}",
                        "unknown" if b.after is None else f"{b.after:.2f}",
                    ]
                    for b in self.balance[:_ROWS_SHOWN]
                ),
            ],
        }
        return {title: rows for title, rows in tables.items() if rows[1:]}

    def _decay(self) -> str:
        if self.beta is None and self.action_range and self.gamma_is_lower_bound:
            return "not fitted: the played amounts' densities do not show the least one"
        if self.beta is None:
            return "not fitted: too few rounds or batches with a finite γ"
        fitted = f"β = {round(self.beta, 2) + 0:.2f}"
        if self.rate_exponent is None:
            return f"{fitted}; the theorem gives no rate for this log"
        return (
            f"{fitted}, so excess risk falls like T^{self.rate_exponent:.2f} "
            "(a rate, not a guarantee)"
        )

    def _calibration(self) -> str:
        codes = {finding.code for finding in self.findings}
        if "probability_mismatch" in codes:
            return "do not match what was played"
        if "unlisted_actions" in codes:
            return "too small for the actions that are listed"
        if "weight_shortfall" in codes:
            return "overstated, or some actions had next to no chance"
        return f"no sign of a mismatch with what was played (level {self.alpha:g})"

    def __str__(self) -> str:
        lines = [self.sentence(), ""]
        for finding in self.findings:
            lines += [_hang("Problem: " if finding.serious else "Warning: ", str(finding)), ""]
        lines += [line for note in self.notes for line in (_hang("Note: ", note), "")]
        lines += [_hang(f"{name:<23}", text) for name, text in self._facts()]
        windows = self.gamma_path[::-20][::-1]
        path = (f"{number(window.mean)} near round {window.stop:,}" for window in windows)
        lines.append(_hang(f"{'γ over time':<23}", "; ".join(path)))
        for title, rows in self._tables().items():
            lines += ["", title, *aligned(rows)]
        if self.heaviest:
            table = [HEAVY_COLUMNS, *heavy_rows(self.heaviest)]
            widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
            lines += ["", "Heaviest rows", *("".join(map(str.rjust, r, widths)) for r in table)]
        return re.sub(_CONTROL_CODES, " ", "\n".join(lines))

    def _repr_html_(self) -> str:
        warnings = "".join(f"<li>{escape(warning)}</li>" for warning in self.warnings)
        facts = "".join(
            f'<tr><th>{name}</th><td style="text-align:left">{escape(text)}</td></tr>'
            for name, text in self._facts()
        )
        return f"<p><b>{self.sentence()}</b></p><ul>{warnings}</ul><table>{facts}</table>"


def heavy_rows(heaviest: Sequence[HeavyRow]) -> list[tuple[str, ...]]:
    return [
        (
            f"{row.round:,}",
            str(row.action),
            *map(number, (row.propensity, row.reward, row.weight)),
            f"{row.share:.2%}",
        )
        for row in heaviest
    ]


def number(value: float) -> str:
    if math.isinf(value):
        return "infinite"
    return f"{value:,.0f}" if 1_000 <= abs(value) < 1e12 else f"{value:.4g}"


def labels_where(log: BanditLog, marked: np.ndarray) -> tuple[Label, ...]:
    if grid := header_of(log).grid:
        return grid.stretches(marked)
    return tuple(header_of(log).true_labels[action] for action in np.flatnonzero(marked))


def actions_named(labels: tuple[Label, ...]) -> str:
    return f"action{'s' * (len(labels) > 1)} {listed(labels)}"


def named_in(log: BanditLog, labels: tuple[Label, ...]) -> str:
    """As `actions_named`, for a log whose labels may be stretches of a range."""
    if header_of(log).grid is None:
        return actions_named(labels)
    return f"the amounts {listed(labels, quote=False)}"


def _count(count: int, noun: str) -> str:
    return noun if count == 1 else f"{count} {noun}s"


def _hang(lead: str, text: str) -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, 100, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
