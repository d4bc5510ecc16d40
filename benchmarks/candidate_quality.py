"""How good are the policies that are learned from actions' features?

    python benchmarks/candidate_quality.py --data DIR

DIR holds tables (`*.csv.gz`, directly or under `choices/`) with the columns `round`, `action` and
`payoff`, and the actions' features. `choices.py` turns each into a log of 10,000 rounds. The score
is the mean payoff in the 30% of the situations that were never served.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from choices import Case, make_case
from threadpoolctl import threadpool_limits

from reweigh import read_log
from reweigh.evaluation import learn

METHODS = {"auto": {}, "iswerm": {"learner": "softmax", "scores": "is"}}


def score(case: Case, method: str) -> tuple[float, float]:
    """The mean payoff, and the seconds that reading and learning took."""
    began = time.perf_counter()
    policy = learn(read_log(case.log, id="id", candidates=case.candidates), **METHODS[method])
    seconds, rounds = time.perf_counter() - began, case.test[["id"]].drop_duplicates()
    picks = rounds.assign(
        action=policy.predict(rounds, candidates=case.test.drop(columns="payoff"))
    )
    return picks.merge(case.test)["payoff"].mean(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    paths = sorted([*options.data.glob("*.csv.gz"), *options.data.glob("choices/*.csv.gz")])
    print(f"{'':<20}" + "".join(f"{name:>9}" for name in ("logger", *METHODS, "seconds")))
    for seed in options.seeds:
        rows = []
        for path in paths:
            case = make_case(path, seed)
            with threadpool_limits(1):
                payoffs, seconds = zip(*(score(case, method) for method in METHODS), strict=True)
            rows.append([case.logger_value, *payoffs, seconds[0]])
            print(f"{path.name.partition('.')[0]:<20}" + "".join(f"{x:>9.3f}" for x in rows[-1]))
        print(f"{f'mean, seed {seed}':<20}" + "".join(f"{x:>9.3f}" for x in np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
