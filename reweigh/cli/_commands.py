"""The commands. Each calls the library, and says what to print.

A command declares only its own arguments. The others are in `reweigh.pipeline.options`.
"""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Annotated
from zipfile import is_zipfile

import typer

import reweigh
from reweigh import evaluation
from reweigh._support.documents import Document
from reweigh._support.files import atomic_path, sole_writer
from reweigh._support.labels import as_names, name_key, refuse_repeats
from reweigh.cli._invocation import Output, as_command, command_line, following
from reweigh.data.log import BanditLog
from reweigh.pipeline.catalog import policy_named
from reweigh.pipeline.experiment import collect_log, env_of, simulate
from reweigh.pipeline.options import OPTIONS, Options, Step
from reweigh.policy.costs import cost_columns
from reweigh.policy.learned import LearnedPolicy
from reweigh.policy.matching import COLUMN
from reweigh.policy.overlap import OverlapError, first_fresh_row
from reweigh.protocols import AnyPolicy

_POLICY_FORMS = "A policy file, uniform, constant:LABEL, column:NAME or module:factory."
_STUDIES = "rates, margin, weights, doubly-robust, classes, tradeoff, zhan, coverage, or a grid."
_REQUIRE = (
    "better or undecided. Exit 1 and leave --out as it was, unless the verdict is at least that "
    "and every guardrail holds. --out may then be the --baseline."
)

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="A log, or several files that form one.")
]
Env = Annotated[str, typer.Argument(help=OPTIONS["env"].help)]
Policy = Annotated[str, typer.Option(help=_POLICY_FORMS)]
Rows = Annotated[
    str | None, typer.Option(metavar="START:STOP", help="Use only these rows, counted from 0.")
]
Report = Annotated[Path | None, typer.Option(help="Also write an HTML report here.")]
Wandb = Annotated[
    str | None, typer.Option(metavar="PROJECT", help="Track the work in Weights & Biases.")
]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _command(steps: Step = Step.NONE) -> Callable[[Callable[..., Output]], object]:
    return lambda function: app.command()(as_command(function, steps))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"reweigh {reweigh.__version__}", flush=True)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Learn a policy from a bandit's log, and find out whether it beats the logger."""


@_command(Step.RUN)
def run(
    env: Env = str(OPTIONS["env"].default),
    *,
    folder: Annotated[Path, typer.Option("--out", help="The folder for the results.")] = Path(
        "reweigh-run"
    ),
    wandb: Wandb = None,
    options: Options,
    as_json: bool,
) -> Output:
    """Collect a log, learn from its earlier rounds, and evaluate on the later ones."""
    with following("run", options, wandb, as_json) as (callbacks, tracker):
        outcome = simulate(options, folder, callbacks, command_line())
        if tracker:
            tracker.add_summary(outcome.truth)
    data = {"true_value": None, "optimal_value": None} | outcome.summary()
    return Output(data, outcome.text(f"log.parquet, policy.rwp and report.html in {folder}"))


@_command(Step.COLLECT | Step.WARM_START)
def collect(
    env: Env,
    *,
    out: Annotated[Path, typer.Option(help="The Parquet file to write.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the checkpoint, if there is one.")
    ] = False,
    wandb: Wandb = None,
    options: Options,
    as_json: bool,
) -> Output:
    """Let an agent play an env, and write the log."""
    from reweigh.io.stored.log_file import mean_reward

    with following("collect", options, wandb, as_json) as (callbacks, _):
        log = collect_log(options, env_of(options), out, callbacks, resume)
    mean = mean_reward(log, out)
    return Output(
        {"rounds": len(log), "n_actions": log.n_actions, "logged_value": mean} | _range_of(log),
        f"Wrote {len(log):,} rounds to {out}. Their mean reward is {mean:.4g}.",
    )


@_command(Step.READ | Step.LOAD | Step.SPREAD)
def check(
    logs: Logs,
    *,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Judge this policy's weights, not uniform's.")
    ] = None,
    report: Report = None,
    options: Options,
) -> Output:
    """Say whether a log can be learned from, and what to do where it cannot."""
    target = None if policy is None else policy_named(policy, options["trust"])
    log = _read(logs, options, policy)
    diagnosis = evaluation.check(log, policy=target)
    if report is not None:
        from reweigh.report.log_report import write_report

        write_report(report, log, command=command_line(), diagnosis=diagnosis)
    return Output(diagnosis.to_dict(), str(diagnosis))


