"""`learn`, `predict` and `export`: commands that make a policy and serve it."""

import csv
import io
from pathlib import Path
from typing import Annotated

import typer

import reweigh
from reweigh._support.files import atomic_path
from reweigh._support.strict_json import Document
from reweigh.cli._common import (
    Json,
    Output,
    Seed,
    Trust,
    Wandb,
    command_line,
    followers,
    settings,
)
from reweigh.cli._log_options import Logs, reads_log
from reweigh.cli._policies import (
    ActionCosts,
    Alpha,
    Baseline,
    By,
    Guardrails,
    Report,
    read_for,
)
from reweigh.studies.experiment._catalog import make_learner
from reweigh.studies.experiment._written import baseline_named, by_label, policy_named

Learner = Annotated[str, typer.Option(help="auto, tree, softmax or module:factory.")]
LearnerArgs = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="A setting of the learner, such as depth=3; repeatable."),
]
Holdout = Annotated[
    str,
    typer.Option(
        metavar="SHARE|rolling",
        help="The last share of rounds, kept for evaluation; 0 keeps none. With rolling, policies "
        "from growing prefixes are judged, and the one that is written learns from all.",
    ),
]
Scores = Annotated[str, typer.Option(help="auto, is (plain ISWERM) or dr.")]
Reference = Annotated[
    str | None, typer.Option(metavar="POLICY", help="The reference g*; by default uniform.")
]
MaxShare = Annotated[
    str | None, typer.Option(metavar="A=0.2,B=0.1", help="The most of the rounds that each gets.")
]
TimeLimit = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Return the best policy found by then.")
]


@reads_log()
def learn(
    logs: Logs,
    *,
    reading: Document,
    out: Annotated[Path, typer.Option(help="The policy file to write.")] = Path("policy.rwp"),
    learner: Learner = "auto",
    learner_arg: LearnerArgs = None,
    scores: Scores = "auto",
    reference: Reference = None,
    action_costs: ActionCosts = None,
    max_share: MaxShare = None,
    time_limit: TimeLimit = None,
    holdout: Holdout = "0.25",
    baseline: Baseline = "logger",
    guardrail: Guardrails = None,
    by: By = None,
    alpha: Alpha = 0.05,
    trust: Trust = None,
    seed: Seed = 0,
    report: Report = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> Output:
    """Learn a policy from a log's earlier rows, and say whether it beats the logger on the rest."""
    from reweigh.learning.learn import PolicyRecipe
    from reweigh.studies.experiment._experiment import learn_and_judge
    from reweigh.studies.experiment._verdict import HeldOutJudging

    recipe = PolicyRecipe(
        make_learner(learner, **settings(learner_arg, "--learner-arg")),
        scores,
        reference and policy_named(reference, trust),
        by_label(action_costs, "--action-costs"),
        by_label(max_share, "--max-share"),
        seed,
        time_limit,
    )
    judging = HeldOutJudging(
        alpha, baseline_named(baseline, trust), by, guardrail or (), budget_curve=bool(report)
    )
    share = holdout_of(holdout)
    config: Document = {
        "logs": [*map(str, logs)],
        "learner": learner,
        "holdout": share,
        "seed": seed,
        "time_limit": time_limit,
    }
    config |= {"reference": reference, "action_costs": action_costs, "max_share": max_share}
    config |= {"baseline": baseline, "guardrail": guardrail, "by": by, "alpha": alpha}
    with followers(as_json, wandb, "learn", config) as callbacks:
        log = read_for(logs, reading, [baseline, reference or ""], judging.guardrails)
        if callbacks.tracker:
            callbacks.tracker.add_log(log)
        outcome = learn_and_judge(log, recipe, share, callbacks, judging)
        outcome.policy.save(out)
    if report is not None:
        outcome.write_report(report, command_line())
    written = f"{out} and {report}" if report else str(out)
    return Output(outcome.summary(), outcome.text(written))


@reads_log("id", "candidates", "offered", "format", "decimal", "encoding")
def predict(
    policy: Annotated[Path, typer.Argument(help="A policy file.")],
    table: Annotated[Path, typer.Argument(help="Contexts, with columns named as in the log.")],
    *,
    reading: Document,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to the screen.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each action's probability.")
    ] = False,
    top: Annotated[
        int, typer.Option(help="Give so many actions a row: the best, or a page's.")
    ] = 1,
    values: Annotated[
        bool, typer.Option("--values", help="Add the actions' expected rewards, net of costs.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Needed for a stochastic policy.")] = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Give the policy's action for each row of a table, as CSV."""
    from reweigh.io.ingest.predictions.table import predictions_csv

    loaded = reweigh.load_policy(policy, trusted=trust or ())
    asked = reading | {"probabilities": probabilities, "seed": seed, "top": top, "values": values}

    def as_csv(verbatim: bool) -> str:
        return predictions_csv(loaded, table, verbatim=verbatim, **asked)

    if out is not None:
        with atomic_path(out) as scratch:
            scratch.write_bytes(as_csv(verbatim=False).encode())
    text = as_csv(verbatim=as_json) if as_json or out is None else ""
    columns = zip(*csv.reader(io.StringIO(text, newline="")), strict=True) if as_json else ()
    return Output({name: cells for name, *cells in columns}, text)


def export(
    policy: Annotated[Path, typer.Argument(help="A policy file that holds a tree.")],
    *,
    format: Annotated[str, typer.Option(help="sql, for a CASE expression.")] = "sql",
    dialect: Annotated[
        str, typer.Option(help="duckdb, sqlite, postgres, mysql, bigquery, snowflake or spark.")
    ] = "duckdb",
    out: Annotated[Path | None, typer.Option(help="Write it here, not to the screen.")] = None,
    as_json: Json = False,
) -> Output:
    """Write a tree as SQL that gives the same actions as `predict`."""
    from reweigh.io.sql import case_expression

    if format.lower() != "sql":
        raise ValueError(f"the only format is sql, not {format!r}")
    text = case_expression(reweigh.load_policy(policy), dialect)
    if out is not None:
        with atomic_path(out) as scratch:
            scratch.write_bytes(f"{text}\n".encode())
    return Output({"sql": text}, "" if out else text)


def holdout_of(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()
