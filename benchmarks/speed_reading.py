"""Reading a CSV file: the rows that `speed.py` times.

DuckDB makes a table in memory with its default options. The files need 0.5 GB of free disk.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from memory import export, quiet_database
from timing import Row, Work

import reweigh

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
MANY_ACTIONS = (
    "hash(i) % 10000 AS action, (hash(i, 1) % 50 = 0)::INT AS reward, 1e-4 AS propensity, "
    "hash(i, 2) % 100 AS x"
)


def written(name: str, columns: str, rows: int = 1_000_000) -> str:
    if not Path(path := f"{name}.csv").exists():
        export(Path(), f"SELECT {columns} FROM range({rows}) AS rounds(i)", path)
    return path


def ours(kind: str) -> Work:
    reweigh.read_log({"action": [1], "reward": [1], "propensity": [1]})  # imports are not timed
    return Work(partial(reweigh.read_log, written(kind, KINDS[kind])), once=True)


def read_csv(kind: str) -> Work:
    query = f"CREATE TABLE t AS FROM '{written(kind, KINDS[kind])}'"
    return Work(partial(quiet_database().execute, query), once=True)


def many_actions() -> Work:
    def command(name: str, rows: int) -> partial:
        words = ["evaluate", written(name, MANY_ACTIONS, rows), "--policy", "uniform"]
        line = [sys.executable, "-m", "reweigh", *words]
        return partial(subprocess.run, line, check=True, capture_output=True)

    command("few-rounds", 1000)()
    return Work(command("many-actions", 200_000), once=True)


ROWS = [
    Row("actions", "`reweigh evaluate`, 200,000 rounds of 10,000 actions", many_actions),
    *(
        Row(f"csv-{k}", f"`read_log`, {what}", partial(ours, k), "DuckDB", partial(read_csv, k))
        for k, what in (
            ("mixed", "a million rows with text and dates"),
            ("numbers", "a million rows of short numbers"),
            ("probabilities", "a million rows of long numbers"),
        )
    ),
]
