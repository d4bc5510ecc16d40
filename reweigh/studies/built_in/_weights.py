"""Which weighting fits regression and classification best, under right and wrong models?"""

from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import expit, xlogy
from sklearn.linear_model import LinearRegression, LogisticRegression

from reweigh import collect
from reweigh.agents import EpsilonGreedy
from reweigh.envs._synthetic import SyntheticEnv, coin_flips
from reweigh.evaluation import WeightedEstimator
from reweigh.studies._plots import BANDS, plot_curves
from reweigh.studies._results import Results, Row, mean_band, paired_verdict
from reweigh.studies._study import Conclusion, Setting, Study

WEIGHTINGS = ("iswerm", "sqrt", "floor", "sqrt-floor", "none")
_TEST_POINTS = 4096


class BentEnv(SyntheticEnv):
    """Two arms with the signal ±x₁ + bend·(x₁² - 4/3): a mean, or for 0/1 rewards log-odds."""

    def __init__(self, bend: float, binary: bool) -> None:
        super().__init__(2, 3, low=-2.0, high=2.0, noise=1.0)
        self.bend, self.binary = bend, binary

    def mean_rewards(self, contexts: np.ndarray) -> np.ndarray:
        first = contexts[:, :1]
        signal = first * [-1, 1] + self.bend * (first**2 - 4 / 3)
        return expit(signal) if self.binary else signal

    def sample_rewards(self, means: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return coin_flips(means, rng) if self.binary else super().sample_rewards(means, rng)


class LinearFitProblem:
    """An env, a linear model of it, and the least risk that such a model has under uniform g*."""

    def __init__(self, task: str, model: str) -> None:
        self.env = BentEnv(0.0 if model == "right" else 0.5, binary=task == "classification")
        self._contexts = self.env._population.contexts[:_TEST_POINTS]
        self._means = self.env.mean_rewards(self._contexts)
        best = [self._best_fit(means) for means in self._means.T]
        self._least_risk = self._risk(np.column_stack(best))

    def estimator(self) -> LogisticRegression | LinearRegression:
        return LogisticRegression(C=1e4, tol=1e-6) if self.env.binary else LinearRegression()

    def excess_risk(self, fitted: WeightedEstimator) -> float:
        if self.env.binary:
            return self._risk(fitted.predict_proba(self._contexts)[:, :, 1]) - self._least_risk
        return self._risk(fitted.predict(self._contexts)) - self._least_risk

    def _best_fit(self, means: np.ndarray) -> np.ndarray:
        if not self.env.binary:
            return self.estimator().fit(self._contexts, means).predict(self._contexts)
        # Each context counts once as a 0 and once as a 1, weighted by the chance of each.
        twice, outcomes = np.tile(self._contexts, (2, 1)), np.repeat([0, 1], len(means))
        fitted = self.estimator().fit(twice, outcomes, np.concatenate([1 - means, means]))
        return fitted.predict_proba(self._contexts)[:, 1]

    def _risk(self, predicted: np.ndarray) -> float:
        if not self.env.binary:
            return float(np.mean((predicted - self._means) ** 2))
        chance = np.clip(predicted, 1e-15, 1 - 1e-15)
        return -float(np.mean(xlogy(self._means, chance) + xlogy(1 - self._means, 1 - chance)))


_task = cache(LinearFitProblem)


def weights_study(large: bool) -> Study:
    lengths = [500 * 4**power for power in range(5 if large else 4)]
    return Study(
        name="weights",
        about=(
            "Two arms and three features, uniform on [-2, 2]. An arm's mean (regression) or "
            "log-odds (classification) is ±x₁, plus (x₁² - 4/3)/2 where the model is wrong. The "
            "logger is ε-greedy with β = 1/3. A linear or logistic model is fitted for each arm by "
            "each weighting. Excess risk is its squared or log loss when arms are drawn uniformly, "
            "less that of the best such model."
        ),
        settings=[
            {"task": task, "model": model, "lengths": lengths}
            for task in ("regression", "classification")
            for model in ("right", "wrong")
        ],
        seeds=300 if large else 60,
        measure=measure,
        conclude=conclude,
        row_names=("weighting", "rounds"),
    )


def measure(setting: Setting, seed: int) -> Iterator[Row]:
    task = _task(setting["task"], setting["model"])
    log = collect(task.env, EpsilonGreedy(2), rounds=setting["lengths"][-1], seed=seed)
    for weighting in WEIGHTINGS:
        for rounds in setting["lengths"]:
            fitted = WeightedEstimator(task.estimator(), weighting=weighting).fit(log[:rounds])
            risk = task.excess_risk(fitted)
            yield {"weighting": weighting, "rounds": rounds, "excess_risk": risk}


def conclude(table: Results) -> Conclusion:
    longest = table["rounds"].max()
    findings, wins = [], []
    for key, rows in table.where(rounds=longest).groups("task", "model"):
        risks = rows.by("weighting", "excess_risk")
        best = min(risks, key=lambda name: risks[name].mean())
        verdict = paired_verdict(risks["iswerm"], risks["none"])
        findings.append(
            f"{key['task'].capitalize()}, {key['model']} model, T = {longest:,}: the least excess "
            f"risk is by {best!r}, {mean_band(risks[best]).text('.2g')}. 'iswerm' has "
            f"{risks['iswerm'].mean():.2g} and 'none' {risks['none'].mean():.2g} ({verdict})."
        )
        wins.append((key["model"], best == "iswerm" and verdict == "better", verdict == "worse"))
    won = [win for model, win, _ in wins if model == "wrong"]
    lost = [loss for model, _, loss in wins if model == "right"]
    headline = (
        f"With a wrong model, ISWERM's weights are best in {sum(won)} of {len(won)} tasks. With a "
        f"right one, they are clearly worse than no weights in {sum(lost)} of {len(lost)}."
    )
    means = table.means(["task", "model", "weighting", "rounds"], excess_risk="excess_risk")
    cases = Results(table.columns | {"case": table["task"] + ", " + table["model"] + " model"})
    figure = plot_curves(cases, "excess_risk", "Excess risk", panel="case", lines=["weighting"])
    figures = {"weights": (figure, f"Excess risk over the best linear model. {BANDS}")}
    return Conclusion(headline, findings, {"means": means}, figures, as_hoped=all(won))
