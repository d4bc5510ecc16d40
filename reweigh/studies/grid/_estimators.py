"""Estimators against the truth: each one's answers, and its bias, error, coverage and width."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from reweigh._support.validation import as_mask
from reweigh.data.log import BanditLog
from reweigh.envs._bandit_env import BanditEnv, means_at_start
from reweigh.evaluation import evaluate
from reweigh.policy.adapt import as_policy
from reweigh.policy.matching import CONSTANT, action_indices
from reweigh.policy.selectors import best_allowed
from reweigh.protocols import PolicyLike
from reweigh.studies.experiment._catalog import build
from reweigh.studies.experiment._true_values import value_in
from reweigh.studies.experiment._written import policy_named
from reweigh.studies.grid._entries import Entry
from reweigh.studies.runner._cells import single_threaded
from reweigh.studies.runner._results import Record, Results
from reweigh.studies.runner._statistics import mean_band, resampled, share_band
from reweigh.studies.runner._study import SideRows

ESTIMATES = "estimates"
CASE = ("env", "agent", "policy")
_ROUNDING = 1e-9


class _OptimalPolicy:
    """The best action in each context, as the env starts."""

    def __init__(self, env: BanditEnv) -> None:
        self._env = env

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        means = means_at_start(self._env, contexts)
        return best_allowed(means, as_mask(mask, *means.shape))


class _OneAction:
    def __init__(self, env: BanditEnv, label: str) -> None:
        self._row = np.arange(env.n_actions) == action_indices(np.array([label]), env.action_labels)

    def probabilities(self, contexts: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return np.tile(1.0 * self._row, (len(contexts), 1))


def target_policy(entry: Entry, env: BanditEnv) -> PolicyLike | str:
    name = entry.maker

    def named(trust: Sequence[str] = ()) -> object:
        assert isinstance(name, str)
        if name == "optimal":
            return _OptimalPolicy(env)
        if name.startswith(CONSTANT):
            return _OneAction(env, name.removeprefix(CONSTANT))
        return policy_named(name, trust)

    made = not isinstance(name, str) or (":" in name and entry.settings.keys() - {"trust"})
    return cast(
        PolicyLike, as_policy(entry.make() if made else build(entry.label, named, **entry.settings))
    )


def estimates(
    estimators: Sequence[Entry],
    policies: Sequence[Entry],
    env: BanditEnv,
    log: BanditLog,
    lengths: Sequence[int],
    seed: int,
) -> Iterator[SideRows]:
    for target in policies:
        policy, truth = target_policy(target, env), None
        for rounds in lengths:
            if truth is None or env.drifts:
                truth = value_in(env, policy, range(rounds))
            for entry in estimators:
                arguments = entry.make_estimator(seed)
                with single_threaded():  # the truth is gross of any costs that a policy carries
                    found = evaluate(policy, log[:rounds], costs={}, **arguments)
                row = {
                    **target.columns("policy"),
                    **entry.columns("estimator"),
                    "rounds": rounds,
                    "true_value": truth,
                    "estimate": found.value,
                    "lower": found.lower,
                    "upper": found.upper,
                    "level": 1 - found.alpha,
                    "warning": next(iter(found.warnings), None),
                }
                yield SideRows(ESTIMATES, row)


def accuracy(rows: Results) -> Record:
    """Of one estimator in one case. An infinite interval covers, and is left out of the width."""
    truth, width = rows["true_value"], rows["upper"] - rows["lower"]
    error, slack = rows["estimate"] - truth, _ROUNDING * np.abs(truth)
    covered = (rows["lower"] - slack <= truth) & (truth <= rows["upper"] + slack)
    bounded = np.isfinite(width)
    return {
        "true_value": truth.mean(),
        **mean_band(error).columns("bias"),
        **resampled(np.sqrt, error**2).columns("rmse"),
        **share_band(covered).columns("coverage"),
        "level": rows["level"][0],
        "width": width[bounded].mean() if bounded.any() else np.nan,
        "unbounded": 1 - bounded.mean(),
        "warned": np.mean([isinstance(note, str) for note in rows["warning"]]),
    }
