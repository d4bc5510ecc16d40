"""Peak memory of the commands on a log far larger than they hold.

python benchmarks/memory.py [--rounds N] [--csv] [--offers]

The log has 10 features and 5 actions, and needs about 0.4 GB of free disk for each million rounds.
With --offers it is a log in which each round offers 20 of 100,000 items, with 5 features each.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb


def measure(folder: Path, line: str) -> None:
    command = [sys.executable, "-m", "reweigh", *line.split(), "--json"]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"reweigh {line} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"| `reweigh {line}` | {seconds:.0f} s | {usage.ru_maxrss / 1024:.0f} MB |", flush=True)


def quiet_database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1}).execute("SET enable_progress_bar = false")


def export(folder: Path, query: str, name: str) -> None:
    # In a process of its own, since a child's peak memory starts from its parent's.
    if not (pid := os.fork()):
        os.chdir(folder)
        quiet_database().execute(f"COPY ({query}) TO '{name}'")
        os._exit(0)
    os.waitpid(pid, 0)


def measure_offers(folder: Path, rounds: int) -> None:
    own = ", ".join(f"hash(100 * i + {j}) % 1000 / 1000 AS c{j}" for j in range(5))
    export(folder, f"SELECT i AS action, {own} FROM range(100000) AS items(i)", "items.csv")
    log = f"""
        SELECT i AS id, hash(100 * i + 1) % 1000 / 1000 AS x, hash(100 * i + 2) % 1000 / 1000 AS y,
            [(hash(100 * i + 10 + j) % 5000 + 5000 * j)::INT FOR j IN range(20)] AS offer,
            offer[(hash(100 * i + 4) % 20 + 1)::INT] AS action, 0.05 AS propensity,
            (hash(100 * i + 5) % 1000 < hash(100 * action::BIGINT) % 1000 * x / 5)::INT AS reward
        FROM range({rounds}) AS rounds(i)
    """
    export(folder, log, "log.csv")
    export(folder, f"SELECT * EXCLUDE (offer) FROM ({log})", "rounds.parquet")
    rows = f"FROM (SELECT id, unnest(offer) AS action FROM ({log})) JOIN 'items.csv' USING (action)"
    export(folder, rows, "offers.parquet")
    export(folder, f"FROM ({log}) LIMIT {rounds // 20}", "early.csv")
    listed = "--id id --offered offer --candidates items.csv"
    measure(folder, f"check log.csv {listed}")
    measure(folder, f"evaluate log.csv {listed} --policy uniform")
    measure(folder, f"learn early.csv {listed}")
    measure(folder, f"evaluate log.csv {listed} --policy policy.rwp --rows {rounds // 20}:")
    measure(folder, "evaluate rounds.parquet --id id --candidates offers.parquet --policy uniform")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, help="ten million, or one with --offers")
    parser.add_argument("--offers", action="store_true")
    parser.add_argument("--csv", action="store_true", help="also read the log as CSV")
    arguments = parser.parse_args()
    print("| Command | CPU time | Peak memory |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.offers:
            measure_offers(folder, arguments.rounds or 1_000_000)
            return
        measure(
            folder, f"collect linear --rounds {arguments.rounds or 10_000_000} --out log.parquet"
        )
        measure(folder, "check log.parquet")
        measure(folder, "evaluate log.parquet --policy uniform")
        if arguments.csv:
            export(folder, "SELECT * EXCLUDE (regret) FROM 'log.parquet'", "log.csv")
            measure(folder, "evaluate log.csv --policy uniform")


if __name__ == "__main__":
    main()
