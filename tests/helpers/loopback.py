"""A Dask cluster that listens only on this machine."""

import pytest


def local_cluster(workers):
    return pytest.importorskip("distributed").LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # with no dashboard, Dask still serves its health here
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        dashboard=False,
    )
