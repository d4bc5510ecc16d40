"""A Decider with a journal: decisions a second, their latency, memory, and the time to restart.

python benchmarks/journal.py [--decisions N] [--folder DIR]

The agent is EpsilonGreedy with 10 features and 5 actions. The reference, timed beside it, is one
bare SQLite commit of as many bytes. The journal goes in DIR, by default a temporary folder.
"""

import argparse
import resource
import sqlite3
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np

from reweigh import Decider, read_log
from reweigh.agents import EpsilonGreedy

ACTIONS, FEATURES = 5, 10
CONTEXTS = np.random.default_rng(0).normal(size=(1000, FEATURES))


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, call: Callable[[int], object], count: int) -> None:
    for step in range(2000):
        call(step)
    waits, before = np.ones(count), peak_megabytes()
    cpu = time.process_time()
    for step in range(count):
        start = time.perf_counter()
        call(step)
        waits[step] = time.perf_counter() - start
    cpu = time.process_time() - cpu
    print(
        f"| {name} | {count / cpu:,.0f} | {count / waits.sum():,.0f} | "
        f"{1e3 * np.median(waits):.2f} ms | {1e3 * np.quantile(waits, 0.99):.2f} ms | "
        f"{peak_megabytes() - before:.0f} MB |",
        flush=True,
    )


def run(folder: Path, count: int) -> None:
    def opened(name: str, window: str | None = None) -> Decider:
        agent, missing = EpsilonGreedy(ACTIONS), None if window is None else 0
        return Decider(agent, seed=0, journal=folder / name, window=window, missing_reward=missing)

    bare = sqlite3.connect(folder / "bare.db", isolation_level=None)
    bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE t (x)")
    plain, named, rewarded = map(opened, ("plain.db", "named.db", "rewarded.db"))
    clicked = opened("clicked.db", "100ms")
    dicts = [{f"feature{at}": x for at, x in enumerate(row)} for row in CONTEXTS.tolist()]

    def with_ids(step: int) -> None:
        named.decide(dicts[step % 1000], id=uuid.uuid4(), unit=step % 5000)

    def with_rewards(step: int) -> None:
        decision = rewarded.decide(context := CONTEXTS[step % 1000])
        rewarded.report(decision.id, context[decision.action])

    def with_clicks(step: int) -> None:
        decision = clicked.decide(CONTEXTS[step % 1000])
        if step % 10 == 0:
            clicked.report(decision.id, 1)

    print("| Call | Each CPU second | Each second | Median | 99th percentile | Memory grew by |")
    print("| --- " * 6 + "|")
    measure("A bare commit", lambda _: bare.execute("INSERT INTO t VALUES (zeroblob(150))"), 20_000)
    measure("`decide`", lambda step: plain.decide(CONTEXTS[step % 1000]), count)
    measure("`decide` on a dict, with a UUID and a unit", with_ids, count // 5)
    measure("`decide` and `report`", with_rewards, count // 5)
    measure("`decide` with a window, and a click on one in ten", with_clicks, count // 5)
    for name, work in (
        ("Restarting after the rewards", lambda: opened("rewarded.db").decide(CONTEXTS[0])),
        ("`read_log`", lambda: read_log(folder / "plain.db", missing_reward=0)),
    ):
        start = time.process_time()
        work()
        print(f"{name} took {time.process_time() - start:.3f} s of CPU.")
    plain.close()
    print(f"A decision takes {(folder / 'plain.db').stat().st_size / (count + 2000):.0f} bytes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=300_000)
    parser.add_argument("--folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        run(Path(name), arguments.decisions)
