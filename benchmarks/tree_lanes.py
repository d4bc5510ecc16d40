"""What the tree search gains from its hand-written vectors, against the same search in plain numba.

python benchmarks/tree_lanes.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from types import SimpleNamespace

import numpy as np
from numba import njit
from speed_trees import ours

CASES = [(2, 10_000, 10, 5), (2, 100_000, 10, 5), (3, 500, 5, 5), (2, 10_000, 10, 5, "noise")]
# numba turns off the pass with which LLVM would make vectors of the tuples itself.
SETTINGS = [("vectors", "0"), ("tuples", "0"), ("tuples", "1")]


def tuple_lanes():
    """The operations of the search's `_lanes` module, on tuples of eight floats."""

    @njit
    def load(slots, index):
        i, u = 8 * np.int64(index), np.uint64  # unsigned, to skip the check for negatives
        low = slots[u(i)], slots[u(i + 1)], slots[u(i + 2)], slots[u(i + 3)]
        return (*low, slots[u(i + 4)], slots[u(i + 5)], slots[u(i + 6)], slots[u(i + 7)])

    @njit
    def store(slots, index, value):
        for lane in range(8):
            slots[np.uint64(8 * index + lane)] = value[lane]

    @njit
    def repeat(number):
        x = float(number)
        return x, x, x, x, x, x, x, x

    def lanewise(operation):
        f = njit(fastmath={"contract"})(operation)

        def apply(x, y):
            low = f(x[0], y[0]), f(x[1], y[1]), f(x[2], y[2]), f(x[3], y[3])
            return (*low, f(x[4], y[4]), f(x[5], y[5]), f(x[6], y[6]), f(x[7], y[7]))

        return njit(apply)

    return SimpleNamespace(
        LANES=8,
        Index=int,
        Lanes=tuple,
        load=load,
        store=store,
        repeat=repeat,
        add=lanewise(lambda x, y: x + y),
        subtract=lanewise(lambda x, y: x - y),
        multiply=lanewise(lambda x, y: x * y),
        minimum=lanewise(lambda x, y: x if x < y else y),
        prefetch=njit(lambda array, index: None),
        new_slots=njit(lambda count: np.empty(8 * count)),
    )


def measure(lanes):
    if lanes == "tuples":
        sys.modules["reweigh.learning.tree.lanes"] = tuple_lanes()
    for case in CASES:
        fit, _ = ours(*case)
        leaves = len(fit().leaves)
        seconds = min(timeit.repeat(fit, timer=time.process_time, number=1, repeat=3))
        print(f"  {case}: {seconds:.3g} s, {leaves} leaves", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for lanes, slp in SETTINGS:
            print(f"{lanes}, NUMBA_SLP_VECTORIZE={slp}", flush=True)
            with tempfile.TemporaryDirectory() as cache:
                settings = {"NUMBA_CACHE_DIR": cache, "NUMBA_SLP_VECTORIZE": slp}
                subprocess.run(
                    [sys.executable, __file__, lanes], env=os.environ | settings, check=True
                )
