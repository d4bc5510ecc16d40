"""A sample of the coverage study. Each cell must pass, at the level that its repeats allow."""

import pytest
from scipy.stats import binom

from reweigh.studies._results import Results
from reweigh.studies.built_in import BUILT_IN

STUDY = BUILT_IN["coverage"](large=False)
CLEAN = [setting for setting in STUDY.settings if setting["case"] == "clean"]
AWKWARD = [setting for setting in STUDY.settings if setting["case"] != "clean"]


def most(repeats, chance):
    """The share of events that is passed in under one of 5,000 cells, at this chance."""
    return binom.isf(2e-4, repeats, chance) / repeats


def rows_of(setting, repeats):
    return [setting | row for seed in range(repeats) for row in STUDY.measure(setting, seed)]


def test_every_clean_cell_covers_and_plain_ips_does_not():
    rows = [row for setting in CLEAN for row in rows_of(setting | {"rounds": 3000}, 20)]
    cells = STUDY.conclude(Results.of(rows)).tables["coverage"]
    assert len(cells) == 6 * len(CLEAN)
    assert [cell for cell in cells if 1 - cell["coverage"] > most(20, 0.05) + 1e-9] == []
    assert [cell for cell in cells if cell["alarms"] > most(20, 0.03)] == []
    assert min(cell["ips_coverage"] for cell in cells) < 0.5


@pytest.mark.parametrize("setting", AWKWARD, ids=lambda setting: setting["case"])
def test_every_awkward_cell_covers_with_few_false_wins(setting):
    repeats = 25 if setting["case"] == "wheel" else 100
    rows = Results.of(rows_of(setting, repeats))
    assert 1 - min(rows["covers"].mean(), rows["covers_lead"].mean()) <= most(repeats, 0.05) + 1e-9
    assert rows["false_win"].mean() <= most(repeats, 0.025)
    if setting["case"] in ("rare winner", "second outcome"):
        assert rows["true_win"].mean() >= 0.5
