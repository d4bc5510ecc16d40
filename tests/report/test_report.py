import base64
import math
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from command_line import answer
from matplotlib.figure import Figure

from reweigh import BanditLog, studies
from reweigh.evaluation import SoftmaxLearner, TreeLearner, compare, evaluate, learn
from reweigh.report.explanation import feature_effects
from reweigh.studies import write_report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

LABELS = ["_first", r"$\bad{$", "<script>日本\x07"]
FEATURE = r"<img src=x> $\frac{a$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.drawn = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        for name, value in attributes:
            if name in ("src", "href"):
                kind, image = value.split(",")
                assert kind == "data:image/svg+xml;base64"
                self.drawn += ElementTree.fromstring(base64.b64decode(image)).itertext()

    def handle_data(self, data):
        if data.strip() and self.tags[-1] not in ("style", "title", "h1"):
            self.texts.append(data)


@pytest.fixture(scope="module")
def log():
    rng, rounds = np.random.default_rng(0), 1_500
    x, g = rng.normal(size=(rounds, 2)), np.tile([0.5, 0.3, 0.2], (rounds, 1))
    actions = rng.choice(3, rounds, p=g[0])
    rewards = 1.0 * (actions == np.where(x[:, 0] > 0, 1, 2))
    contexts = {FEATURE: x[:, 0], "idle": x[:, 1]}
    return BanditLog(contexts, actions, rewards, g, action_labels=LABELS, regrets=1 - rewards)


@pytest.fixture(scope="module")
def linear(log):
    return learn(log[:1_000], SoftmaxLearner(), scores="is")


@pytest.fixture
def report(tmp_path):
    def write(log, **options):
        write_report(tmp_path / "report.html", log, command="reweigh learn '<b>'", **options)
        return Page(tmp_path / "report.html")

    return write


def test_the_page_leads_with_the_verdict_and_keeps_text_as_text(log, report):
    policy = learn(log[:1_000], TreeLearner(1), scores="is")
    estimate, comparison = evaluate(policy, log[1_000:]), compare(policy, log[1_000:])
    truth = {"true_value": 0.987, "holdout_value": None}
    page = report(log, policy=policy, estimate=estimate, comparisons=[comparison], truth=truth)
    assert page.texts[:2] == ["The policy beats the logger", comparison.sentence()]
    assert comparison.against_greedy.sentence() in page.texts
    assert not {"script", "b"} & set(page.tags)
    assert {str(policy), "reweigh learn '<b>'", "Policy, true value"} <= set(page.texts)
    assert "rounds 1,000 to 1,499" in page.text
    drawn = {text.lstrip("\N{ZERO WIDTH NON-JOINER}") for text in page.drawn}
    assert {"_first", r"$\bad{$", FEATURE, "Cumulative regret", "Mean probability", "γ"} <= drawn


def test_false_probabilities_outrank_a_win(log, report):
    policy = np.tile([0, 1, 0], (len(log), 1))
    win = replace(compare(policy, log), verdict="better")
    false = BanditLog(log.contexts, log.actions, log.rewards, log.probabilities[:, ::-1])
    page = report(false, policy=policy, comparisons=[win])
    assert page.texts[0] == "Do not rely on this log as it stands."
    assert "do not match what was played" in page.texts[1]


def test_a_win_that_the_greedy_rule_may_match_says_so(log, linear, report):
    win = compare(linear, log[1_000:])
    win = replace(win, against_greedy=replace(win.against_greedy, verdict="undecided"))
    assert "but not clearly the logger's greedy" in report(log[:1], comparisons=[win]).texts[0]


def test_a_policy_without_an_estimate_is_not_praised(log, linear, report):
    assert report(log, policy=linear).texts[0] == "The policy has not been evaluated"


def test_an_infinite_interval_is_shown_as_such(log, report):
    estimate = replace(evaluate("uniform", log), lower=-math.inf, upper=math.inf)
    page = report(log, policy="uniform", estimate=estimate)
    assert "−∞ to ∞ (95%)" in page.texts
    assert any("unbounded" in text for text in page.drawn)
    (axes,) = studies.plot_estimate(estimate).axes
    assert tuple(axes.lines[0].get_xdata()) == axes.get_xlim()


