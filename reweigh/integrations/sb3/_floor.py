"""A least probability for each allowed action, in what a model samples and in what it trains."""

from collections.abc import Callable
from typing import Any, Self

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.distributions import CategoricalDistribution

_FORBIDDEN = -1e8  # the logit that sb3-contrib gives a masked action
_ROUNDING = 1e-5  # float32 must not take a probability under the floor


class FlooredDistribution(CategoricalDistribution):
    """`floor` for each allowed action, and the rest shared out by the network's softmax.

    PPO's ratios and A2C's gradients are taken of this too, so they stay on-policy.
    """

    def __init__(self, n_actions: int, floor: float) -> None:
        super().__init__(n_actions)
        self._floor = min(floor * (1 + _ROUNDING), 1 / n_actions)

    def proba_distribution(self, action_logits: torch.Tensor) -> Self:
        self._logits = action_logits
        self.apply_masking(None)
        return self

    def apply_masking(self, masks: Any) -> None:
        allowed = torch.ones_like(self._logits, dtype=torch.bool)
        if masks is not None:
            allowed = torch.as_tensor(masks).to(allowed).reshape(allowed.shape)
        shares = self._logits.masked_fill(~allowed, _FORBIDDEN).softmax(dim=-1)
        rest = (1 - self._floor * allowed.sum(dim=-1, keepdim=True)).clamp(min=0)
        logits = (rest * shares + self._floor).log().masked_fill(~allowed, _FORBIDDEN)
        self.distribution = torch.distributions.Categorical(logits=logits)


def require_floor_fits(floor: float, n_actions: int) -> None:
    if floor * n_actions > 1 + 1e-12:
        raise ValueError(
            f"{n_actions} actions cannot each have a probability of {floor:g}: "
            f"the floor must be at most {1 / n_actions:.6g}"
        )


def impose_floor(model: Any, floor: float) -> Callable[[], None]:
    """Hold `model` to `floor` until the returned function is called, or its training raises.

    SB3 tells no callback about an exception, and `model.save` pickles whatever is set on the
    instance. So the model borrows a subclass, which a checkpoint does not record, and which takes
    itself off when an exception passes through it.
    """
    algorithm, n_actions = type(model), int(model.action_space.n)
    require_floor_fits(floor, n_actions)
    if hasattr(model, "_without_floor"):
        raise ValueError("this model already has a floor: give only one LogCallback a floor")
    policy = model.policy
    own = getattr(policy, "action_dist", None)

    def lift() -> None:
        model.__class__ = algorithm
        if own is not None:
            policy.action_dist = own

    def lifting_on_error(method: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except BaseException:
                lift()
                raise

        return guarded

    def sample_action(self: Any, *arguments: Any, **options: Any) -> Any:
        # Q-learning is off-policy, so more exploration needs no correction.
        least = min(floor * n_actions * (1 + 1e-12), 1.0)
        self.exploration_rate = max(self.exploration_rate, least)
        return DQN._sample_action(self, *arguments, **options)

    members: dict[str, Any] = {"_without_floor": algorithm}
    for name in ("collect_rollouts", "train", "dump_logs"):
        members[name] = lifting_on_error(getattr(algorithm, name))
    if own is None:
        members["_sample_action"] = sample_action
    else:
        policy.action_dist = FlooredDistribution(n_actions, floor)
    model.__class__ = type(algorithm.__name__, (algorithm,), members)
    return lift
