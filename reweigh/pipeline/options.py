"""Every option of a run, declared once for the command line, `run_experiment` and grids.

To add one, add a row to `OPTIONS`. It becomes a flag of each command that has one of its steps, and
an argument of the call that the step stands for. An option of `Step.RUN` is also a key of a config,
and one of `Step.JOB` is a key of a grid's learner.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Flag, auto
from pathlib import Path
from typing import Any, NamedTuple

from reweigh._support.documents import Document
from reweigh._support.labels import (
    as_amount,
    as_amounts,
    as_amounts_or_columns,
    as_names,
    refuse_repeats,
)
from reweigh.pipeline import catalog


class Step(Flag):
    """A call of the library, whose arguments some options are."""

    COLLECT = auto()  # the env, the agent and `collect`
    WARM_START = auto()  # the log that its agent starts from
    READ = auto()  # `read_log`
    PREDICT = auto()  # reading a table of contexts
    LEARN = auto()  # `PolicyRecipe`
    HOLD_OUT = auto()  # `Job`
    COMPARE = auto()  # `Judging`
    EVALUATE = auto()  # `evaluate`
    PLAN = auto()  # `plan`
    CURVE = auto()  # `curve`
    EXPORT = auto()  # `export_policy`
    LOAD = auto()  # `load_policy`, for any option that names a policy file
    SPREAD = auto()  # `spreading`, around all of a command

    NONE = 0
    JOB = LEARN | HOLD_OUT | COMPARE | LOAD
    RUN = COLLECT | WARM_START | JOB


class Option(NamedTuple):
    steps: Step
    help: str
    metavar: str | None = None
    default: object = None
    kind: Callable[[str], object] = str  # a type, or a function that reads the flag's text
    repeats: bool = False
    may_be_file: bool = False  # which no command may then overwrite
    settings: str | None = None  # an example, if it takes `--NAME-arg` and `NAME.setting`
    keyword: str | None = None  # the library's name for it, if that differs
    read: Callable[["Options", str], object] | None = None  # into what the library takes


def _learner(options: "Options", name: str) -> object:
    given = options[name]
    if not isinstance(given, str):
        return given
    return catalog.make_learner(given, None, **options.settings(name))


def _scores(options: "Options", name: str) -> object:
    return catalog.make_scores(options[name], **options.settings(name))


def _policy(options: "Options", name: str) -> object:
    given = options[name]
    return catalog.policy_named(given, options.read("trust")) if isinstance(given, str) else given


def _baseline(options: "Options", name: str) -> object:
    is_logger = isinstance(options[name], str) and options[name] in ("logger", "greedy")
    return options[name] if is_logger else _policy(options, name)


def _amounts(options: "Options", name: str) -> object:
    given = options[name]
    return as_amounts(given, "--" + name.replace("_", "-")) if isinstance(given, str) else given


def _costs(options: "Options", name: str) -> object:
    """ "a=1,b=discount", or just the column that holds every action's cost."""
    if not isinstance(text := options[name], str) or (text.strip() and "=" not in text):
        return text
    return as_amounts_or_columns(text, "--action-costs")


def _shares(options: "Options", name: str) -> int | list[float]:
    text = options[name]
    try:
        return int(text) if text.isdigit() else [*map(as_amount, as_names(text))]
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"--shares takes a number of steps, or 5%,20%, not {text!r}") from None


def _bounds(options: "Options", name: str) -> tuple[float, float]:
    try:
        low, high = map(float, re.split("[,:]", options[name]))
    except ValueError:
        flag = "--" + name.replace("_", "-")
        raise ValueError(f"{flag} takes LOW,HIGH, not {options[name]!r}") from None
    return low, high


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text.lower()


def _column(help: str, steps: Step = Step.READ) -> Option:
    return Option(steps, help, "COLUMN")


_ANY_TABLE = Step.READ | Step.PREDICT

