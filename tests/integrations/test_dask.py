import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from loopback import local_cluster

import reweigh
from reweigh.studies import run_study

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.filterwarnings("ignore:Setting `dashboard`")

GRID = {
    "envs": [{"name": "margin", "vary": {"nu": [1, 2]}}],
    "learners": [],
    "rounds": [50, 200],
    "seeds": 12,
}


class Killer(reweigh.Callback):
    """Kills one of the cluster's own workers that has cells in hand."""

    def __init__(self, cluster):
        self.cluster, self.killed = cluster, None

    def on_step(self, stage, record):
        for nanny in self.cluster.workers.values():
            if (
                self.killed is None
                and self.cluster.scheduler.workers[nanny.worker_address].processing
            ):
                self.killed = nanny.worker_address
                os.kill(nanny.pid, signal.SIGKILL)


def test_a_killed_worker_changes_nothing(tmp_path):
    alone = run_study(GRID, jobs=1)  # first, so that the workers find its code compiled
    with local_cluster(2) as cluster:
        killer = Killer(cluster)
        address = cluster.scheduler_address
        spread = run_study(GRID, out=tmp_path, cluster=address, callbacks=[killer])
        assert killer.killed not in (None, *cluster.scheduler.workers)
    np.testing.assert_equal(spread.table, alone.table)
    assert spread.summary == alone.summary


def test_a_cluster_that_goes_away_ends_the_study_with_one_message(tmp_path):
    (tmp_path / "grid.toml").write_text('envs = "margin"\nlearners = []\nseeds = 2000')
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}), local_cluster(0) as cluster:
        command = [sys.executable, "-m", "reweigh", "study", "grid.toml", "--json", "--cluster"]
        with subprocess.Popen(
            [*command, cluster.scheduler_address], cwd=tmp_path, stderr=subprocess.PIPE, text=True
        ) as study:
            while not cluster.scheduler.tasks and study.poll() is None:
                time.sleep(0.01)
            cluster.sync(cluster.scheduler.close)
            warning, error = study.stderr.read().splitlines()
    assert (study.returncode, "no workers" in warning, "went away" in error) == (2, True, True)


def test_an_absent_scheduler_is_named():
    with socket.socket() as ours, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        ours.bind(("127.0.0.1", 0))  # held, and not listening
        with pytest.raises(ValueError, match="cannot reach a Dask scheduler at 'tcp://127"):
            run_study(GRID, cluster=f"tcp://127.0.0.1:{ours.getsockname()[1]}")


@pytest.mark.parametrize("cluster", ["", 8786])
def test_what_is_no_address_is_refused(cluster):
    with pytest.raises(ValueError, match="cluster must be"):
        run_study(GRID, cluster=cluster)


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "reweigh.integrations.dask", raising=False)
    with pytest.raises(ImportError, match=r'pip install "\.\[dask\]"'):
        run_study(GRID, cluster="unused")
