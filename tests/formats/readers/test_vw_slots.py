"""Vowpal Wabbit's events with several slots."""

import json
from itertools import permutations

import numpy as np
import pytest

from reweigh import read_log
from reweigh.data.log import header_of

WORTH = np.array([5.0, 3.0, 2.0])  # each slot draws what is left in proportion to these


def event(page, **more):
    outcomes = [
        {"_label_cost": -slot, "_a": left, "_p": [*WORTH[left] / WORTH[left].sum()]}
        for slot in range(3)
        if (left := [*page[slot:]])
    ]
    context = {"position": 9, "_multi": [{"k": name} for name in "abc"], "_slots": [{}] * 3}
    return {"EventId": str(page), "c": context, "_outcomes": outcomes} | more


def test_a_slots_weight_is_unbiased_for_every_action(written):
    events = [event(page) for page in permutations(range(3))]
    log = read_log(written("\n".join(map(json.dumps, events)), "log.json"))
    assert (header_of(log).position, header_of(log).roles.unit) == ("_position", "EventId")
    assert log.contexts["_position"].tolist() == ["1", "2", "3"] * 6
    assert log.rewards.tolist() == [0, 1, 2] * 6
    chances = np.repeat([np.prod([o["_p"][0] for o in e["_outcomes"]]) for e in events], 3)
    pairs = 3 * np.tile(range(3), 6) + log.actions
    assert np.bincount(pairs, chances / log.propensities) == pytest.approx(np.ones(9))


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([{"_label_cost": 0, "_a": [0], "_p": [1]}], "each slot needs an outcome"),
        ([{"_label_cost": 0, "_a": [0], "_p": [0.5]}] * 3, "must hold the chances"),
        ([{"_a": [0], "_p": [1]}] * 3, "cost '_label_cost'"),
    ],
)
def test_a_bad_event_is_named_by_its_line(written, outcomes, message):
    events = [event((0, 1, 2)), event((1, 0, 2), _outcomes=outcomes)]
    with pytest.raises(ValueError, match=f"line 2: .*{message}"):
        read_log(written("\n".join(map(json.dumps, events)), "log.json"))
