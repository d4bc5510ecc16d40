"""Does ISWERM's worst-case excess risk fall as T^(-(1-β)/2)?"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import product
from typing import cast

import numpy as np

from reweigh import collect
from reweigh.agents import EpsilonGreedy
from reweigh.envs._bandit_env import BanditEnv, drawn_in_bulk
from reweigh.envs._synthetic import coin_flips
from reweigh.envs._truth import Population, equally_likely
from reweigh.evaluation import FiniteLearner, learn
from reweigh.protocols import PolicyLike
from reweigh.studies.built_in.rates._slopes import conclude
from reweigh.studies.runner._results import Row
from reweigh.studies.runner._study import Setting, Study

BETAS = (0.2, 1 / 3, 0.5)
GAPS = tuple(0.02 * 2**k for k in range(6))
_N_CONTEXTS = 8
# On indicators this large, ridge's penalty and intercept vanish: it predicts per-context means.
_CONTEXTS = 1e4 * np.eye(_N_CONTEXTS)


@drawn_in_bulk
class DecoyEnv(BanditEnv):
    """Eight contexts and three Bernoulli arms: arm 0 pays 0.9, and the others 0.4 ± gap/2.

    The logger settles on arm 0, so it plays the two arms that matter only when it explores.
    """

    def __init__(self, gap: float, problem_seed: int) -> None:
        super().__init__(3, _N_CONTEXTS, low=0.0, high=_CONTEXTS.max(), problem_seed=problem_seed)
        lead = np.random.default_rng([problem_seed, 2]).choice([-gap, gap], _N_CONTEXTS) / 2
        self.means = np.column_stack([np.full(_N_CONTEXTS, 0.9), 0.4 + lead, 0.4 - lead])

    def sample_contexts(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return _CONTEXTS.take((rng.random(n) * _N_CONTEXTS).astype(int), axis=0)

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        return self.means.take(contexts.argmax(axis=1), axis=0)

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng)

    @cached_property
    def _population(self) -> Population:
        return equally_likely(_CONTEXTS)


class TabularPolicy:
    """The policy that plays `arms[c]` in context c."""

    def __init__(self, arms: tuple[int, ...]) -> None:
        self._rows = np.eye(3)[list(arms)]

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return self._rows.take(np.asarray(contexts).argmax(axis=1), axis=0)


@cache
def all_maps() -> FiniteLearner:
    return FiniteLearner(TabularPolicy(arms) for arms in product((1, 2), repeat=_N_CONTEXTS))


def measure(setting: Setting, seed: int) -> Iterator[Row]:
    env, learner = DecoyEnv(setting["gap"], seed), all_maps()
    agent = EpsilonGreedy(3, beta=setting["beta"])
    log = collect(env, agent, rounds=setting["lengths"][-1], seed=seed)
    best = env.value(TabularPolicy(tuple(1 + env.means[:, 1:].argmax(axis=1))))
    blind = np.random.default_rng([seed, 3])
    for rounds in setting["lengths"]:
        learned = cast(PolicyLike, learn(log[:rounds], learner, scores="is").rule)
        guessed = learner.policies[blind.integers(len(learner.policies))]
        yield {
            "rounds": rounds,
            "regret": best - env.value(learned),
            "control_regret": best - env.value(guessed),
        }


def build(large: bool) -> Study:
    lengths = [2**power for power in range(9, 17 if large else 15)]
    gaps = (0.01, *GAPS) if large else GAPS  # the hardest gap shrinks as T grows
    return Study(
        name="rates",
        about=(
            "Eight equally likely contexts and three Bernoulli arms. Arm 0 pays 0.9 and is outside "
            "the class; arms 1 and 2 pay 0.4 ± Δ/2, and each run draws the better one for each "
            "context. The logger is ε-greedy on per-context means, with ε = t^-β. ISWERM picks "
            "among all 256 maps to arms 1 and 2, on prefixes of one run. Regret is against the "
            "best map (excess risk is a third of it), averaged over runs; the worst case is its "
            "maximum over a fixed grid of Δ. The control picks a map at random."
        ),
        settings=[{"beta": b, "gap": gap, "lengths": lengths} for b in BETAS for gap in gaps],
        seeds=1000 if large else 400,
        measure=measure,
        conclude=conclude,
    )
