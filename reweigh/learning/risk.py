"""The importance-weighted empirical risk that ISWERM minimises."""

import numpy as np

from reweigh.data.log import BanditLog, by_place, header_of
from reweigh.policy.matching import PolicyOnLog
from reweigh.protocols import AnyPolicy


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