@pytest.mark.parametrize(
    ("options", "drawn"),
    [
        ({"propensities": [0.5], "n_actions": 10_000}, "9,990 others"),
        ({"probabilities": [[1.0, 0.0]]}, "infinite"),
        ({"probabilities": [[1e-300, 1.0]]}, "above 1e100"),
        ({"probabilities": [[1.0]]}, "Mean probability"),
    ],
)
def test_one_round_is_enough(report, options, drawn):
    assert drawn in report(BanditLog(None, [0], [1.0], **options)).drawn


def test_a_report_is_repeatable_and_a_failure_leaves_the_old_one(log, tmp_path, monkeypatch):
    path = tmp_path / "report.html"
    pages = []
    for _ in range(2):
        write_report(path, log[:50], command="")
        pages.append(path.read_bytes())
    assert pages[0] == pages[1]

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_report(path, log[:1], command="another")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == pages[:1]


def test_the_plots_show_the_logs_own_numbers(log):
    rewards, regrets = studies.plot_rewards(log).axes
    assert rewards.lines[0].get_ydata()[-1] == pytest.approx(log.rewards.mean())
    assert regrets.lines[0].get_ydata()[-1] == pytest.approx(log.regrets.sum())
    (bands,) = studies.plot_probabilities(log).axes
    assert [band.get_data().values[0] for band in bands.patches] == pytest.approx([0.5, 0.8, 1])
    assert len(bands.get_legend().get_texts()) == 3
    assert studies.plot_gamma(log).axes[0].lines[1].get_ydata() == pytest.approx(5 / 3)
    weights, shares = studies.plot_weights(log).axes[0].lines[1].get_data()
    assert weights == pytest.approx([1 / 1.5, 1 / 0.9, 1 / 0.6])
    assert shares == pytest.approx([(log.actions >= action).mean() for action in range(3)])


def test_the_policy_plot_finds_the_feature_that_matters(log, linear):
    class Sign:
        def probabilities(self, contexts):
            return np.eye(3)[np.where(contexts[FEATURE] > 0, 1, 2)]

    assert feature_effects(Sign(), log) == {FEATURE: 1}
    effects = feature_effects(linear, log)
    assert effects[FEATURE] > 0.9 and "idle" not in effects
    figure = studies.plot_policy(Sign(), log)
    assert isinstance(figure, Figure)
    positive = (log.contexts[FEATURE] > 0).mean()
    bars = sorted(bar.get_width() for bar in figure.axes[0].containers[0])
    assert bars == pytest.approx(sorted([0, positive, 1 - positive]))


def test_a_figure_draws_itself_in_a_notebook(log):
    assert studies.plot_gamma(log)._repr_png_().startswith(b"\x89PNG")


def test_pyplot_and_matplotlibs_settings_are_left_alone(tmp_path):
    script = (
        "import sys, matplotlib, reweigh; from reweigh.studies import write_report;"
        "before = matplotlib.rcParams.copy()['svg.fonttype'];"
        "write_report(sys.argv[1], reweigh.BanditLog(None, [0], [1], [[0.5, 0.5]]), command='');"
        "print('matplotlib.pyplot' in sys.modules, matplotlib.rcParams['svg.fonttype'] == before)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "report.html"])
    assert printed.split() == [b"False", b"True"]


@pytest.mark.parametrize("limit", ["left<=50%", "left<=50% in 0..1"])
def test_a_guardrail_in_percent_shows_the_lift(log, report, limit):
    left = 1.0 * (np.arange(len(log)) % 3 == 0)
    log = BanditLog(None, log.actions, log.rewards, log.probabilities, metrics={"left": left})
    comparison = compare("uniform", log, guardrails=limit)
    texts = report(log, policy="uniform", comparisons=[comparison]).texts
    assert str(comparison.metrics["left"].lift) in texts[texts.index(limit) :][:3]


def test_a_policy_of_one_action_shows_no_lift_over_itself(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=400)
    rewards = 1 + actions + rng.normal(0, 0.1, 400)
    log = BanditLog(None, actions, rewards, propensities=np.full(400, 0.5))
    log.save(tmp_path / "log.parquet")
    files = f"{tmp_path}/log.parquet --out {tmp_path}/policy.rwp --report {tmp_path}/report.html"
    assert answer(f"learn {files} --learner tree --scores is")["recommended"] == "constant:1"
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("Lift in") == 1 and "+0.0%" not in page
