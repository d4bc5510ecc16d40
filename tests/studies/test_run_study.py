import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import reweigh
from reweigh.studies import _scheduling, _study, run_study
from reweigh.studies._results import Results, log_slope, mean_band, paired_verdict, resampled
from reweigh.studies._run import conduct
from reweigh.studies._study import Conclusion, Study

GRID = {
    "envs": [{"name": "margin", "vary": {"nu": [1, 2]}}],
    "learners": [{"name": "tree", "depth": 1, "scores": "is"}],
    "rounds": [50, 200],
    "seeds": 2,
}


def draw(setting, seed):
    yield {"rounds": 1, "draw": setting["scale"] * np.random.default_rng(seed).random()}


TOY = Study("toy", "", [{"scale": 1}, {"scale": 2}], 6, draw, lambda _: Conclusion("Done."))


def run(study, out, *, seeds=None, seed=0, callbacks=()):
    return conduct(study, out, seeds, seed, 1, None, callbacks, "test")


class Interrupter(reweigh.Callback):
    def __init__(self, after):
        self.left = after

    def on_step(self, stage, record):
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


def test_any_number_of_jobs_writes_the_same_table(tmp_path):
    one, two = (run_study(GRID, out=tmp_path / str(jobs), jobs=jobs) for jobs in (1, 2))
    assert one.summary == two.summary
    first, second = (tmp_path / jobs / "results.parquet" for jobs in "12")
    assert first.read_bytes() == second.read_bytes()
    stored = pq.read_table(first)
    assert stored["value"].to_pylist() == one.table["value"].tolist()
    assert pq.read_metadata(first).metadata[b"reweigh_study_format"] == b"1"
    assert json.loads((tmp_path / "1" / "summary.json").read_text()) == one.summary
    assert (tmp_path / "1" / "value.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_study_resumes_to_the_same_table(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(TOY, tmp_path, callbacks=[Interrupter(5)])
    assert not (tmp_path / "results.parquet").exists()
    calls = []
    counted = replace(TOY, measure=lambda *cell: calls.append(cell) or draw(*cell))
    resumed = run(counted, tmp_path)
    assert (resumed.summary["reused_cells"], len(calls)) == (5, 7)
    np.testing.assert_equal(resumed.table, run(TOY, None).table)


def test_only_cells_of_the_same_study_setting_seed_and_code_are_reused(tmp_path, monkeypatch):
    run(TOY, tmp_path)
    assert run(TOY, tmp_path, seeds=8).summary["reused_cells"] == 12
    assert run(TOY, tmp_path, seed=7).summary["reused_cells"] == 2
    assert run(replace(TOY, name="other"), tmp_path).summary["reused_cells"] == 0
    changed = run(replace(TOY, settings=[{"scale": 2}, {"scale": 3}]), tmp_path, seeds=2)
    assert changed.summary["reused_cells"] == 2
    assert pq.read_table(tmp_path / "results.parquet")["scale"].to_pylist() == [2, 3, 2, 3]
    for module in (_study, _scheduling):
        monkeypatch.setattr(module, "code_digest", lambda: "an upgrade")
    assert run(TOY, tmp_path).summary["reused_cells"] == 0


def test_a_worker_with_other_code_is_refused():
    with pytest.raises(ValueError, match="install the same reweigh"):
        _study.run_cell(_study.Cell("key", draw, {"scale": 1}, 0, "other code"))


def test_a_newer_or_damaged_store_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "cells.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(ValueError, match="format version 99"):
        run(TOY, tmp_path)
    (tmp_path / "cells.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(ValueError, match="delete the file"):
        run(TOY, tmp_path)


def test_a_second_run_is_refused_at_once_and_a_dead_ones_lock_clears_itself(tmp_path):
    program = f"""
from reweigh.studies._run import conduct
from reweigh.studies._study import Study
measure = lambda setting, seed: [{{"draw": 0.5}}] if seed < 1 else input("running\\n")
study = Study("toy", "", {TOY.settings}, 6, measure, None)
conduct(study, {str(tmp_path)!r}, None, 0, 1, None, (), "")
"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-uc", program], **pipes) as first:
        assert first.stdout.readline() == b"running\n"
        with pytest.raises(ValueError, match="is locked: another run") as caught:
            run(replace(TOY, measure=None), tmp_path)
        assert "delete" not in str(caught.value)
        first.kill()
    assert run(TOY, tmp_path).summary["reused_cells"] == 2


@pytest.mark.parametrize("taken", ["report.html", "cells.sqlite", "logs/log.parquet"])
def test_an_unwritable_output_is_found_before_any_cell_runs(tmp_path, taken):
    (tmp_path / taken).mkdir(parents=True)
    with pytest.raises(ValueError, match=f"cannot write .*{taken.rpartition('/')[2]}"):
        run(replace(TOY, measure=None, keep_logs=True), tmp_path)


@pytest.mark.parametrize("full_at", ["cells.sqlite", "results.parquet"])
def test_a_full_disk_keeps_the_finished_cells_and_says_so(tmp_path, full_at):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Filler:
        left = 5 if full_at == "cells.sqlite" else 12

        def on_step(self, stage, record):
            self.left -= 1
            if not self.left:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        with pytest.raises(OSError, match=f"cannot write {tmp_path / full_at}") as caught:
            run(TOY, tmp_path, callbacks=[Filler()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "delete" not in str(caught.value)
    assert "finished cells are kept" in caught.value.__notes__[0]
    assert run(TOY, tmp_path).summary["reused_cells"] == (5 if full_at == "cells.sqlite" else 12)


def test_a_cells_own_database_error_is_not_blamed_on_the_store(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        run(replace(TOY, measure=lambda *_: sqlite3.connect(tmp_path)), tmp_path)


def test_a_failing_cell_is_named_and_earlier_ones_are_kept(tmp_path):
    failing = replace(TOY, measure=lambda setting, seed: draw(setting, seed) if seed < 2 else 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        run(failing, tmp_path)
    assert "scale=1, seed=2" in caught.value.__notes__[0]
    assert run(TOY, tmp_path).summary["reused_cells"] == 4


def test_a_cells_warnings_reach_the_summary_also_when_it_is_reused(tmp_path):
    study = replace(TOY, measure=lambda setting, seed: [{"log": np.log(np.float64(seed))}])
    for _ in range(2):
        (note,) = run(study, tmp_path).summary["warnings"]
        assert note == "In 2 of 12 cells: divide by zero encountered in log"


def test_callbacks_hear_of_every_cell():
    events = []

    class Listener:
        on_start = on_step = on_end = staticmethod(lambda *event: events.append(event))

    result = run(TOY, None, seeds=1, callbacks=[Listener()])
    value = np.random.default_rng(0).random()
    assert events == [
        ("study", 2, {"name": "toy", "seeds": 1, "cells": 2, "reused": 0}),
        ("study", {"seed": 0, "settings": {"scale": 1}, "draw/1": value}),
        ("study", {"seed": 0, "settings": {"scale": 2}, "draw/1": 2 * value}),
        ("study", result.summary),
    ]


@pytest.mark.parametrize(
    ("study", "options", "message"),
    [
        ("rate", {}, "neither a grid file nor one of the studies rates"),
        (GRID, {"seeds": 0}, "seeds must be"),
        (GRID, {"seeds": 10**30}, "past the limit"),
        (GRID, {"seed": -1}, "seed must be"),
        (GRID, {"seed": 2**70}, "seeds must stay under"),
        (GRID, {"jobs": 0}, "jobs must be"),
        (GRID, {"jobs": 2, "cluster": "unused"}, "not both"),
        ("margin", {"keep_logs": True}, "cannot keep its logs"),
        (GRID, {"large": True}, "only a built-in study"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, study, options, message):
    with pytest.raises(ValueError, match=message):
        run_study(study, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@settings(max_examples=15)
@given(st.lists(st.tuples(st.floats(), st.text(), st.integers(-9, 9), st.booleans()), min_size=1))
def test_a_table_survives_parquet(tmp_path_factory, values):
    rows = [dict(zip(("x", 'a "name"?', "n", "flag"), row, strict=True)) for row in values]
    path = tmp_path_factory.getbasetemp() / "it's [a] table.parquet"
    Results.of(rows).write(path)
    expected = [row | {"x": None if np.isnan(row["x"]) else row["x"]} for row in rows]
    assert pq.read_table(path).to_pylist() == expected


def test_summaries_match_hand_worked_values():
    # The standard error of 1, 2, 3 is 1/√3, and Student's quantile on two degrees is 4.3027.
    assert mean_band(np.array([1.0, 2, 3])) == pytest.approx((2, -0.4841, 4.4841), abs=1e-4)
    assert log_slope(np.array([1, 4, 16]), np.array([8.0, 4, 2])) == pytest.approx(-0.5)
    assert np.isnan(log_slope(np.array([1, 4]), np.array([1.0, 0])))
    noise = np.array([0.0, 50, -50])
    assert paired_verdict(noise, noise + np.array([1, 1.1, 0.9])) == "better"
    assert paired_verdict(noise, noise - np.array([1, 1.1, 0.9])) == "worse"
    assert paired_verdict(noise[:1], noise[:1] + 1) == "undecided"


def test_the_bootstrap_interval_of_a_mean_is_students():
    runs = np.random.default_rng(0).normal(size=(400, 1))
    assert resampled(lambda means: means[0], runs) == pytest.approx(mean_band(runs[:, 0]), abs=0.02)
