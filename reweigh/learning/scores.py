"""Scores, through which a log reaches a learner, and the risk that ISWERM minimises."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from reweigh._support.validation import real_number, whole_number
from reweigh.data.log import BanditLog, columns_of, header_of
from reweigh.data.places import by_place
from reweigh.data.units import unit_hashes
from reweigh.evaluation._limits import require_scorable
from reweigh.evaluation._weights import action_plays, at_places
from reweigh.learning.task import Logged
from reweigh.policy.matching import PolicyOnLog
from reweigh.protocols import AnyPolicy, RewardModel, require_reward_model


@dataclass(frozen=True)
class Scores:
    """How to estimate every action's reward in every round. `learn` takes one as `scores`.

    Without `clip` and `pessimism`, the scores are unbiased wherever g_t is positive. Those two
    trade bias for variance, and the bound on excess risk no longer holds as stated.

    Args:
        kind: "is" for 1{A=a}·Y/g, or "dr" for μ̂ + 1{A=a}·(Y - μ̂)/g, with μ̂ from earlier batches
            or, in a log of one batch, from its other rounds.
        regressor: For "dr", a scikit-learn regressor that is cloned for each action. By default
            μ̂ is the ridge model that `evaluate` uses.
        clip: The largest value that 1/g may take.
        time_weights: True weighs a round by the inverse of the mean Σ_a 1/g of the rounds before
            it. A number β weighs round t by t^-β. The weights average 1.
        pessimism: How many standard errors to take off an action's score: that many reward
            standard deviations over sqrt(T·g_t(a|x)), or, where the log has only chosen
            propensities, over the root of the number of times the action was played.

    Examples:
        >>> log = BanditLog(None, [0, 1], [1.0, 3.0], propensities=[0.5, 0.25])
        >>> Scores("is").matrix(log).tolist()
        [[2.0, 0.0], [0.0, 12.0]]
    """

    kind: str = "dr"
    _: KW_ONLY
    regressor: RewardModel | None = None
    clip: float | None = None
    time_weights: bool | float = False
    pessimism: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in ("is", "dr"):
            raise ValueError(f"the kind of scores must be 'is' or 'dr', not {self.kind!r}")
        if self.regressor is not None:
            if self.kind == "is":
                raise ValueError("only 'dr' scores use a regressor")
            require_reward_model(self.regressor)
        if self.clip is not None:
            real_number("clip", self.clip, 1.0)
        if not isinstance(self.time_weights, bool):
            real_number("time_weights", self.time_weights, 0.0, 1.0)
        real_number("pessimism", self.pessimism, 0.0)

    def matrix(self, log: BanditLog, *, seed: int = 0) -> np.ndarray:
        """Score a log.

        Args:
            log: The rounds.
            seed: Goes to a regressor that has none.

        Returns:
            An (n, K) matrix, in units of reward. Where the offers are from a large catalogue, it
            has a column for each place of `log.candidates`.
        """
        require_scorable(log := by_place(log))
        return self._matrix(log, whole_number("seed", seed), np.zeros(log.n_actions))[0]

    def _matrix(self, log: BanditLog, seed: int, costs: np.ndarray) -> tuple[np.ndarray, Logged]:
        if header_of(log).estimated:
            from reweigh.models.nuisance import fitted_rewards

            if self.kind == "is":
                raise ValueError(
                    "'is' scores rest on the propensities alone, and this log's are estimates. Use "
                    "the scores 'auto' or 'dr'"
                )
            means = fitted_rewards(log, self.regressor)
        elif self.kind == "dr":
            from reweigh.models.held_out import CrossFittedModel, ForwardModel, ModelRecipe

            catalogue = header_of(log).described_actions
            recipe = ModelRecipe(
                columns_of(log),
                log.n_actions,
                self.regressor,
                seed,
                catalogue,
                kinds=header_of(log).kinds,
                wide=True,
            )
            is_one_batch = log.batches[0] == log.batches[-1] and not log.shared_draws
            crossed = is_one_batch and log.feature_names
            means = (CrossFittedModel if crossed else ForwardModel)(log, recipe).predict(log)
            means = np.require(means, requirements=["C", "W"])
        else:
            means = np.zeros((len(log), log.n_actions))
        scores, logged = corrected(means, log, log.rewards, self.clip)
        scores -= costs
        if self.pessimism:
            scores -= self.pessimism * log.rewards.std() / np.sqrt(_support(log))
        if self.time_weights:
            rescale(scores, logged, _time_weights(log, self.time_weights)[:, None])
        return scores, logged


def corrected(
    means: np.ndarray, log: BanditLog, rewards: np.ndarray, clip: float | None
) -> tuple[np.ndarray, Logged]:
    """Add each round's importance-weighted residual to `means`, in place."""
    played = log.actions[:, None] == np.arange(log.n_actions)
    chances = np.maximum(log.propensities, 1 / (clip or np.inf))
    corrections = (rewards - means[played]) / chances
    means[played] += corrections
    return means, Logged(played, 1 / chances, corrections, unit_hashes(log))


