import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.data.log import header_of, is_held, rounds_of
from reweigh.evaluation import ClassifierLearner, FiniteLearner, check, evaluate, learn

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=4)
AWKWARD = st.sampled_from(["reward", "Reward", "prob_a", "file_row_number", 'a"; --', "$c0", "?"])


@pytest.fixture(scope="module")
def log():
    env = gym.make("reweigh/Linear-v0", n_actions=3, n_features=2)
    return reweigh.collect(env, EpsilonGreedy(3), rounds=600, batch_size=4)


@pytest.fixture(scope="module")
def policy_file(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "policy.rwp"
    learn(log[:50], "tree", scores="is").save(path)
    return path


def assert_same_log(a, b):
    assert (header_of(a), a.first_round) == (header_of(b), b.first_round)
    np.testing.assert_equal(rounds_of(a)._asdict(), rounds_of(b)._asdict())


def rewritten(path, target, **members):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, members.get(name, lambda same: same)(old.read(name)))
    return target


@settings(max_examples=20)
@given(
    labels=st.lists(
        TEXT | st.integers() | st.sampled_from([0.5, True]), min_size=2, max_size=2, unique_by=str
    ),
    names=st.lists(TEXT | AWKWARD, min_size=2, max_size=2, unique=True),
    category=TEXT,
)
def test_a_saved_log_opens_whole(tmp_path_factory, labels, names, category):
    log = reweigh.BanditLog(
        contexts={names[0]: [1 / 3, None, -1e300], names[1]: [category, "b", None]},
        actions=[0, 1, 1],
        rewards=[0.1, -2, 3],
        probabilities=[[1, 0], [0.3, 0.7], [0, 1]],
        action_labels=labels,
        masks=[[1, 0], [1, 1], [1, 1]],
        batches=[3, 3, 9],
        shared_draws=True,
    )
    path = tmp_path_factory.mktemp("k=v") / "it's [a] log*.parquet"
    log[1:].save(path)
    assert_same_log(opened := reweigh.read_log(path), log[1:])
    assert [*map(type, opened.action_labels)] == [*map(type, labels)]


def test_other_tools_read_the_table(log, tmp_path):
    log.save(tmp_path / "log.parquet")
    frame = pd.read_parquet(tmp_path / "log.parquet")
    np.testing.assert_array_equal(frame[["prob_0", "prob_1", "prob_2"]], log.probabilities)
    np.testing.assert_array_equal(frame["reward"], log.rewards)


def test_a_large_log_is_written_and_read_in_pieces(log, tmp_path, monkeypatch):
    monkeypatch.setattr("reweigh.io.stored.log_file._CELLS_AT_ONCE", 1000)
    log.save(tmp_path / "log.parquet")
    stored = reweigh.read_log(tmp_path / "log.parquet")
    assert evaluate("uniform", stored).value == pytest.approx(evaluate("uniform", log).value)
    assert check(stored).gamma_avg == pytest.approx(check(log).gamma_avg)
    assert_same_log(stored[100:350], log[100:350])
    assert not is_held(stored)
    log[:10].save(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match="has changed"):
        stored.rewards.sum()