OPTIONS = {
    "env": Option(
        Step.COLLECT,
        "A Gymnasium id, or a short name such as linear.",
        default="reweigh/Digits-v0",
        settings="noise=0.5",
    ),
    "agent": Option(
        Step.COLLECT,
        "auto, epsilon-greedy, thompson, beta-thompson, uniform, squarecb, linucb, ppo, a2c, dqn, "
        "sac, maskable-ppo, a policy file to deploy, or module:factory.",
        default="epsilon-greedy",
        may_be_file=True,
        settings="beta=0.5",
    ),
    "warm_start": Option(
        Step.WARM_START,
        "A log that the agent learns from before it plays; repeatable.",
        "LOG",
        kind=Path,
        repeats=True,
    ),
    "rounds": Option(Step.COLLECT, "How many rounds to play.", default=20_000, kind=int),
    "batch_size": Option(Step.COLLECT, "Rounds between the agent's updates.", default=1, kind=int),
    "delay": Option(
        Step.COLLECT, "Rounds for which each reward is held back.", default=0, kind=int
    ),
    "seed": Option(
        Step.COLLECT | Step.LEARN | Step.EXPORT,
        "The seed of every random draw.",
        default=0,
        kind=int,
    ),
    "learner": Option(
        Step.LEARN,
        "auto, tree, softmax or module:factory.",
        default="auto",
        settings="depth=3",
        read=_learner,
    ),
    "scores": Option(
        Step.LEARN,
        "auto, is (plain ISWERM) or dr.",
        default="auto",
        settings="clip=20",
        read=_scores,
    ),
    "reference": Option(
        Step.LEARN,
        "The reference g*; by default uniform.",
        "POLICY",
        may_be_file=True,
        read=_policy,
    ),
    "action_costs": Option(
        Step.LEARN | Step.EVALUATE | Step.PLAN | Step.CURVE,
        "What actions cost: numbers or columns, or one column for all. Both sides are judged net "
        "of it.",
        "A=1,B=COLUMN",
        keyword="costs",
        read=_costs,
    ),
    "max_share": Option(
        Step.LEARN, "The most of the rounds that each gets.", "A=0.2,B=0.1", read=_amounts
    ),
    "time_limit": Option(
        Step.LEARN, "Return the best policy found by then.", "SECONDS", kind=float
    ),
    "max_rounds": Option(
        Step.LEARN, "Learn from a sample of so many rounds; by default up to 500,000.", kind=int
    ),
    "holdout": Option(
        Step.HOLD_OUT,
        "The last share of rounds, kept for evaluation; 0 keeps none. With rolling, policies from "
        "growing prefixes are judged, and the one that is written learns from all.",
        "SHARE|rolling",
        default=0.25,
        kind=_number_or_word,
    ),
    "baseline": Option(
        Step.COMPARE | Step.PLAN | Step.CURVE,
        "logger, greedy, or any policy: a file, constant:LABEL, column:NAME...",
        default="logger",
        may_be_file=True,
        read=_baseline,
    ),
    "guardrail": Option(
        Step.COMPARE,
        "A limit on a metric's change, such as 0.01 or 5%; repeatable.",
        "METRIC<=X",
        default=(),
        repeats=True,
        keyword="guardrails",
    ),
    "by": _column("Also estimate for each level of this column.", Step.COMPARE | Step.EVALUATE),
    "alpha": Option(
        Step.COMPARE | Step.EVALUATE | Step.PLAN | Step.CURVE,
        "One minus the interval's level.",
        default=0.05,
        kind=float,
    ),
    "method": Option(
        Step.EVALUATE | Step.CURVE,
        "stabilized (the default) or anytime (the default for a journal); except for a curve, also "
        "dr, ips, snips, dm or offcem[:GROUPS].",
    ),
    "reward_range": Option(
        Step.EVALUATE | Step.CURVE,
        "The rewards' bounds; they make anytime exact.",
        "LOW,HIGH",
        read=_bounds,
    ),
    "allow_overlap": Option(
        Step.EVALUATE | Step.CURVE,
        "Score a policy on rounds that it learned from.",
        default=False,
        kind=bool,
    ),
    "lift": Option(
        Step.PLAN, "The lead to detect: a share of the baseline, or an amount.", default="5%"
    ),
    "power": Option(Step.PLAN, "The chance of detecting that lead.", default=0.8, kind=float),
    "rank": _column("Rank the rounds by this; by default, by the predicted gain.", Step.CURVE),
    "lowest_first": Option(Step.CURVE, "Start from the lowest rank.", default=False, kind=bool),
    "shares": Option(
        Step.CURVE, "So many even steps, or the top shares.", "N|5%,20%", default="10", read=_shares
    ),
    "dialect": Option(
        Step.EXPORT, "duckdb (the default), sqlite, postgres, mysql, bigquery, snowflake or spark."
    ),
    "epsilon": Option(
        Step.EXPORT, "Play another action in this share of the rounds.", default=0.0, kind=float
    ),
    "inputs": Option(
        Step.EXPORT, "Optional inputs that are to be required, which Node needs.", "mask,uniform"
    ),
    "table": Option(Step.EXPORT, "Check the model on these contexts too.", "FILE", kind=Path),
    "cluster": Option(
        Step.SPREAD, "Let this Dask scheduler's workers read and count Parquet files.", "ADDRESS"
    ),
    "trust": Option(
        Step.LOAD,
        "An estimator type that a policy file may hold; repeatable.",
        "TYPE",
        default=(),
        repeats=True,
    ),
    "action": _column("The action column."),
    "reward": _column("The reward column."),
    "cost": _column("A column of costs, in place of rewards."),
    "propensity": _column(
        "The column of the played action's probability. For a randomised test it may be 1/3, "
        "new=0.7,old=0.3, shares or shares:COLUMN. With estimate, it is fitted from the --features "
        "and the time."
    ),
    "estimated": Option(
        Step.READ, "The propensities were fitted elsewhere, not recorded.", default=False, kind=bool
    ),
    "time": _column("The column of times, which orders a log's rows.", _ANY_TABLE),
    "since": Option(
        _ANY_TABLE | Step.WARM_START,
        "Use only the rounds from then on. A length is counted back from their latest time.",
        "DATE|14d",
    ),
    "id": _column("The column that names each round; none may appear twice.", _ANY_TABLE),
    "unit": _column("The column that says who a round was about, such as a customer.", _ANY_TABLE),
    "count": _column("The column that says how many rounds a row stands for."),
    "metrics": Option(Step.READ, "Columns of further outcomes, which are not features.", "A,B"),
    "keep": Option(Step.READ, "Other columns to carry along, which are not features.", "A,B"),
    "join": Option(
        _ANY_TABLE,
        "A table of further features, matched on --unit or else --id; repeatable.",
        "FILE",
        kind=Path,
        repeats=True,
    ),
    "rewards": Option(
        Step.READ,
        "A table of rewards, and of any metrics, to join on --id; repeatable.",
        "FILE",
        kind=Path,
        repeats=True,
    ),
    "window": Option(
        Step.READ, "How long a round waits for rewards. Open rounds are left out.", "7d"
    ),
    "missing_reward": Option(
        Step.READ, "The reward of a round that has none, such as 0.", kind=float
    ),
    "reward_time": _column("The times in --rewards, if not named as in the log."),
    "candidates": Option(
        _ANY_TABLE, "A table of `action` and its features; with --id, by round.", "FILE", kind=Path
    ),
    "offered": _column("The column that lists the actions on offer in each round.", _ANY_TABLE),
    "position": _column("The column of the slot that a round filled, on a page of several."),
    "features": Option(
        Step.READ, "The columns known before the action; naming them narrows intervals.", "A,B"
    ),
    "ignore": Option(Step.READ, "Columns that are not features.", "A,B"),
    "categorical": Option(Step.READ, "Features whose numbers are categories.", "A,B"),
    "kinds": Option(
        Step.READ, "What features are: number, category, code, text, list or date.", "A=KIND,B=KIND"
    ),
    "actions": Option(Step.READ, "Every action, if some were never played.", "A,B"),
    "action_range": Option(
        Step.READ,
        "The action is a number in this range, such as a price, and the propensity is its density.",
        "LOW,HIGH",
        read=_bounds,
    ),
    "format": Option(_ANY_TABLE, "The file's format, if its name does not say.", "table|vw|dsjson"),
    "decimal": Option(_ANY_TABLE, "The decimal mark, where it is ambiguous.", ".|,"),
    "time_format": Option(_ANY_TABLE, "How times are written, such as %d/%m/%Y.", "PATTERN"),
    "encoding": Option(_ANY_TABLE, "The text encoding, if not UTF-8.", "NAME"),
    "hash_width": Option(Step.READ, "Columns to hash sparse features to.", kind=int),
    "skip_invalid": Option(
        Step.READ, "Skip and count bad rows instead of stopping.", default=False, kind=bool
    ),
}
_BY_KEYWORD = {option.keyword: name for name, option in OPTIONS.items() if option.keyword}


