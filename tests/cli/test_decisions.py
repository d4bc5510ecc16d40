"""A campaign's questions, from the command line alone."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from command_line import answer

READ = "--reward spend --propensity 1/3 --keep advice --metrics left --time day"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Mail brings 1 more from anyone, and a gift 4 more from a member. A gift makes 30% leave."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    rng, rounds = np.random.default_rng(0), 4500
    offer, member = rng.choice(["none", "mail", "贈り物"], rounds), rng.integers(2, size=rounds)
    gift = offer == "贈り物"
    table = pd.DataFrame(
        {
            "day": pd.Timestamp("2024-05-01") + pd.to_timedelta(np.arange(rounds) // 150, "D"),
            "member": member,
            "noise": rng.normal(size=rounds).round(2),
            "advice": np.where(member, "mail", "none"),
            "action": offer,
            "spend": (10 + (offer == "mail") + 4 * gift * member + rng.normal(size=rounds)).round(
                2
            ),
            "left": 1 * (rng.random(rounds) < 0.02 + 0.3 * gift),
        }
    )
    table.to_csv("log.csv", index=False)
    return table


def test_own_policies_are_compared_on_a_log_of_two_files(table, tmp_path):
    table[:2000].to_csv("early.csv", index=False)
    table[2000:].to_csv("late.csv", index=False)
    (tmp_path / "house_rules.py").write_text(
        "from sklearn.dummy import DummyClassifier\n"
        "def mail():\n"
        "    return DummyClassifier().fit([[0]], ['mail'])\n"
    )
    policies = "column:advice constant:mail house_rules:mail"
    found = answer(f"compare early.csv late.csv {policies} --baseline constant:none {READ}")
    assert found["rounds"] == len(table)
    for lead, truth in zip(found["policies"].values(), (0.5, 1, 1), strict=True):
        assert lead["lower"] <= truth <= lead["upper"] and lead["verdict"] == "better"
        assert lead["metrics"]["left"]["lower"] <= 0 <= lead["metrics"]["left"]["upper"]


def test_a_guardrail_blocks_the_best_policy_and_a_budget_lets_one_ship(table, tmp_path):
    learn = f"learn log.csv {READ} --baseline column:advice --guardrail left<=0.1"
    assert answer(f"{learn} --learner tree")["verdict"] == "blocked"
    found = answer(f"{learn} --max-share 贈り物=0.15 --by member --report report.html")
    assert found["verdict"] == "ship"
    served = table.assign(action=answer("predict policy.rwp log.csv")["action"])
    assert (served.action[:3375] == "贈り物").mean() == pytest.approx(0.15, abs=0.003)
    later = served[3375:]
    gift = later.action == "贈り物"
    truth = ((later.action == "mail") + 4 * gift * later.member - later.member).mean()
    assert found["difference_lower"] <= truth <= found["difference_upper"]
    assert found["segments"]["0"]["lower"] <= 1 <= found["segments"]["0"]["upper"]
    first_screen = (tmp_path / "report.html").read_text("utf-8").partition("<details")[0]
    for words in ("Ship it", "Lift in spend", "to 2024-05-30", "Holds", "贈り物", "against budget"):
        assert words in first_screen


def test_costs_change_the_policy_and_go_with_its_file():
    answer(f"learn log.csv {READ} --action-costs 贈り物=6,mail=0.5")
    assert answer("predict policy.rwp log.csv")["action"].count("mail") > 4400
    found = answer(f"evaluate log.csv {READ} --policy policy.rwp --rows 3500:")
    assert found["lower"] <= 10.5 <= found["upper"]
    assert found["costs"] == {"mail": 0.5, "贈り物": 6}


def test_exported_sql_serves_the_table_as_predict_does():
    answer(f"learn log.csv {READ} --learner tree --holdout rolling")
    served = duckdb.sql(f"SELECT {answer('export policy.rwp --format sql')['sql']} FROM 'log.csv'")
    assert [row[0] for row in served.fetchall()] == answer("predict policy.rwp log.csv")["action"]


def test_plan_takes_a_share_or_an_amount_and_counts_days(table):
    ask = f"plan log.csv {READ} --policy constant:mail --lift"
    share, amount = answer(f"{ask} 1%"), answer(f"{ask} {table.spend.mean() / 100}")
    assert share["rounds_needed"] == pytest.approx(amount["rounds_needed"], abs=1)
    assert share["days_needed"] == pytest.approx(share["rounds_needed"] / 150)