def test_a_newer_or_damaged_log_gets_a_clear_error(log, tmp_path):
    path = tmp_path / "log.parquet"
    log.save(path)
    table, whole = pq.read_table(path), path.read_bytes()
    metadata = json.loads(table.schema.metadata[b"reweigh"]) | {"format_version": 99}
    pq.write_table(table.replace_schema_metadata({"reweigh": json.dumps(metadata)}), path)
    with pytest.raises(ValueError, match="version 99, from a newer reweigh"):
        reweigh.read_log(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(ValueError, match="damaged"):
        reweigh.read_log(path)


@pytest.fixture(scope="module")
def small_file(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("log") / "log.parquet", np.random.default_rng(0)
    contexts = {"x": [*rng.normal(size=39), -np.nan], "city": ["Köln", None] * 20}
    given = {"action_labels": ["b", "a"], "batches": [0] * 40, "unit": ["u", "é"] * 20}
    reweigh.BanditLog(contexts, [0, 1] * 20, rng.random(40), None, [0.5] * 40, **given).save(path)
    return path


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_log_with_a_flipped_bit_is_refused_or_unharmed(small_file, place, bit):
    data = bytearray(small_file.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    damaged = small_file.with_name("flipped.parquet")
    damaged.write_bytes(data)
    try:
        log = reweigh.read_log(damaged)
    except ValueError as error:
        assert "flipped.parquet is damaged" in str(error)
    else:
        assert_same_log(log, reweigh.read_log(small_file))


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.sort_by("reward"),
        lambda table: table.set_column(1, "reward", [np.arange(40.0)]),
        lambda table: table.set_column(0, "action", [["a", "new"] * 20]),
        lambda table: table.set_column(4, "unit", [["v"] * 40]),
    ],
)
def test_a_log_edited_with_pyarrow_is_an_ordinary_table(small_file, tmp_path, edit):
    table, path = pq.read_table(small_file), tmp_path / "edited.parquet"
    pq.write_table(table, path, compression="zstd")
    assert_same_log(reweigh.read_log(path), reweigh.read_log(small_file))
    pq.write_table(edit(table), path)
    assert b"reweigh" in pq.read_schema(path).metadata
    assert_same_log(reweigh.read_log(path), reweigh.read_log(edit(table)))


@pytest.mark.parametrize("learner", ["auto", "tree", "softmax", "finite"])
def test_a_saved_policy_is_arrays_and_json_and_acts_the_same(log, learner, tmp_path):
    if learner == "finite":
        learner = FiniteLearner(
            [learn(log[:50], name, scores="is") for name in ("tree", "softmax")]
        )
    policy = learn(log, learner)
    policy.save(tmp_path / "policy.rwp")
    loaded = reweigh.load_policy(tmp_path / "policy.rwp")
    np.testing.assert_array_equal(loaded.predict(log.contexts), policy.predict(log.contexts))
    assert (str(loaded), loaded.selection) == (str(policy), policy.selection)
    assert b"skops" not in zipfile.ZipFile(tmp_path / "policy.rwp").read("document.json")


def test_a_users_estimator_opens_only_with_trust(log, tmp_path):
    policy = learn(log, ClassifierLearner(LogisticRegression()), scores="dr")
    policy.save(tmp_path / "policy.rwp")
    with pytest.raises(ValueError, match="trusted=.*LogisticRegression"):
        reweigh.load_policy(tmp_path / "policy.rwp")
    trusted = ["sklearn.linear_model._logistic.LogisticRegression"]
    loaded = reweigh.load_policy(tmp_path / "policy.rwp", trusted=trusted)
    np.testing.assert_array_equal(loaded.predict(log.contexts), policy.predict(log.contexts))


def test_code_is_never_saved(log, tmp_path):
    class Mine:
        def probabilities(self, contexts):
            return np.full((len(contexts), 3), 1 / 3)

    with pytest.raises(ValueError, match="cannot save a Mine"):
        learn(log, FiniteLearner([Mine()]), scores="is").save(tmp_path / "policy.rwp")
    assert not list(tmp_path.iterdir())


def test_a_newer_policy_and_a_pickled_array_are_refused(policy_file, tmp_path):
    def newer(text):
        return json.dumps(json.loads(text) | {"format_version": 99})

    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], dtype=object))
    for members, message in (
        ({"document.json": newer}, "from a newer reweigh"),
        ({"0.npy": lambda _: pickled.getvalue()}, "damaged"),
    ):
        with pytest.raises(ValueError, match=message):
            reweigh.load_policy(rewritten(policy_file, tmp_path / "other.rwp", **members))


@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_damaged_policy_is_refused_or_unharmed(log, policy_file, place, flip):
    data = bytearray(policy_file.read_bytes())
    at = int(place * len(data))
    data[at] ^= flip
    damaged = policy_file.with_name("damaged.rwp")
    damaged.write_bytes(data if flip else data[:at])
    try:
        outcome = reweigh.load_policy(damaged).predict(log.contexts).tolist()
    except ValueError as error:
        assert "damaged.rwp" in str(error)
    else:
        assert outcome == reweigh.load_policy(policy_file).predict(log.contexts).tolist()
