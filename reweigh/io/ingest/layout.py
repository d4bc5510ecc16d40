"""Which column of a log table is which, and what the actions are."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from reweigh._support.labels import (
    Label,
    as_labels,
    label_text,
    listed,
    matched,
    name_key,
    plain_number,
)
from reweigh.data.amounts import Grid
from reweigh.data.extras import CLUE, Roles
from reweigh.data.kinds import DATE, Kinds
from reweigh.io.duck import Workspace
from reweigh.io.ingest.assignment import EqualChance, assignment_of, own_shares
from reweigh.io.ingest.densities import GIVE_THE_RANGE
from reweigh.io.ingest.extra_columns import extra_fields
from reweigh.io.ingest.numbers import text_sql
from reweigh.io.ingest.typed_table import Field, feature_field, mask_field
from reweigh.io.readers.source_table import SourceTable, tidy_name
from reweigh.io.readers.sources import Source

_PER_ACTION = re.compile(r"(prob|allowed)[_\s]\s*(.+)", re.IGNORECASE | re.DOTALL)
_FIRST_ROWS, _MOST_ROWS = 1_000, 100_000
_PRESENT = "{0} IS NOT NULL AND coalesce(isfinite(try_cast({0} AS DOUBLE)), true)"
_PERCENT = "If these are percentages, divide them by 100", "{0} > 1 AND {0} <= 100"
_NO_DENSITY = (
    "A log of amounts needs the density at which each was drawn, and it is never guessed. Name its "
    "column with --propensity or, for a uniform draw, give 1 over the range's length, as in "
    "--propensity 1/45"
)
_NO_PROPENSITY = (
    "A log needs the propensity, the probability with which the logged action was chosen: without "
    "it the bandit's bias cannot be undone, and it is never guessed. Name its column with "
    "--propensity, or add a prob_<action> column for each action. For a randomised test, state the "
    'split, as in --propensity 1/3 or --propensity "new=0.7,old=0.3", or take it from the counts '
    "with --propensity shares, or shares:COLUMN if it differed by the levels of a column. If "
    "nobody randomised, --propensity estimate fits it from --features"
)


@dataclass(frozen=True)
class Request:
    """The user's options about the columns, and about how the files are written."""

    action: str | None = None
    reward: str | None = None
    cost: str | None = None
    propensity: str | None = None
    roles: Roles = field(default_factory=Roles)
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    kinds: Kinds = field(default_factory=dict)
    actions: Sequence[Label] | None = None
    missing_reward: float | None = None
    offered: str | None = None
    position: str | None = None
    format: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None
    time_format: str | None = None
    hash_width: int | None = None
    skip_invalid: bool = False
    join: Sequence[Source] = ()
    grid: Grid | None = None  # of any amounts, as far as it is known before they are read

    @property
    def header_names(self) -> list[str]:
        outcome = self.cost or self.reward or "reward"
        return [self.action or "action", outcome, self.propensity or "propensity"]

    @property
    def named(self) -> list[str]:
        """The columns that it names, of which none may be merged into a list."""
        single = filter(None, (self.offered, self.position))
        return [
            *self.header_names,
            *self.roles.names,
            *single,
            *(self.features or ()),
            *self.ignore,
        ]

    def may_use(self, column: str) -> bool:
        """Whether the column can come to be a feature, or have a role."""
        named = (*self.header_names, *self.roles.names, *(self.features or [column]))
        shares = own_shares(self.propensity)
        used = {*map(name_key, named)} - {*map(name_key, self.ignore)}
        return name_key(column) in {*used, *map(name_key, shares.strata if shares else ())}


