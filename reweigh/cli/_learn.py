"""`learn` and `predict`: commands that make a policy and serve it."""

import csv
import io
from pathlib import Path
from typing import Annotated, Any

import typer

import reweigh
from reweigh._support.files import atomic_path
from reweigh.cli._common import (
    Json,
    Output,
    Seed,
    Trust,
    Wandb,
    command_line,
    features_line,
    followers,
    require_outputs,
    settings,
)
from reweigh.cli._judge import Alpha, Report
from reweigh.cli._log_options import Logs, reads_log
from reweigh.evaluation.learners._learn import PolicyRecipe
from reweigh.studies.experiment._catalog import make_learner
from reweigh.studies.experiment._experiment import Outcome, learn_and_judge
from reweigh.studies.experiment._simulation import Experiment

Learner = Annotated[str, typer.Option(help="auto, tree, softmax or module:factory.")]
LearnerArgs = Annotated[
    list[str] | None,
    typer.Option(metavar="K=V", help="A setting of the learner, such as depth=3; repeatable."),
]
Holdout = Annotated[
    float, typer.Option(help="The last share of rounds, kept for evaluation; 0 keeps none.")
]

_TRUTHS = {
    "true_value": "True value",
    "holdout_value": "On rows never served",
    "optimal_value": "Optimum",
}


@reads_log()
def learn(
    logs: Logs,
    *,
    reading: dict[str, Any],
    out: Annotated[Path, typer.Option(help="The policy file to write.")] = Path("policy.rwp"),
    learner: Learner = "auto",
    learner_arg: LearnerArgs = None,
    scores: Annotated[str, typer.Option(help="auto, is (plain ISWERM) or dr.")] = "auto",
    holdout: Holdout = Experiment.holdout,
    alpha: Alpha = 0.05,
    seed: Seed = 0,
    report: Report = None,
    wandb: Wandb = None,
    as_json: Json = False,
) -> Output:
    """Learn a policy from a log's earlier rows, and say whether it beats the logger on the rest."""
    require_outputs(logs, out, report)
    chosen = make_learner(learner, **settings(learner_arg, "--learner-arg"))
    config = {"logs": [*map(str, logs)], "learner": learner, "holdout": holdout, "seed": seed}
    with followers(as_json, wandb, "learn", config) as callbacks:
        log = reweigh.read_log(logs, **reading)
        if callbacks.tracker:
            callbacks.tracker.add_log(log)
        recipe = PolicyRecipe(chosen, scores, None, None, seed)
        outcome = learn_and_judge(log, recipe, holdout, callbacks, alpha)
        outcome.policy.save(out)
    if report is not None:
        outcome.write_report(report, command_line())
    written = f"{out} and {report}" if report else str(out)
    return Output(outcome.summary(), outcome_text(outcome, written))


@reads_log("format", "decimal", "encoding")
def predict(
    policy: Annotated[Path, typer.Argument(help="A policy file.")],
    table: Annotated[Path, typer.Argument(help="Contexts, with columns named as in the log.")],
    *,
    reading: dict[str, Any],
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to the screen.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each action's probability.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Needed for a stochastic policy.")] = None,
    trust: Trust = None,
    as_json: Json = False,
) -> Output:
    """Give the policy's action for each row of a table, as CSV."""
    from reweigh.formats.ingest._predictions import predictions_csv

    require_outputs([policy, table], out)
    loaded = reweigh.load_policy(policy, trusted=trust or ())
    text = predictions_csv(loaded, table, probabilities=probabilities, seed=seed, **reading)
    if out is not None:
        with atomic_path(out) as scratch:
            scratch.write_bytes(text.encode())
    columns = zip(*csv.reader(io.StringIO(text, newline="")), strict=True) if as_json else ()
    return Output({name: cells for name, *cells in columns}, "" if out else text)


def outcome_text(outcome: Outcome, written: str) -> str:
    """What was learned, what it is worth, and last of all the verdict."""
    log, estimate, comparison = outcome.log, outcome.estimate, outcome.comparison
    lines = [
        f"Learned from the first {outcome.learned_rounds:,} of {len(log):,} rounds.",
        features_line(log.feature_names),
        outcome.policy.selection["reason"],
        *([str(outcome.policy)] if outcome.policy.proven_optimal is not None else []),
        f"Wrote {written}.",
        "",
    ]
    figures = {}
    if estimate is not None:
        lines.append(f"Evaluated on the last {estimate.rounds:,} rounds:")
        figures = {
            "Logged value": estimate._number(estimate.logged_value),
            "Estimate": f"{estimate._number(estimate.value)}  ({estimate._interval()})",
        }
    show = estimate._number if estimate else "{:.4g}".format
    figures |= {
        title: show(outcome.truth[key]) for key, title in _TRUTHS.items() if key in outcome.truth
    }
    lines += [f"  {title:<22}{figure}" for title, figure in figures.items()]
    lines += ["", *(f"Warning: {warning}" for warning in outcome.warnings)]
    if comparison is None:
        lines.append("No rounds were held out, so there is no interval and no verdict.")
    else:
        lines += [each.sentence() for each in (comparison.against_greedy, comparison) if each]
    return "\n".join(lines)
