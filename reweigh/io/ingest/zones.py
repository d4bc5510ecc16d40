"""Times whose zone is given by name, as in `2024-07-01 10:00:00 Europe/Paris`."""

from typing import NamedTuple

import duckdb

# The groups are the clock, any offset, the name, and the year that `date` prints last.
_ZONED = (
    r"(?i)((?:^|[T\s,])\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:[\s\x{202f}\x{a0}]?[AP]M)?)"
    r"(Z|\s*(?:GMT|UTC)?[-+]\d\d:?\d\d)??"
    r"(?:\s*[\[(]|\s+)([a-z]{3}[\w/+ -]*?)[\])]?( \d{4})?$"
)
# Hours east of UTC. DuckDB takes BST for Bangladesh, and moves PST with the seasons. CST and IST
# are left out, since each stands for several zones that are widely used.
_ABBREVIATIONS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"MSK": 3, "SAST": 2, "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6},
    **{"PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
}


class Zones(NamedTuple):
    """SQL about a column of times."""

    local: str  # its text without the zone's name
    zone: str | None = None  # NULL for a name that is not known. None if no cell has a name
    unknown: tuple[str, ...] = ()

    @classmethod
    def of(cls, database: duckdb.DuckDBPyConnection, slot: str) -> "Zones":
        parts = f"regexp_extract({slot}, '{_ZONED}', ['clock', 'shift', 'name'])"
        name = f"CASE WHEN {parts}.shift = '' THEN upper({parts}.name) ELSE 'UTC' END"
        named = rf"regexp_matches({slot}, ':\d\d.*[A-Za-z]{{3}}')"
        query = f"SELECT DISTINCT {name} FROM cells WHERE {named} ORDER BY 1"
        if not (names := [each for (each,) in database.execute(query).fetchall() if each]):
            return cls(slot)
        query = "SELECT upper(name), name FROM pg_timezone_names() WHERE length(name) > 3"
        known = dict(database.execute(query).fetchall())
        known |= {short: f"Etc/GMT{-hours:+d}" for short, hours in _ABBREVIATIONS.items()}
        cases = "".join(f" WHEN '{each}' THEN '{known[each]}'" for each in names if each in known)
        return cls(
            rf"regexp_replace({slot}, '{_ZONED}', '\1\2\4')",
            f"CASE {name} WHEN '' THEN 'UTC'{cases} END",
            tuple(each for each in names if each not in known),
        )

    def in_utc(self, seconds: str) -> str:
        """From the seconds since 1970 that `local` spells, by the zone's offset on that date."""
        if self.zone is None:
            return seconds
        local = f"make_timestamp(try_cast(1e6 * ({seconds}) AS BIGINT))"
        return f"epoch(timezone({self.zone}, {local}))"
