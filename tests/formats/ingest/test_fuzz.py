"""Damaged files give a valid log or a clear error, and sound ones give back what was written."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh import BanditLog, read_log

SAMPLES = {
    "log.csv": "time,x,city,action,reward,propensity,prob_a,prob_b,allowed_b,batch\n"
    '13/01/2024 10:00,1.5,"Paris",a,1,0.25,0.25,0.75,1,0\n14/01/2024,2,Rome,b,-2,0.5,0.5,0.5,1,1\n',
    "log.jsonl": '{"x": [1, {"y": null}], "action": "a", "reward": 1, "propensity": 0.5}\n'
    '{"x": 2, "action": 3, "reward": true, "propensity": 1}\n',
    "log.vw": "1:2:0.4 'tag |n:2 f:1.5 w=x\n2:-1:0.5 1 | w\n| w\n",
    "log.ldf": "shared |u a=b\n0:1:0.5 | x\n| y\n\n| x\n0:0:0.25 | y\n| z\n",
    "log.json": '{"_label_cost": -1, "_label_probability": 0.5, "_labelIndex": 1, "a": [2, 1], '
    '"c": {"u": {"f": [1, "x"]}, "_multi": [{}, {}]}, "p": [0.5, 0.5], "pdrop": 0}\n' * 2,
}
PIECES = [*"\n\r\t\0 ,;|:\"'{}[]-.01%=é²", "1e308", "1e999", "nan", "9" * 25, "null", "\\ud800", ""]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 4), st.sampled_from(PIECES)), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=30)
@given(edits=EDITS, skip_invalid=st.booleans())
def test_a_damaged_file_gives_a_valid_log_or_a_clear_error(folder, name, edits, skip_invalid):
    text = SAMPLES[name]
    for share, length, piece in edits:
        start = int(share * len(text))
        text = text[:start] + piece + text[start + length :]
    (folder / name).write_bytes(text.encode())
    try:
        log = read_log(folder / name, skip_invalid=skip_invalid)
    except ValueError as error:
        assert type(error) is ValueError
        assert name in str(error)
    else:
        given = log.contexts, log.actions, log.rewards, log.probabilities, log.propensities
        assert len(BanditLog(*given, log.n_actions, masks=log.masks, batches=log.batches)) == len(
            log
        )


LABELS = st.text("ab ,;\"'\n\t|é=\\", max_size=5).map(lambda text: f"x{text}x")
ROUNDS = st.lists(
    st.tuples(LABELS, st.floats(-1e300, 1e300), st.floats(0, 1, exclude_min=True)),
    min_size=1,
    max_size=5,
)


@settings(max_examples=25)
@given(rounds=ROUNDS, delimiter=st.sampled_from([",", ";", "\t", "json"]))
def test_what_was_written_comes_back_exactly(folder, rounds, delimiter):
    header, text = ["action", "reward", "propensity"], io.StringIO()
    if delimiter == "json":
        text.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rounds)
    else:
        csv.writer(text, delimiter=delimiter).writerows([header, *rounds])
    (folder / "log").write_bytes(text.getvalue().encode())
    log = read_log(folder / "log")
    labels = np.array(log.action_labels)[log.actions]
    assert list(zip(labels, log.rewards, log.propensities, strict=True)) == rounds
