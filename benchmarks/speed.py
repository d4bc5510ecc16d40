"""reweigh beside its last release and its peers, on the same work and one thread each.

python benchmarks/speed.py [NAME ...] [--release REVISION] [--repeats N]

A NAME chooses the rows whose names start with it, and --list shows those. The names `start` and
`growth` add the time of starting up, and how the cost grows. Each side of each row runs in a
process of its own. Times are CPU time: the least of a few runs after one that pays for any
compilation, or a single run of long work. With --repeats, the fastest process counts.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import speed_collect
import speed_growth
import speed_intervals
import speed_learning
import speed_reading
import speed_trees
from timing import Row, Timing, measure

LAST_RELEASE = "c5096ef"
HERE = Path(__file__).resolve().parents[1]
SECTIONS = speed_intervals, speed_learning, speed_reading, speed_collect, speed_trees
ROWS = [row for section in SECTIONS for row in section.ROWS]


def unpacked(release: str) -> Path:
    """A revision is kept under build/, so that its code is compiled only once."""
    if Path(release, "reweigh").is_dir():
        return Path(release).resolve()
    git = ["git", "-C", str(HERE)]
    commit = subprocess.check_output([*git, "rev-parse", "--verify", release], text=True).strip()
    if not (tree := HERE / "build" / commit).exists():
        archive = subprocess.check_output([*git, "archive", commit, "reweigh"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(scratch := tree.with_suffix(".part"), filter="data")
        scratch.rename(tree)
    return tree


def shown(timing: Timing) -> str:
    seconds, _, score = timing
    speed = f"{seconds:.3g} s" if seconds > 5e-3 else f"{float(f'{1 / seconds:.3g}'):,.0f}/s"
    return speed if score is None else f"{speed}, value {score:.4f}"


def print_rows(rows: list[Row], release: Path, repeats: int) -> None:
    print("| Work | Now | Peak MB | Release | Speed-up | Peer | Its speed | Our lead |")
    print("| --- " * 8 + "|")
    for row in rows:
        sides = [(row.ours, HERE), (row.ours, release), *[(row.peer, HERE)] * bool(row.peer)]
        # In turns, so that a busy spell of the machine does not fall on one side alone.
        turns = [[measure(*side) for side in sides] for _ in range(repeats)]
        now, then, *peers = map(min, zip(*turns, strict=True))
        cells = [row.title, shown(now), f"{now.megabytes:.0f}", shown(then)]
        cells += [f"{then.seconds / now.seconds:.1f}×", row.peer_name, "", ""]
        for peer in peers:
            cells[-2:] = shown(peer), f"{peer.seconds / now.seconds:.3g}×"
        print(f"| {' | '.join(cells)} |", flush=True)


def print_start() -> None:
    for name, arguments in (
        ("reweigh --help", ["-m", "reweigh", "--help"]),
        ("import gymnasium, typer", ["-c", "import gymnasium, typer"]),
    ):
        times = []
        for _ in range(10):
            start = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, cwd=HERE)
            times.append(time.perf_counter() - start)
        print(f"{name}: {min(times):.2f} s")


def print_growth() -> None:
    print("| Work | " + " | ".join(speed_growth.SIZES) + " |")
    print("| --- " * (len(speed_growth.SIZES) + 1) + "|")
    for work, cases in speed_growth.ROWS.items():
        timings = (measure(case, HERE) for case in cases)
        cells = (f"{each.seconds:.3g} s, {each.megabytes:.0f} MB" for each in timings)
        print(f"| {work} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all the rows")
    parser.add_argument("--release", default=LAST_RELEASE, help="a git revision, or its folder")
    parser.add_argument("--repeats", type=int, default=1, help="processes for each side")
    parser.add_argument("--list", action="store_true", help="show the rows' names, and stop")
    options = parser.parse_args()
    known = [*(row.name for row in ROWS), "start", "growth"]
    if options.list:
        return print("\n".join(known))
    for name in options.names:
        if not any(each.startswith(name) for each in known):
            parser.error(f"no row's name starts with {name!r}; --list shows them")
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    if rows := [row for row in ROWS if row.name.startswith((*options.names,) or "")]:
        release = unpacked(options.release)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print_rows(rows, release, options.repeats)
    if "start" in options.names:
        print_start()
    if "growth" in options.names:
        print_growth()
    return None


if __name__ == "__main__":
    main()
