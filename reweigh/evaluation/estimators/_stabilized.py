"""The default interval. The numbered steps are those of docs/method.md."""

import math
from typing import NamedTuple, Self

import numpy as np

from reweigh._support.compiling import compiled
from reweigh.data.extras import KEPT_SHARE
from reweigh.data.log import BanditLog, header_of, rounds_of
from reweigh.data.units import INFERRED
from reweigh.evaluation._weights import BatchStarts, as_played, at_played
from reweigh.evaluation.diagnostics._exploration import gammas
from reweigh.evaluation.estimators._moments import GROUPS, quantile, unit_groups
from reweigh.evaluation.estimators._protocol import UNBOUNDED, Interval, Question, WeightedRounds

_MINOR_PLAY = 0.025  # of a policy's whole weight
_GROUPS_WHILE_GROWING = 251  # every look at a growing log goes through them all, for every arm


class StabilizedTally:
    """With `growing`, more rounds may follow those of the question's log."""

    def __init__(self, question: Question, growing: bool = False) -> None:
        log, unit = question.log, header_of(question.log).roles.unit
        self._against, self._rewards = question.against, question.rewards
        # Units that were only inferred may widen the interval, but never narrow it.
        self._by_unit = unit is not None
        self._by_draw = unit in (None, INFERRED) or log.shared_draws
        adjusts = header_of(log).estimated
        self._parts = [
            _Part(sign, ScoreSums(self._by_unit + self._by_draw, adjusts), PossiblePlays())
            for sign in ([1] if question.against == "nothing" else [1, -1])
        ]
        self._residuals = ResidualTails()
        self._time = None
        if question.steady and unit is None:
            is_open = growing or question.start
            horizon, decay = (0, 0.0) if is_open else (len(log), floor_decay(log))
            self._time = TimeWeights(horizon, decay, question.start)
        self._draw_groups = _GROUPS_WHILE_GROWING if growing else GROUPS
        self._draws, self._coins = 0, BatchStarts()

    def add(self, rounds: WeightedRounds) -> None:
        block, chances = rounds.log, rounds.chances
        difference, logger = map(chances.totals, (chances.difference, chances.logger))
        is_new = self._coins.of(block.batches) if block.shared_draws else np.ones(len(block), bool)
        # 1. Scores, from a reward model of other rounds.
        predictions, origin = chances.means(rounds.predictions, block), self._rewards.origin
        self._residuals.add(block.rewards - at_played(rounds.predictions, block))
        # 2. Time weights. A round also stands for those like it that the logger dropped.
        weights = np.ones(len(block))
        if self._time:
            roots = chances.totals(chances.difference, 0.5)  # since they are summed as squares
            weights = self._time.next(roots, chances.logger, is_new)
        if (kept := rounds_of(block).extras.get(KEPT_SHARE)) is not None:
            weights /= np.nan_to_num(kept, nan=1)
        # 3. Groups of rounds that are independent of one another.
        draws = np.cumsum(is_new) - 1 if block.shared_draws else np.arange(len(block))
        groups = self._groups(unit_groups(block), draws)
        self._draws += int(draws[-1]) + 1
        for part in self._parts:
            if part.sign < 0 and self._against == "logger":  # its weights are 1, so Γ is Y
                policy = as_played(logger, block) * np.reshape(rounds.target.mass, (-1, 1))
                predictions = np.full_like(predictions, origin)
            else:
                policy = np.maximum(part.sign * difference, 0) if rounds.other else difference
            part.scores.add(policy, chances.played, block, predictions, origin, weights, groups)
            part.plays.add(policy, chances.played, block, logger, predictions, origin, weights)

    def merge(self, later: Self) -> None:
        scale = self._time.merge(later._time) if self._time and later._time else 1.0
        self._coins.merge(later._coins)
        self._residuals.merge(later._residuals)
        for part, other in zip(self._parts, later._parts, strict=True):
            theirs = np.arange(other.scores.by_group.shape[1])
            part.scores.merge(other.scores, self._groups(theirs, theirs), scale)
            part.plays.merge(other.plays, scale)
        self._draws += later._draws

    def interval(self, alpha: float) -> Interval:
        rewards = self._rewards
        fits = [(part, part.scores.calibrated()) for part in self._parts]
        # Taken about the mean reward, which so stands in for any action that the log lacks.
        usual = rewards.mean - rewards.origin
        value = sum(part.sign * (fit.value - fit.mass * usual) for part, fit in fits)
        value += rewards.mean * (self._against == "nothing")
        uninformed = any(fit.mass > 0.5 and part.scores.ess < 2 for part, fit in fits)
        if rewards.range == UNBOUNDED and (uninformed or rewards.is_constant):
            return Interval(value)
        errors = np.sum([part.sign * part.scores.by_group @ fit.influence for part, fit in fits], 0)
        sizes = self._parts[0].scores.by_group[..., ONE]
        # 4. The plays that could have been drawn, with the worst rewards that they could have had.
        unseen = np.concatenate([self._unseen(*each) for each in fits], axis=1)
        down, up = unseen / [1, sizes[0].sum()]
        # 5. Empirical likelihood, for each end.
        clusterings = [each[size > 0] for each, size in zip(errors, sizes, strict=True)]
        lower = value - max(reach(each, down, alpha) for each in clusterings)
        upper = value + max(reach(-each, up, alpha) for each in clusterings)
        return Interval(value, lower, upper, (), float(max(map(np.linalg.norm, clusterings))))

    def _groups(self, units: np.ndarray | None, draws: np.ndarray) -> np.ndarray:
        """A row for each way to cluster. `draws` are numbered on from those counted so far.

        They are dealt into groups in turn, which bounds memory and keeps their variance.
        """
        numbers = self._draws + draws
        numbers -= numbers // self._draw_groups * self._draw_groups  # quicker than %
        return np.array([units, numbers][: 1 + self._by_draw]) if self._by_unit else numbers[None]

    def _unseen(self, part: "_Part", fit: "Calibrated") -> np.ndarray:
        """Expected counts and total losses, of plays that would lower and raise the estimate."""
        bins, is_drawn = part.plays.histogram()
        counts, masses, predicted = bins.T
        losses = usual = masses * self._residuals.worst(counts[::-1].cumsum()[::-1])
        if self._rewards.range != UNBOUNDED:
            imputed = (self._rewards.origin + fit.intercept) * masses + fit.slope * predicted
            losses = ((np.outer(self._rewards.range, masses) - imputed) * [[-1], [1]]).clip(0)
            if self._rewards.stated_range is None:
                # Of many uneven chances some are tiny, and that is no reason to expect a click.
                is_minor = is_drawn & (masses < _MINOR_PLAY * counts * masses.sum())
                losses = np.where(is_minor, np.minimum(losses, usual), losses)
        return np.stack([np.column_stack([counts, each]) for each in losses[:: part.sign]])


