import json
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from command_line import call

import reweigh
from reweigh.agents import EpsilonGreedy, ThompsonSampling, Uniform
from reweigh.evaluation import Scores, SoftmaxLearner, TreeLearner, compare, learn
from reweigh.studies import run_study
from reweigh.studies._study import setting_digest
from reweigh.studies.grid._reading import grid_study

MARGIN = "reweigh/Margin-v0"
STUMP = {"name": "tree", "depth": 1, "scores": "is"}


def digests(**grid):
    return [setting_digest("grid", each) for each in grid_study({"envs": "margin"} | grid).settings]


def test_a_row_is_what_the_library_gives_by_hand():
    agents = [{"name": EpsilonGreedy, "vary": {"beta": [0.2, 0.5]}}]
    learners = [{"name": TreeLearner(1), "label": "stump", "scores": "is"}]
    grid = {"envs": "quadratic", "agents": agents, "learners": learners, "rounds": [300, 100]}
    table = run_study(grid | {"batch_size": 7}, seeds=1, seed=3, jobs=1).table
    assert table["agent.beta"].tolist() == [0.2, 0.2, 0.5, 0.5]
    assert table["rounds"].tolist() == [100, 300, 100, 300]

    env = gym.make("reweigh/Quadratic-v0").unwrapped
    log = reweigh.collect(env, EpsilonGreedy(2, beta=0.5), rounds=100, batch_size=7, seed=3)
    value = env.value(learn(log, TreeLearner(1), scores="is"))
    assert (table["value"][2], table["regret"][2]) == (value, env.optimal_value - value)
    assert table["logged_value"][2] == log.rewards.mean()


def measured(seed=0, **grid):
    return run_study({"envs": "margin", "rounds": 200} | grid, seed=seed, seeds=1, jobs=1).table


def test_batch_sizes_and_the_settings_of_scores_can_be_varied():
    grid = tomllib.loads("""
        batch_size = [1, 50]
        agents = ["thompson", {name = "linucb", batch_size = 20}]
        [[learners]]
        name = "softmax"
        scores = {kind = "is", time_weights = 0.5}
        vary = {scores.clip = [2, 30]}
    """)
    table = measured(**grid)
    assert table["batch_size"].tolist() == [1, 1, 50, 50, 20, 20]
    assert table["agent"][2::2].tolist() == ["thompson batch_size=50", "linucb batch_size=20"]
    assert table["learner.scores.clip"].tolist() == [2, 30] * 3
    env = gym.make(MARGIN).unwrapped
    log = reweigh.collect(env, ThompsonSampling(2), rounds=200, batch_size=50)
    scores = [Scores("is", clip=clip, time_weights=0.5) for clip in (2, 30)]
    assert [*table["value"][2:4]] == [env.value(learn(log, "softmax", scores=x)) for x in scores]


def test_delays_can_be_varied():
    table = measured(learners=[], delay=[0, 60])
    log = reweigh.collect(gym.make(MARGIN), EpsilonGreedy(2), rounds=200, delay=60)
    assert table["agent"].tolist() == ["epsilon-greedy delay=0", "epsilon-greedy delay=60"]
    assert table["logged_value"][0] != table["logged_value"][1] == log.rewards.mean()


def test_a_maker_keeps_a_setting_that_shares_an_options_name():
    def agent(env, seed, batch_size):
        return EpsilonGreedy(2, beta=1 / batch_size)

    def learner(costs):
        return SoftmaxLearner(penalty=costs)

    table = measured(
        agents={"name": agent, "batch_size": 4},
        learners={"name": learner, "costs": 5, "scores": "is"},
    )
    env = gym.make(MARGIN).unwrapped
    log = reweigh.collect(env, EpsilonGreedy(2, beta=0.25), rounds=200)
    assert table["value"][0] == env.value(learn(log, SoftmaxLearner(penalty=5), scores="is"))


