import runpy
from pathlib import Path

import pytest
from onnx_service import Service
from scripts import run_script, working_in

import reweigh
from reweigh.agents import Deployed

EXAMPLES = Path(__file__).parents[1] / "examples"
CYCLE = EXAMPLES / "daily_cycle.py"
UNSEEN_BY_USERS = (DeprecationWarning, PendingDeprecationWarning, ResourceWarning)


@pytest.mark.parametrize(
    "script", sorted({*EXAMPLES.glob("*.py")} - {CYCLE}), ids=lambda path: path.stem
)
def test_an_example_runs_and_reports(script, tmp_path, capsys, recwarn):
    with working_in(tmp_path):
        run_script(script)
    printed = capsys.readouterr()
    assert any(letter.isdigit() for letter in printed.out)
    assert "Warning:" not in printed.err
    assert [str(w) for w in recwarn if not issubclass(w.category, UNSEEN_BY_USERS)] == []


def test_a_month_of_nights_follows_a_change_of_tastes_and_never_ships_a_worse_policy(tmp_path):
    shop = runpy.run_path(str(CYCLE))
    shipped, change = shop["month"](tmp_path), shop["CHANGE"]
    people = {"member": [0, 0, 0, 1, 1] * 62, "age": [*range(18, 80)] * 5}

    def value(policy, day):
        choices = zip(people["member"], policy.predict(people), strict=True)
        return sum(shop["chance_of_sale"](day, *each) for each in choices) / len(people["age"])

    assert min(shipped) < change < max(shipped) <= change + 7
    worth = 0.8 / 3  # of uniform play
    for day, later in zip(shipped, [*shipped, 30][1:], strict=True):
        assert value(shipped[day], day + 1) > worth
        worth = value(shipped[day], later + 1)
    assert worth == pytest.approx(0.6)

    deployed = Deployed(shipped[max(shipped)], epsilon=shop["EPSILON"])
    _, exported = Service(tmp_path / "champion.onnx")(people)
    assert exported == pytest.approx(deployed.probabilities(people))
    served = reweigh.read_log(tmp_path / "offers.db", missing_reward=0).extras["policy_version"]
    assert len({*served}) == 1 + len(shipped)
