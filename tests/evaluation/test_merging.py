"""However a log is cut into blocks or stretches, its tallies give what one pass gives."""

import pickle
import subprocess
import sys
import textwrap
from itertools import pairwise
from unittest import mock

import joblib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reweigh import BanditLog, read_log
from reweigh.data.log import columns_of
from reweigh.evaluation._evaluation import Evaluation
from reweigh.evaluation._judging import Judging
from reweigh.evaluation.diagnostics._audit import Audit, AuditTally
from reweigh.evaluation.diagnostics._dependence import CopyTally
from reweigh.evaluation.diagnostics._exploration import ActionCounts, Exploration
from reweigh.evaluation.diagnostics._sampling import IndependentDraws
from reweigh.models.held_out import ForwardModel, ModelRecipe

ROUNDS, BATCH = 600, 10
METHODS = ["stabilized", "anytime", "dr", "dm", "ips", "snips"]
BASELINES = [None, "logger", "greedy", "uniform"]
COINS = {"batches": np.arange(ROUNDS) // BATCH, "shared_draws": True}
UNITS = {"unit": np.arange(ROUNDS) * 7 % 150}


def fixed_design(seed, chosen_only=False, features=True, **options):
    rng = np.random.default_rng(seed)
    contexts, logged = rng.random((ROUNDS, 3)), np.tile([0.6, 0.3, 0.1], (ROUNDS, 1))
    actions = rng.choice(3, ROUNDS, p=logged[0])
    rewards = rng.random(ROUNDS) < contexts[np.arange(ROUNDS), actions]
    known = {"propensities": logged[0, actions]} if chosen_only else {"probabilities": logged}
    log = BanditLog(contexts if features else None, actions, rewards, **known, **options)
    return log, np.eye(3)[contexts.argmax(axis=1)]


def stretches(log, cuts):
    return [log[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(log)])]


def merged(evaluation, length):
    with mock.patch("reweigh.data.log.STRETCH", length):
        return evaluation.estimation().read()


def figures(estimation):
    (found,), tally = estimation.result(0.05), estimation.by_contrast[0][0]
    numbers = [found.value, found.lower, found.upper, found.ess, found.logged_value]
    numbers += [*(found.lift or ()), *np.hstack(tally.precision(0.05) or [0])]
    return numbers, found.warnings


def assert_alike(found, wanted):
    (numbers, warnings), (expected, expected_warnings) = figures(found), figures(wanted)
    assert numbers == pytest.approx(expected)
    assert warnings == expected_warnings


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("shared", [False, True])
def test_results_do_not_depend_on_the_blocks(method, baseline, shared):
    log, policy = fixed_design(0, **COINS | {"shared_draws": shared})
    judging = Judging(baseline=baseline, method=method, reward_range=(0, 1))
    evaluation = Evaluation({"policy": policy}, log, judging)
    whole = evaluation.estimation().read()
    for size in (17, 30):  # within batches, and between them
        running = evaluation.estimation()
        for block in log.blocks(size):
            running.add(block)
        assert_alike(running, whole)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=10)
@given(
    st.integers(0, 999),
    st.integers(150, ROUNDS - 1),
    st.sampled_from(BASELINES),
    st.sampled_from([{}, UNITS]),
    st.booleans(),
)
def test_merged_stretches_give_the_estimate_of_one_pass(
    method, seed, length, baseline, units, lone
):
    log, policy = fixed_design(seed, lone and baseline != "greedy", **units)
    judging = Judging(baseline=baseline, method=method)
    evaluation = Evaluation({"policy": policy}, log, judging, steady=False)
    assert_alike(merged(evaluation, length), evaluation.estimation().read())


@pytest.mark.parametrize("method", ["stabilized", "anytime", "snips"])
@pytest.mark.parametrize("units", [{}, UNITS])
def test_rounds_that_share_a_coin_stay_in_one_stretch(method, units, monkeypatch):
    # A model that is fitted forward in time depends on all earlier stretches.
    monkeypatch.setattr(
        "reweigh.models.held_out.ForwardModel.predict", lambda _, block: block.contexts
    )
    log, policy = fixed_design(0, True, **COINS, **units)
    evaluation = Evaluation({"policy": policy}, log, Judging(method=method))
    assert_alike(merged(evaluation, 255), evaluation.estimation().read())


def test_grouped_weights_merge():
    rng, items = np.random.default_rng(0), {"action": range(40), "size": np.linspace(0, 1, 40)}
    actions = rng.integers(40, size=ROUNDS)
    table = {"action": actions, "reward": actions / 40 + rng.normal(size=ROUNDS)}
    log = read_log(table, propensity=1 / 40, candidates=items)
    evaluation = Evaluation({"policy": "constant:39"}, log, Judging(method="offcem"))
    assert_alike(merged(evaluation, 233), evaluation.estimation().read())


@pytest.mark.parametrize("options", [{}, {"method": "anytime"}])
def test_a_steady_logger_gets_equal_time_weights_in_every_stretch(options):
    log, _ = fixed_design(0)
    evaluation = Evaluation({"policy": "constant:1"}, log, Judging(baseline="uniform", **options))
    assert evaluation._steady
    found, wanted = figures(merged(evaluation, 250)), figures(evaluation.estimation().read())
    assert found[0] == pytest.approx(wanted[0], rel=0.01)


