import pytest

from reweigh import BanditLog
from reweigh.evaluation import TreeLearner, learn


@pytest.fixture
def path(tmp_path):
    """For a journal, with characters that mean something in SQLite's addresses."""
    return tmp_path / "new folder" / "live #1?.db"


@pytest.fixture(scope="session")
def drinks_policy():
    """It has learned to offer juice in Oslo and tea in Lima."""
    history = BanditLog(
        {"city": ["Oslo", "Lima"] * 2},
        [0, 0, 1, 1],
        [1, 0, 0, 1],
        propensities=[0.5] * 4,
        action_labels=["juice", "tea"],
    )
    return learn(history, TreeLearner(1), scores="is")
