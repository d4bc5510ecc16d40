"""A sample of the coverage study. Each cell must pass, at the level that its repeats allow."""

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
    """Each setting has seeds of its own, so that settings can be pooled."""
    first = 1000 * STUDY.settings.index(setting)
    shorter = setting | {"rounds": 3000} if setting in CLEAN else setting
    seeds = range(first, first + repeats)
    return [setting | row for seed in seeds for row in STUDY.measure(shorter, seed)]


def test_every_clean_cell_covers_and_plain_ips_does_not():
    """Each cell is held to its own repeats, and the cells that share a choice to a closer bound."""
    table = Results.of([row for setting in CLEAN for row in rows_of(setting, 6)])
    cells = STUDY.conclude(table).tables["coverage"]
    assert len(cells) == 6 * len(CLEAN)
    for shared in (["logger", "arms", "rewards"], ["logger"], ["arms"], ["rewards"], []):
        for key, rows in table.groups("target", "logged", *shared):
            assert 1 - rows["covers"].mean() <= most(len(rows), 0.05) + 1e-9, key
            assert rows["warned"].mean() <= most(len(rows), 0.03), key
    assert min(cell["ips_coverage"] for cell in cells) < 0.5


def test_every_awkward_cell_covers_with_few_false_wins():
    """Each cell is held to its own repeats, and all of them together to a far closer bound."""
    repeats = {"wheel": 10, "second outcome": 10, "rare winner": 16}  # these logs are long
    rows = [row for each in AWKWARD for row in rows_of(each, repeats.get(each["case"], 20))]
    table = Results.of(rows)
    for case, rows in [*table.groups("case"), ("all", table)]:
        missed = 1 - min(rows["covers"].mean(), rows["covers_lead"].mean())
        assert missed <= most(len(rows), 0.05) + 1e-9, case
        assert rows["false_win"].mean() <= most(len(rows), 0.025), case
    for case in ("rare winner", "second outcome"):
        assert table.where(case=case)["true_win"].mean() >= 0.5, case
