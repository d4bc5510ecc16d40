"""Columns that no policy should read: they depend on the action, give the reward, or number rows.

If a feature is known before the action, then over the rounds in any range of it the gains
1{A = a}/g(a) - 1 add up to at most 0 on average. That is tested for each range and each action.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from reweigh._support.labels import listed
from reweigh.data.candidates import Catalogue
from reweigh.data.kinds import CATEGORY, CODE, NUMBER, kinds_of
from reweigh.data.log import BanditLog, columns_of, header_of, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.data.units import best_log_wealth, centred, set_by_action
from reweigh.evaluation._weights import (
    inverse,
)
from reweigh.evaluation.diagnostics._calibration import ROUNDING
from reweigh.evaluation.diagnostics._diagnosis import (
    LOG_THE_TRUTH,
    Finding,
    named_in,
)
from reweigh.evaluation.diagnostics._sampling import Ranges, Sample

_ACTION_GROUPS = 128  # more actions than these are tested in groups
_TIED_TO_REWARD = 0.3  # a correlation, within actions
_LOOSE = 0.2  # a correlation with the action. A rule's own columns have more
_TOLD, _COPY = 0.75, 0.98  # correlations with the reward: of a side of a column, and of the whole
_TOLD_OF_NOTHING = 0.6
_TWO_HUMPS, _QUIET = 0.2, 0.25  # ratios of variances. Half of a uniform column has 0.25
_SETTLED, _WIDE_FUNNEL = 0.02, 0.2
_FUNNEL_EVIDENCE = 14.0  # nats: chance alone passes this less than once in a million times
_HARMLESS = 0.5  # standard errors
_FEWEST_ROUNDS = 20
_MOST_TERMS, _MOST_PAIRED, _MOST_FOLLOWED = 200, 16, 4
_STAKES, _MOST_OFFERED_VALUES = np.array([0.02, 0.2, 0.9]), 10_000_000
_FEWEST_FOR_SIGNS, _OPENING_ROUNDS, _OPENING_VALUES = 10, 16_384, 500_000
_ADVICE = "If so, leave it out with --ignore."
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|index))$|[a-z](Id|ID)$")


class Dependent(NamedTuple):
    name: str
    action: int  # that it depends on most surely
    surprise: float
    # A logger that follows a feature, and logs probabilities that do not, leaves the same trace.
    # This is set if the column is plainly an outcome, or if such a logger would bias nothing.
    is_outcome: bool
    is_loose: bool = False  # whether it goes by the action little, or far less than by the reward
    is_harmless: bool = False  # whether a logger that followed it would bias nothing


class FeatureTests(NamedTuple):
    dependent: list[Dependent]  # the surest first
    telling: list[str]  # columns that all but give the reward, whichever action was played


def feature_tests(
    sample: Sample, n_actions: int, alpha: float, unvouched: Collection[str] = ()
) -> FeatureTests:
    """A telling column is tested at level `alpha`, and all the others together at a tenth of it."""
    if not sample.contexts.names or sample.rounds.size < _FEWEST_ROUNDS:
        return FeatureTests([], [])
    plays = _Plays(sample, n_actions)
    dependent, telling = [], []
    for name, values, ranges in sample.ranges():
        sets = np.vstack([ranges.members, 1 - ranges.members])
        counts = np.bincount(ranges.bins, minlength=sets.shape[1])
        sets = sets[(sets @ counts > 0) & (sets @ counts < len(values))]
        if not len(sets):
            continue
        level = alpha / 10 / len(sample.contexts.names) / len(sets)
        tells = plays.is_told_by(values, ranges, name in sample.contexts.categories)
        if tells := tells or plays.is_funnel(values, ranges, sets):
            telling.append(name)
            level = alpha
        surprise, action, pull = plays.dependence(ranges, sets, counts)
        if is_set := set_by_action(values, sample.rounds.actions):
            # A nearly greedy logger would hide this from the bet for long.
            again = ranges.bins != counts.argmax()
            again[np.unique(sample.rounds.actions, return_index=True)[1]] = False
            surprise = max(surprise, -np.log(sample.rounds.propensities[again]).sum() / 2)
        if surprise > math.log(plays.groups / level):
            tie = plays.tie_to_reward(ranges)
            harmless = name in unvouched and pull * tie * math.sqrt(len(values)) < _HARMLESS
            is_plain = tells or tie > max(_TIED_TO_REWARD, 2 * pull)
            is_outcome = is_plain or harmless or is_set
            is_loose = pull < max(_LOOSE, tie / 2)
            dependent.append(Dependent(name, action, surprise, is_outcome, is_loose, harmless))
    return FeatureTests(sorted(dependent, key=lambda each: -each.surprise), telling)


class _Plays:
    """The actions, weights and rewards of a sample, against which each feature is held."""

    def __init__(self, sample: Sample, n_actions: int) -> None:
        actions, rewards = sample.rounds.actions, sample.rounds.rewards
        self._rewards = rewards / (np.abs(rewards).max() or 1)
        self.groups = min(n_actions, _ACTION_GROUPS)
        self._group = actions % self.groups
        sizes = np.bincount(np.arange(n_actions) % self.groups)
        self._weights = inverse(sample.rounds.propensities) / sizes[self._group] / ROUNDING
        self._squares = self._weights**2
        # As under uniform play: a logger earns more in the contexts that it knows well.
        self._even = self._weights / self._weights.sum()
        self._ess = 1 / (self._even @ self._even)
        self._score = self._standardised(self._rewards)
        # The rounds that earned more than the least of their action, and less than the most.
        self._unusual = []
        for signed in (self._rewards, -self._rewards):
            least = np.full(n_actions, np.inf)
            np.minimum.at(least, actions, signed)
            if (unusual := signed > least[actions]).mean() < 1 - _FEWEST_ROUNDS / len(rewards):
                self._unusual.append(unusual * self._even)

    def dependence(
        self, ranges: Ranges, sets: np.ndarray, counts: np.ndarray
    ) -> tuple[float, int, float]:
        """The best bet's log wealth, its action, and about what correlation it stands for."""
        groups, size = ranges.bins * self.groups + self._group, len(counts) * self.groups
        total, squares = (
            sets @ np.bincount(groups, term, size).reshape(len(counts), -1)
            for term in (self._weights, self._squares)
        )
        offers = (sets @ counts)[:, None]
        gains, squares = total - offers, np.maximum(squares - 2 * total + offers, 1e-9)
        wealth = best_log_wealth(gains, squares)
        best = np.unravel_index(wealth.argmax(), wealth.shape)
        pull = 1.6 * gains[best] / math.sqrt(squares[best] * len(groups))
        return float(wealth[best]), int(best[1]), float(pull)

    def is_told_by(self, values: np.ndarray, ranges: Ranges, is_category: bool) -> bool:
        """Whether the column is the reward again, or a flag for whether there was any.

        A good predictor is neither: it varies by degrees, and leaves as much noise on each side.
        """
        even, score = self._even, self._score
        sizes, sums = (np.bincount(ranges.bins, even * each) for each in (1, score))
        means = sums / np.maximum(sizes, 1e-12)
        if means @ sums < _TOLD_OF_NOTHING**2 / 2:  # its coarse bins tell too little
            return False
        least = np.fmin.reduce(values)
        keys = (
            means[ranges.bins] if is_category else np.nan_to_num(values, nan=least - abs(least) - 1)
        )
        own = self._standardised(keys / np.abs(keys).max())
        if abs(even @ (own * score)) > _COPY + 1 / self._ess and not is_category:
            return True
        levels = np.unique(keys, return_inverse=True)[1]
        shares, totals = (np.bincount(levels, even * each).cumsum()[:-1] for each in (1, score))
        cuts = np.abs(totals) / np.sqrt((shares - shares**2).clip(1e-9))
        if (told := cuts.max(initial=0) - 1 / math.sqrt(self._ess)) < _TOLD_OF_NOTHING:
            return False
        sides = [levels <= cuts.argmax(), levels > cuts.argmax()]
        (quiet, loud), within = (
            sorted(float(np.cov(each[side], aweights=even[side], ddof=0)) for side in sides)
            for each in (score, own)
        )
        is_flag = within[0] < 1e-12 or within[1] < _TWO_HUMPS
        if told > _TOLD and is_flag and (quiet < _QUIET * loud or len(np.unique(score)) == 2):
            return True
        # By degrees, as with pages viewed: on one side nearly all earn nothing, and amounts vary.
        nothing = max(np.mean(self._rewards[side] == 0) for side in sides)
        return bool(nothing > 0.9 and len(np.unique(score)) > 2)

    def is_funnel(self, values: np.ndarray, ranges: Ranges, sets: np.ndarray) -> bool:
        """Whether one value of the column settles the reward, as no click means no sale."""
        shares = self._sums(ranges, sets, self._even)
        for unusual in self._unusual:
            inside, overall = self._sums(ranges, sets, unusual), unusual.sum()
            rest = (overall - inside) / np.maximum(1 - shares, 1e-9)
            evidence = -self._ess * shares * np.log1p(-overall * (1 - 1e-9))
            settled = (inside <= np.minimum(_SETTLED * shares * rest, overall / 10)) & (
                evidence > _FUNNEL_EVIDENCE
            )
            # A small group that never buys is no sign of anything. One that always does is.
            for members in sets[settled & ((shares > _WIDE_FUNNEL) | (overall > 0.5))]:
                is_in = members[ranges.bins] > 0
                if any(len(np.unique(values[side])) == 1 for side in (is_in, ~is_in)):
                    return True
        return False

    def tie_to_reward(self, ranges: Ranges) -> float:
        """The correlation ratio of the reward on the feature's bins, beyond the action."""
        finer = ranges.bins * self.groups + self._group
        before, after = (_variance_within(groups, self._rewards) for groups in (self._group, finer))
        return math.sqrt(max(1 - after / before, 0)) if before > 1e-20 else 0.0

    def _sums(self, ranges: Ranges, sets: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return sets @ np.bincount(ranges.bins, terms, sets.shape[1])

    def _standardised(self, values: np.ndarray) -> np.ndarray:
        centred = values - self._even @ values
        spread = math.sqrt(self._even @ centred**2)
        return centred / spread if spread > 1e-10 else 0 * centred


def _variance_within(groups: np.ndarray, values: np.ndarray) -> float:
    residuals, count = centred(groups, values), int(np.count_nonzero(np.bincount(groups)))
    return float(residuals @ residuals) / max(len(values) - count, 1)


def followed_together(sample: Sample, names: Collection[str], alpha: float) -> list[str]:
    """The features that the actions follow most, if together they follow them beyond chance.

    A rule may weigh many features, each too lightly to show, or go by the product of two. So the
    gaps 1{A = a} - g(a) get a score test against all the features, and one against their products.
    """
    assert sample.rounds.probabilities is not None
    singles, numbers = [], []
    for name, _, ranges in sample.ranges():
        if name in names and name in sample.contexts.categories:
            singles += [([name], 1.0 * (ranges.bins == each)) for each in np.unique(ranges.bins)]
        elif name in names:
            numbers.append(([name], ranges.bins - ranges.bins.mean()))
    pairs = [(a + b, x * y) for (a, x), (b, y) in combinations(numbers[:_MOST_PAIRED], 2)]
    actions = np.argsort(-np.bincount(sample.rounds.actions))[:_MOST_FOLLOWED]
    for terms in filter(None, [(numbers + singles)[:_MOST_TERMS], pairs]):
        matrix = np.column_stack([values - values.mean() for _, values in terms])
        for action in actions[: 1 if len(actions) == 2 else None]:
            chances = sample.rounds.probabilities[:, action]
            gaps = (sample.rounds.actions == action) - chances
            # Either variance alone would raise false alarms on a rare level with a rare action.
            covariance = (matrix.T * (gaps**2 + chances * (1 - chances)) / 2) @ matrix
            scores = gaps @ matrix
            solution, _, rank, _ = np.linalg.lstsq(covariance, scores, rcond=1e-9)
            if rank and chdtrc(rank, scores @ solution) < alpha / 2 / len(actions):
                surest = np.argsort(-(scores**2) / covariance.diagonal().clip(1e-9))[:3]
                return [*dict.fromkeys(name for term in surest for name in terms[term][0])]
    return []


def dependent_action_features(
    rounds: Rounds, catalogue: Catalogue, alpha: float
) -> list[Dependent]:
    """Candidates' features that depend on which was played, as a flag for "clicked" does.

    If a feature is known before the action, and m of a round's candidates lie in some range of it,
    then 1{the played one lies there} / (m·g) has a mean of at most 1. That is bet against.
    Features that never change cannot know what was played.
    """
    table = catalogue.features
    if rounds.offers is None or catalogue.is_fixed or not table.names:
        return []
    rounds = rounds.take(
        slice(None, None, rounds.offers.size * len(table.names) // _MOST_OFFERED_VALUES + 1)
    )
    assert rounds.offers is not None
    round_of, place = np.nonzero(rounds.offers >= 0)
    entries, is_played = rounds.offers[round_of, place], place == rounds.actions[round_of]
    weights, found = inverse(rounds.propensities)[:, None] / ROUNDING, []
    for name, column in zip(table.names, table.matrix.T, strict=True):
        ranges = Ranges.of(column[entries], table.categories.get(name))
        sets, bins = np.vstack([ranges.members, 1 - ranges.members]).T, ranges.members.shape[1]
        counts = np.bincount(round_of * bins + ranges.bins, minlength=rounds.size * bins)
        inside = counts.reshape(-1, bins) @ sets
        gains = (sets[ranges.bins[is_played]] * weights / np.maximum(inside, 1) - 1) * (inside > 0)
        # A range that holds the whole offer tests the propensities alone.
        gains[inside == counts.reshape(-1, bins).sum(axis=1, keepdims=True)] = 0
        wealth = max(float(np.log1p(stake * gains).sum(axis=0).max()) for stake in _STAKES)
        if wealth > math.log(len(_STAKES) * sets.shape[1] * len(table.names) / alpha):
            found.append(Dependent(name, 0, wealth, True))
    return found


def leak_findings(log: BanditLog, explained: Collection[str]) -> Iterator[Finding]:
    """Signs, in the log's first rounds, of a row id or of a candidate's own reward."""
    if len(log) < _FEWEST_FOR_SIGNS:
        return
    size = min(_OPENING_ROUNDS, _OPENING_VALUES // (len(log.feature_names) + 1) + 1000)
    rounds = rounds_of(log[:size])
    kinds = kinds_of(columns_of(log[:size]), header_of(log).kinds)
    for name, values in zip(log.feature_names, rounds.contexts.T, strict=True):
        is_new = name not in explained and kinds[name] in (NUMBER, CATEGORY, CODE)
        if is_new and _is_row_id(name, np.nan_to_num(values), name in header_of(log).categories):
            fault = "looks like a row id, which says nothing about a new round"
            yield Finding("row_id", f"Column {name!r} {fault}.", _ADVICE)
    if (catalogue := header_of(log).catalogue) is None or catalogue.is_fixed:
        return
    assert rounds.offers is not None
    table = catalogue.features
    played = table.matrix[rounds.offers[np.arange(rounds.size), rounds.actions]]
    for name, values in zip(table.names, np.nan_to_num(played).clip(-1e100, 1e100).T, strict=True):
        if name not in (*explained, *table.categories) and _gives_away(values, rounds.rewards):
            fault = "gives away the reward, so it may not be known before the action is chosen"
            yield Finding("reward_leak", f"The candidates' column {name!r} {fault}.", _ADVICE)


def _is_row_id(name: str, values: np.ndarray, is_category: bool) -> bool:
    if (values != np.floor(values)).any() or len(np.unique(values)) < 0.95 * len(values):
        return False
    steps = np.diff(values)
    counts_rows = np.ptp(values) < 1.05 * len(values) or (steps > 0).all() or (steps < 0).all()
    return is_category or bool(counts_rows or _ID_NAME.search(name))


def _gives_away(values: np.ndarray, rewards: np.ndarray) -> bool:
    """Whether a threshold parts two rewards, or a line gives them all."""
    levels, counts = np.unique(rewards, return_counts=True)
    if len(rewards) - counts.max() < 3 or values.std() == 0:
        return False
    if len(levels) == 2:
        low, high = (values[rewards == level] for level in levels)
        return bool(low.max() < high.min() or high.max() < low.min())
    return bool(abs(np.corrcoef(values, rewards / np.abs(rewards).max())[0, 1]) > 0.99)


def on_dependent_features(log: BanditLog, dependent: list[Dependent]) -> Iterator[Finding]:
    if doubtful := [each for each in dependent if not each.is_outcome]:
        names = listed([each.name for each in doubtful])
        yield Finding(
            "probability_mismatch",
            "The logged probabilities do not match what was played: the play of "
            f"{named_in(log, (log.action_labels[doubtful[0].action],))} follows {names} more "
            "than they say.",
            f"If that is recorded after the action, leave it out with --ignore. If not: "
            f"{LOG_THE_TRUTH}",
            serious=True,
        )
    if outcomes := [each.name for each in dependent if each.is_outcome]:
        it, verb = ("they", "depend") if outcomes[1:] else ("it", "depends")
        yield Finding(
            "feature_after_action",
            f"The column{'s' * (len(outcomes) > 1)} {listed(outcomes, 20)} {verb} on the action, "
            f"so {it} must have been recorded after it. Estimates and learned policies leave out "
            "such features.",
            "Name each in --metrics or --ignore. If one was known before the action after all, "
            "the propensities are wrong, and so is every estimate.",
            serious=True,
        )


def on_targeted_shares(followed: str) -> Finding:
    return Finding(
        "probability_mismatch",
        f"The actions follow {followed}, so their shares are not the chances that they had.",
        "Name a column that was recorded after the action in --metrics or --ignore. If the split "
        "differed by a column's levels, use --propensity shares:COLUMN, and if it changed over "
        "time, --time. If a rule or a bandit chose, give its propensities, or fit them with "
        "--propensity estimate.",
        serious=True,
    )


def on_telling_features(names: Sequence[str]) -> Iterator[Finding]:
    for name in names:
        yield Finding(
            "reward_leak",
            f"Column {name!r} gives away much of the reward, as an outcome does, so no policy may "
            "read it.",
            "If it is known before the action, name it in --features. If not, name it in --metrics "
            "or --ignore.",
        )


def on_changing_shares(log: BanditLog, dates: Dependent) -> Finding:
    return Finding(
        "probability_mismatch",
        "The logged probabilities do not match what was played: the share of "
        f"{named_in(log, (log.action_labels[dates.action],))} changes with the dates in "
        f"{dates.name!r}, as in a test that was ramped up.",
        "Give each round the chance that held at its own time, as --propensity shares does. If "
        "those dates came after the action, name its own time with --time, or remove them.",
        serious=True,
    )
