"""What a row of `speed.py` is, and how one side of it is timed."""

import math
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

_MOST_RUNS, _ENOUGH_SECONDS = 7, 1.5


class Work(NamedTuple):
    run: Callable[[], object]
    units: int = 1  # such as rounds, if the row gives a rate
    once: bool = False  # it is long or cannot be repeated, and has nothing left to compile
    score: Callable[[object], float] | None = None  # of what `run` gave


Prepare = Callable[[], Work]


class Row(NamedTuple):
    name: str
    title: str
    ours: Prepare
    peer_name: str = ""
    peer: Prepare | None = None


class Timing(NamedTuple):
    seconds: float  # for one unit
    megabytes: float
    score: float | None


def measure(prepare: Prepare, tree: Path) -> Timing:
    """In a process of its own, which imports the reweigh that is in `tree`."""
    before, sys.path = sys.path, [str(tree), *sys.path]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the commands that it starts
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(_timed, prepare).result()
    finally:
        sys.path = before


def _timed(prepare: Prepare) -> Timing:
    work, best = prepare(), math.inf
    if not work.once:
        work.run()
    began = _cpu_seconds()
    for _ in range(1 if work.once else _MOST_RUNS):
        start, result = _cpu_seconds(), work.run()
        best = min(best, _cpu_seconds() - start)
        if _cpu_seconds() - began > _ENOUGH_SECONDS:
            break
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = max(usage.ru_maxrss for usage in usages) / 1024
    return Timing(best / work.units, peak, work.score(result) if work.score else None)


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