@dataclass
class TableLayout:
    """Columns by their names in the first table."""

    action: str
    outcome: str
    is_cost: bool
    propensity: str | None = None
    roles: Roles = field(default_factory=Roles)
    batch: str | None = None
    regret: str | None = None
    probabilities: dict[str, str] = field(default_factory=dict)  # by the action's text
    masks: dict[str, str] = field(default_factory=dict)
    features: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    missing_reward: float | None = None  # what an empty cell of the outcome means
    offered: str | None = None
    position: str | None = None  # one of the features
    unvouched: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    unnamed: list[str] = field(default_factory=list)  # unused, and not ignored either
    crowded: dict[str, str] = field(default_factory=dict)  # what became of each such feature
    grid: Grid | None = None
    lists_actions: bool = False  # whether the user, the format or the columns say what they are

    def fields(self) -> list[Field]:
        what = "cost" if self.is_cost else "reward"
        fields = [
            self._action_field(),
            Field(
                self.outcome,
                True,
                "isfinite({})" if self.missing_reward is None else "NOT isinf({})",
                f"the {what} must be a finite number",
                advice="Give it a value with --missing-reward or, if it means 0, fill it in",
                advice_if="isnan({})",
                yes_no=True,
            ),
        ]
        if self.propensity and self.grid:
            demand = "the propensity of an amount is its density, and must be a number above 0"
            fields.append(Field(self.propensity, True, "{0} > 0 AND isfinite({0})", demand))
        elif self.propensity:
            demand = "the propensity must be a number above 0 and at most 1"
            advice = f"{GIVE_THE_RANGE}. {_PERCENT[0]}", "{0} > 1 AND isfinite({0})"
            fields.append(Field(self.propensity, True, "{0} > 0 AND {0} <= 1", demand, *advice))
        for name in self.probabilities.values():
            demand = "a probability must be a number from 0 to 1"
            fields.append(
                Field(name, True, "isnan({0}) OR {0} BETWEEN 0 AND 1.00001", demand, *_PERCENT)
            )
        fields += map(mask_field, self.masks.values())
        fields += extra_fields(self.roles, self.kinds)
        if self.batch:
            fields.append(
                Field(self.batch, None, _PRESENT, "every round needs its batch's number or name")
            )
        if self.regret:
            fields.append(Field(self.regret, True, "isfinite({})", "the regret must be a number"))
        if self.offered:
            fields.append(Field(self.offered, False))
        return fields + [
            Field(name, False, "{} IS NOT NULL", "every round needs its position")
            if name == self.position
            else feature_field(name, self.kinds.get(name))
            for name in self.features
        ]

    def _action_field(self) -> Field:
        if self.grid is None:
            demand = "every round needs an action"
            return Field(self.action, False, "{} IS NOT NULL", demand, coded=True)
        low, high = self.grid.reach
        demand = f"the action must be a number in the range {self.grid} (--action-range)"
        return Field(self.action, True, f"{{}} BETWEEN {low:.17e} AND {high:.17e}", demand)


def with_stated_propensity(table: SourceTable, request: Request) -> SourceTable:
    """Where the propensity is no column but an `Assignment`, the table gains a column for it.

    That holds 1 where the chances are worked out from the whole log, once it has been read.
    """
    name = request.propensity
    if name is None or table.find(name) is not None or not (assignment := assignment_of(name)):
        return table
    if request.grid and not isinstance(assignment, EqualChance):
        raise ValueError(
            f"the densities of amounts cannot be found by --propensity {name}. Name their column "
            f"or, for a uniform draw, give 1/{request.grid.length:g}"
        )
    most = math.inf if request.grid else 1
    if isinstance(assignment, EqualChance) and not 0 < assignment.chance <= most:
        limit = "" if request.grid else " and at most 1"
        raise ValueError(f"a fixed propensity must be above 0{limit}, not {name}")
    given_roles = (*request.ignore, *(request.features or ()), *request.roles.names)
    if table.find("propensity") is not None and "propensity" not in map(name_key, given_roles):
        raise ValueError(
            f"{table.origin} has a column 'propensity', so it cannot also be {name} throughout. "
            "Leave out --propensity or, if that column is something else, name it in --features or "
            "--ignore"
        )
    chance = assignment.chance if isinstance(assignment, EqualChance) else 1
    table = table.with_columns({name: f"{chance:.17e}"}, "number")
    return table if isinstance(assignment, EqualChance) else replace(table, assignment=name)