def test_a_learner_may_be_judged_on_held_out_rounds_net_of_costs():
    asked = {"costs": {1: 0.1}, "baseline": "constant:0", "guardrail": "regret<=0", "alpha": 0.2}
    result = run_study(
        {"envs": "margin", "rounds": 400, "learners": STUMP | asked}, seeds=1, jobs=1
    )
    log = reweigh.collect(gym.make(MARGIN), EpsilonGreedy(2), rounds=400)
    policy = learn(log[:300], TreeLearner(1), scores="is", costs={1: 0.1})
    lead = compare(policy, log[300:], baseline="constant:0", alpha=0.2)
    assert result.table["difference"][0] == pytest.approx(lead.value, abs=0.02)
    assert result.table["difference[regret]"][0] < 0
    (verdict,) = result.summary["verdicts"]
    assert (verdict["verdict"], verdict["share"]) == (result.table["verdict"][0], 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_policy_from_a_drifting_env_is_valued_in_the_rounds_that_follow(wrapped):
    class Flips(reweigh.BanditEnv):
        def sample_contexts(self, n, rng):
            return rng.random((n, 1))

        def mean_rewards(self, contexts, rounds):
            return np.column_stack([rounds < 350, rounds >= 350]) * 1.0

    envs = (lambda: gym.Wrapper(Flips())) if wrapped else Flips
    table = measured(envs=envs, agents="uniform", learners=STUMP, rounds=[150, 300, 1500])
    # The second policy plays arm 0 in the rounds 300 to 399.
    assert table["value"] == pytest.approx([1, 0.5, 1], abs=0.02)
    assert table["regret"] == pytest.approx([0, 0.5, 0], abs=0.02)


def test_an_env_without_a_truth_is_judged_by_playing_it(monkeypatch):
    def doubled():
        env = gym.make("reweigh/Margin-v0", noise=0.0)
        return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    monkeypatch.setattr("reweigh.studies.grid._measure.TRIAL_ROUNDS", 1000)
    grid = {"envs": doubled, "agents": lambda env, seed: Uniform(2), "learners": STUMP}
    table = run_study(grid | {"rounds": 200}, seeds=1, jobs=1).table
    # The best policy earns |x| with x uniform: mean 1/2, standard deviation 0.29.
    assert table["value"][0] == pytest.approx(0.5, abs=4 * 0.29 / np.sqrt(1000))


def test_the_command_runs_a_toml_grid_and_keeps_labels_as_text(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'rounds = 100\nenvs = [{name = "margin", label = "<script>$x^$"}]\n'
        'agents = ["uniform", "thompson"]\n[[learners]]\nname = "tree"\ndepth = 1\nscores = "is"\n'
    )
    arguments = ["study", str(tmp_path / "mine.toml"), "--out", str(tmp_path), "--jobs", "1"]
    result = call([*arguments, "--seeds", "2", "--json"])
    summary = json.loads(result.stdout)
    assert (summary["study"], summary["cells"], len(summary["means"])) == ("mine", 4, 2)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;$x^$" in page


def test_the_command_names_the_line_of_bad_toml(tmp_path):
    (tmp_path / "bad.toml").write_text("seeds = 2\nenvs = [linear]\n")
    arguments = ["study", str(tmp_path / "bad.toml"), "--out", str(tmp_path / "out")]
    result = call(arguments)
    assert result.exit_code == 2
    assert "bad.toml" in result.stderr
    assert "line 2" in result.stderr


def test_editing_a_table_a_module_or_a_closure_changes_the_cells(tmp_path, monkeypatch):
    data = tmp_path / "table.csv"
    table = {"name": "table", "data": str(data)}
    data.write_text("x,target\n1,a\n2,b\n3,a\n4,b\n")
    before = digests(envs=table)
    assert digests(envs=table) == before
    data.write_text("x,target\n1,a\n2,b\n3,b\n4,b\n")
    assert digests(envs=table) != before

    monkeypatch.syspath_prepend(tmp_path)
    source = "from reweigh.agents import Uniform\ndef make(env, seed): return Uniform(2)\n"
    (tmp_path / "edited_agent.py").write_text(source)
    before = digests(agents="edited_agent:make")
    (tmp_path / "edited_agent.py").write_text(source + "# edited\n")
    assert digests(agents="edited_agent:make") != before

    def with_beta(beta):
        return digests(agents=lambda env, seed: EpsilonGreedy(2, beta=beta))

    assert with_beta(0.2) == with_beta(0.2) != with_beta(0.5)
    assert digests(batch_size=2) != digests() != digests(rounds=7)
    assert digests(learners=TreeLearner(1)) != digests(learners=TreeLearner(2))


def test_a_scripts_own_class_is_known_again_by_its_code():
    def defined(slope):
        class Own(reweigh.BanditEnv):
            def sample_contexts(self, n, rng):
                return rng.random((n, 1))

            def mean_rewards(self, contexts):
                return contexts * [1, slope]

        return digests(envs=Own)

    assert defined(2) == defined(2) != defined(3)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"agent": "uniform"}, "unknown key 'agent'"),
        ({"envs": []}, "envs is empty"),
        ({"envs": "nowhere"}, "cannot make the env 'nowhere'"),
        ({"envs": {"nu": 2}}, "needs a name"),
        ({"envs": lambda: 3}, "must return a Gymnasium env"),
        ({"envs": {"name": "margin", "vary": {"nu": 2}}}, "vary takes lists"),
        ({"envs": {"name": "margin", "vary": {"nu": []}}}, "vary takes lists"),
        ({"envs": {"name": "margin", "nu": 1, "vary": {"nu": [2]}}}, "both sets and varies 'nu'"),
        ({"agents": ["uniform", "uniform"]}, "two agents are called 'uniform'"),
        ({"agents": Uniform(2)}, "a class or a factory"),
        ({"agents": "greedy"}, "unknown agent 'greedy'"),
        ({"agents": {"name": "epsilon-greedy", "beta": [0.2, 0.5]}}, r"vary = \{beta = \[0.2"),
        ({"agents": {"name": "uniform", "seeds": 3}}, "above the first"),
        ({"learners": {"name": "tree", "scores": "ips"}}, "scores must be"),
        ({"learners": {"name": "tree", "deep": 2}}, "its settings are: depth"),
        ({"learners": 3}, "a learner is an object with fit"),
        ({"learners": {"name": "tree", "scores.clipp": 2}}, "its settings are: kind"),
        ({"learners": {"name": "auto", "costs": {"tea": 1}}}, "costs name the action 'tea'"),
        ({"learners": {"name": "auto", "holdout": "late"}}, "holdout must be"),
        ({"scores": "is"}, "set scores in a learner's table"),
        ({"batch_size": [1, 0]}, "batch_size must be"),
        ({"agents": {"name": "uniform", "batch_size": 0}}, "batch_size must be"),
        ({"estimators": "ipw"}, "method must be one of"),
        ({"estimators": {"name": "ips", "clip": 3}}, "unexpected keyword argument 'clip'"),
        ({"estimators": "ips", "policies": "constant:tea"}, "no label in common"),
        ({"estimators": "ips", "policies": 3}, "needs a `probabilities` method"),
        ({"estimators": "ips", "envs": lambda: gym.Wrapper(gym.make(MARGIN))}, "does not know"),
        ({"policies": "uniform"}, "for estimators to judge"),
        ({"new_problems": "yes"}, "must be true or false"),
        ({"new_problems": True, "envs": lambda: gym.make(MARGIN)}, "problem_seed"),
        ({"keep_logs": True}, "keep_logs needs `out`"),
        ({"rounds": []}, "rounds is empty"),
        ({"rounds": [100, 2.5]}, "rounds must be a whole number"),
        ({"seeds": [1, 2]}, "seeds must be a whole number"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(grid, message):
    with pytest.raises(ValueError, match=message):
        run_study({"envs": "margin"} | grid)


def test_a_grid_needs_envs():
    with pytest.raises(ValueError, match="needs envs"):
        run_study({})


class Stubborn:
    """Plays one arm for good, which it draws as it is made."""

    def __init__(self, n_actions, seed=0):
        self.row = np.eye(n_actions)[np.random.default_rng(seed).integers(n_actions)]

    def probabilities(self, contexts, mask=None):
        return np.tile(self.row, (len(contexts), 1))

    def update(self, contexts, actions, rewards, propensities):
        pass


class Heir(Stubborn):
    def __init__(self, n_actions, **settings):
        super().__init__(n_actions, **settings)


def test_an_agent_given_as_a_class_gets_each_runs_seed():
    def by_hand(env, seed):
        return Stubborn(5, seed)

    agents = [by_hand, Stubborn, Heir, {"name": Stubborn, "seed": 0}]
    grid = {"envs": "multi-armed", "agents": agents, "learners": [], "rounds": 5}
    regrets = run_study(grid, seeds=6, jobs=1).table["logged_regret"].reshape(6, 4).T.tolist()
    assert regrets[0] == regrets[1] == regrets[2]
    assert len(set(regrets[1])) > len(set(regrets[3])) == 1


def test_a_learners_factory_gets_each_runs_seed():
    seen = set()

    def learner(random_state=None):
        seen.add(random_state)
        return TreeLearner(1)

    measured(learners={"name": learner, "scores": "is"}, seed=7)
    assert 7 in seen


def test_a_batch_size_is_not_swallowed_by_an_agents_settings():
    def agent(env, seed, **settings):
        return EpsilonGreedy(2)

    table = measured(agents={"name": agent, "batch_size": 50}, learners=[])
    log = reweigh.collect(gym.make(MARGIN), EpsilonGreedy(2), rounds=200, batch_size=50)
    assert table["logged_value"][0] == log.rewards.mean()
