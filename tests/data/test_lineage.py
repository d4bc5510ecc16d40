import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from overlap import first_fresh_row

import reweigh
from reweigh.agents import Deployed, EpsilonGreedy, Uniform
from reweigh.evaluation import FiniteLearner, TreeLearner, evaluate, learn, split_log

ENVS = {
    "continuous": ("Linear", {}, EpsilonGreedy),
    "one feature": ("Margin", {"noise": 0.0}, Uniform),
    "finite pool": ("Digits", {}, EpsilonGreedy),
    "rare clicks": ("MultiArmed", {"means": [0.01, 0.02]}, EpsilonGreedy),
}


def simulate(kind, rounds=3000, seed=0):
    name, settings, agent = ENVS[kind]
    env = gym.make(f"reweigh/{name}-v0", **settings)
    return reweigh.collect(env, agent(int(env.action_space.n)), rounds=rounds, seed=seed)


def imported(log, rows=slice(None), through=lambda values: values, **extra):
    columns = dict(zip(log.feature_names, through(log.contexts[rows]).T, strict=True))
    return reweigh.BanditLog(
        contexts=dict(reversed(columns.items())) | extra,
        actions=log.actions[rows],
        rewards=through(log.rewards[rows]),
        propensities=through(log.propensities[rows]),
        n_actions=log.n_actions,
    )


def stump(log):
    return learn(log, TreeLearner(1), scores="is")


@pytest.mark.parametrize("kind", ENVS)
def test_training_rows_and_earlier_ones_are_known_in_any_copy(kind, tmp_path):
    log = simulate(kind)
    stump(log[500:2000]).save(tmp_path / "policy.rwp")
    policy = reweigh.load_policy(tmp_path / "policy.rwp")
    assert first_fresh_row(policy, log) == 2000
    assert first_fresh_row(policy, log[:500]) == 500
    assert first_fresh_row(policy, log[2000:]) == 0
    assert first_fresh_row(policy, simulate(kind, rounds=2500)) == 2000
    assert first_fresh_row(policy, imported(log)) == 2000
    assert first_fresh_row(policy, imported(log, slice(700, None))) == 1300
    assert first_fresh_row(policy, imported(log, slice(2000, None))) == 0


@pytest.mark.parametrize("kind", ENVS)
def test_an_independent_run_is_never_taken_for_the_training_one(kind):
    policy = stump(simulate(kind))
    for seed in range(1, 4):
        assert first_fresh_row(policy, simulate(kind, rounds=30_000, seed=seed)) == 0


def test_rounding_and_extra_columns_do_not_hide_the_rows():
    log = simulate("continuous")
    copy = imported(log, through=lambda values: values.round(6), note=["a"] * len(log))
    assert first_fresh_row(stump(log[:2000]), copy) == 2000


@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(None, None, 3), slice(20, 30)])
def test_reversed_or_filtered_rows_are_refused(rows):
    log = simulate("continuous")
    with pytest.raises(ValueError, match="learned from these rounds"):
        evaluate(stump(log), imported(log, rows))


def test_a_wrapped_policy_keeps_its_lineage():
    log = simulate("continuous")
    late = stump(log[:2500])
    assert first_fresh_row(learn(log[:1000], FiniteLearner([late]), scores="is"), log) == 2500
    assert first_fresh_row(Deployed(late), log) == 2500


def test_categories_read_as_numbers_are_the_same_rows():
    rng = np.random.default_rng(0)
    zips = rng.integers(100, 105, 400)
    rest = {"actions": rng.integers(2, size=400), "rewards": rng.normal(size=400)}
    rest["propensities"] = np.full(400, 0.5)
    policy = stump(reweigh.BanditLog(contexts={"zip": zips.astype(str)}, **rest))
    assert first_fresh_row(policy, reweigh.BanditLog(contexts={"zip": zips}, **rest)) == 400


