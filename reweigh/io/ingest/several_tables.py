"""Giving the tables of one log the same columns, and saying what that took."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from reweigh._support.labels import listed, matched, name_key
from reweigh.data.extras import CLUE
from reweigh.data.log import BanditLog
from reweigh.data.views import ONLY_PROPENSITIES
from reweigh.io.duck import Workspace
from reweigh.io.ingest.layout import Request, per_action_columns, played_texts
from reweigh.io.ingest.numbers import text_sql
from reweigh.io.ingest.own_logs import role_columns, with_stored_roles
from reweigh.io.readers.source_table import SourceTable


def aligned_tables(
    space: Workspace,
    tables: Sequence[SourceTable],
    own: Mapping[int, BanditLog],
    request: Request,
    shared_with_rewards: Collection[str | None],
) -> tuple[list[SourceTable], Request, list[str]]:
    """The tables, the request that reads them, and notes. `own` has our logs, by their place."""
    alignment = _Alignment(space, tables, request)
    for place, log in own.items():
        alignment.adopt_names(place, log, shared_with_rewards)
    if len({frozenset(map(alignment.key, table.names)) - {""} for table in alignment.tables}) > 1:
        alignment.settle_per_action_columns()
        alignment.settle_roles(any(log.shared_draws for log in own.values()))
        alignment.settle_the_rest()
    return alignment.tables, alignment.request, alignment.notes


class _Alignment:
    def __init__(self, space: Workspace, tables: Sequence[SourceTable], request: Request) -> None:
        self._space, self._asked = space, request
        self.tables, self.request = list(tables), request
        self.notes: list[str] = []
        keys = (Counter(map(name_key, {*table.names})) for table in tables)
        self._twins = {key for counts in keys for key, count in counts.items() if count > 1}

    def key(self, name: str) -> str:
        """Case does not count, unless some table has both `age` and `Age`."""
        return name if name_key(name) in self._twins else name_key(name)

    def _lacks(self, table: SourceTable, name: str) -> bool:
        return (
            name not in table.names if name_key(name) in self._twins else table.find(name) is None
        )

    def adopt_names(self, place: int, log: BanditLog, shared: Collection[str | None]) -> None:
        """Our log's `reward` is the `revenue` of a table that has no `reward`, and so on."""
        request, renamed = self.request, []
        wanted = {"action": request.action, "reward": request.reward}
        wanted |= {"propensity": request.propensity}
        wanted |= {name: request.roles.single.get(role) for role, name in role_columns(log).items()}
        for old, new in wanted.items():
            table = self.tables[place]
            if new is None or table.find(new) is not None:
                continue
            holders = [other for other in self.tables if other.find(new) is not None]
            if new in shared or (holders and all(other.find(old) is None for other in holders)):
                names = [new if name == old else name for name in table.names]
                self.tables[place] = replace(table, names=names)
                renamed.append(old)
                self.notes.append(f"Column {old!r} of {table.origin} is read as {new!r}.")
        self.request = with_stored_roles(request, log, renamed)

    def settle_per_action_columns(self) -> None:
        action, _, propensity = self.request.header_names
        named = (*self.request.roles.names, *(self.request.features or ()), propensity)
        taken = set(map(name_key, (*named, *self.request.ignore)))
        probabilities, masks = [], list[str]()
        for table in self.tables:
            spare = [name for name in table.names if name_key(name) not in taken]
            logged, allowed = per_action_columns(self._space, table, action, spare, [])
            probabilities.append(logged)
            masks += allowed.values()
        self._fill(masks, "'1'", "all are allowed")
        columns = [name for logged in probabilities for name in logged.values()]
        if all(probabilities):
            self._fill(columns, "NULL", "the probability is 0")
        elif columns:
            self._leave_out(columns)
            self.notes.append(ONLY_PROPENSITIES)
        if not all(probabilities) or self._is_partial(propensity):
            for place, (table, logged) in enumerate(zip(self.tables, probabilities, strict=True)):
                if logged and table.find(propensity) is None:
                    self.tables[place] = self._with_propensity(table, logged)

    def settle_roles(self, shared_draws: bool) -> None:
        """A role that the user named must be in every table. One that was implied gives way."""
        roles, request = self.request.roles, self.request
        used = {*map(name_key, (*roles.names, *request.header_names, *(request.features or ())))}

        def by_default(name: str) -> str | None:
            return name if name not in used and self._is_partial(name) else None

        if self._asked.roles.unit is None and roles.unit is not None:
            for place, table in enumerate(self.tables):
                own_unit = f"'file {place + 1}, row ' || line"
                self._fill([roles.unit], own_unit, "each round counts as a unit of its own", table)
        if self._asked.roles.id is None and roles.id and self._is_partial(roles.id):
            self._say_partial(roles.id, "a round that is in two of them would go unnoticed")
            roles = replace(roles, id=None, keep=(*roles.keep, roles.id))
        time = roles.time or by_default("time")
        if self._asked.roles.time is None and time and self._is_partial(time):
            self._say_partial(
                time, "the rounds stay in the order given, which must be that of time"
            )
            roles = replace(roles, time=None, keep=(*roles.keep, time))
        self.request = replace(request, roles=roles)
        if by_default("batch") and shared_draws:  # rounds that shared a coin must stay together
            self._fill(["batch"], "line", "each round is a batch")
        for name in filter(None, map(by_default, ("batch", "regret"))):
            self._leave_out([name])
            self._say_partial(name, "it is not used")

    def settle_the_rest(self) -> None:
        request, roles = self.request, self.request.roles
        self._fill([*roles.metrics, *roles.keep], "NULL", "the values are missing")
        needed = {*map(name_key, (*request.header_names, *roles.names, request.offered or ""))}
        names = request.features
        if names is None:
            names = [name for table in self.tables for name in table.names]
        features = [name for name in names if name and name_key(name) not in needed]
        self._fill(features, "NULL", "these features are missing. --ignore leaves them out")

    def _is_partial(self, name: str) -> bool:
        if self.key(name) in map(self.key, self.request.ignore):
            return False
        return len({self._lacks(table, name) for table in self.tables}) > 1

    def _say_partial(self, name: str, consequence: str) -> None:
        self.notes.append(f"Only some files have the column {name!r}, so {consequence}.")

    def _leave_out(self, names: Sequence[str]) -> None:
        self.request = replace(self.request, ignore=[*self.request.ignore, *names])

    def _fill(
        self, names: Sequence[str], value: str, meaning: str, only: SourceTable | None = None
    ) -> None:
        """Give the tables that lack these columns the SQL `value` for them."""
        partial = [*{self.key(n): n for n in names if self._is_partial(n)}.values()]
        lacking: dict[tuple[str, ...], list[str]] = {}
        for place, table in enumerate(self.tables):
            absent = tuple(name for name in partial if self._lacks(table, name))
            if absent and (only is None or only is table):
                if theirs := tuple(name for name in absent if not name.startswith(CLUE)):
                    lacking.setdefault(theirs, []).append(table.origin)
                added = dict.fromkeys(absent, f"({value})::VARCHAR")
                self.tables[place] = table.with_columns(added, "value")
        self.notes += [
            f"There is no column {listed(absent)} in {listed(origins, 3, quote=False)}, so there "
            f"{meaning}."
            for absent, origins in lacking.items()
        ]

    def _with_propensity(self, table: SourceTable, probabilities: dict[str, str]) -> SourceTable:
        """With a column that repeats the played action's prob_* cell, as it is written."""
        played, _, name = self.request.header_names
        action = text_sql(f"c{table.require(played)}::VARCHAR")
        places = matched(played_texts(self._space, table, played), [*probabilities])
        positions = [table.require(column) for column in probabilities.values()]
        cells = ", ".join(f"c{positions[place]}::VARCHAR" for place in places.values())
        value = f"[{cells}][list_position($played::VARCHAR[], {action})]"
        table = replace(table, parameters={**table.parameters, "played": [*places]})
        is_written = any(table.types[position] in ("cell", "string") for position in positions)
        return table.with_columns({name: value}, "cell" if is_written else "value")
