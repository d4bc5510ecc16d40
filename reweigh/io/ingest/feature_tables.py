"""Further tables of features, whose columns each round gets by its unit or its id."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap

from reweigh._support.labels import listed, name_key, shown
from reweigh.data.kinds import Kinds
from reweigh.io.duck import Workspace
from reweigh.io.ingest.extra_columns import key_sql
from reweigh.io.ingest.lists import with_lists_of_tags
from reweigh.io.ingest.typed_table import text_of
from reweigh.io.readers.source_table import SourceTable
from reweigh.io.readers.sources import Source, open_table


def with_features_joined(
    space: Workspace,
    tables: Sequence[SourceTable],
    sources: Sequence[Source],
    keys: Sequence[str | None],
    is_used: Callable[[str], bool],
    encoding: str,
    kinds: Kinds,
) -> list[SourceTable]:
    """The same rows in the same order, with more columns.

    Each source is matched on the first of the `keys` that it has. Its rows with one key must agree
    in every column that `is_used`.
    """
    names, tables = [*filter(None, keys)], [*tables]
    if sources and not names:
        raise ValueError("a table of features is joined on a column: name it in --unit or --id")
    for source in sources:
        table = open_table(space, source, encoding, names, origin="the table of features")
        (table,) = with_lists_of_tags(space, [table], kinds, names)
        shared = (n for n in names if all(each.find(n) is not None for each in (table, *tables)))
        key = next(shared, names[0])
        for each in (*tables, table):
            each.require(key, "Tables are joined on --unit or else --id, named alike in both")
        tables = _FeatureTable(space, table, key, tables, is_used).joined()
    return tables


class _FeatureTable:
    def __init__(
        self,
        space: Workspace,
        table: SourceTable,
        key: str,
        rounds: Sequence[SourceTable],
        is_used: Callable[[str], bool],
    ) -> None:
        self._space, self._table, self._key, self._rounds = space, table, key, rounds
        self._warnings = [*table.warnings]
        self._names = self._free_names()  # by the column's position
        self._compared = [at for at, name in self._names.items() if is_used(name)]
        self._own, *self._keyed = map(self._with_keys, (table, *rounds))
        self._wanted = " UNION ALL ".join(
            f"SELECT key FROM {name} WHERE flaw IS NULL" for name in self._keyed
        )

    def joined(self) -> list[SourceTable]:
        query = f"SELECT line, flaw FROM {self._own} WHERE flaw IS NOT NULL LIMIT 1"
        for line, flaw in self._fetch(query):
            raise ValueError(f"{self._table.place(line)}: {flaw}")
        self._count_matches()
        needed = f"FROM {self._own} SEMI JOIN ({self._wanted}) USING (key)"
        self._fetch(f"CREATE OR REPLACE TABLE {self._own} AS {needed}")
        self._drop_repeats()
        return [*starmap(self._widened, zip(self._rounds, self._keyed, strict=True))]

    def _free_names(self) -> dict[int, str]:
        table, names = self._table, {}
        taken = {name_key(name) for each in self._rounds for name in each.names}
        for at, name in enumerate(table.names):
            if name and name not in table.indexes and at != table.require(self._key):
                names[at] = name
                while name_key(names[at]) in taken:
                    names[at] += "_joined"
        if renamed := [name for at, name in names.items() if name != table.names[at]]:
            self._warnings.append(
                f"Some columns of {table.origin} have names that are taken, so they are called "
                f"{listed(renamed)}."
            )
        return names

    def _with_keys(self, table: SourceTable) -> str:
        """The name of a copy in the database, with the column `key`."""
        at, name = table.require(self._key), self._space.new_name()
        key = key_sql(text_of(f"c{at}", table.types[at]))
        query = f"CREATE TABLE {name} AS SELECT *, {key} AS key FROM ({table.query})"
        self._space.database.execute(query, table.parameters)
        return name

    def _count_matches(self) -> None:
        origin, wanted = self._table.origin, self._wanted
        [(rounds,)] = self._fetch(f"SELECT count(*) FROM ({wanted})")
        [(lacking, example)] = self._fetch(
            f"SELECT count(*), min(key) FROM ({wanted}) ANTI JOIN {self._own} USING (key)"
        )
        if lacking and lacking == rounds:
            theirs, ours = (
                listed([key for (key,) in self._fetch(f"SELECT key FROM {name} LIMIT 2")])
                for name in (self._own, self._keyed[0])
            )
            raise ValueError(
                f"no row of {origin} matches a round by {self._key!r}: its keys start with "
                f"{theirs}, and those of {self._rounds[0].origin} with {ours}"
            )
        if lacking:
            self._warnings.append(
                f"{lacking:,} of {rounds:,} rounds have no row in {origin}, such as those with the "
                f"{self._key} {shown(example)}. They are kept, and its columns are missing in them."
            )

    def _drop_repeats(self) -> None:
        table, own = self._table, self._own
        repeated = (
            f"(FROM {own} SEMI JOIN (SELECT key FROM {own} GROUP BY key HAVING count(*) > 1) "
        )
        repeated += "USING (key))"
        content = f"hash(key{''.join(f', c{at}' for at in self._compared)})"
        versions = f"SELECT key, min(line) AS line FROM {repeated} GROUP BY key, {content}"
        query = (
            f"SELECT key, min(line, 2) AS lines, count(*) OVER () FROM ({versions}) GROUP BY key"
        )
        for key, lines, count in self._fetch(f"{query} HAVING count(*) > 1 ORDER BY lines LIMIT 1"):
            cells = ", ".join(f"c{at}::VARCHAR" for at in self._compared)
            rows = self._fetch(f"SELECT {cells} FROM {own} WHERE line IN {tuple(lines)}")
            pairs = zip(self._compared, *rows, strict=True)
            differing = [self._names[at] for at, one, other in pairs if one != other]
            raise ValueError(
                f"{table.place(lines[1])}: the {self._key} {shown(key)} appears twice, first at "
                f"{table.place(lines[0])}, and the rows differ in {listed(differing)}"
                f"{f'. So do those of {count - 1:,} more' * (count > 1)}. Keep one row for each, "
                "as it stood before the action"
            )
        [(copies,)] = self._fetch(
            f"DELETE FROM {own} WHERE line NOT IN (SELECT min(line) FROM {own} GROUP BY key)"
        )
        if copies:
            self._warnings.append(
                f"{copies:,} row(s) of {table.origin} repeat another with the same {self._key}, "
                "and are used once."
            )

    def _widened(self, rounds: SourceTable, keyed: str) -> SourceTable:
        table, name = self._table, self._space.new_name()
        added = enumerate(self._names, len(rounds.names))
        self._fetch(
            f"CREATE TABLE {name} AS SELECT ours.* EXCLUDE (key)"
            f"{''.join(f', theirs.c{old} AS c{new}' for new, old in added)} FROM {keyed} AS ours "
            f"LEFT JOIN {self._own} AS theirs USING (key) ORDER BY ours.rowid"
        )
        self._fetch(f"DROP TABLE {keyed}")
        codes = {new: table.codes.get(table.names[at], {}) for at, new in self._names.items()}
        return replace(
            rounds,
            names=[*rounds.names, *self._names.values()],
            types=[*rounds.types, *(table.types[at] for at in self._names)],
            query=f"FROM {name}",
            parameters={},
            warnings=[*rounds.warnings, *self._warnings],
            false_numbers=rounds.false_numbers or table.false_numbers,
            positional=False,
            vouches=rounds.vouches or rounds.positional,
            joined={**rounds.joined, **dict.fromkeys(self._names.values(), table.origin)},
            codes={**rounds.codes, **codes},
        )

    def _fetch(self, query: str) -> list[tuple]:
        return self._space.database.execute(query).fetchall()
