"""What a raw export gets once it is long: its ids, its times, its customers, and a sample of it."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from command_line import answer, call

from reweigh import BanditLog, read_log
from reweigh.evaluation import TreeLearner, evaluate, learn
from reweigh.policy.overlap import OverlapError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = 1500


@contextmanager
def as_if_long():
    with (
        mock.patch("reweigh.io.ingest.crowded.MAX_CATEGORIES", 1000),
        mock.patch("reweigh.io.ingest.typed_table.MAX_CATEGORIES", 1000),
        mock.patch("reweigh.io.ingest.typed_table.SLAB_ROWS", 400),
    ):
        yield


@pytest.fixture(scope="module")
def export():
    """Mail works in the afternoon, and for the customers whose code starts with A."""
    rng = np.random.default_rng(0)
    seen = pd.date_range("2025-03-01", periods=ROWS, freq="131s")
    group, mailed = rng.choice(["A", "B"], ROWS), rng.random(ROWS) < 0.5
    effect = 1.0 * (seen.hour >= 12) + (group == "A") - 1.5
    return pd.DataFrame(
        {
            "event": [f"{each:016x}" for each in rng.integers(2**62, size=ROWS)],
            "customer": [f"{each}{rng.integers(10**5):05}" for each in group],
            "seen": seen,
            "x": rng.normal(size=ROWS),
            "action": np.where(mailed, "mail", "none"),
            "reward": mailed * effect + rng.normal(0, 0.1, ROWS),
            "propensity": 0.5,
        }
    )


@pytest.fixture(scope="module")
def policy(export):
    return learn(read_log(export[:800]), TreeLearner(2), scores="is")


def test_ids_are_left_out_and_times_stay_features(export):
    with as_if_long():
        log = read_log(export)
    assert log.feature_names == ("seen", "x")
    assert (pd.to_datetime(log.contexts["seen"]) == export.seen.dt.floor("30min")).all()
    assert sum("is no feature" in warning for warning in log.warnings) == 2


@pytest.mark.parametrize(
    "spelling", ["%Y-%m-%dT%H:%M:%S.%f+05:30", "%d %b %Y %I:%M %p", "%d/%b/%Y:%H:%M:%S %z"]
)
def test_a_time_is_rounded_in_its_own_spelling(export, spelling):
    seen = export.seen.dt.tz_localize("UTC")
    with as_if_long():
        log = read_log(export.assign(seen=seen.dt.strftime(spelling)))
    assert log.contexts["seen"][0].count(":00:00") == 1
    read = pd.to_datetime(
        log.contexts["seen"], format="mixed" if "%z" not in spelling else spelling
    )
    assert (read.tz_localize(None) == export.seen.dt.floor("30min")).all()


def test_a_feature_that_was_asked_for_is_never_left_out(export):
    with as_if_long(), pytest.raises(ValueError, match="'event' has too many categories"):
        read_log(export, features="event,x")


def test_a_policy_from_a_short_export_is_judged_alike_on_a_long_one(export, policy, tmp_path):
    assert "customer starts with" in str(policy)
    policy.save(tmp_path / "p.rwp")
    export.to_parquet(tmp_path / "t.parquet")
    line = f"evaluate {tmp_path}/t.parquet --policy {tmp_path}/p.rwp --method ips"
    with as_if_long(), mock.patch("reweigh.read_log", side_effect=read_log) as reading:
        assert "Use --rows 800:1500" in call(line).stderr
        assert reading.call_count == 1
        found = answer(f"{line} --rows 800:")
    assert found["features"] == ["seen", "x"] and "'customer' has over" not in str(found)
    assert found["value"] == pytest.approx(answer(f"{line} --rows 800:")["value"])


def test_a_policy_from_a_long_export_knows_its_rounds_in_a_short_one(export):
    with as_if_long():
        policy = learn(read_log(export), TreeLearner(1), scores="is")
    with pytest.raises(OverlapError):
        evaluate(policy, read_log(export[300:600].sample(frac=1, random_state=0)))


def test_predict_takes_any_number_of_ids_and_times(export, policy, tmp_path):
    policy.save(tmp_path / "p.rwp")
    export.to_csv(tmp_path / "t.csv", index=False)
    with as_if_long():
        ending = call(f"predict {tmp_path}/p.rwp {tmp_path}/t.csv")
    assert ending.stdout.split() == ["action", *policy.predict(export)]


def test_a_policy_from_a_sample_knows_any_piece_of_its_span():
    """No round of this log is unlike all others, so only runs of them can be known again."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(6000, 3)), columns=["x", "action", "reward"])
    log = read_log(table[:5000], propensity="1/2")
    policy = learn(log, TreeLearner(1), scores="is", max_rounds=500)
    for start in 0, 2400, 4900:
        with pytest.raises(OverlapError) as refusal:
            evaluate(policy, read_log(table[start : start + 200], propensity="1/2"))
        assert refusal.value.first_fresh == min(200, 5000 - start)
    assert evaluate(policy, read_log(table[5000:], propensity="1/2")).rounds == 1000


def test_customers_who_seldom_meet_in_a_sample_are_still_the_units():
    rng, customers = np.random.default_rng(0), 900_000
    who = rng.integers(customers, size=900_000)
    actions, rewards = rng.integers(2, size=customers)[who], rng.normal(size=customers)[who]
    rounds = {"actions": actions, "rewards": rewards, "propensities": np.full(len(who), 0.5)}
    found, named = (
        evaluate("constant:1", BanditLog(None, **rounds, **roles))
        for roles in ({"keep": {"who": who}}, {"unit": who})
    )
    assert found.upper - found.lower == pytest.approx(named.upper - named.lower, rel=0.1)