@_command(Step.READ | Step.JOB)
def learn(
    logs: Logs,
    *,
    out: Annotated[Path, typer.Option(help="The policy file to write.")] = Path("policy.rwp"),
    require: Annotated[str | None, typer.Option(metavar="VERDICT", help=_REQUIRE)] = None,
    report: Report = None,
    wandb: Wandb = None,
    options: Options,
    as_json: bool,
) -> Output:
    """Learn a policy from a log's earlier rows, and say whether it beats the logger on the rest."""
    from reweigh.pipeline.gate import Gate

    # Two runs at once would each challenge the old champion, and the weaker might be kept.
    with sole_writer(out) if require else nullcontext():
        gate = Gate.of(require, out, options)
        job, config = gate.job(options), {"logs": [*map(str, logs)], **options.config(Step.JOB)}
        with following("learn", config, wandb, as_json) as (callbacks, tracker):
            log = gate.watching(_read(logs, options))
            if tracker:
                tracker.add_log(log)
            outcome = job.run(log, callbacks, curves=report is not None)
        objection = gate.objection(outcome.comparison)
        written = " and ".join(map(str, filter(None, [objection is None and out, report])))
        text = "\n".join([outcome.text(written), *gate.sentences(objection)])
        data = outcome.summary() | gate.summary(objection)
        if report is not None:
            outcome.write_report(report, command_line())
        if objection is None:  # last, so that `out` changes only if the command succeeds
            outcome.policy.save(out)
    return Output(data, text, int(objection is not None))


@_command(Step.READ | Step.EVALUATE | Step.LOAD | Step.SPREAD)
def evaluate(logs: Logs, *, policy: Policy, rows: Rows = None, options: Options) -> Output:
    """Estimate what a policy would earn, with an interval."""
    target, asked = policy_named(policy, options["trust"]), options.arguments(Step.EVALUATE)
    with _rows_of(_read(logs, options, policy), rows, [target]) as log:
        estimate = evaluation.evaluate(target, log, **asked)
    return Output(estimate.to_dict() | _about(log), str(estimate))


@_command(Step.READ | Step.EVALUATE | Step.COMPARE | Step.LOAD | Step.SPREAD)
def compare(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG... POLICY...", help=f"The log's files, then each policy. {_POLICY_FORMS}"
        ),
    ],
    *,
    rows: Rows = None,
    report: Report = None,
    options: Options,
) -> Output:
    """Say whether each policy beats the logger or another baseline, with simultaneous intervals."""
    from reweigh.evaluation._evaluation import Evaluation
    from reweigh.evaluation._judging import Judging

    logs, names = _logs_and_policies(arguments)
    refuse_repeats("policy", names)
    if report is not None and len(names) > 1:
        raise ValueError("a report is about one policy: compare them one at a time for that")
    targets = {name: policy_named(name, options["trust"]) for name in names}
    asked = options.arguments(Step.EVALUATE | Step.COMPARE)
    judging = Judging(**asked)
    sides = [*targets.values(), asked["baseline"]]
    with _rows_of(_read(logs, options, *names), rows, sides) as log:
        judged = Evaluation({f"policy {name!r}": targets[name] for name in names}, log, judging)
        found = dict(zip(names, judged.estimates(), strict=True))
    if report is not None:
        from reweigh.report.log_report import write_report

        (policy,), (lead,) = targets.values(), found.values()
        (value,) = judged.against(None).asking(judging.alpha, judging.by).estimates()
        write_report(
            report, log, command=command_line(), policy=policy, estimate=value, comparisons=[lead]
        )
    each = {name: estimate.to_dict() for name, estimate in found.items()}
    only = each[names[0]] if len(names) == 1 else {}
    return Output(
        only | _about(log) | {"baseline": options["baseline"], "policies": each},
        "\n\n".join(f"{name}: {estimate}" for name, estimate in found.items()),
    )


