"""`learn --require`, and the champion that it replaces."""

import json
from pathlib import Path

import numpy as np
import pytest
from command_line import answer, call

import reweigh
from reweigh.evaluation import TreeLearner, learn

LEARN = "learn log.parquet --learner tree --learner-arg depth=1 --scores is"
NIGHTLY = f"{LEARN} --baseline champion.rwp --out champion.rwp --require better"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def logged(effect=1.0, seed=0, rounds=1200, **roles):
    """Action 1 pays `effect` more where x is positive, and as much less elsewhere."""
    rng = np.random.default_rng(seed)
    x, actions = rng.choice([-1.0, 1.0], rounds), rng.integers(2, size=rounds)
    rewards = effect * x * (actions - 0.5) + rng.normal(0, 0.3, rounds)
    metrics = {"cost": actions * x + rng.normal(0, 0.1, rounds), "noise": rng.normal(size=rounds)}
    log = reweigh.BanditLog(
        {"x": x}, actions, rewards, [[0.5, 0.5]] * rounds, metrics=metrics, **roles
    )
    log.save("log.parquet")
    return log


def crown(log):
    learn(log, TreeLearner(1), scores="is").save("champion.rwp")
    return Path("champion.rwp").read_bytes()


def choices():
    return reweigh.load_policy("champion.rwp").predict({"x": [-1, 1]}).tolist()


@pytest.mark.parametrize(
    ("effect", "options", "objection"),
    [
        (1, "--require better", None),
        (1, "--require ship", None),
        (1, "--require better --guardrail cost<=1", None),
        (1, "--require better --guardrail cost<=0.1", "the guardrail cost<=0.1 is broken"),
        (
            1,
            "--require undecided --guardrail noise<=0",
            "the guardrail noise<=0 is not shown to hold",
        ),
        (0, "--require better", "the verdict is undecided"),
        (0, "--require undecided", None),
    ],
)
def test_the_file_is_written_only_if_the_verdict_and_the_guardrails_hold(
    effect, options, objection
):
    logged(effect)
    Path("policy.rwp").write_text("as it was")
    result = call(f"{LEARN} {options} --json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["objection"]) == (objection is not None, objection)
    assert found["written"] == (Path("policy.rwp").read_bytes() != b"as it was") == (not objection)


def test_a_log_with_a_fault_meets_no_requirement():
    log = logged()
    wrong = np.where(log.actions == 1, 0.9, 0.1)
    reweigh.BanditLog(log.contexts, log.actions, log.rewards, propensities=wrong).save(
        "log.parquet"
    )
    result = call(f"{LEARN} --require undecided")
    assert result.exit_code == 1
    assert result.stdout.endswith("this log gives no verdict. So policy.rwp is not written.\n")


def test_a_champion_is_crowned_kept_and_replaced(folder):
    logged()
    first = answer(NIGHTLY)
    assert "There is no champion.rwp yet, so the baseline is the logger." in first["notes"]
    assert any("however often you look" in note for note in first["notes"])
    before = Path("champion.rwp").read_bytes()

    logged(seed=1)
    kept = call(f"{NIGHTLY} --report report.html")
    assert (kept.exit_code, Path("champion.rwp").read_bytes()) == (1, before)
    assert "Wrote report.html." in kept.stdout
    assert "champion.rwp is left as it was" in kept.stdout

    logged(-1, seed=2)
    assert (choices(), answer(NIGHTLY)["verdict"], choices()) == ([0, 1], "better", [1, 0])
    assert sorted(path.name for path in folder.iterdir()) == [
        "champion.rwp",
        "log.parquet",
        "report.html",
    ]


@pytest.mark.parametrize("out", ["link.rwp", "elsewhere/../champion.rwp"])
def test_a_champion_is_replaced_by_any_of_its_names_and_outlasts_a_crash(out, monkeypatch):
    old = crown(logged(-1.0, seed=1))
    logged()
    Path("link.rwp").symlink_to("champion.rwp")
    Path("elsewhere").mkdir()
    line = f"{LEARN} --baseline champion.rwp --out {out} --require better"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("reweigh.pipeline.outcome.Outcome.summary", lambda _: 1 / 0)
        call(line)
    assert Path("champion.rwp").read_bytes() == old
    assert answer(line)["written"] and Path("link.rwp").is_symlink()
    assert reweigh.load_policy("champion.rwp").predict({"x": [-1, 1]}).tolist() == [0, 1]


def test_a_champions_own_rounds_do_not_judge_it():
    log = logged()
    crown(log[:1000])
    found = json.loads(call(f"{NIGHTLY} --json").stdout)
    assert found["evaluated_rounds"] == 200
    assert any("learned from 100 of the held-out rounds" in note for note in found["notes"])


def test_a_champion_that_knows_every_customer_can_be_replaced():
    regulars = np.arange(1200) % 300
    crown(logged(unit=regulars))
    logged(-1, seed=1, unit=regulars)
    assert (answer(NIGHTLY)["verdict"], choices()) == ("better", [1, 0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{LEARN} --baseline champion.rwp --out champion.rwp", "also an input"),
        (f"{NIGHTLY} --reference champion.rwp", "also an input"),
        (f"{NIGHTLY} --report champion.rwp", "two outputs"),
        (f"{LEARN} --baseline log.parquet --out log.parquet --require better", "also an input"),
        (f"{LEARN} --baseline absent.rwp --out champion.rwp --require better", "absent.rwp"),
        (f"{LEARN} --baseline control", "For an action, write constant:control"),
        (f"{NIGHTLY} --holdout 0", "--holdout 0 gives none"),
        (f"{NIGHTLY} --require worse", "cannot be 'worse'"),
        (NIGHTLY, "the baseline learned from the held-out rounds"),
    ],
)
def test_bad_input_leaves_the_champion_alone(line, message):
    before, result = crown(logged(rounds=200)), call(line)
    assert (result.exit_code, Path("champion.rwp").read_bytes()) == (2, before)
    assert message in result.stderr
