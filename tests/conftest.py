import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run in parallel, and threads that spin against each other are slower than one.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MPLBACKEND="Agg")
# W&B's system monitor would contact other hosts.
os.environ.update({f"WANDB__DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")})
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # and so would ONNX Runtime

# Many tests start a Python of their own, which would otherwise compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The libraries that a worker loads hold a million objects, which each full collection visits.
gc.set_threshold(50_000)

# A shell's background job ignores SIGINT, and the tests of Ctrl-C would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """The public tables and logs, which are not part of the repository."""
    folder = Path(os.environ.get("REWEIGH_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data is absent; set REWEIGH_DATA to its folder")
    return folder
