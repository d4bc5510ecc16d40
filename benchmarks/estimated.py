"""Intervals from `propensity="estimate"`, on logs with known answers, beside DoubleML's.

    python benchmarks/estimated.py [LOG ...] [--logs 100] [--doubleml 10] [--nhefs FILE]

DoubleML is its interactive regression model, with LightGBM, and takes only two actions.
"""

import argparse
import time

import numpy as np
import unknown_loggers

import reweigh
from reweigh.evaluation import compare

CASES = [
    *("targeted", "bent", "rolled_out", "rule_with_holdout", "rule_alone", "hidden_cause"),
    *("short", "rare", "shops", "five_actions", "score_alone"),
]
NHEFS = "sex,race,age,education,smokeintensity,smokeyrs,exercise,active,wt71"


def ours(source, **columns):
    log = reweigh.read_log(source, propensity="estimate", **columns)
    return compare("constant:1", log, "constant:0")


def doubleml(case, seed):
    import pandas as pd
    from doubleml import DoubleMLData, DoubleMLIRM
    from lightgbm import LGBMClassifier, LGBMRegressor

    table = pd.get_dummies(pd.DataFrame(case.columns), dtype=float)
    trees = {"n_estimators": 200, "learning_rate": 0.05, "num_leaves": 8, "verbose": -1}
    model = DoubleMLIRM(
        DoubleMLData(table, "reward", "action"), LGBMRegressor(**trees), LGBMClassifier(**trees)
    )
    folds = np.random.default_rng(seed).permutation(len(table)) % 5
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(5)]
    model.set_sample_splitting(splits)
    return model.fit().coef[0], *model.confint().to_numpy()[0]


def summary(intervals, effect):
    value, lower, upper = np.array(intervals).T
    covers = np.mean((lower <= effect) & (effect <= upper))
    width = np.median(upper - lower)
    return f"bias {value.mean() - effect:+.3f}, covers {covers:.0%}, width {width:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--logs", type=int, default=100)
    parser.add_argument("--doubleml", type=int, default=0, help="on so many of the logs")
    parser.add_argument("--nhefs", help="the study's table")
    options = parser.parse_args()
    warm = unknown_loggers.targeted(np.random.default_rng(0), 300)
    ours(warm.columns, features=warm.features)
    for name in options.cases:
        found, theirs, seconds = [], [], 0.0
        for seed in range(options.logs):
            case = getattr(unknown_loggers, name)(np.random.default_rng(seed))
            start = time.process_time()
            found.append(ours(case.columns, features=case.features))
            seconds += time.process_time() - start
            if seed < options.doubleml and case.columns["action"].max() == 1:
                theirs.append(doubleml(case, seed))
        print(
            f"{name}: {summary([(e.value, e.lower, e.upper) for e in found], case.effect)}, "
            f"refused {np.mean([not e.valid for e in found]):.0%}, "
            f"warned {np.mean([bool(e.warnings) for e in found]):.0%}, "
            f"supported {np.mean([e.supported for e in found]):.1%}, "
            f"sensitivity up to {max(e.sensitivity for e in found):.2f}, "
            f"{seconds / len(found):.1f} CPU s a log"
            + (f"\n  DoubleML: {summary(theirs, case.effect)}" if theirs else ""),
            flush=True,
        )
    if options.nhefs:
        print(ours(options.nhefs, action="qsmk", reward="wt82_71", features=NHEFS).sentence())


if __name__ == "__main__":
    main()
