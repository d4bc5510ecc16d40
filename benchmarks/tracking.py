"""What a WandbTracker adds to a collection, and what it leaves for the end of the run.

    OMP_NUM_THREADS=1 python benchmarks/tracking.py [--seconds 10] [--repeats 3]

Runs are offline and in a temporary folder. Two collections differ by more than the tracker costs,
so its cost is taken within one: the wall-clock time inside its methods, plus the CPU time of all
other threads, which send its rows. W&B's own service process is not counted.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym

import reweigh
from reweigh.agents import EpsilonGreedy

LOOPS = {
    "compiled": lambda: gym.make("reweigh/Linear-v0"),
    "stepped": lambda: gym.Wrapper(gym.make("reweigh/Linear-v0")),  # a wrapper forces real steps
}


class Timed:
    """Passes events on to a callback, and adds up the wall-clock time that it takes."""

    def __init__(self, callback):
        self.seconds = 0.0
        self.on_start = self.timed(callback.on_start)
        self.on_rounds = self.timed(callback.on_rounds)
        self.on_end = self.timed(callback.on_end)

    def timed(self, method):
        def call(*arguments):
            start = time.perf_counter()
            method(*arguments)
            self.seconds += time.perf_counter() - start

        return call


def seconds_to_collect(make_env, rounds, callbacks=()):
    env, start = make_env(), time.perf_counter()
    reweigh.collect(env, EpsilonGreedy(5), rounds=rounds, callbacks=callbacks)
    return time.perf_counter() - start


def other_threads_seconds():
    return time.process_time() - time.thread_time()


def rounds_that_last(make_env, seconds):
    rounds = 1000
    seconds_to_collect(make_env, rounds)  # compiles
    while (took := seconds_to_collect(make_env, rounds)) < seconds / 10:
        rounds *= 3
    return int(rounds * seconds / took)


def tracked(make_env, rounds, uploads):
    """Seconds of the collection, of the tracker within it, and of finishing the run."""
    import wandb

    from reweigh.integrations.wandb import WandbTracker

    run = wandb.init(project="benchmark")
    tracker = Timed(WandbTracker(run, artifacts=uploads, plots=uploads))
    before = other_threads_seconds()
    whole = seconds_to_collect(make_env, rounds, [tracker])
    cost = tracker.seconds + other_threads_seconds() - before
    start = time.perf_counter()
    run.finish()
    return whole, cost, time.perf_counter() - start


def go_offline(folder):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    for name in ("STATS", "META", "MACHINE_INFO"):
        os.environ[f"WANDB__DISABLE_{name}"] = "true"
    for name in ("", "CACHE_", "CONFIG_", "DATA_"):
        os.environ[f"WANDB_{name}DIR"] = str(Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        go_offline(folder)
        for name, make_env in LOOPS.items():
            rounds = rounds_that_last(make_env, options.seconds)
            # Only the first repeat has plots and artifacts, which cost nothing until the finish.
            runs = [tracked(make_env, rounds, not repeat) for repeat in range(options.repeats)]
            shares = [inside / (whole - inside) for whole, inside, _ in runs]
            print(
                f"{name}: {rounds:,} rounds in {statistics.median(run[0] for run in runs):.1f} s; "
                f"tracking adds {statistics.median(shares):.1%} (at most {max(shares):.1%}); "
                f"finishing takes {runs[0][2]:.1f} s with plots and the log, "
                f"and {runs[-1][2]:.1f} s in the last repeat",
                flush=True,
            )


if __name__ == "__main__":
    main()
