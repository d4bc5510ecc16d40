"""How often the verdict is wrong on logs that come with no more options than a hurried user gives.

python benchmarks/careless.py [LOGS] [NAME ...]
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import careless_logs
import numpy as np
from typer.testing import CliRunner

import reweigh
from reweigh.cli import _app
from reweigh.evaluation import compare

COMPARED = [
    "later_status",
    "session_length",
    "slow_rewards",
    "earlier_orders",
    "rows_for_many",
    "blank_rewards",
    "forbidden_corner",
    "loyalty_cards",
    "unused_customers",
    "ramp",
    "sorted_by_arm",
    "retyped_labels",
    "curved_baseline",
    "rare_refunds",
]
LEARNED = ["control_is_best", "tastes_flip", "coupon_for_buyers", "late_launch", "near_duplicates"]


def compared(case, **options):
    """The lead of always playing "new" over always playing "old"."""
    log = reweigh.read_log(case.columns, **(case.options | options))
    guardrails = ["refund<=0.05"] * ("refund" in log.extras)
    return compare("constant:new", log, "constant:old", guardrails=guardrails)


def learned(case, folder, *more):
    """What `reweigh learn --json` prints. The log and the policy are left in the folder."""
    with Path(folder, "log.csv").open("w", newline="") as file:
        rows = zip(*(np.asarray(cells).tolist() for cells in case.columns.values()), strict=True)
        csv.writer(file).writerows([[*case.columns], *rows])
    flags = [text for key, value in case.options.items() for text in (_flag(key), value)]
    arguments = [f"{folder}/log.csv", "--out", f"{folder}/policy.rwp", *flags, *more]
    result = CliRunner().invoke(_app, ["learn", *arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def _flag(key):
    return "--" + key.replace("_", "-")


def comparisons(name, logs):
    cases = [getattr(careless_logs, name)(np.random.default_rng(seed)) for seed in range(logs)]
    found = [(case.lead, compared(case)) for case in cases]
    valid = [(truth, each) for truth, each in found if each.valid]
    wins = np.mean([each.verdict in ("better", "ship") for _, each in found])
    if not valid:
        return f"wins {wins:.0%}, no verdict in any"
    covers = np.mean([each.lower <= truth <= each.upper for truth, each in valid])
    width = np.median([each.upper - each.lower for _, each in valid])
    return f"wins {wins:.1%}, valid {len(valid) / logs:.0%}, covers {covers:.1%}, width {width:.3f}"


def learnings(name, logs):
    name, _, gain = name.partition("=")
    options = {"gain": float(gain)} if gain else {}
    with tempfile.TemporaryDirectory() as folder:
        found = [
            learned(getattr(careless_logs, name)(np.random.default_rng(seed), **options), folder)
            for seed in range(logs)
        ]
    wins = np.mean([each["verdict"] in ("better", "ship") for each in found])
    shipped = [str(each.get("recommended")) for each in found]
    return f"wins {wins:.1%}; " + ", ".join(f"{x} {shipped.count(x)}" for x in sorted({*shipped}))


if __name__ == "__main__":
    logs = int(sys.argv[1]) if sys.argv[1:] else 100
    for name in sys.argv[2:] or [*COMPARED, *LEARNED, "small_gain", "small_gain=0"]:
        print(
            f"{name:<20}{(comparisons if name in COMPARED else learnings)(name, logs)}", flush=True
        )