def rescale(scores: np.ndarray, logged: Logged, factors: np.ndarray | float) -> None:
    """Multiply the scores, and the corrections that are part of them, in place."""
    scores *= factors
    logged.corrections[:] *= np.broadcast_to(factors, scores.shape)[logged.played]


def _support(log: BanditLog) -> np.ndarray:
    """How many rounds' worth of evidence each action has; at least one."""
    if log.probabilities is None:
        return np.maximum(at_places(action_plays(log), log), 1)
    return np.maximum(len(log) * log.probabilities, 1)


def _time_weights(log: BanditLog, rule: bool | float) -> np.ndarray:
    rounds = np.arange(1.0, len(log) + 1)
    if rule is not True:
        weights = (log.first_round + rounds) ** -rule
    else:
        # A weight must be known before its round, or it would bias the scores.
        floor = 1 / max(len(log), 1000)  # so that one freak round does not mute all later ones
        if log.probabilities is None:
            spread = np.maximum(log.propensities, floor) ** -2  # its mean is Σ_a 1/g
        else:
            inverse = 1 / np.maximum(log.probabilities, floor)
            spread = inverse.sum(axis=1, where=log.probabilities > 0)
        weights = rounds / np.cumsum(np.append(log.n_actions**2, spread[:-1]))
    return weights / weights.mean()


def empirical_risk(policy: AnyPolicy, log: BanditLog, reference: AnyPolicy | None = None) -> float:
    """Compute R̂_T(f) = -(1/T) Σ g*(A_t|X_t) / g_t(A_t|X_t) · Y_t · f(A_t|X_t).

    The estimate is unbiased, however the logger adapted, if the policy was fixed without these
    rounds and g_t is positive wherever g*·f is. Neither is checked: `evaluate` does that.

    Args:
        policy: f, in any form that `evaluate` takes.
        log: The rounds.
        reference: g*, a policy. By default it is 1/K, on masked rows too.

    Returns:
        The risk. With the default g*, it is minus the policy's value divided by K.

    Examples:
        >>> log = BanditLog(None, [0, 1], [1.0, 3.0], propensities=[0.5, 0.25])
        >>> empirical_risk([[0, 1], [0, 1]], log)
        -3.0
    """
    log = by_place(log)
    target, weigh = PolicyOnLog(policy, log), Reference(reference, log)
    total = 0.0
    for block in log.blocks():
        played = np.arange(len(block)), block.actions
        shares = weigh.on(block)[played] * target.on(block).probabilities[played]
        total -= float((shares / block.propensities) @ block.rewards)
    return total / len(log)


class Reference:
    """The reference mechanism g* on a log."""

    def __init__(self, reference: AnyPolicy | None, log: BanditLog) -> None:
        self._policy = None if reference is None else PolicyOnLog(reference, log)

    def on(self, block: BanditLog) -> np.ndarray:
        if self._policy is None:
            return np.broadcast_to(
                1 / len(header_of(block).true_labels), (len(block), block.n_actions)
            )
        return self._policy.on(block).probabilities
