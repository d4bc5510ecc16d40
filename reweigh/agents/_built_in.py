"""The built-in agents. Each declares a model and a strategy."""

import sys
from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

from reweigh._support.validation import as_vector, real_number, whole_number
from reweigh.agents import _strategies as strategies
from reweigh.agents._agent import ModelAgent
from reweigh.agents._compiled import CompiledModel, Counts, Lines, NoModel
from reweigh.agents._model_choice import ModelChoice, ModelName
from reweigh.data.amounts import CELLS
from reweigh.data.lineage import Lineage
from reweigh.data.log import BanditLog
from reweigh.protocols import RewardModel

Range: TypeAlias = tuple[float, float] | None
_AUTO_GAMMA = 4.0
_OPTIMISTIC_GAMMA, _OPTIMISM = 64.0, 1.2  # the second is in posterior deviations


class _Explorer(ModelAgent):
    """An agent whose model is a setting. `noise` and `with_deviations` are as for `Lines`."""

    def __init__(
        self,
        n_actions: int | None,
        action_range: Range,
        strategy: strategies.Strategy,
        model: ModelName,
        penalty: float = 1.0,
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
        *,
        noise: float = 1.0,
        with_deviations: bool = False,
    ) -> None:
        if model not in ("ridge", "logistic", "kernel"):
            raise ValueError(
                f"model must be 'ridge', 'logistic' or 'kernel', not {model!r}. "
                "A scikit-learn regressor goes in `regressor`"
            )
        if not real_number("discount", discount, 0, 1):
            raise ValueError("discount must be above 0, and is usually near 1, such as 0.999")
        if regressor is not None and (model, discount) != ("ridge", 1):
            raise ValueError("a regressor takes the place of `model`, and has no `discount`")
        self.penalty = real_number("penalty", penalty, 0, strict=True)
        self.model, self.discount = model, float(discount)
        self.regressor, self.seed = regressor, whole_number("seed", seed)
        if action_range is not None and (
            model == "logistic" or regressor is not None or penalty != 1
        ):
            raise ValueError(
                "the model of amounts is 'ridge' or 'kernel', with no regressor, and it finds "
                "its own penalty"
            )
        lines = Lines(self.penalty, noise, with_deviations)
        choice = ModelChoice(lines, model, self.discount, regressor, self.seed)
        super().__init__(n_actions, action_range, strategy, choice)


class AutoAgent(_Explorer):
    """The agent to use first. It has nothing to tune.

    It takes numbers of any scale, texts, dates, codes, lists and missing values, and rewards of any
    kind or scale. It weights actions by their inverse gaps, as `SquareCB` does, over optimistic
    values from the "kernel" model.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
            It is up to four times that while the rewards vary by less than a quarter of their mean.
        floor_decay: How fast that share falls.

    Examples:
        >>> agent = AutoAgent(2)
        >>> rounds = {"city": ["Rome", "Rome", "Oslo", "Oslo"] * 50, "age": [31, None] * 100}
        >>> agent.update(rounds, [0, 1, 1, 0] * 50, [20.0, 0.0, 20.0, 0.0] * 50)
        >>> agent.probabilities({"city": ["Rome"], "age": [31]}).round(1).tolist()
        [[1.0, 0.0]]
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        action_range: Range = None,
        floor: float = 1.0,
        floor_decay: float = 0.5,
    ) -> None:
        self.floor, self.floor_decay = _floor(floor, floor_decay)
        strategy = strategies.OptimisticGaps(
            _OPTIMISTIC_GAMMA, _OPTIMISM, self.floor, self.floor_decay
        )
        super().__init__(n_actions, action_range, strategy, "kernel")


class EpsilonGreedy(_Explorer):
    """Plays the action with the highest predicted reward, except with probability ε_t.

    ε_t = min(t^-β, (K-1)/K), where t is 1 plus the rounds learned from and K counts the allowed
    actions. Each other action gets ε_t/(K-1). Ties go to the lowest index.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.
        beta: How fast exploration decays.
        epsilon: A constant to use in place of t^-β.
        penalty: The penalty of a linear model, on the intercept too.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth.
        seed: Goes to a regressor that has no `random_state`.

    Examples:
        >>> agent = EpsilonGreedy(2)
        >>> agent.update([[1.0]] * 7, [1] * 7, [1.0] * 7)
        >>> agent.update([[1.0]] * 56, [0] * 56, [0.0] * 56)
        >>> agent.probabilities([[1.0]]).round(2).tolist()
        [[0.25, 0.75]]
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        action_range: Range = None,
        beta: float = 1 / 3,
        epsilon: float | None = None,
        penalty: float = 1.0,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        self.beta = real_number("beta", beta, 0)
        self.epsilon = None if epsilon is None else real_number("epsilon", epsilon, 0, 1)
        if self.epsilon is None:
            strategy = strategies.DecayingEpsilon(epsilon=1.0, decay=self.beta)
        else:
            strategy = strategies.DecayingEpsilon(self.epsilon, decay=0.0)
        super().__init__(
            n_actions, action_range, strategy, model, penalty, discount, regressor, seed
        )


