"""One long log on several workers: the time, the speed-up and the most memory of any process.

python benchmarks/cluster.py [--rounds N] [--workers 1 2 ...] [--dask] [--timed] [COMMAND ...]
python benchmarks/cluster.py --coverage LOGS

The log is a warehouse's export, in files of a million rows: a customer, two numbers, a city,
one of three actions from a logger that explores less and less, its propensity and a click.
The commands are evaluate (the default), check, compare, learn and predict. Each million rounds need
about 0.1 GB of temporary disk.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np

FILE_ROWS, ACTIONS, CITIES = 1_000_000, ["mail", "none", "push"], ["Lima", "Oslo", "Pune", "Riga"]
ROLES = "--unit customer --features x,y,city"
COMMANDS = {
    "evaluate": f"evaluate log {ROLES} --policy constant:mail --json",
    "check": f"check log {ROLES} --json",
    "compare": f"compare log constant:mail {ROLES} --baseline constant:none --json",
    "learn": f"learn log {ROLES} --json",
    "predict": "predict policy.rwp log --out actions.csv",
}
TRUTH = {"evaluate": 0.15, "compare": 0.05}


def export(folder: Path, rounds: int, timed: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    for number, start in enumerate(range(0, rounds, FILE_ROWS)):
        rng, rows = np.random.default_rng(number), np.arange(start, min(start + FILE_ROWS, rounds))
        x, y, coin, luck = rng.random((4, len(rows)), np.float32)
        epsilon, greedy = 0.05 + 0.6 / (1 + rows // 100_000) ** (1 / 3), 2 * (x < 0.5)
        actions = np.where(coin < epsilon, rng.integers(3, size=len(rows)), greedy)
        table = {
            "customer": rng.integers(rounds // 2, size=len(rows)),
            "x": x,
            "y": y,
            "city": pa.array(CITIES).take(rng.integers(len(CITIES), size=len(rows))),
            "action": pa.array(ACTIONS).take(actions),
            "propensity": epsilon / 3 + (1 - epsilon) * (actions == greedy),
            "reward": (luck < 0.1 + 0.1 * np.choose(actions, [x, 0, y])).astype(np.int8),
        }
        table |= {"time": np.datetime64("2025-01-01", "ms") + 25 * rows} if timed else {}
        path = folder / f"part-{number}.parquet"
        pq.write_table(pa.table(table), path, 2**17, use_dictionary=["city", "action"])


def usage() -> tuple[float, float]:
    own = resource.getrusage(resource.RUSAGE_SELF)
    return own.ru_utime + own.ru_stime, own.ru_maxrss / 1024


@contextmanager
def dask_workers(count: int) -> Iterator[tuple[list[str], list[tuple[float, float]]]]:
    """The flags that name them and, afterwards, each one's CPU time and peak memory."""
    from distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    local |= {"worker_dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=count, threads_per_worker=1, **local) as cluster:
        yield ["--cluster", cluster.scheduler_address], (used := [])
        with Client(cluster) as client:
            used += client.run(usage).values()


def measure(folder: Path, name: str, workers: int, flags: list[str]) -> tuple[float, ...]:
    """Seconds by the clock and of CPU, and the peak in MB, over the command and its children."""
    line = [sys.executable, "-m", "reweigh", *COMMANDS[name].split(), *flags]
    limits = {"LOKY_MAX_CPU_COUNT": str(workers), "OMP_NUM_THREADS": "1"}
    with (folder / "output").open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen(line, cwd=folder, env=os.environ | limits, stdout=output)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"reweigh {COMMANDS[name]} failed")
    return time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def result(folder: Path, name: str) -> str:
    found = json.loads((folder / "output").read_text() or "{}")
    if name not in TRUTH:
        return found.get("verdict", "")
    return f"{found['lower']:.10f} to {found['upper']:.10f}, for a true {TRUTH[name]}"


def coverage(logs: int) -> None:
    """Of the default interval for the worst arm, in a log of one stretch and of eight."""
    import reweigh
    from reweigh.data import log as stretches

    means, rounds, batch = np.array([0.5, 1.0, 1.5]), 8000, 100
    found: dict[tuple[str, int], list[tuple[bool, float]]] = {}
    for seed, logger in product(range(logs), ("ε-greedy", "Thompson")):
        rng, totals, plays, rows = np.random.default_rng(seed), np.zeros(3), np.ones(3), []
        for start in range(0, rounds, batch):
            noise = rng.normal(size=(200, 3)) / np.sqrt(plays) * (logger == "Thompson")
            best = np.bincount((totals / plays + noise).argmax(axis=1), minlength=3) / 200
            floor = (start + 1) ** (-0.7 if logger == "Thompson" else -0.5)
            chances = np.tile(floor / 3 + (1 - floor) * best, (batch, 1))
            actions = rng.choice(3, batch, p=chances[0])
            rewards = means[actions] + rng.normal(size=batch)
            totals, plays = (
                totals + np.bincount(actions, rewards, 3),
                plays + np.bincount(actions, None, 3),
            )
            rows.append((actions, rewards, chances))
        columns = map(np.concatenate, zip(*rows, strict=True))
        log = reweigh.BanditLog(None, *columns, batches=np.arange(rounds) // batch)
        for stretches.STRETCH in (rounds, rounds // 8):
            each = reweigh.evaluation.evaluate("constant:0", log)
            covers = each.lower <= means[0] <= each.upper
            found.setdefault((logger, stretches.STRETCH), []).append(
                (covers, each.upper - each.lower)
            )
    print("| Logger | Stretches | Covers | Median width |\n| --- | --- | --- | --- |")
    for (logger, length), results in found.items():
        covers, widths = np.transpose(results)
        print(f"| {logger} | {rounds // length} | {covers.mean():.1%} | {np.median(widths):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", help="predict needs learn before it")
    parser.add_argument("--rounds", type=int, default=100_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=range(1, os.cpu_count() + 1))
    parser.add_argument("--dask", action="store_true", help="use a cluster on this machine")
    parser.add_argument("--timed", action="store_true", help="give the log a column of times")
    parser.add_argument("--coverage", type=int, metavar="LOGS")
    arguments = parser.parse_args()
    if arguments.coverage:
        coverage(arguments.coverage)
        return
    print("| Command | Workers | Clock | Speed-up | CPU | Peak of any process | Result |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In a process of its own, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(export, folder / "log", arguments.rounds, arguments.timed).result()
        for name in arguments.commands or ["evaluate"]:
            first = None
            for count in arguments.workers:
                if arguments.dask and name != "learn":
                    with dask_workers(count) as (flags, others):
                        clock, cpu, peak = measure(folder, name, count, flags)
                    cpu, peak = cpu + sum(o[0] for o in others), max(peak, *(o[1] for o in others))
                else:
                    clock, cpu, peak = measure(folder, name, count, [])
                first = first or clock
                figures = f"{clock:.0f} s | {first / clock:.2f} | {cpu:.0f} s | {peak:.0f} MB"
                print(f"| `{name}` | {count} | {figures} | {result(folder, name)} |", flush=True)


if __name__ == "__main__":
    main()
