import json
import re

import gymnasium as gym
import numpy as np
import pytest
from command_line import COMMAND, call

import reweigh
from reweigh.agents import EpsilonGreedy
from reweigh.evaluation import Scores, learn
from reweigh.pipeline import catalog
from reweigh.pipeline.job import Job
from reweigh.pipeline.options import Options, Step
from reweigh.studies import run_experiment
from reweigh.studies.built_in import BUILT_IN

ARMS = {"env": "multiarmed", "env.means": [0.2, 0.8], "agent": "uniform", "rounds": 600}
QUICK = {"learner": "softmax", "scores": "is"}


def options(command):
    return {each.name for each in COMMAND.commands[command].params}


def test_run_and_a_sweep_take_every_choice_that_learn_does():
    of_files = options("check") | {"report", "out", "require", "wandb"}
    choices = options("learn") - (of_files - {"alpha", "trust", "seed"})
    assert choices <= options("run")
    with pytest.raises(ValueError, match="unknown key 'beta'") as refusal:
        run_experiment({"beta": 0.5})
    keys = str(refusal.value).partition(" use ")[2].split(", ")
    assert {name for name in choices if not name.endswith("_arg")} <= set(keys)


def test_the_flags_have_the_librarys_defaults():
    assert Job.of(Options(Step.JOB, {})) == Job()


def test_the_help_names_every_agent_learner_and_study():
    def named(command, option):
        (found,) = (each for each in COMMAND.commands[command].params if each.name == option)
        return set(re.split(", | or ", found.help))

    assert {*catalog.agent_classes(), *catalog.SB3_AGENTS} <= named("run", "agent")
    assert set(catalog.learner_factories()) <= named("learn", "learner")
    assert set(BUILT_IN) <= named("study", "name")


def test_the_command_learns_what_the_library_does_with_those_choices(tmp_path):
    flags = "--learner softmax --scores is --scores-arg clip=5 --reference constant:1 --json"
    flags += " --action-costs 0=0.1 --baseline uniform --guardrail regret<=9 --alpha 0.2 --delay 30"
    arguments = ["run", "margin", "--rounds", "400", "--out", str(tmp_path), *flags.split()]
    summary = json.loads(call(arguments).stdout)
    log = reweigh.collect(gym.make("reweigh/Margin-v0"), EpsilonGreedy(2), rounds=400, delay=30)
    choices = {"scores": Scores("is", clip=5), "reference": "constant:1", "costs": {0: 0.1}}
    policies = learn(log[:300], "softmax", **choices), reweigh.load_policy(tmp_path / "policy.rwp")
    np.testing.assert_array_equal(*(each.probabilities(log.contexts) for each in policies))
    assert [each["status"] for each in summary["guardrails"]] == ["holds"]
    kept = reweigh.read_log(tmp_path / "log.parquet")
    np.testing.assert_array_equal(kept.extras["regret"], log.regrets)


def test_collect_holds_rewards_back(tmp_path):
    out = str(tmp_path / "log.parquet")
    call(["collect", "margin", "--rounds", "200", "--delay", "50", "--out", out])
    log = reweigh.collect(gym.make("reweigh/Margin-v0"), EpsilonGreedy(2), rounds=200, delay=50)
    np.testing.assert_array_equal(reweigh.read_log(out).probabilities, log.probabilities)


@pytest.mark.parametrize(
    ("choices", "value", "optimum"),
    [
        ({"action_costs": "1=0.1"}, 0.7, 0.7),
        ({"costs": {"0": -1}}, 1.2, 1.2),
        ({"max_share": "1=25%", "learner": "auto", "scores": "auto"}, 0.35, 0.8),
    ],
)
def test_the_truth_is_on_the_estimates_terms(choices, value, optimum):
    summary = run_experiment(ARMS | QUICK | choices)
    assert (summary["true_value"], summary["optimal_value"]) == pytest.approx(
        (value, optimum), abs=0.02
    )
    assert summary["lower"] < summary["true_value"] < summary["upper"]


def test_a_drifting_env_is_scored_in_the_rounds_that_were_held_out(tmp_path):
    config = {"env": {"name": "drift", "period": 700}, "rounds": 800, "out": tmp_path}
    summary = run_experiment(config | QUICK)
    env = gym.make("reweigh/Drift-v0", period=700).unwrapped
    before, after = (env.value(reweigh.load_policy(tmp_path / "policy.rwp"), t) for t in (0, 700))
    assert summary["true_value"] == pytest.approx((before + after) / 2, abs=0.01)
    assert before > after + 0.3


def test_a_config_may_be_nested_or_dotted_and_survives_a_round_trip():
    nested = {"agent": {"name": "linucb", "alpha": 2}, "scores": {"clip": 3}, "alpha": 0.1}
    flat = {"agent": "linucb", "agent.alpha": 2, "scores.clip": 3, "alpha": 0.1}
    given = Options(Step.RUN, nested)
    assert given == Options(Step.RUN, flat) == Options(Step.RUN, dict(given))
    assert Job.of(given).recipe.scores == Scores("dr", clip=3)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"score": "is"}, "unknown key 'score'"),
        ({"learn": "tree"}, "unknown key 'learn'"),
        ({"agent": {"beta": 0.2}, "agent.beta": 0.5}, "agent.beta"),
        ({"agent": ["uniform"]}, "agent must be a name"),
        ({"scores": "ips"}, "scores must be"),
        ({"scores.clip": 0}, "clip must be"),
        ({"action_costs": "7=1"}, "costs name the action '7'"),
        ({"max_share": {0: 0.1, 1: 0.1}}, "adds up to 0.2"),
        ({"alpha": 2}, "alpha must be"),
        ({"guardrail": "spend"}, "a guardrail limits"),
        ({"guardrail": "spend<=1"}, "has no such number; it has 'regret'"),
    ],
)
def test_a_slip_is_found_before_the_rounds_are_played(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        run_experiment(ARMS | {"out": tmp_path} | config)
    assert not (tmp_path / "log.parquet").exists()
