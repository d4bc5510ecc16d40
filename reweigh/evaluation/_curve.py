"""The uplift, or Qini, curve: the gain from moving each top share of the rounds to a policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from reweigh._support.documents import Document, json_safe
from reweigh._support.labels import aligned, listed
from reweigh._support.validation import as_vector, whole_number
from reweigh.data.log import BanditLog, columns_of, header_of, naming_rows
from reweigh.data.places import offers_of
from reweigh.evaluation._costs import Costs
from reweigh.evaluation._estimate import Estimate
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging, require_baseline
from reweigh.evaluation._splits import prior_column
from reweigh.evaluation.diagnostics._sampling import PARTS
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import column_of, uniform
from reweigh.protocols import AnyPolicy

_SHARES, _MOST_SHARES = 10, 100
_DRIFT_ALPHA = 0.001
_ASSUMED = (
    "The curve takes {!r} to have been known before the action. A model's scores are not, if it "
    "was fitted on these rounds."
)
_MISSING = "{:,} rounds have no rank, and come last."
_TIED = "Where many rounds tie at a threshold, each is moved with the same chance."
_LOGGER = (
    "The other rounds are left to the logger. For the usual uplift curve, make the control the "
    "baseline, as in --baseline constant:LABEL."
)
_LEAKY = (
    "The policy's predicted gain rests on {}, which it seems is not known until after the action. "
    "Learn it again without that."
)


@dataclass(frozen=True, eq=False)
class GainCurve:
    """What `curve` returns. Only the attributes listed here are public.

    Attributes:
        shares: The top shares of the rounds.
        value: The gain from moving each of them, as a mean over all the rounds.
        lower: The band's lower end, which holds for all the shares at once.
        upper: Its upper end.
        thresholds: The rank at which each share ends, or NaN among the rounds that have none.
        tied: The chance with which a round is moved, if its rank is just that threshold.
        rank: The column, or None for the policy's predicted gain.
        valid: False if a fault, which the warnings name, makes the curve unfit to act on.
        best_share: Of the shares that are shown to gain, the one that gains most, or else None.
        sensitivity: With estimated propensities, that share's, as for an `Estimate`.
        warnings: What the reader should know before acting on it.
        notes: What it assumes, and how ties and blanks were treated.
    """

    shares: np.ndarray
    thresholds: np.ndarray
    tied: np.ndarray
    rank: str | None
    lowest_first: bool
    points: Sequence[Estimate]
    whole: Estimate  # of all the rounds, so that its warnings cover every share

    @property
    def value(self) -> np.ndarray:
        return np.array([each.value for each in self.points])

    @property
    def lower(self) -> np.ndarray:
        return np.array([each.lower for each in self.points])

    @property
    def upper(self) -> np.ndarray:
        return np.array([each.upper for each in self.points])

    @property
    def valid(self) -> bool:
        return self.whole.valid

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.whole.warnings

    @property
    def notes(self) -> tuple[str, ...]:
        return self.whole.notes

    @property
    def best_share(self) -> float | None:
        return None if self._best is None else float(self.shares[self._best])

    @property
    def sensitivity(self) -> float | None:
        return self._leading.sensitivity

    def to_dict(self) -> Document:
        """Give the curve as data.

        Returns:
            Its attributes as plain JSON values, with the `baseline`, `method`, `alpha`, `rounds`
            and `costs`. An infinite bound becomes None.
        """
        whole = self.whole.to_dict()
        said = "valid", "baseline", "method", "alpha", "rounds", "costs", "warnings", "notes"
        own = {
            "shares": self.shares.tolist(),
            "value": self.value.tolist(),
            "lower": self.lower.tolist(),
            "upper": self.upper.tolist(),
            "thresholds": self.thresholds.tolist(),
            "tied": self.tied.tolist(),
            "rank": self.rank,
            "best_share": self.best_share,
            "sensitivity": self.sensitivity,
        }
        return json_safe(own) | {name: whole[name] for name in said}

    def sentence(self) -> str:
        """Put the finding in plain words.

        Returns:
            One sentence.
        """
        other = self.whole._baseline_name()
        if not self.valid:
            return "A fault that the warnings name makes this curve unreliable."
        if self._best is None:
            return (
                f"No share of the rounds is shown to gain over {other}{self._leading._provisos()}."
            )
        share, point = self.shares[self._best], self._leading
        moved = "all the rounds" if share == 1 else f"the top {_percent(share)} of the rounds"
        return (
            f"Moving {moved} from {other} to the policy gains about "
            f"{point._number(point.value)} a round ({point._interval()}){point._provisos()}."
        )

    def __str__(self) -> str:
        whole = self.whole
        return "\n".join(
            [
                self._caption(),
                *aligned(self._table()),
                *whole._details(),
                f"Method {whole.method}, {whole.rounds:,} rounds.",
                *(f"Note: {note}" for note in self.notes),
                *(f"Warning: {warning}" for warning in self.warnings),
                self.sentence(),
            ]
        )

    @property
    def _best(self) -> int | None:
        shown = np.where(self.lower > 0, self.value, -np.inf)
        return int(shown.argmax()) if self.valid and np.isfinite(shown).any() else None

    @property
    def _leading(self) -> Estimate:
        """The point that the finding is about."""
        if self._best is None:
            return replace(self.whole, verdict="undecided")
        return self.points[self._best]

    def _caption(self) -> str:
        whole, first = self.whole, "lowest" if self.lowest_first else "highest"
        net = ", net of action costs," * bool(whole.costs)
        by = "the policy's predicted gain" if self.rank is None else repr(self.rank)
        return (
            f"The gain in {whole.outcome}{net} from moving each top share from "
            f"{whole._baseline_name()} to the policy, as a mean over all {whole.rounds:,} rounds. "
            f"They are ranked by {by}, {first} first. The {_percent(1 - whole.alpha)} band holds "
            "for all the shares at once, so you may pick the best."
        )

    def _table(self) -> list[list[str]]:
        bounded = np.isfinite(self.upper - self.lower)
        rows = [["Share", "Threshold", "Gain", "Band"]]
        show = (self.whole if bounded[-1] else self.points[int(bounded.argmax())])._number
        for share, threshold, tied, point, is_known in zip(
            self.shares, self.thresholds, self.tied, self.points, bounded, strict=True
        ):
            end = "no rank" if math.isnan(threshold) else f"{threshold:,.6g}"
            end += f" ({tied:.0%} of ties)" * bool(tied < 1 and _TIED in self.notes)
            gain = [show(point.value), f"{show(point.lower)} to {show(point.upper)}"]
            rows.append([_percent(share), end, *(gain if is_known else ["unknown", "unbounded"])])
        return rows


def curve(
    policy: AnyPolicy,
    log: BanditLog,
    baseline: AnyPolicy = "logger",
    *,
    rank: str | None = None,
    lowest_first: bool = False,
    shares: int | Sequence[float] = _SHARES,
    method: str | None = None,
    alpha: float = 0.05,
    reward_range: tuple[float, float] | None = None,
    allow_overlap: bool = False,
    costs: Costs | None = None,
) -> GainCurve:
    """Estimate the gain from moving each top share of the rounds from a baseline to a policy.

    With a treatment as the policy and the control as the baseline, this is the uplift or Qini
    curve. Each point is what `compare` gives for the rule that plays the policy down to a threshold
    and the baseline below it. The band holds for all the points at once (Bonferroni).

    Args:
        policy: As for `evaluate`.
        log: The rounds, in time order.
        baseline: As for `compare`. It plays the rounds that are not moved.
        rank: A feature or a kept column of numbers that was known before the action. By default
            it is the gain that the policy predicts, which the default learner's policies can.
            Rounds that tie are moved with equal chances, and those with a blank come last.
        lowest_first: Start from the lowest rank, and not from the highest.
        shares: So many even steps, or the shares themselves. More of them widen the band.
        method: "stabilized" or "anytime", as for `evaluate`.
        alpha: The chance that the band misses the truth anywhere.
        reward_range: As for `evaluate`.
        allow_overlap: As for `evaluate`.
        costs: As for `evaluate`.

    Returns:
        The arrays `shares`, `value`, `lower` and `upper`, in reward a round over all the rounds.

    Examples:
        >>> import numpy as np, reweigh
        >>> rng = np.random.default_rng(0)
        >>> score, actions = rng.uniform(-1, 1, 2000), rng.integers(2, size=2000)
        >>> rewards = actions * score + rng.normal(0, 0.1, 2000)
        >>> log = reweigh.BanditLog({"score": score}, actions, rewards, propensities=[0.5] * 2000)
        >>> curve("constant:1", log, "constant:0", rank="score").best_share
        0.5
    """
    require_baseline(baseline)
    if method not in (None, "stabilized", "anytime"):
        raise ValueError(f"a curve's method is 'stabilized' or 'anytime', not {method!r}")
    if rank is None and not predicts_gains(policy):
        raise ValueError(
            "this policy predicts no gains, as only one of the learner 'auto' does. Name a column "
            "to rank the rounds by, with rank= (--rank)"
        )
    wanted = _as_shares(shares)
    judging = Judging(alpha, baseline, None, (), method, reward_range, allow_overlap, costs)
    evaluation = Evaluation({"policy": policy}, log, judging)
    if isinstance(policy, LearnedPolicy) and rank is None:
        ranks = by_predicted_gain(evaluation, policy)
    else:
        ranks = _by_column(evaluation, str(rank))
    return gain_curve(evaluation, ranks, wanted, lowest_first)


class Ranks(NamedTuple):
    column: str | None
    values: np.ndarray  # for each of the rounds that are judged, with NaN for none
    notes: Sequence[str] = ()
    faults: Sequence[str] = ()


def predicts_gains(policy: object) -> bool:
    return isinstance(policy, LearnedPolicy) and policy.reward_scale is not None


def by_predicted_gain(evaluation: Evaluation, policy: LearnedPolicy) -> Ranks:
    """Over the baseline or, where the log does not say what the logger would do, an even mix."""
    contrast, gains = evaluation.sides(), []
    for block in evaluation.rounds.blocks():
        other = contrast.baseline(block).matrix if contrast.baseline else block.probabilities
        other = uniform(len(block), block.n_actions, block.masks) if other is None else other
        moved = contrast.policy(block).matrix - other
        with naming_rows(block):
            offers = None if policy.grid else offers_of(block)
            rewards = policy.offered(columns_of(block), offers).scored().rewards
        assert rewards is not None
        if policy.grid and (grid := header_of(block).grid):
            moved = moved @ grid.onto(policy.grid)
        gains.append(np.where(moved != 0, moved * rewards, 0).sum(axis=1))
    # Its gains may follow an outcome even where its choices do not.
    parts = filter(None, (policy.featurizer.contexts, policy.featurizer.actions))
    read = {name for part in parts for name in part.used}
    leaks = [name for name in evaluation.audit.outcomes if name in read]
    return Ranks(None, np.concatenate(gains), (), [_LEAKY.format(listed(leaks))] * bool(leaks))


def _by_column(evaluation: Evaluation, rank: str) -> Ranks:
    log = evaluation.rounds
    name, header = prior_column(log, rank, evaluation.audit, "to rank by"), header_of(log)
    values = np.concatenate([column_of(block, name) for block in log.blocks()])
    if values.dtype.kind not in "if":
        raise ValueError(
            f"the rank {name!r} must be a column of numbers. For the gain in each of its levels, "
            "use `compare` with by= (--by)"
        )
    if np.isnan(values).all():
        raise ValueError(f"the rank {name!r} is missing in every round")
    is_vouched = name in evaluation.audit.vouched_features or name == header.roles.time
    return Ranks(name, values.astype(float), [_ASSUMED.format(name)] * (not is_vouched))


def gain_curve(
    evaluation: Evaluation,
    ranks: Ranks,
    shares: np.ndarray | None = None,
    lowest_first: bool = False,
) -> GainCurve:
    """The thresholds follow the rounds' contexts, but not what was played or earned in them."""
    shares = _as_shares(_SHARES) if shares is None else shares
    supported = None
    if header_of(evaluation.log).estimated:
        rows, is_most = evaluation.supported_rounds()
        if is_most and rows.any():  # or else each share that reaches those rounds allows for them
            evaluation, supported = evaluation.only(rows), float(rows.mean())
            ranks = ranks._replace(values=ranks.values[rows])
    log, keys = evaluation.log, ranks.values if lowest_first else -ranks.values
    levels, level, counts = np.unique(keys, return_inverse=True, return_counts=True)  # NaN is last
    ahead, sizes = counts.cumsum() - counts, (shares * len(log)).round(6).clip(1e-6)

    def moved(size: float, block: BanditLog) -> np.ndarray:
        own = level[block.first_round - log.first_round :][: len(block)]
        return ((size - ahead[own]) / counts[own]).clip(0, 1)

    steady = not _drifts((ahead + counts / 2)[level])
    points, whole = evaluation.leads_in([partial(moved, size) for size in sizes], steady)
    ends, missing = ahead.searchsorted(sizes) - 1, int(np.isnan(keys).sum())
    tied = (sizes - ahead[ends]) / counts[ends]
    notes = [
        *whole.notes,
        *ranks.notes,
        *[_MISSING.format(missing)] * bool(missing),
        *[_TIED] * bool(((tied < 1) & (counts[ends] > 1)).any()),
        *[_LOGGER] * (whole.baseline == "logger"),
    ]
    warnings, valid = (*ranks.faults, *whole.warnings), whole.valid and not ranks.faults
    whole = replace(whole, notes=tuple(notes), warnings=warnings, valid=valid, supported=supported)
    points = [replace(each, valid=valid, supported=supported) for each in points]
    thresholds = (levels if lowest_first else -levels)[ends] + 0.0
    return GainCurve(shares, thresholds, tied, ranks.column, lowest_first, points, whole)


def _drifts(places: np.ndarray) -> bool:
    """Whether the top ranks gather in a part of the log, so that the gain changes over it."""
    parts = np.array_split(places - places.mean(), min(PARTS, len(places)))
    between = sum(part.sum() ** 2 / len(part) for part in parts)
    return bool(between > chdtri(PARTS - 1, _DRIFT_ALPHA) * places.var())


def _as_shares(shares: int | Sequence[float]) -> np.ndarray:
    if isinstance(shares, Integral):
        count = min(whole_number("shares", shares, 1), _MOST_SHARES + 1)
        given = np.arange(1, count + 1) / count
    else:
        given = np.unique(as_vector("shares", np.atleast_1d(shares)))
    if not (0 < len(given) <= _MOST_SHARES and ((given > 0) & (given <= 1)).all()):
        raise ValueError(
            f"shares must be a number of steps, or a list of shares above 0 and at most 1, with at "
            f"most {_MOST_SHARES} of either, not {shares!r:.80}"
        )
    return given


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