def test_the_exact_bounds_hardly_feel_the_cuts():
    log, policy = fixed_design(0)
    judging = Judging(baseline=None, method="anytime", reward_range=(0, 1))
    evaluation = Evaluation({"policy": policy}, log, judging)
    found, wanted = figures(merged(evaluation, 250)), figures(evaluation.estimation().read())
    assert found[0] == pytest.approx(wanted[0], rel=0.01)


def checked(log, parts):
    """What the checks' tallies come to, where each part is counted by tallies of its own."""
    counted = []
    for part in filter(len, parts):
        audit, reader = AuditTally(log, CopyTally(log), len(log), drift=True), IndependentDraws(log)
        exploration, counts = Exploration(log, part.first_round), ActionCounts(log)
        for block in part.blocks():
            audit.add(block, reader.of(block))
            exploration.add(block)
            counts.add(block)
        counted.append(pickle.loads(pickle.dumps((audit, exploration, counts))))
    (audit, exploration, counts), *later = counted
    for others in later:
        for own, theirs in zip(counted[0], others, strict=True):
            own.merge(theirs)
    sample, evidence = audit.sample.result(), audit.calibration.result(by_stretch=True)
    shift = audit.drift.result(sample, log.feature_names, alpha=1e9)
    numbers = [
        audit.lowest,
        audit.highest,
        audit.mean,
        evidence.log_e,
        audit.calibration.shortfall(),
    ]
    numbers += [exploration.average, exploration.largest, exploration.decay()]
    numbers += [*sample.numbers, *sample.parts, *counts.played, *counts.allowed]
    numbers += [shift.surprise, shift.inside] if shift else []
    findings = [audit.order.result(), *audit.copies.result()]
    return numbers, (findings, audit.order.is_sorted(False), audit.drift.trends(), evidence[1:])


FAULTS = {
    None: lambda log: np.arange(ROUNDS),
    "by reward": lambda log: log.rewards.argsort(kind="stable"),
    "by action": lambda log: log.actions.argsort(kind="stable"),
    "duplicates": lambda log: np.arange(ROUNDS) % (ROUNDS // 2 + 11),
}


@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.lists(st.integers(1, ROUNDS - 1), min_size=1, max_size=6),
    st.booleans(),
    st.booleans(),
)
def test_merged_stretches_give_the_checks_of_one_pass(fault, seed, cuts, lone, features):
    clean, _ = fixed_design(seed, lone, features)
    rows = FAULTS[fault](clean)
    known = (None, clean.propensities[rows]) if lone else (clean.probabilities[rows], None)
    log = BanditLog(clean.contexts[rows], clean.actions[rows], clean.rewards[rows], *known)
    numbers, found = checked(log, stretches(log, cuts))
    wanted_numbers, wanted = checked(log, [log])
    assert numbers == pytest.approx(wanted_numbers, rel=1e-3, abs=1e-3)  # of single precision
    assert found == wanted
    assert fault is None or any(fault in str(each) for each in found[0])


def test_a_unit_is_one_draw_however_many_stretches_it_spans():
    log, _ = fixed_design(0, **UNITS)
    with mock.patch("reweigh.data.log.STRETCH", 100):
        sample = Audit(log).sample
    assert sample.numbers.tolist() == [*range(150)]


def test_a_forward_model_never_sees_the_batch_that_it_scores():
    rng, batches = np.random.default_rng(0), np.arange(ROUNDS) // 100
    contexts, actions = rng.random((ROUNDS, 2)), rng.integers(2, size=ROUNDS)

    def predicted(rewards):
        log = BanditLog(contexts, actions, rewards, propensities=[0.5] * ROUNDS, batches=batches)
        model = ForwardModel(log, ModelRecipe(columns_of(log), 2), start=350)
        return model.predict(log[350:400])

    found = predicted(contexts[:, 0])
    assert found[:, 0] == pytest.approx(contexts[350:400, 0], abs=0.05)
    np.testing.assert_array_equal(found, predicted(contexts[:, 0] + 9 * (batches >= 3)))


def test_this_machines_cores_give_the_answer_of_a_loop(tmp_path):
    """In a script with no guard, whose policy kills the first worker that asks it."""
    fixed_design(0, **UNITS)[0].save(tmp_path / "log.parquet")
    script = """
        import os, numpy as np, reweigh
        from reweigh.io.stored.log_file import open_log
        reweigh.data.log.STRETCH, here = 150, os.getpid()
        class Fatal:
            def probabilities(self, contexts):
                if os.getpid() != here and not os.path.exists("killed"):
                    open("killed", "w").close()
                    os._exit(1)
                return np.tile([0.2, 0.3, 0.5], (len(contexts), 1))
        for cores in "21":
            os.environ["LOKY_MAX_CPU_COUNT"] = cores
            log = open_log("log.parquet", may_hold=False)
            print(round(reweigh.evaluation.evaluate(Fatal(), log, method="ips").lower, 12))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = [sys.executable, "script.py"]
    spread, alone = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert spread == alone
    assert (tmp_path / "killed").exists() or joblib.cpu_count() == 1