class ThompsonSampling(_Explorer):
    """Plays each action with its posterior probability of being best, under a Bayesian model.

    The probabilities are integrated, not simulated. With `floor=0` they can fall so fast that the
    log says nothing of the other actions.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: Coefficients have the prior N(0, σ²/penalty).
        noise: The noise scale σ of plain ridge. By default it is estimated from the residuals.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth. Its `predict` must take
            `return_std`.
        seed: Goes to a regressor that has no `random_state`.
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        action_range: Range = None,
        floor: float = 1.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
        noise: float | None = None,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        self.floor, self.floor_decay = _floor(floor, floor_decay)
        self.noise = None if noise is None else real_number("noise", noise, 0, strict=True)
        strategy = strategies.NormalSampling(self.floor, self.floor_decay)
        options = model, penalty, discount, regressor, seed
        super().__init__(
            n_actions,
            action_range,
            strategy,
            *options,
            noise=self.noise or 0.0,
            with_deviations=True,
        )
        if self.noise is not None and not isinstance(self._model, CompiledModel):
            raise ValueError("noise is a setting of plain ridge: the other models find their own")


class SquareCB(_Explorer):
    """Inverse gap weighting (Foster and Rakhlin, 2020) over a reward model.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.
        gamma: An action predicted to pay Δ less than the best gets 1 / (K + gamma·√t·Δ), so this
            is in units of one over the reward. "auto" is 4·√K over the residuals' deviation.
            For amounts, K is 1 and that is the density over the uniform one.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: The penalty of a linear model, on the intercept too.
        model: "ridge"; "logistic", for rewards in [0, 1]; or "kernel", which takes raw features.
        discount: Each round multiplies the weights of earlier ones by this, such as 0.999.
        regressor: A scikit-learn regressor to use in place of `model`. Each action has a copy,
            which is refitted whenever its data has grown by a tenth.
        seed: Goes to a regressor that has no `random_state`.
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        action_range: Range = None,
        gamma: float | Literal["auto"] = 1.0,
        floor: float = 0.0,
        floor_decay: float = 0.5,
        penalty: float = 1.0,
        model: ModelName = "ridge",
        discount: float = 1.0,
        regressor: RewardModel | None = None,
        seed: int = 0,
    ) -> None:
        is_auto = gamma == "auto"
        rate = _AUTO_GAMMA if is_auto else real_number("gamma, unless 'auto',", gamma, 0)
        self.gamma = gamma if is_auto else rate
        self.floor, self.floor_decay = _floor(floor, floor_decay)
        if action_range is not None:  # so that what it pays does not grow with the number of cells
            rate *= CELLS**0.5 if is_auto else CELLS
        strategy = strategies.InverseGaps(rate, is_auto, self.floor, self.floor_decay)
        options = model, penalty, discount, regressor, seed
        super().__init__(n_actions, action_range, strategy, *options, noise=0.0 if is_auto else 1.0)


class LinUCB(_Explorer):
    """Plays the highest ridge prediction plus `alpha` standard errors (Li et al., 2010).

    That rule is deterministic, so with `floor=0` the log says nothing of the other actions.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.
        alpha: How many standard errors to add, for noise of variance 1. Among candidates, they
            are for the noise that the model has found.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
        penalty: The ridge penalty, on the intercept too.
    """

    def __init__(
        self,
        n_actions: int | None = None,
        *,
        action_range: Range = None,
        alpha: float = 1.0,
        floor: float = 1.0,
        floor_decay: float = 1 / 3,
        penalty: float = 1.0,
    ) -> None:
        self.alpha = real_number("alpha", alpha, 0)
        self.floor, self.floor_decay = _floor(floor, floor_decay)
        strategy = strategies.UpperBound(self.alpha, self.floor, self.floor_decay)
        super().__init__(n_actions, action_range, strategy, "ridge", penalty, with_deviations=True)


class BetaThompsonSampling(ModelAgent):
    """Thompson sampling with a Beta posterior for each action. It ignores the context.

    Rewards must lie in [0, 1]; a fraction counts as that share of a success.

    Args:
        n_actions: The number of actions, K.
        prior: The successes and the failures that each action starts with.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
        floor_decay: How fast that share falls.
    """

    def __init__(
        self,
        n_actions: int,
        *,
        prior: Sequence[float] = (1.0, 1.0),
        floor: float = 1.0,
        floor_decay: float = 0.5,
    ) -> None:
        counts = as_vector("prior", prior, 2).tolist()
        self.prior = tuple(real_number("each count of the prior", count, 1e-3) for count in counts)
        self.floor, self.floor_decay = _floor(floor, floor_decay)
        strategy = strategies.BetaSampling(self.floor, self.floor_decay)
        super().__init__(n_actions, None, strategy, ModelChoice(Counts(*self.prior)))


class Uniform(ModelAgent):
    """Plays each allowed action equally often, as in an A/B test.

    Args:
        n_actions: The number of actions, K.
        action_range: In its place, the lowest and the highest amount, if the action is a number.

    Examples:
        >>> Uniform(3).probabilities([[0.0]], mask=[True, False, True]).tolist()
        [[0.5, 0.0, 0.5]]
    """

    def __init__(self, n_actions: int | None = None, *, action_range: Range = None) -> None:
        super().__init__(n_actions, action_range, strategies.Evenly(), ModelChoice(NoModel()))

    def warm_start(self, log: BanditLog, **names: object) -> Self:
        """Do nothing, as it does not learn.

        Args:
            log: Not used.
            **names: Not used.

        Returns:
            The agent itself.
        """
        return self

    def _set_lineage(self, runs: tuple[Lineage, ...]) -> None:
        """It learns nothing, so it may be judged on its own log."""

    def _steady_for(self) -> int:
        return 1 if self._overrides_methods() else sys.maxsize


def _floor(floor: float, floor_decay: float) -> tuple[float, float]:
    return real_number("floor", floor, 0, 1), real_number("floor_decay", floor_decay, 0)
