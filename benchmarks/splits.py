"""A test's own shares and a stated split: on clean tests, on ramps, and on logs that are no tests.

python benchmarks/splits.py [LOGS] [NAME ...]

Each case gives the columns, the options, and the true lead of "new" over "old".
"""

import sys
import warnings

import careless_logs
import numpy as np

import reweigh
from reweigh.evaluation import compare


def _table(new, rewards, lead=0.0, options=None, **more):
    return (
        more | {"action": np.where(new, "new", "old"), "reward": 1.0 * rewards},
        options or {},
        lead,
    )


def _timed(rng, share, level, n=6000):
    """The share of "new" and the mean reward go by the day, and the action does nothing."""
    day = np.sort(rng.uniform(0, 40, n))
    return _table(rng.random(n) < share(day), level(day) + rng.normal(size=n), time=day)


def clean(rng, n=4000):
    x, new = rng.normal(size=(6, n)).round(2), rng.random(n) < 0.7
    features = {f"x{j}": column for j, column in enumerate(x)}
    town = rng.choice(list("abcdefghijklmnopqrstuvwxyz"), n, p=rng.dirichlet(np.full(26, 0.5)))
    rewards = 0.1 * new + x[0] + rng.normal(size=n)
    return _table(new, rewards, 0.1, time=np.sort(rng.uniform(0, 40, n)), town=town, **features)


def clean_stated(rng):
    columns, _, lead = clean(rng)
    return columns, {"propensity": "new=0.7,old=0.3"}, lead


def customers(rng, n=4000, options=None):
    """Whole customers were assigned, some come back far more often, and no option says so."""
    who = rng.choice(800, n, p=rng.dirichlet(np.ones(800)))
    card, new = rng.choice(10**7, 800, replace=False), (rng.random(800) < 0.7)[who]
    rewards, day = rng.normal(size=800)[who] + rng.normal(size=n), np.sort(rng.uniform(0, 40, n))
    return _table(new, rewards, options=options, card=card[who], time=day)


def customers_stated(rng):
    return customers(rng, options={"propensity": "new=0.7,old=0.3"})


def sorted_by_arm(rng):
    case = careless_logs.sorted_by_arm(rng)
    return case.columns, {}, case.lead


def ramp(rng):
    """Its dates are not named as the time."""
    columns = careless_logs.ramp(rng).columns
    return {name: cells for name, cells in columns.items() if name != "propensity"}, {}, 0.0


def slight_ramp(rng):
    """The change is at the edge of what the counts show, and rewards jump with it."""
    return _timed(rng, lambda day: 0.45 + 0.05 * (day > 20), lambda day: 1.0 * (day > 20))


def gradual_ramp(rng):
    return _timed(rng, lambda day: 0.1 + day / 60, lambda day: day / 20)


def late_start(rng):
    """For ten days, all get "old"."""
    return _timed(rng, lambda day: 0.5 * (day > 10), lambda day: 1.0 * (day > 10))


def before_and_after(rng):
    return _timed(rng, lambda day: 1.0 * (day > 20), lambda day: 1.0 * (day > 20))


def later_date(rng, n=6000):
    """The new action keeps customers for longer, and those who stay spend more."""
    new = rng.random(n) < 0.5
    days = rng.normal(20 + 2 * new, 5)
    seen = np.datetime64("2025-03-01") + days.astype("timedelta64[D]")
    return _table(new, days / 5 + rng.normal(size=n), 0.4, last_seen=seen.astype(str))


def strata(rng, n=6000):
    land = rng.integers(4, size=n)
    new = rng.random(n) < np.array([0.1, 0.3, 0.5, 0.8])[land]
    return _table(new, land + rng.normal(size=n), 0, {"propensity": "shares:land"}, land=land)


def _targeted(rng, score, n=4000):
    x = rng.normal(size=(16, n)).round(2)
    pull, level = score(x)
    new = rng.random(n) < 1 / (1 + np.exp(-pull))
    return _table(new, level + rng.normal(size=n), **{f"x{j}": each for j, each in enumerate(x)})


def rule(rng):
    return _targeted(rng, lambda x: (0.5 * x[0], 2 * x[0]))


def diffuse_rule(rng):
    return _targeted(rng, lambda x: (0.08 * x.sum(axis=0), x.sum(axis=0) / 4))


def crossed_rule(rng):
    return _targeted(rng, lambda x: (np.sign(x[0] * x[1]), np.sign(x[0] * x[1])))


def flag_rule(rng, n=4000):
    """Members get "new", and they also earn far more."""
    member = rng.random(n) < 0.3
    return _table(member, member + (rng.random(n) < 0.2), member=member)


def bandit(rng, n=4000):
    """Thompson sampling, updated every 20 rounds, while the season lifts both actions."""
    new, rewards = np.zeros(n, dtype=bool), rng.random(n) < np.linspace(0.1, 0.5, n)
    for start in range(0, n, 20):
        past, paid = new[:start], rewards[:start]
        old_draws, new_draws = (
            rng.beta(1 + paid[arm].sum(), 1 + (~paid[arm]).sum(), 20) for arm in (~past, past)
        )
        new[start : start + 20] = new_draws > old_draws
    return _table(new, rewards, time=np.arange(n))


def untimed_bandit(rng):
    columns, options, lead = bandit(rng)
    return {name: cells for name, cells in columns.items() if name != "time"}, options, lead


CASES = [
    *(clean, clean_stated, customers, customers_stated, sorted_by_arm, strata),
    *(ramp, slight_ramp, gradual_ramp, late_start, before_and_after, later_date),
    *(rule, diffuse_rule, crossed_rule, flag_rule, bandit, untimed_bandit),
]


def measured(case, logs):
    refused = cut = wrong = 0
    widths = []
    for seed in range(logs):
        columns, options, truth = case(np.random.default_rng(seed))
        try:
            log = reweigh.read_log(columns, **({"propensity": "shares"} | options))
        except ValueError:
            refused += 1
            continue
        cut += any("% from " in note for note in log.notes)
        if (lead := compare("constant:new", log, "constant:old")).valid:
            widths.append(lead.upper - lead.lower)
            wrong += not lead.lower <= truth <= lead.upper
    width = f", median width {np.median(widths):.3f}" if widths else ""
    return (
        f"refused {refused}, cut in time {cut}, valid {len(widths)}, of which miss {wrong}{width}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logs = int(sys.argv[1]) if sys.argv[1:] else 100
    for case in CASES:
        if case.__name__ in sys.argv[2:] or not sys.argv[2:]:
            print(f"{case.__name__:<20}of {logs}: {measured(case, logs)}", flush=True)
