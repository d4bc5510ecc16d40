"""A log's rounds, grouped by a column that was known before the action."""

import numpy as np

from reweigh._support.labels import Label, label_text
from reweigh.data.columns import as_columns
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation.diagnostics._audit import ALPHA, Audit
from reweigh.evaluation.diagnostics._features import feature_tests
from reweigh.policy.matching import column_name, column_of

MISSING, OTHERS = "(missing)", "(others)"
_MOST_LEVELS, _MOST_NUMBERS, _BANDS = 50, 20, 5


def segments(log: BanditLog, by: str, audit: Audit) -> dict[Label, np.ndarray]:
    """Which rounds each level has. Many numbers are cut into bands, and rare levels pooled."""
    name = segment_column(log, by, audit)
    values = np.concatenate([column_of(block, name) for block in log.blocks()])
    missing = np.equal(values, np.array(None)) | (values != values)
    levels, codes, counts = np.unique(values[~missing], return_inverse=True, return_counts=True)
    names = [_plain(level) for level in levels[: _MOST_NUMBERS + 1]]
    if values.dtype == object:
        kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
        names = [*levels[kept], *[OTHERS] * (len(kept) < len(levels))]
        codes = np.where(np.isin(codes, kept), kept.searchsorted(codes), len(kept))
    elif len(levels) > _MOST_NUMBERS:
        ends = np.unique(
            counts.cumsum().searchsorted(np.arange(1, _BANDS + 1) * len(codes) / _BANDS)
        )
        starts = np.append(0, ends[:-1] + 1)
        names = [
            f"{_plain(levels[a])} to {_plain(levels[b])}" for a, b in zip(starts, ends, strict=True)
        ]
        codes = ends.searchsorted(codes)
    level = np.full(len(log), len(names))
    level[~missing] = codes
    return {
        each: level == code for code, each in enumerate([*names, *[MISSING] * int(missing.any())])
    }


def segment_column(log: BanditLog, by: str, audit: Audit) -> str:
    name, sample = column_name(log, str(by), "to make segments of"), audit.sample
    roles = header_of(log).roles
    is_outcome = name in (*roles.metrics, *audit.outcomes)
    if name in roles.keep and not audit.blocks_verdict:
        column = as_columns({name: sample.rounds.extras[name]})
        tests = feature_tests(sample._replace(contexts=column), log.n_actions, ALPHA / 10)
        is_outcome = bool(tests.dependent or tests.telling)
    if is_outcome:
        raise ValueError(
            f"column {name!r} depends on the action or gives away the reward, so segments of it "
            "would give biased estimates. Choose a column that was known beforehand, and name it "
            "in --features"
        )
    return name


def _plain(level: object) -> Label:
    if isinstance(level, np.datetime64):
        return str(np.datetime_as_string(level, "auto"))
    if isinstance(level, np.number):
        return int(level) if level == int(level) else float(f"{level:.10g}")
    return label_text(level)