def layout_of(space: Workspace, tables: Sequence[SourceTable], request: Request) -> TableLayout:
    table = tables[0]
    action, outcome, _ = request.header_names
    asked = request.roles
    layout = TableLayout(
        table.spelled(action, "Name the column of actions with --action"),
        table.spelled(outcome, "Name the column of rewards with --reward, or of costs with --cost"),
        request.cost is not None,
        request.propensity and table.spelled(request.propensity, _NO_PROPENSITY),
        Roles(
            asked.id and table.spelled(asked.id),
            asked.time and table.spelled(asked.time),
            asked.unit and table.spelled(asked.unit),
            tuple(map(table.spelled, asked.metrics)),
            tuple(map(table.spelled, asked.keep)),
        ),
        kinds={table.spelled(name): kind for name, kind in request.kinds.items()},
        missing_reward=request.missing_reward,
        offered=request.offered and table.spelled(request.offered),
        position=request.position and table.spelled(request.position),
    )
    chosen = (
        None if request.features is None else [table.spelled(name) for name in request.features]
    )
    chosen = chosen and [name for name in chosen if name != layout.position]
    single = layout.action, layout.outcome, layout.propensity, layout.offered, layout.position
    roles = [*filter(None, single), *layout.roles.names]
    for name, uses in Counter([*roles, *(chosen or ())]).items():
        if uses > 1:
            raise ValueError(f"column {name!r} is named twice, but a column has one use")
    ignored = _ignored(tables, request.ignore)
    free = [name for name in table.names if name and name not in roles and name not in ignored]
    spare = [name for name in free if name not in (*(chosen or ()), *table.joined)]

    def by_default(role: str) -> str | None:
        name = None if table.find(role) is None else table.spelled(role)
        return name if name in spare else None

    layout.propensity = layout.propensity or by_default("propensity")
    layout.roles = replace(layout.roles, time=layout.roles.time or by_default("time"))
    layout.batch, layout.regret = by_default("batch"), by_default("regret")
    if request.grid:
        layout.grid, layout.probabilities = _columns_by_place(request.grid, spare)
    else:
        layout.probabilities, layout.masks = per_action_columns(
            space, table, layout.action, spare, layout.warnings
        )
    layout.lists_actions = bool(request.actions or table.actions or layout.probabilities)
    if table.assignment and layout.probabilities:
        raise ValueError(
            f"{table.origin} has the actions' chances in {listed([*layout.probabilities.values()])}"
            f", so they cannot also be {table.assignment}. Leave out --propensity"
        )
    if not layout.propensity and not layout.probabilities:
        hint = f"Its other columns are {listed(free, 20)}. " * bool(free)
        advice = _NO_DENSITY if request.grid else _NO_PROPENSITY
        raise ValueError(f"{table.origin} has no column 'propensity'. {hint}{advice}")
    kept = (name for name in spare if name in table.kept or name.startswith(CLUE))
    layout.roles = replace(layout.roles, keep=(*layout.roles.keep, *kept))
    taken = {field.name for field in layout.fields()}
    taken |= {*table.indexes} - {*(chosen or ()), *layout.kinds}
    layout.features = [
        n for n in (free if chosen is None else chosen) if n in free and n not in taken
    ]
    strata = _strata(table, layout)
    carried = [name for name in strata if name not in (*layout.roles.names, *layout.features)]
    layout.roles = replace(layout.roles, keep=(*layout.roles.keep, *carried))
    used = {*taken, *layout.features, *strata}
    layout.unused = [n for n in table.names if n and n not in used]
    layout.unnamed = [name for name in layout.unused if name not in ignored]
    if chosen is None:
        vouches = table.vouches or table.positional
        layout.unvouched = [name for name in layout.features if name in table.joined or not vouches]
    layout.features += filter(None, [layout.position])
    if request.time_format is not None:
        if not layout.roles.time:
            raise ValueError("a time format needs a column of times: name it with --time")
        layout.kinds[layout.roles.time] = DATE  # keeps 05012024 as text
    if chosen is None:
        layout.warnings += [
            f"Column {position + 1} has no name, as a row index (a row id) often has none, so it "
            "is not a feature."
            for position, name in enumerate(table.names)
            if not name
        ][:3]
    return layout


def _columns_by_place(grid: Grid, names: list[str]) -> tuple[Grid, dict[str, str]]:
    """A table that was made of a log of ours may have a prob_* column for each place of a grid."""
    columns = {suffix: name for name in names if (suffix := per_action_suffix(name, "prob"))}
    heaps = [bound for bound in grid.ends if f"{bound:.12g}" in columns]
    if cells := sum(" to " in suffix for suffix in columns):
        own = Grid.over(grid.ends, cells, heaps)
        if {*own.labels} <= {*columns}:
            return own, {label: columns[label] for label in own.labels}
        raise ValueError(
            f"the columns {listed([*columns.values()])} do not cut up the range {grid}"
        )
    return grid, {}