@_command(Step.READ | Step.CURVE | Step.LOAD)
def curve(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="LOG... POLICY", help=f"The log's files, then the policy. {_POLICY_FORMS}"
        ),
    ],
    *,
    rows: Rows = None,
    report: Report = None,
    options: Options,
) -> Output:
    """Give the uplift curve: the gain from moving each top share from a baseline to a policy."""
    logs, (name, *others) = _logs_and_policies(arguments)
    if others:
        raise ValueError("a curve is about one policy. Name what it replaces with --baseline")
    target, asked = policy_named(name, options["trust"]), options.arguments(Step.CURVE)
    with _rows_of(_read(logs, options, name), rows, [target, asked["baseline"]]) as log:
        found = evaluation.curve(target, log, **asked)
    if report is not None:
        from reweigh.report.log_report import write_report

        write_report(report, log, command=command_line(), curve=found)
    data = _about(log) | found.to_dict() | {"baseline": options["baseline"]}
    return Output(data, str(found))


@_command(Step.READ | Step.PLAN | Step.LOAD)
def plan(logs: Logs, *, policy: Policy, options: Options) -> Output:
    """Say how many rounds and days it takes to detect a lift, as now or in a split test."""
    target, asked = policy_named(policy, options["trust"]), options.arguments(Step.PLAN)
    log = _read(logs, options, policy)
    found = evaluation.plan(target, log, **asked)
    lines = [f"Note: {note}" for note in log.notes]
    lines += [*(f"Warning: {warning}" for warning in found.warnings), str(found)]
    return Output(found._asdict() | _about(log) | {"notes": log.notes}, "\n".join(lines))


@_command(Step.PREDICT | Step.LOAD | Step.SPREAD)
def predict(
    policy: Annotated[Path, typer.Argument(help="A policy file.")],
    table: Annotated[Path, typer.Argument(help="Contexts, with columns named as in the log.")],
    *,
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
    options: Options,
    as_json: bool,
) -> Output:
    """Give the policy's action for each row of a table, as CSV."""
    from reweigh.io.predictions import predict_table

    loaded = reweigh.load_policy(policy, trusted=options["trust"])
    asked: Document = {"probabilities": probabilities, "seed": seed, "top": top, "values": values}
    asked |= options.arguments(Step.PREDICT)
    # Nothing is printed, and no file is replaced, unless every row has its answer.
    text = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
    try:
        with ExitStack() as stack:
            as_csv = None if as_json else text
            if out is not None:
                scratch = stack.enter_context(atomic_path(out))
                as_csv = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
            predict_table(loaded, table, as_csv, text if as_json else None, **asked)
    except BaseException:
        text.close()
        raise
    return Output(None, text)


@_command(Step.EXPORT | Step.LOAD)
def export(
    policy: Annotated[Path, typer.Argument(help="A policy file.")],
    *,
    format: Annotated[
        str | None, typer.Option(metavar="onnx|sql", help="By default sql, unless --out is .onnx.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The file. SQL goes to the screen without.")
    ] = None,
    options: Options,
) -> Output:
    """Write a policy as an ONNX model, or as SQL, that gives the same actions as `predict`."""
    from reweigh.pipeline.export import export_policy, model_text

    loaded = reweigh.load_policy(policy, trusted=options["trust"])
    found = export_policy(loaded, out, format=format, **options.arguments(Step.EXPORT))
    if out is None:
        return Output(found, found["sql"])
    return Output(found, "" if "sql" in found else model_text(found, out))