@pytest.mark.parametrize("chances", [[0.5, 0.5], [0.98, 0.02]])
def test_the_same_users_on_another_day_are_fresh_rounds(chances):
    rng = np.random.default_rng(0)
    users = rng.normal(size=(5000, 4))

    def day():
        actions = rng.choice(2, len(users), p=chances)
        return reweigh.BanditLog(users, actions, rng.random(5000) < 0.02, [chances] * 5000)

    assert first_fresh_row(stump(day()), day()) == 0


def test_another_agent_on_the_same_seed_is_warned_of():
    env = gym.make("reweigh/Linear-v0")
    policy = stump(reweigh.collect(env, EpsilonGreedy(5), rounds=500))
    same, other = (reweigh.collect(env, Uniform(5), rounds=900, seed=seed) for seed in (0, 1))
    assert "same env and seed" in evaluate(policy, same).warnings[0]
    assert evaluate(policy, same[500:]).warnings == evaluate(policy, other).warnings == ()


def test_a_trained_agent_is_refused_on_its_own_run_and_only_there():
    env, learner, uniform = gym.make("reweigh/Linear-v0"), EpsilonGreedy(5), Uniform(5)
    own = reweigh.collect(env, learner, rounds=300)
    other = reweigh.collect(env, uniform, rounds=300, seed=1)
    with pytest.raises(ValueError, match="learned from these rounds"):
        evaluate(learner, own)
    assert first_fresh_row(learner, other) == first_fresh_row(uniform, other) == 0


def with_ids(log, ids, rewards=None):
    paid = log.rewards if rewards is None else rewards
    return reweigh.BanditLog(log.contexts, log.actions, paid, log.probabilities, id=ids)


def test_training_rounds_are_known_by_id_whatever_else_has_changed(tmp_path):
    log, ids = simulate("continuous"), 10**18 + np.arange(3000)
    stump(with_ids(log, ids)[:2000]).save(tmp_path / "policy.rwp")
    policy = reweigh.load_policy(tmp_path / "policy.rwp")
    for spelled in (ids, ids.astype(str)):
        rescaled = with_ids(log, spelled, 100 * log.rewards + 1)
        assert first_fresh_row(policy, rescaled) == 2000
        assert first_fresh_row(policy, rescaled[1999:]) == 1
        assert first_fresh_row(policy, rescaled[2000:]) == 0
    assert first_fresh_row(policy, with_ids(simulate("continuous", seed=1), ids)) == 0


def test_an_agent_is_refused_on_its_deciders_log_also_after_get_state(tmp_path):
    rng, agent = np.random.default_rng(0), EpsilonGreedy(2)
    decider = reweigh.Decider(agent, seed=0)
    for step in range(300):
        id = decider.decide(rng.normal(size=40)).id
        if step != 5:
            decider.report(id, rng.normal())
    restored, reloaded = EpsilonGreedy(2), EpsilonGreedy(2)
    restored.set_state(agent.get_state())
    decider.save(tmp_path / "decider.rwd")
    with pytest.warns(UserWarning, match="left out"):
        logs = [decider.log(), decider.log(unreported=0)]
    for learned in (agent, restored, Deployed(agent, n_actions=2)):
        assert [first_fresh_row(learned, log) for log in logs] == [299, 300]
    resumed = reweigh.Decider.load(tmp_path / "decider.rwd", reloaded)
    with pytest.raises(ValueError, match="learned from these rounds"):
        evaluate(reloaded, resumed.log(unreported=0))
    assert first_fresh_row(EpsilonGreedy(2), logs[1]) == 0


def test_your_own_agent_is_guarded_once_it_has_learned_from():
    class Mine:
        learned_from = ()

        def probabilities(self, contexts):
            return np.full((len(contexts), 2), 0.5)

        def update(self, *batch):
            pass

    log = reweigh.collect(gym.make("reweigh/Quadratic-v0"), agent := Mine(), rounds=50)
    assert isinstance(agent, reweigh.protocols.Trained)
    assert (first_fresh_row(agent, log), first_fresh_row(Mine(), log)) == (50, 0)