def options_of(steps: Step) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if option.steps & steps}


def option_named(key: str, steps: Step) -> str | None:
    """Which option of those steps a key such as "alpha", "costs" or "scores.clip" is about."""
    name, dot, setting = _BY_KEYWORD.get(key, key).partition(".")
    option = options_of(steps).get(name)
    return name if option and (not dot or (setting and option.settings)) else None


class Options(Mapping[str, Any]):
    """The options of some steps as they were written, and the defaults of the others.

    Settings have dotted keys, such as "agent.beta". A value of None stands for the default.
    """

    def __init__(self, steps: Step, config: Mapping[str, object]) -> None:
        known = options_of(steps)
        self._values: Document = {name: option.default for name, option in known.items()}
        for key, value in dotted(config, [name for name in known if known[name].settings]).items():
            if (name := option_named(key, steps)) is None:
                raise ValueError(
                    f"unknown key {key!r} in the config: use {', '.join(known)}, "
                    "or a setting such as 'agent.beta' or 'env.noise'"
                )
            if "." in key:
                self._values[key] = value
            elif value is not None:
                is_one = known[name].repeats and not isinstance(value, list | tuple)
                self._values[name] = [value] if is_one else value

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def settings(self, name: str) -> Document:
        dot = f"{name}."
        return {key.removeprefix(dot): value for key, value in self.items() if key.startswith(dot)}

    def read(self, name: str) -> Any:
        """The value as the library takes it: a learner for its name, a policy for its file."""
        reader = OPTIONS[name].read
        return self[name] if reader is None or self[name] is None else reader(self, name)

    def arguments(self, steps: Step) -> Document:
        """The keyword arguments of that step's call."""
        return {each.keyword or name: self.read(name) for name, each in options_of(steps).items()}

    def config(self, steps: Step) -> Document:
        """What was written for those steps, in a form that can be given again."""
        return {key: value for key, value in self.items() if option_named(key, steps)}

    def guarded_metrics(self) -> Sequence[str]:
        from reweigh.evaluation._judging import Guardrail

        return [Guardrail.parse(text).metric for text in self.get("guardrail", ())]


def dotted(config: Mapping[str, object], groups: Collection[str]) -> Document:
    """`{"agent": {"name": "linucb", "alpha": 2}}` as `{"agent": "linucb", "agent.alpha": 2}`."""
    pairs: list[tuple[str, object]] = []
    for key, value in config.items():
        if key in groups and isinstance(value, Mapping):
            pairs += [(key if k == "name" else f"{key}.{k}", x) for k, x in value.items()]
        else:
            pairs.append((str(key), value))
    refuse_repeats("setting", [key for key, _ in pairs])
    return dict(pairs)
