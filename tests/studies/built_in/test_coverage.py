import numpy as np

from reweigh.studies.built_in.coverage._study import build
from reweigh.studies.runner._results import Results


def test_the_default_interval_covers_in_a_sample_of_every_setting():
    study = build(large=False)
    rows = [
        {**setting, **row}
        for index, setting in enumerate(study.settings)
        for seed in range(10 * index, 10 * index + 10)
        for row in study.measure({**setting, "rounds": 3000}, seed)
    ]
    cells = study.conclude(Results.of(rows)).tables["coverage"]
    assert len(cells) == 6 * len(study.settings)
    # 280 independent logs give a standard error of at most 0.013.
    assert np.mean([cell["coverage"] for cell in cells]) > 0.92
    assert np.mean([cell["ips_coverage"] for cell in cells]) < 0.88
