"""Limits on the share of rounds that an action may get, met by putting a price on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from reweigh._support.labels import Label
from reweigh._support.strict_json import Document
from reweigh._support.validation import as_mask, real_number
from reweigh.data.columns import Contexts
from reweigh.data.extras import mix
from reweigh.data.log import BanditLog
from reweigh.evaluation._costs import by_action
from reweigh.learning.auto.pooled_rounds import context_keys
from reweigh.models.featurizer import Featurizer
from reweigh.policy.policy import Rule, best_allowed

_TEMPERATURES = 10.0 ** -np.arange(4)  # in units of the usual gap between two actions
_BARRED = 1e6  # gaps from here on mark actions that a rule never plays
_SLACK = 0.002


def as_limits(max_share: Mapping[Label, float], log: BanditLog) -> np.ndarray:
    if not isinstance(max_share, Mapping):
        raise ValueError(f"max_share must be a dict from actions to shares, not {max_share!r}")
    shares = by_action("max_share names", max_share, log, 1.0)
    limits = np.array([real_number("each max_share", share, 0, 1) for share in shares])
    if limits.sum() < 1 - 1e-9:
        raise ValueError(f"every round needs an action, but max_share adds up to {limits.sum():g}")
    return limits


@dataclass(eq=False)
class BudgetedPolicy(Rule):
    """Plays the action that `rule` prefers most once each has paid its price.

    The prices solve the dual of the linear programme, smoothed at a small `temperature`. Near
    ties are broken by a hash of the context. Where many rounds have one context, a tie must be
    split among them, and so the policy is `stochastic`.
    """

    rule: Rule
    limits: np.ndarray
    prices: np.ndarray
    temperature: float
    stochastic: bool

    @classmethod
    def fit(
        cls, rule: Rule, limits: np.ndarray, features: np.ndarray, mask: np.ndarray | None
    ) -> Self:
        gaps = rule.preferences(features)
        gaps = np.where(True if mask is None else mask, gaps, -np.inf)
        gaps -= gaps.max(axis=1, keepdims=True)
        playable = gaps > -_BARRED
        draws = getattr(rule, "stochastic", False)  # from the softmax of its preferences
        scale = 1.0 if draws else float(-gaps[playable].mean()) or 1.0
        gaps, prices = np.where(playable, gaps / scale, -np.inf), np.zeros(len(limits))
        for temperature in _TEMPERATURES[: 1 if draws else None]:
            prices = _prices(gaps, limits, prices, temperature)
        soft = cls(rule, limits, prices * scale, float(temperature * scale), True)
        wanted = soft.probabilities(features, mask).mean(axis=0)
        if (wanted > limits + _SLACK).any():
            raise ValueError(
                "max_share cannot be met: too many rounds allow no other action that was played"
            )
        if draws:
            return soft
        # Broken ties move the shares, and for good where contexts recur, so price them too.
        gaps = gaps + temperature * _tie_breaks(features, len(limits))
        for cooler in temperature * _TEMPERATURES[1:3]:
            prices = _prices(gaps, limits, prices, cooler)
        hard = replace(soft, prices=prices * scale, stochastic=False)
        got = hard.probabilities(features, mask).mean(axis=0)
        chance = 3 * np.sqrt(wanted * (1 - wanted) / len(features))
        return hard if (np.abs(got - wanted) <= chance).all() else soft

    def preferences(self, features: np.ndarray) -> np.ndarray:
        return self.rule.preferences(features) - self.prices

    def expected_rewards(self, features: np.ndarray) -> np.ndarray | None:
        return self.rule.expected_rewards(features)

    def probabilities(self, contexts: Contexts, mask: ArrayLike | None = None) -> np.ndarray:
        features = self._features(contexts)
        logits = self.preferences(features) / self.temperature
        allowed = as_mask(mask, *logits.shape)
        if not self.stochastic:
            return best_allowed(logits + _tie_breaks(features, logits.shape[1]), allowed)
        shares = softmax(logits if allowed is None else np.where(allowed, logits, -np.inf), axis=1)
        shares[shares < 1e-9] = 0
        return shares / shares.sum(axis=1, keepdims=True)

    def describe(self, encoder: Featurizer, labels: Sequence[Label]) -> str:
        limits = [
            f"{labels[a]} at most {self.limits[a]:.1%}"
            for a in np.flatnonzero(self.limits < 1).tolist()
        ]
        return f"{self.rule.describe(encoder, labels)}\nwith prices that keep {', '.join(limits)}"

    def _state(self) -> Document:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @classmethod
    def _from_state(cls, state: Document) -> Self:
        policy = cls(**state)
        if not (np.isfinite(policy.prices).all() and policy.temperature > 0):
            raise ValueError("the budget's prices are not finite")
        return policy


def _tie_breaks(features: np.ndarray, n_actions: int) -> np.ndarray:
    """Gumbel noise for each action, which depends on the context alone."""
    salts = mix(np.arange(n_actions, dtype=np.uint64))
    bits = mix(context_keys(features)[:, None] + salts) >> np.uint64(12)
    return -np.log(-np.log((bits + 0.5) / 2**52))


def _prices(
    gaps: np.ndarray, limits: np.ndarray, start: np.ndarray, temperature: float
) -> np.ndarray:
    from scipy.optimize import minimize

    rows = np.ascontiguousarray(gaps.T)  # numpy reduces a few long rows fastest

    def dual(prices: np.ndarray) -> tuple[float, np.ndarray]:
        net = rows - prices[:, None]
        best = net.max(axis=0)
        odds = np.exp(np.maximum((net - best) / temperature, -50))
        totals = odds.sum(axis=0)
        value = (best + temperature * np.log(totals)).mean() + prices @ limits
        return value, limits - odds @ (1 / totals) / len(gaps)

    # At this price an action is as good as barred, which a limit of 0 needs.
    most = 30 - gaps[np.isfinite(gaps)].min()
    bounds = [(most * (limit == 0), most * (limit < 1)) for limit in limits]
    options = {"ftol": 1e-13, "gtol": 1e-4, "maxls": 50}
    return minimize(dual, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