def _strata(table: SourceTable, layout: TableLayout) -> list[str]:
    """The columns within whose levels the actions' shares are counted, but for the position."""
    shares = own_shares(table.assignment)
    names = [*dict.fromkeys(map(table.spelled, shares.strata if shares else ()))]
    for name in {*names} & {layout.action, layout.outcome, *layout.roles.metrics}:
        raise ValueError(f"a stratum must be known before the action, and column {name!r} is not")
    return [name for name in names if name != layout.position]


def _ignored(tables: Sequence[SourceTable], names: Iterable[str]) -> set[str]:
    """A list's or an object's name stands for all the columns that it was spread over."""
    ignored, keys = set(), {own: name_key(own) for table in tables for own in table.names}
    for name in filter(None, map(tidy_name, names)):
        found = [own for own, key in keys.items() if key == name_key(name)]
        found = [name] if any({name} < {*found} & {*table.names} for table in tables) else found
        found = found or [own for own, key in keys.items() if key.startswith(f"{name_key(name)}.")]
        ignored.update(found or [tables[0].spelled(name)])
    return ignored


def per_action_columns(
    space: Workspace, table: SourceTable, action: str, names: list[str], warnings: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The prob_* columns and the allowed_* columns among `names`, each by its action's text.

    `prob_rain` is a feature, unless some such column is named after an action.
    """
    probabilities, masks = (
        {suffix: table.spelled(n) for n in names if (suffix := per_action_suffix(n, prefix))}
        for prefix in ("prob", "allowed")
    )
    for columns in (probabilities, masks):
        seen = played_texts(space, table, action, _FIRST_ROWS) if columns else []
        if seen and not matched(seen, [*columns]):
            seen = played_texts(space, table, action, _MOST_ROWS)
        if seen and not matched(seen, [*columns]):
            warnings.append(
                f"No action is named like the columns {listed([*columns.values()])}, so they are "
                "treated as ordinary columns."
            )
            columns.clear()
    return probabilities, masks


def played_texts(
    space: Workspace, table: SourceTable, action: str, rows: int | None = None
) -> list[str]:
    """The distinct cells of the column of actions, in so many rows or in all."""
    cell = text_sql(f"c{table.require(action)}::VARCHAR")
    first = replace(table, query=f"FROM ({table.query}) LIMIT {rows or 'ALL'}")
    return [text for (text,) in first.select(space, f"DISTINCT {cell}").fetchall() if text]


def per_action_suffix(name: str, prefix: str) -> str | None:
    match = _PER_ACTION.fullmatch(name)
    return match[2] if match and match[1].lower() == prefix else None


def action_labels(
    seen: Sequence[str],
    layout: TableLayout,
    given: Sequence[Label] | None,
    types: set[str],
    warnings: list[str],
) -> tuple[Label, ...]:
    """The actions that were listed, or else those of the prob_* columns, or else those seen."""
    if given is not None:
        if not all(isinstance(label, str) for label in given):
            return as_labels(given)
        return as_labels(typed_labels([tidy_name(label) for label in given], types))
    merged = list({plain_number(text): text for text in reversed(seen)}.values())
    columns = list(layout.probabilities or layout.masks)
    spelled = {columns[index]: text for text, index in matched(merged, columns).items()}
    spelled |= {text: text for text in set(merged).intersection(columns)}
    named = [spelled.get(column, column) for column in columns]
    if layout.probabilities:
        return as_labels(typed_labels(named, types))
    if unplayed := [layout.masks[column] for column in columns if column not in spelled]:
        warnings.append(
            f"No round plays the action of {listed(unplayed)}, but it counts as an action. If the "
            "column is something else, name it in --features or --ignore."
        )
    labels = typed_labels(list(dict.fromkeys([*merged, *named])), types)
    return as_labels(sorted(labels))


def typed_labels(texts: list[str], types: set[str]) -> list[Label]:
    """Numbers, if each is written just as Python prints it: "007" and "1.10" stay text."""
    if types == {"boolean"} and set(texts) <= {"true", "false"}:
        return [text == "true" for text in texts]
    if "string" not in types and all(re.fullmatch(r"-?\d{1,19}(\.\d+)?", text) for text in texts):
        numbers = [float(text) if "." in text else int(text) for text in texts]
        distinct = len({*map(label_text, numbers)}) == len(texts)
        if distinct and [*map(str, numbers)] == texts and all(abs(n) < 2**63 for n in numbers):
            return list(numbers)
    return list(texts)
