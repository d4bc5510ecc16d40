"""The time and memory that `read_log` takes for a clean CSV, beside DuckDB's own `read_csv`.

python benchmarks/reading.py [--rows N] [--kinds numbers,...] [--repeats N]

Both run on one thread, each in a new process, and the least CPU time of the repeats counts. DuckDB
makes a table in memory with its default options. A million rows need up to 1 GB of free disk.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb

_UNIFORM = "(hash(i, {}) % 1000000007 / 1000000007)"
_CLICK = f"({_UNIFORM.format(-1)} < 0.05)::INT AS reward"


def numbers(count: int, digits: int) -> str:
    return ", ".join(f"round({_UNIFORM.format(j)} * 4 - 2, {digits}) AS x{j}" for j in range(count))


KINDS = {
    "numbers": f"hash(i) % 5 AS action, {_CLICK}, 0.2 AS propensity, {numbers(10, 4)}",
    "probabilities": (
        f"hash(i) % 5 AS action, {_UNIFORM.format(-1)} AS reward, i // 100 AS batch, "
        + "".join(f"{k + 1} / 15 AS prob_{k}, " for k in range(5))
        + numbers(10, 17)
    ),
    "mixed": (
        "TIMESTAMP '2024-01-01' + to_seconds(i) AS time, "
        f"['mail', 'none', 'push', 'call'][(hash(i) % 4)::INT + 1] AS action, {_CLICK}, "
        f"0.25 AS propensity, {numbers(6, 3)}, "
        + ", ".join(f"'level ' || hash(i, {j}, 1) % {10 * j + 3} AS c{j}" for j in range(4))
    ),
}
READERS = {
    "duckdb": "duckdb.connect(config={'threads': 1}).execute(f\"CREATE TABLE t AS FROM '{path}'\")",
    "reweigh": "read_log(path)",
}
PROGRAM = """
import json, re, sys, time, duckdb
from reweigh import read_log
read_log(dict(action=[1], reward=[1], propensity=[1]))  # imports are not timed
path, start = sys.argv[1], time.process_time()
{}
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps([time.process_time() - start, int(peak) / 1024]))
"""


def measure(reader: str, path: Path) -> tuple[float, float]:
    """CPU seconds, and peak megabytes."""
    command = [sys.executable, "-c", PROGRAM.format(READERS[reader]), str(path)]
    seconds, megabytes = json.loads(subprocess.check_output(command).splitlines()[-1])
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Columns | File | `read_csv` | `read_log` | Ratio | Peak memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    for kind in arguments.kinds.split(","):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "log.csv")
            query = f"SELECT {KINDS[kind]} FROM range({arguments.rows}) AS rounds(i)"
            duckdb.connect(config={"threads": 1}).sql(query).write_csv(str(path))
            runs = [[measure(name, path) for name in READERS] for _ in range(arguments.repeats)]
            (theirs, _), (ours, peak) = map(min, zip(*runs, strict=True))
            print(
                f"| {kind} | {path.stat().st_size / 1e6:,.0f} MB | {theirs:.1f} s | {ours:.1f} s "
                f"| {ours / theirs:.1f} | {peak:.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