class Tilted(reweigh.BanditEnv):
    def __init__(self, slope):
        super().__init__(noise=1.0)
        self._tilt = lambda x: slope * x

    def sample_contexts(self, n, rng):
        return rng.normal(size=(n, 1))

    def mean_rewards(self, contexts):
        return self._tilt(contexts) * [1, -1]


def test_a_users_env_with_other_settings_is_another_run():
    flat, again, steep = (reweigh.collect(Tilted(s), Uniform(2), rounds=300) for s in (1, 1, 2))
    assert flat.run_id == again.run_id != steep.run_id
    assert len(reweigh.read_log([flat, steep])) == 600
    longer = reweigh.collect(Tilted(1), Uniform(2), rounds=400)
    for twice in (again, longer):
        with pytest.raises(ValueError, match="counted twice"):
            reweigh.read_log([flat, twice])


def test_spelling_out_a_default_names_the_same_run():
    plain = simulate("continuous", rounds=500)
    spelled = gym.make("reweigh/Linear-v0", problem_seed=0, noise=1, n_actions=5)
    assert reweigh.collect(spelled, EpsilonGreedy(5), rounds=500).run_id == plain.run_id
    other = reweigh.collect(spelled, Uniform(5), rounds=500)
    assert "same env and seed" in evaluate(stump(plain), other).warnings[0]


def coarse_table(rounds=12_000):
    """No round is unlike all others, so only runs of them can be known again."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(2, size=(rounds, 2)), columns=["action", "reward"])
    return table.assign(x=rng.integers(8, size=rounds), who=rng.integers(rounds // 2, size=rounds))


READING = {"features": "x", "propensity": "1/2"}


@pytest.mark.parametrize("most", [None, 500])
@pytest.mark.parametrize("split", ["by unit", "of sorted rows"])
def test_rounds_that_were_picked_from_among_others_are_known_there(split, most, tmp_path):
    table, unit = coarse_table(), "who" if split == "by unit" else None
    table = table if unit else table.sort_values("action", kind="stable")
    log = reweigh.read_log(table, unit=unit, **READING)
    earlier, later = split_log(log)
    learn(earlier, TreeLearner(1), scores="is", max_rounds=most).save(tmp_path / "policy.rwp")
    policy = reweigh.load_policy(tmp_path / "policy.rwp")
    for start in 0, 5000, 11_000:
        assert first_fresh_row(policy, log[start : start + 3]) == 3
        for named in unit, None:
            piece = reweigh.read_log(
                table[start : start + 300], unit=named, actions=[0, 1], **READING
            )
            assert first_fresh_row(policy, piece) == 300
    for fresh in later, reweigh.read_log(later.to_dict(), unit=unit, features="x"):
        assert first_fresh_row(policy, fresh) == 0


def test_held_out_units_are_fresh_where_their_rounds_lie_together():
    table = coarse_table().assign(who=np.arange(12_000) // 200)
    earlier, later = split_log(reweigh.read_log(table, unit="who", **READING))
    agent, restored = EpsilonGreedy(2), EpsilonGreedy(2)
    agent.warm_start(earlier)
    restored.set_state(agent.get_state())
    for learned in stump(earlier), restored:
        assert first_fresh_row(learned, reweigh.read_log(later.to_dict(), features="x")) == 0
        assert first_fresh_row(learned, reweigh.read_log(table, unit="who", **READING)[:5]) == 5


def test_two_tests_that_are_sorted_by_arm_are_not_taken_for_one():
    def sorted_test(seed, rows=slice(None)):
        bought = np.random.default_rng(seed).random(4000) < 0.05
        return reweigh.read_log(
            pd.DataFrame({"action": np.arange(4000) // 2000, "reward": bought})[rows],
            propensity="1/2",
        )

    earlier, later = split_log(sorted_test(0))
    policy = stump(earlier)
    assert first_fresh_row(policy, later) == first_fresh_row(policy, sorted_test(1)) == 0
    assert first_fresh_row(policy, sorted_test(0, slice(1000, 3000))) == 2000