@_command()
def study(
    name: Annotated[str, typer.Argument(metavar="NAME|GRID.toml", help=_STUDIES)],
    *,
    folder: Annotated[
        Path,
        typer.Option("--out", help="The folder for the results. Cells finished there are reused."),
    ] = Path("reweigh-study"),
    seeds: Annotated[
        int | None, typer.Option(help="Runs for each setting; by default the study's own number.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The first seed; the others count up from it.")] = 0,
    large: Annotated[bool, typer.Option("--large", help="More seeds and longer runs.")] = False,
    keep_logs: Annotated[
        bool, typer.Option("--keep-logs", help="Also write each run's log, under logs/.")
    ] = False,
    jobs: Annotated[int | None, typer.Option(help="Processes; by default one a core.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    wandb: Wandb = None,
    as_json: bool,
) -> Output:
    """Repeat an experiment over seeds and settings, and write a table, plots and a report."""
    from reweigh.studies._run import conduct, find_study

    found = find_study(name, large, keep_logs)
    config = {"study": found.name, "large": large, "seed": seed}
    with following("study", config, wandb, as_json, group=found.name) as (callbacks, _):
        result = conduct(found, folder, seeds, seed, jobs, cluster, callbacks, command_line())
    reused, cells = result.summary["reused_cells"], result.summary["cells"]
    tables = ", ".join(f"{name}.parquet" for name in ("results", *result.tables))
    lines = [
        repr(result),
        f"Ran {cells - reused:,} cells, and reused {reused:,}.",
        f"Wrote {tables}, summary.json, report.html and the plots in {folder}",
    ]
    return Output(result.summary, "\n".join(lines))


def _read(logs: Sequence[Path], options: Options, *policies: str | None) -> BanditLog:
    """The log. A column that a policy or an option names gets that role, unless it has one."""
    from reweigh.evaluation._costs import with_weighed_costs  # slow to import
    from reweigh.io.ingest.crowded import kept_if_crowded

    reading = options.arguments(Step.READ)
    names = [*filter(None, (*policies, options.get("baseline"), options.get("reference")))]
    saved = [policy_named(name, options["trust"]) for name in names if is_zipfile(name)]
    implied: dict[str, list[str]] = {
        "keep": [name.removeprefix(COLUMN) for name in names if name.startswith(COLUMN)],
        "metrics": [*options.guarded_metrics()],
    }
    # These may be features too, so they are kept only if they would otherwise be left out.
    ignored = {*map(name_key, as_names(reading["ignore"]))}
    costs = _cost_columns(options, saved) if reading["candidates"] is None else []
    implied["keep"] += [
        name
        for name in filter(None, (*costs, options.get("rank")))
        if reading["features"] is not None or name_key(name) in ignored
    ]
    roles = "features", "time", "id", "unit", *implied
    named = [name for role in roles for name in as_names(reading[role])]
    taken = {name_key(name) for name in (*named, reading["action"] or "action")}
    taken.add(name_key(reading["reward"] or "reward"))
    for role, columns in implied.items():
        if new := [name for name in dict.fromkeys(columns) if name_key(name) not in taken]:
            reading[role] = [*as_names(reading[role]), *new]
    read = (name for p in saved if isinstance(p, LearnedPolicy) for name in p.feature_names)
    with kept_if_crowded(read):
        return with_weighed_costs(reweigh.read_log(logs, **reading), saved)


def _cost_columns(options: Options, policies: Sequence[AnyPolicy]) -> list[str]:
    """Those that the options name, and those that these policies need."""
    given = options.read("action_costs") if "action_costs" in options else {}
    columns = cost_columns(given)
    for policy in policies:
        if isinstance(policy, LearnedPolicy):
            columns += cost_columns(policy.costs) if given is None else policy.weighed_costs.names
    return columns


def _logs_and_policies(arguments: list[str]) -> tuple[list[Path], list[str]]:
    """Logs come first. A policy file is a zip archive, and of logs only a workbook is."""
    from reweigh.io.readers.workbooks import WORKBOOKS

    def is_log(path: Path) -> bool:
        is_policy = path.suffix == ".rwp" or is_zipfile(path)
        return path.exists() and (path.suffix.lower() in WORKBOOKS or not is_policy)

    if len(arguments) < 2:
        raise ValueError("this needs a log, and then at least one policy")
    count = 1 + len([*takewhile(is_log, map(Path, arguments[1:-1]))])
    return [*map(Path, arguments[:count])], arguments[count:]


@contextmanager
def _rows_of(
    log: BanditLog, rows: str | None, policies: Sequence[AnyPolicy]
) -> Iterator[BanditLog]:
    """The chosen rows. A refusal of them is put in terms of the whole log and of every policy."""
    match = re.fullmatch(r"(-?\d+)?:(-?\d+)?", rows or ":")
    if match is None:
        raise ValueError(f"--rows takes START:STOP, such as 1000:2000 or 1000:, not {rows!r}")
    start, stop = (None if text is None else int(text) for text in match.groups())
    if max(abs(start or 0), abs(stop or 0)) > len(log) or not len(log[start:stop]):
        raise ValueError(f"--rows {rows} is not a stretch of the log's {len(log):,} rows")
    try:
        yield log[start:stop]
    except OverlapError as error:
        fresh = max(first_fresh_row(policy, log) for policy in policies)
        raise OverlapError(error.reason, fresh, len(log)) from None


def _about(log: BanditLog) -> Document:
    about = {"rounds": len(log), "n_actions": log.n_actions, "features": list(log.feature_names)}
    return about | _range_of(log)


def _range_of(log: BanditLog) -> Document:
    return {"action_range": list(log.action_range)} if log.action_range else {}