class _Part(NamedTuple):
    """A policy, or one sign of the difference between two. A lead is one part less another."""

    sign: int
    scores: "ScoreSums"
    plays: "PossiblePlays"


# Step 1: the doubly robust scores of one policy, summed by group.

# Each is times h: 1, the policy's mass Σ_a f, its prediction Σ_a f·m, then w, wY and w·m(A).
ONE, MASS, PREDICTED, WEIGHT, EARNED, WEIGHTED_PREDICTION = range(6)
TERMS = 6


class Calibrated(NamedTuple):
    value: float
    mass: float  # the mean of Σ_a f, which is below 1 for one sign of a difference
    intercept: float
    slope: float
    influence: np.ndarray  # on each term; it turns a group's sums into its part of the error


class ScoreSums:
    """Γ = Σ_a f·μ + w(Y - μ), with μ = b + s·m for the reward model's m.

    Γ is linear in b and s, so they can wait until the end. The slope s is that of Y on m where
    the policy agreed with the logger, and switches off a model that predicts nothing. The
    intercept b makes the weighted residuals sum to 0, which self-normalises the estimate.

    Where propensities are estimates, the model `adjusts` for what they miss, and s stays at 1.
    """

    def __init__(self, clusterings: int, adjusts: bool = False) -> None:
        self._adjusts = adjusts
        self.by_group = np.zeros((clusterings, 0, TERMS))
        self._regression = np.zeros(7)  # Σ f(A) times 1, m, Y, m², mY and Y²; then Σ(hw)²

    def add(
        self,
        policy: np.ndarray,
        played: np.ndarray,
        block: BanditLog,
        predictions: np.ndarray,
        origin: float,
        time_weights: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        """Rewards and predictions are counted from `origin`."""
        self._make_room(groups)
        rounds = (
            played,
            block.propensities,
            block.rewards,
            predictions,
            origin,
            time_weights,
            groups,
        )
        _add_scores(self.by_group, self._regression, policy, *rounds)

    def merge(self, later: Self, groups: np.ndarray, scale: float) -> None:
        """`groups` says where each of its groups goes, and `scale` multiplies its time weights."""
        self._make_room(groups)
        for sums, places, theirs in zip(self.by_group, groups, later.by_group, strict=True):
            np.add.at(sums, places, scale * theirs)
        self._regression += later._regression * np.append(np.ones(6), scale**2)

    @property
    def ess(self) -> float:
        squares = self._regression[6]
        return float(self.by_group[0, :, WEIGHT].sum() ** 2 / squares) if squares else 0.0

    def calibrated(self) -> Calibrated:
        sums = np.ones(self.by_group.shape[1]) @ self.by_group[0]
        total, weight = sums[ONE], sums[WEIGHT]
        slope, intercept, leverage = 1.0, 0.0, 0.0  # for a policy that was never played
        if weight:
            slope, leverage = 1.0 if self._adjusts else self._slope(), sums[MASS] / weight
            intercept = (sums[EARNED] - slope * sums[WEIGHTED_PREDICTION]) / weight
        value = (intercept * sums[MASS] + slope * sums[PREDICTED]) / total
        residual = np.array([-intercept, 1, -slope]) * leverage
        influence = np.array([-value, intercept, slope, *residual]) / total
        return Calibrated(float(value), float(sums[MASS] / total), intercept, slope, influence)

    def _make_room(self, groups: np.ndarray) -> None:
        if (missing := int(groups.max(initial=0)) + 1 - self.by_group.shape[1]) > 0:
            self.by_group = np.pad(self.by_group, [(0, 0), (0, missing), (0, 0)])

    def _slope(self) -> float:
        """Shrunk as if by one more round, in which Y varied as usual and m did not follow."""
        count = self._regression[0]
        m, y, mm, my, yy = self._regression[1:6] / count
        spread = mm - m * m + (yy - y * y) / count
        return min(max((my - m * y) / spread, 0.0), 1.0) if spread > 1e-12 * (mm + yy) else 0.0


@compiled(error_model="numpy")
def _add_scores(
    by_group: np.ndarray,
    regression: np.ndarray,
    policy: np.ndarray,
    actions: np.ndarray,
    propensities: np.ndarray,
    rewards: np.ndarray,
    predictions: np.ndarray,
    origin: float,
    time_weights: np.ndarray,
    groups: np.ndarray,
) -> None:
    step = int(len(policy) > 1)
    for t in range(len(actions)):
        # An unsigned index needs no test for counting from the end.
        row, played = np.uint64(t * step), np.uint64(actions[t])
        mass = predicted = 0.0
        for action in range(policy.shape[1]):
            mass += policy[row, action]
            predicted += policy[row, action] * (predictions[t, action] - origin)
        chosen, m, y = policy[row, played], predictions[t, played] - origin, rewards[t] - origin
        h = time_weights[t]
        w = h * chosen / propensities[t]
        for clustering in range(len(groups)):
            group = np.uint64(groups[clustering, t])
            for term, amount in enumerate((h, h * mass, h * predicted, w, w * y, w * m)):
                by_group[clustering, group, term] += amount
        for term, amount in enumerate((1.0, m, y, m * m, m * y, y * y)):
            regression[term] += chosen * amount
        regression[6] += w * w


# Step 2: weights h_t that favour the rounds in which the logger explored where the policy goes.

_MEMORY = 0.05  # share of the rounds so far over which the variance is averaged
_LEAST_MEMORY = 5.0
_FASTEST_DECAY = 0.7
_VISIBLE_WEIGHT = 1e4
_STEPS = 2**13  # a share is worked out again once the rounds so far, or left, change by 1 in these
_WINDOW = 500  # rounds, at most, on which the floor is read


def floor_decay(log: BanditLog) -> float:
    """β of the logger's least probability, taken to fall like t^-β from a tenth of the log on."""
    size = min(len(log) // 20, _WINDOW)
    if not size:
        return 0.0
    early, late = (
        np.median(gammas(rounds_of(log[stop - size : stop]), log.n_actions).clip(max=1e100))
        for stop in (len(log) // 10 + size // 2, len(log))
    )
    return float(np.clip(np.log10(late / early), 0, _FASTEST_DECAY))


class TimeWeights:
    """Given `decay`, each weight is fixed before its round, and Σ h²v comes to 1.

    v_t is the recent mean of E[w²]. A round spends the share of what is left of that budget which
    it would get if 1/v went on decaying as it has so far or, with the chance 1 - 1/v, as fast as
    the logger's floor does (`decay`). So a steady logger gives equal weights, and one that starves
    the policy gives h ∝ 1/v, which has the least variance. This is the two-point stick-breaking of
    Hadad et al. (2021). With a `horizon` of 0, h²v is 1 in every round.

    A later stretch of a log is counted in that way, from the row `start`. It is then scaled to
    the share that the rule gives all its rounds together, going by the earlier stretches alone.
    """

    def __init__(self, horizon: int, decay: float = 0.0, start: int = 0) -> None:
        self._horizon, self._decay, self._start = horizon, decay, start
        self._state = np.array([0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0])

    def next(self, policy: np.ndarray, logger: np.ndarray, may_change: np.ndarray) -> np.ndarray:
        terms = self._horizon, self._decay, self._start
        return _time_weights(self._state, policy, logger, may_change, *terms)

    def merge(self, later: Self) -> float:
        """Gives the factor for the later stretch's weights."""
        seen, variance, mean_precision, budget = self._state[:4]
        rounds, self._state = later._state[0], later._state.copy()
        if not (seen and self._horizon):
            return 1.0
        precision, horizon = 1 / max(variance, 1), self._horizon
        power = min(max(precision / mean_precision, 1 - _FASTEST_DECAY), 1)
        own, fastest = (
            ((seen + rounds) ** each - seen**each) / (horizon**each - seen**each)
            for each in (power, min(1 - self._decay, power))
        )
        spent = budget * (precision * own + (1 - precision) * fastest)
        mean_precision += (later._state[2] - mean_precision) * rounds / (seen + rounds)
        self._state[:4] = seen + rounds, later._state[1], mean_precision, budget - spent
        return math.sqrt(spent / rounds)


@compiled(error_model="numpy")
def _time_weights(
    state: np.ndarray,
    policy: np.ndarray,
    logger: np.ndarray,
    may_change: np.ndarray,
    horizon: int,
    decay: float,
    start: int,
) -> np.ndarray:
    squares = np.empty(len(logger))
    seen, variance, mean_precision = state[0], state[1], state[2]
    budget, square, share, due = state[3], state[4], state[5], state[6]
    step = int(len(policy) > 1)
    for t in range(len(logger)):
        # An action too rare ever to be drawn harms an estimate by its absence, not by its weight.
        floor, second_moment = 1 / (_VISIBLE_WEIGHT + start + seen), 0.0
        row = np.uint64(t * step)
        for action in range(logger.shape[1]):
            second_moment += policy[row, action] ** 2 / max(logger[t, action], floor)
        # Looking at round t's own context would bias the estimate, so only the first does.
        variance = variance if seen else second_moment
        seen += 1
        precision, latest = 1 / max(variance, 1.0), 1 / seen
        mean_precision += (precision - mean_precision) * latest
        if may_change[t]:
            if horizon and seen >= due:
                due = seen + min(seen, horizon - seen) // _STEPS
                # If 1/v falls like t^-β, it stands at 1 - β times its mean so far.
                power = min(max(precision / mean_precision, 1 - _FASTEST_DECAY), 1.0)
                share = _share(seen, horizon, power)
                if 1 - decay < power:
                    share = precision * share + (1 - precision) * _share(seen, horizon, 1 - decay)
            square = (share * budget if horizon else 1.0) * precision
        squares[t] = square
        budget = max(budget - square * max(variance, 1.0), 0.0)
        variance += (second_moment - variance) * min(latest * (1 / _MEMORY), 1 / _LEAST_MEMORY)
    state[0], state[1], state[2] = seen, variance, mean_precision
    state[3], state[4], state[5], state[6] = budget, square, share, due
    return np.sqrt(squares)


@compiled(error_model="numpy")
def _share(t: float, horizon: int, power: float) -> float:
    """Round t's share of the sum of s^(power - 1) from t to the horizon."""
    return 1 / (1 + t * ((horizon / t) ** power - 1) / power)


# Step 4: the plays that a log could have held and does not, and their worst rewards.

_OCTAVES, _BINS_AN_OCTAVE = 32, 8  # each way from a weight of 1
_BINS = 2 * _OCTAVES * _BINS_AN_OCTAVE
_KEPT_RESIDUALS = 1000
_LARGER_SAMPLE = 3
_WIDEST_TAIL = 0.1


class PossiblePlays:
    """A histogram of a policy's choices by their weight h·f/g, whether or not they were drawn."""

    def __init__(self) -> None:
        # The plays that were to be expected, Σg, their weight, Σh·f, and that times predictions.
        # The second of each pair is for plays that are known of only because they were drawn.
        self._bins = np.zeros((_BINS, 2, 3))

    def add(
        self,
        policy: np.ndarray,
        played: np.ndarray,
        block: BanditLog,
        logger: np.ndarray,
        predictions: np.ndarray,
        origin: float,
        time_weights: np.ndarray,
    ) -> None:
        rounds = logger, predictions, origin, time_weights, played
        _add_plays(self._bins, policy, *rounds, block.has_probabilities)

    def merge(self, later: Self, scale: float) -> None:
        """`scale` multiplies its time weights."""
        places = np.arange(len(self._bins)) + round(_BINS_AN_OCTAVE * math.log2(scale))
        np.add.at(self._bins, places.clip(0, len(places) - 1), later._bins * [1, scale, scale])

    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """A row for each bin that holds any, from the lightest, and which are of drawn plays."""
        places, drawn = np.nonzero(self._bins[..., 1] > 0)
        return self._bins[places, drawn], drawn > 0


class ResidualTails:
    """The largest errors of the reward model, downwards and upwards, over all actions."""

    def __init__(self) -> None:
        self._rounds = 0
        self._tails = [np.empty(0), np.empty(0)]  # sorted

    def add(self, residuals: np.ndarray) -> None:
        self._rounds += len(residuals)
        self._keep(-residuals, residuals)

    def merge(self, later: Self) -> None:
        self._rounds += later._rounds
        self._keep(*later._tails)

    def _keep(self, down: np.ndarray, up: np.ndarray) -> None:
        for side, errors in enumerate((down, up)):
            kept = self._tails[side]
            if len(kept) == _KEPT_RESIDUALS:
                errors = errors[errors > kept[0]]
            if len(errors) > _KEPT_RESIDUALS:
                errors = np.partition(errors, -_KEPT_RESIDUALS)[-_KEPT_RESIDUALS:]
            self._tails[side] = np.sort(np.append(kept, errors))[-_KEPT_RESIDUALS:]

    def worst(self, plays: np.ndarray) -> np.ndarray:
        """How far down and up samples would reach that were a few times as large as `plays`."""
        shares = 1 / np.maximum(_LARGER_SAMPLE * plays, 1 / _WIDEST_TAIL)
        tails = np.array(self._tails)[:, ::-1]
        counts = np.ceil(shares * self._rounds).astype(int).clip(max=tails.shape[1])
        margin = 1 + 3 / self._rounds  # a handful of rewards says little of their own range
        return margin * (tails.cumsum(axis=1)[:, counts - 1] / counts).clip(0)


@compiled(error_model="numpy")
def _add_plays(
    bins: np.ndarray,
    policy: np.ndarray,
    logger: np.ndarray,
    predictions: np.ndarray,
    origin: float,
    time_weights: np.ndarray,
    actions: np.ndarray,
    exact: bool,
) -> None:
    step = int(len(policy) > 1)
    for t in range(len(logger)):
        row, h, played = np.uint64(t * step), time_weights[t], -1 if exact else actions[t]
        for action in range(logger.shape[1]):
            mass, chance = h * policy[row, action], logger[t, action]
            if mass > 0 and chance > 0:
                # A float's leading bits are its logarithm, near enough.
                weight = mass / chance
                place = int(np.float64(weight).view(np.int64) >> 49) - 1023 * _BINS_AN_OCTAVE
                own = np.uint64(min(max(place + _BINS // 2, 0), _BINS - 1))
                # An even share hides uneven chances, so a play that was drawn counts in full.
                drawn = np.uint64(action == played)
                count, total = (1.0, weight) if drawn else (chance, mass)
                bins[own, drawn, 0] += count
                bins[own, drawn, 1] += total
                bins[own, drawn, 2] += total * (predictions[t, action] - origin)


# Step 5: how far a mean can move before the log becomes too unlikely.


def reach(errors: np.ndarray, unseen: np.ndarray, alpha: float) -> float:
    """How far below its estimate the truth may lie.

    `errors` are the groups' terms z, which sum to 0. Each row of `unseen` holds the expected
    count ν of some plays, and the loss L if all of them had the worst reward. The result is

        min over λ of [c - Σ ln(1 + λz) + Σ max(λL - ν, 0)] / λ
    """
    unseen = unseen[unseen[:, 1] > 0]
    scale = float(
        np.abs(errors).max() + (unseen[:, 1] / np.maximum(unseen[:, 0], 1)).max(initial=0)
    )
    if not scale:
        return 0.0
    errors, unseen = errors / scale, unseen / [1, scale]
    threshold = _threshold(errors, unseen, alpha)
    return scale * _least_bound(errors, unseen, threshold) if threshold < math.inf else math.inf


def _threshold(errors: np.ndarray, unseen: np.ndarray, alpha: float) -> float:
    """c goes from the normal limit's z²/2 to ln(2/α), which is exact when no event was seen."""
    sizes = unseen[:, 1] / np.maximum(unseen[:, 0], 1e-30)
    order = np.argsort(-sizes)
    expected = sizes[order][unseen[order, 0].cumsum() >= 1][:1]  # the worst play that is likely
    squares = errors * errors
    fourth = max(squares @ squares, (expected**4).sum())
    events = squares.sum() ** 2 / fourth if fourth else 0.0  # for clicks, their number
    normal = quantile(math.inf, alpha) ** 2 / 2
    threshold = normal + (math.log(2 / alpha) - normal) / (1 + events)
    return threshold * quantile(len(errors), alpha) ** 2 / 2 / normal


@compiled(error_model="numpy", fastmath={"reassoc"})
def _least_bound(errors: np.ndarray, unseen: np.ndarray, threshold: float) -> float:
    """By bisection of ln λ: the bound falls while the likelihood given up is below c."""
    low, high, least = -25.0, 25.0, np.inf
    if errors.min() < 0:
        high = min(high, -np.log(-errors.min()))
    for _ in range(22):
        stake = np.exp((low + high) / 2)
        curvature = given_up = 0.0
        for error in errors:
            x = stake * error
            small = abs(x) < 0.03
            gap = x * x * (1 / 2 - x * (1 / 3 - x / 4)) if small else x - np.log1p(x)
            curvature += gap
            given_up += x * x / (1 + x) - gap
        for row in range(len(unseen)):
            excess = stake * unseen[row, 1] - unseen[row, 0]
            if excess > 0:
                curvature += excess
                given_up += unseen[row, 0]
        least = min(least, (threshold + curvature) / stake)
        low, high = (np.log(stake), high) if given_up < threshold else (low, np.log(stake))
    return least
