"""From typed cells to a log: the checks that span a row's columns, and the log's header."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, xlogy

from reweigh._support.labels import Label, label_text, listed, matched, shown, spelling_key
from reweigh._support.validation import SUM_TOLERANCE
from reweigh.data.amounts import BINS
from reweigh.data.arrays import MAX_ACTIONS
from reweigh.data.log import BanditLog, Reader
from reweigh.data.places import with_candidates
from reweigh.data.rounds import Header, Numbering, Rounds, content_id
from reweigh.io.ingest.candidate_table import CandidateTable
from reweigh.io.ingest.densities import GIVE_THE_RANGE, require_densities, unranged_warnings
from reweigh.io.ingest.extra_columns import ExtraColumns
from reweigh.io.ingest.layout import Request, TableLayout, action_labels
from reweigh.io.ingest.round_offers import Chunk, OfferBuilder, Problem, unnamed_list_warnings
from reweigh.io.ingest.spool import Spool
from reweigh.io.ingest.times import TimeOrder, order_by_time
from reweigh.io.ingest.typed_table import TypedTable, skip_warnings
from reweigh.io.readers.parquet_parts import file_rows
from reweigh.io.readers.source_table import SourceTable

_SAMPLE_ROWS, _CELLS_AT_ONCE = 4096, 500_000
_GRID_ROWS = 200_000
_MOST_ROUNDING = 0.05
_DIGITS = range(2, 10)  # 0.5 counts as 0.50: one decimal would excuse nearly anything
_FILL = "Fill them in or, if no reward means 0, say so with --missing-reward 0."
_ALPHA = 0.01
_HARMLESS = 0.25  # a gap in the shares, times the root of the rounds


class _Reconciled(NamedTuple):
    probabilities: np.ndarray  # rows that are not flagged sum to 1
    bad_sum: np.ndarray
    disagrees: np.ndarray  # with the propensity
    renormalised: np.ndarray


Keeper = Callable[[Iterable[Rounds]], None]


@dataclass
class Built:
    """What building some rows into rounds came to. Those of a table's parts add up."""

    header: Header | None  # as far as it is known before the rows are counted
    plays: np.ndarray  # by action
    skipped: np.ndarray
    skips: int = 0
    first_skip: str = ""
    filled: int = 0
    renormalised: int = 0
    is_sorted: bool = False
    moment: str | None = None  # how its times were read
    ends: list[Rounds] = field(default_factory=list)  # the first round and the last
    batch_cells: list[float | str] = field(default_factory=list)  # and their cells

    @property
    def size(self) -> int:
        return int(self.plays.sum())

    def followed_by(self, later: "Built") -> "Built":
        return Built(
            self.header,
            self.plays + later.plays,
            self.skipped + later.skipped,
            self.skips + later.skips,
            self.first_skip or later.first_skip,
            self.filled + later.filled,
            self.renormalised + later.renormalised,
            self.is_sorted or later.is_sorted,
        )


def table_log(
    cells: TypedTable,
    layout: TableLayout,
    request: Request,
    candidates: CandidateTable | None,
    warnings: list[str],
) -> BanditLog:
    keep = partial((spool := Spool()).extend, most=cells.count())
    built = build(cells, layout, request, candidates, keep)
    return spool.log(header_from(built, spool.read, cells.tables, layout, warnings))


def build(
    cells: TypedTable,
    layout: TableLayout,
    request: Request,
    candidates: CandidateTable | None,
    keep: Keeper,
    *,
    is_part: bool = False,
    may_be_empty: bool = False,
) -> Built:
    """`keep` is given the rounds. Those of a part always say which row each is from."""
    first, order = cells.tables[0], TimeOrder()
    if time := layout.roles.time:
        order = order_by_time(cells, time, request.time_format, layout.batch)
    actions = first.actions if request.actions is None else request.actions
    if not may_be_empty:
        cells.require_rows(cells.count())
    extras = ExtraColumns(cells, layout.roles, order.moment)
    builder = _Builder(cells, layout, extras, actions, candidates)
    offers, built = builder.offers, builder.built
    selected = {"place": "rowid"} | extras.selected | (offers.selected if offers else {})
    if order.sorted or is_part:
        selected["source_row"] = "source_row" if order.sorted else "rowid"
    if layout.batch:
        selected[cells.slot(layout.batch)] = cells.slot(layout.batch)
    most = _CELLS_AT_ONCE // (offers.width if offers else 1) + 1
    keep(builder.blocks(cells.chunks(selected, most)))
    if not may_be_empty:
        cells.require_rows(built.size)
    header = Header(
        builder.labels,
        tuple(layout.features),
        "",
        builder.categories,
        not first.positional,
        roles=layout.roles,
        reward_name=f"minus {layout.outcome}" if layout.is_cost else layout.outcome,
        position=layout.position,
        unvouched=tuple(layout.unvouched),
        notes=tuple(cells.notes),
        warnings=tuple(builder.warnings()),
        assignment=first.assignment,
        grid=builder.grid,
    )
    if builder.places:
        places = np.concatenate(builder.places)
        rows = np.append(np.arange(built.size - len(places)), places)
        header = replace(header, numbering=Numbering("", 0, rows))
    if offers:
        header = replace(
            header,
            offered=layout.offered,
            action_name=layout.action,
            catalogue=offers.catalogue,
            offer_size=offers.size,
        )
    built.header, built.is_sorted, built.moment = header, order.sorted, order.moment
    built.skipped, built.skips, built.first_skip = builder.skipped(), cells.skips, cells.first_skip
    return built


def header_from(
    built: Built, read: Reader, tables: Sequence[SourceTable], layout: TableLayout, said: list[str]
) -> Header:
    """Of the log whose rounds `read` gives. `said` are the warnings about its tables."""
    assert built.header is not None
    header, size, time = built.header, built.size, layout.roles.time
    sample = read(0, min(size, _SAMPLE_ROWS))
    warnings = [*skip_warnings(built.skips, built.first_skip, size), *said]
    if not time and (grouped := [name for table in tables for name in table.grouped_by]):
        warnings.append(
            f"The rounds are in the order of their folders, by {grouped[0]!r}, and are taken "
            "to be in time order. If the logger was learning, name a column of times in --time."
        )
    if built.is_sorted:
        warnings.append(f"The rows were not in time order, so they were sorted by column {time!r}.")
    warnings += header.warnings
    if built.filled:
        warnings.append(
            f"In {built.filled:,} rows column {layout.outcome!r} is empty, and is read as "
            f"{layout.missing_reward:g}."
        )
    if built.renormalised:
        warnings.append(
            f"In {built.renormalised:,} rows the prob_* columns were rounded, so they were "
            "renormalised to sum to 1. A small probability that was rounded gives an inexact "
            "weight: export more digits if you can."
        )
    warnings += unnamed_list_warnings(header, sample)
    counts, labels = np.array([built.skipped, built.plays + built.skipped]), header.action_labels
    if grid := header.grid:
        require_densities(grid, header, sample)
        counts, labels = counts @ grid.onto(wide := grid.coarser(BINS)), wide.labels
    elif not (header.catalogue or layout.lists_actions):
        warnings += unranged_warnings(header, sample, built.plays)
    run_id = content_id(sample, size)
    files = file_rows(tables) if all(table.files for table in tables) else None
    return replace(
        header,
        run_id=run_id,
        numbering=Numbering(run_id, 0, header.numbering and header.numbering.rows, files),
        faults=uneven_skips(counts[0], counts[1], labels, "rows that are left out"),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def batch_steps(before: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """How far the batch's number moves on, from each cell before to the next."""
    steps = (cells != before).astype(np.int64)
    if cells.dtype.kind != "f":
        return steps
    return np.maximum(steps, (cells - before).clip(0, 2**32).astype(np.int64))


class _Builder:
    """Turns each chunk of typed cells into valid rounds."""

    def __init__(
        self,
        cells: TypedTable,
        layout: TableLayout,
        extras: ExtraColumns,
        given: Sequence[Label] | None,
        candidates: CandidateTable | None,
    ) -> None:
        self._extras = extras
        self.places: list[np.ndarray] = []  # of the rounds in the table, from the first skip on
        self._cells, self._layout = cells, layout
        stated = candidates.catalogue.texts if candidates else map(label_text, given or ())
        apart = _alike([*stated] or [*(layout.probabilities or layout.masks)])
        advice = f"The limit is {MAX_ACTIONS:,}. {GIVE_THE_RANGE}"
        self.grid = grid = layout.grid
        if grid and not layout.probabilities:
            self.grid = grid = grid.fitted_to(_some_amounts(cells, layout.action))
        seen = [] if grid else cells.merged(layout.action, MAX_ACTIONS, "actions", advice, apart)
        types = cells.types(layout.action)
        self._warnings: list[str] = []
        described = candidates or layout.offered or cells.tables[0].catalogue
        self.offers = offers = OfferBuilder(cells, layout, candidates, seen) if described else None
        self.labels = (
            (grid and grid.labels)
            or (offers and offers.labels)
            or action_labels(
                [*dict.fromkeys([*seen, *(offers.texts if offers else ())])],
                layout,
                given,
                set(types),
                self._warnings,
            )
        )
        self._texts = [label_text(label) for label in self.labels]
        if types == {"boolean"}:
            self._texts = [text.lower() for text in self._texts]
        self.categories = cells.categories(layout.features, merge=True)
        places = matched(seen, self._texts)
        self.built = Built(None, *np.zeros((2, len(self.labels))))
        if offers:
            offers.settle(self.labels, self._texts)
        self._seen, self._places = seen, np.array([places.get(text, -1) for text in seen])
        self._probabilities = self._columns_by_action(layout.probabilities)
        self._masks = self._columns_by_action(layout.masks)
        # The last row's part, cell and number.
        self._batch: tuple[int, float | str, int] | None = None

    def _columns_by_action(self, columns: dict[str, str]) -> dict[int, str]:
        places = matched(columns, self._texts)
        by_action: dict[int, str] = {}
        for suffix, name in columns.items():
            if suffix not in places or places[suffix] in by_action:
                raise ValueError(
                    f"{self._cells.tables[0].origin}: column {name!r} is not the one column for "
                    f"one of the actions {listed(self.labels, 10)}. If it is something else, name "
                    "it in --features or --ignore"
                )
            by_action[places[suffix]] = name
        return by_action

    def blocks(self, chunks: Iterable[Chunk]) -> Iterator[Rounds]:
        built = self.built
        for chunk in chunks:
            if size := (rounds := self.rounds(chunk, built.size)).size:
                first, last = (rounds.cut(row, row + 1).map(np.copy) for row in (0, size - 1))
                built.ends = [(built.ends or [first])[0], last]
                yield rounds

    def rounds(self, chunk: Chunk, first_round: int) -> Rounds:
        cells, layout = self._cells, self._layout
        size = len(chunk["line"])
        problems: list[Problem] = []
        played, grid = chunk[cells.slot(layout.action)], self.grid
        places = grid.places(played) if grid else self._places[played.astype(np.int64)]
        actions, rows = np.maximum(places, 0), np.arange(size)
        problems.append((places < 0, lambda row: self._unknown_action(chunk, row)))
        masks = probabilities = None
        propensities = chunk[cells.slot(layout.propensity)] if layout.propensity else None
        densities = propensities if grid else None
        if grid and densities is not None:
            overfills = grid.overfills(played, densities)
            problems.append(
                (overfills, lambda row: (layout.propensity, grid.on_overfill(densities[row])))
            )
            propensities = densities * grid.widths[places]
        if self._masks:
            masks = self._per_action(chunk, self._masks, 1) > 0
            forbidden = "this action was played, but the mask does not allow it"
            problems.append(
                (~masks[rows, actions], lambda row: (self._masks[actions[row]], forbidden))
            )
        offered, faults = self.offers.of(chunk, actions) if self.offers else (None, [])
        problems += faults
        if offered and self.offers:
            # In the order of the labels, lest the order of an offer say what was played.
            offered = offered.in_order(self.offers.size)
            if self.offers.has_masks:
                masks = offered.mask if masks is None else masks & offered.mask
        if self._probabilities:
            logged = self._per_action(chunk, self._probabilities, 0)
            fixed = _reconcile(logged, actions, propensities)
            problems += self._probability_problems(logged, fixed, actions, propensities, masks)
            probabilities, propensities = fixed.probabilities, fixed.probabilities[rows, actions]
        keep = ~np.logical_or.reduce([bad for bad, _ in problems])
        if not keep.all():
            row = int(keep.argmin())
            name, problem = next(describe(row) for bad, describe in problems if bad[row])
            part, line = chunk["part"][row], chunk["line"][row]
            cells.reject(part, line, name, problem, int((~keep).sum()), size)
            texts = (self._texts[place] for place in places[~keep] if place >= 0)
            cells.skipped.update(map(str, played[~keep]) if grid else texts)
            return self.rounds({key: values[keep] for key, values in chunk.items()}, first_round)
        if self._probabilities:
            self.built.renormalised += int(fixed.renormalised.sum())
        assert propensities is not None
        if cells.skipped and "source_row" not in chunk:
            self.places.append(chunk["place"])
        self.built.plays += np.bincount(actions, minlength=len(self.labels))
        outcomes = chunk[cells.slot(layout.outcome)]
        if layout.missing_reward is not None:
            self.built.filled += int(np.isnan(outcomes).sum())
            outcomes = np.nan_to_num(outcomes, nan=layout.missing_reward)
        rounds = Rounds(
            cells.matrix(chunk, layout.features),
            actions,
            0.0 - outcomes if layout.is_cost else outcomes,
            propensities,
            self._batches(chunk, layout.batch) if layout.batch else first_round + rows,
            probabilities,
            masks,
            chunk[cells.slot(layout.regret)] if layout.regret else None,
            chunk.get("source_row"),
            extras=self._extras.of(chunk),
        )
        if grid:
            own = propensities / grid.widths[places] if densities is None else densities
            rounds = rounds._replace(amounts=played, densities=own)
        return rounds if offered is None else with_candidates(rounds, offered.within(masks))

    def _per_action(self, chunk: Chunk, columns: dict[int, str], default: float) -> np.ndarray:
        matrix = np.full((len(chunk["line"]), len(self.labels)), float(default))
        matrix[:, list(columns)] = np.nan_to_num(self._cells.matrix(chunk, [*columns.values()]))
        return matrix

    def _unknown_action(self, chunk: Chunk, row: int) -> tuple[str, str]:
        text = self._seen[int(chunk[self._cells.slot(self._layout.action)][row])]
        if self.offers and self.offers.labels:
            problem = "was played, but has no row in the candidates"
        else:
            why = ", which have a prob_* column each" if self._probabilities else ""
            problem = f"is not one of the actions {listed(self.labels, 10)}{why}"
        return self._layout.action, f"{shown(text)} {problem}"

    def _probability_problems(
        self,
        logged: np.ndarray,
        fixed: _Reconciled,
        actions: np.ndarray,
        stated: np.ndarray | None,
        masks: np.ndarray | None,
    ) -> list[Problem]:
        names, rows = self._probabilities, np.arange(len(logged))
        masked = np.zeros(logged.shape, dtype=bool) if masks is None else (logged > 0) & ~masks

        def column(row: int) -> str:
            return names.get(actions[row], self._layout.action)

        def bad_sum(row: int) -> tuple[None, str]:
            total = logged[row].sum()
            return None, f"the columns {listed([*names.values()])} sum to {total:.6g}, not to 1"

        def disagreement(row: int) -> tuple[str | None, str]:
            assert stated is not None
            return self._layout.propensity, (
                f"the propensity is {stated[row]:.9g}, but column {column(row)!r} gives the played "
                f"action {logged[row, actions[row]]:.9g}"
            )

        return [
            (fixed.bad_sum, bad_sum),
            (fixed.disagrees, disagreement),
            (
                fixed.probabilities[rows, actions] <= 0,
                lambda row: (column(row), "the played action's probability must be above 0"),
            ),
            (
                masked.sum(axis=1) > 0,
                lambda row: (
                    names[int(masked[row].argmax())],
                    "the mask forbids this action, so its probability must be 0",
                ),
            ),
        ]

    def _batches(self, chunk: Chunk, name: str) -> np.ndarray:
        """Batch numbers as written. Named batches, and a later file's, count on from the last."""
        values, parts = np.ma.getdata(chunk[self._cells.slot(name)]), chunk["part"]
        if not len(values):
            return np.empty(0, dtype=np.int64)
        numeric = self._cells.is_numeric(name)
        first = int(values[0]) if numeric and abs(values[0]) < 2**53 else 0
        last_part, last_value, last_number = self._batch or (parts[0], values[0], first)
        before = np.append(last_value, values[:-1])
        if numeric:
            backwards = (values < before) & (parts == np.append(last_part, parts[:-1]))
            for row in np.flatnonzero(backwards)[:1]:
                raise ValueError(
                    f"{self._cells.tables[parts[row]].place(chunk['line'][row], name)}: batch "
                    f"{values[row]:.15g} follows batch {before[row]:.15g}, but a log is in time "
                    "order. Order the rows with --time, or name it in --features or --ignore"
                )
        numbers = last_number + batch_steps(before, values).cumsum()
        self.built.batch_cells = [(self.built.batch_cells or values)[0], values[-1]]
        self._batch = parts[-1], values[-1], int(numbers[-1])
        return numbers

    def warnings(self) -> list[str]:
        return [*self._warnings, *(self.offers.warnings() if self.offers else ())]

    def skipped(self) -> np.ndarray:
        """The rows that were left out, by action."""
        skipped = np.zeros(len(self.labels))
        if self.grid:
            counts = {text: count for text, count in self._cells.skipped.items() if text}
            amounts = np.array([*counts], dtype=float)
            known = np.array([*counts.values()]) * self.grid.holds(amounts)
            return np.bincount(self.grid.places(amounts), known, len(skipped))
        for text, place in matched(filter(None, self._cells.skipped), self._texts).items():
            skipped[place] += self._cells.skipped[text]
        return skipped


def _some_amounts(cells: TypedTable, name: str) -> np.ndarray:
    query = f"SELECT {cells.slot(name)} AS amount FROM cells WHERE rowid % ? = 0"
    return cells.database.execute(query, [cells.count() // _GRID_ROWS + 1]).fetchnumpy()["amount"]


def _alike(texts: Sequence[str]) -> set[str]:
    """Those of the listed actions that differ from another only in case or spacing."""
    counts = Counter(map(spelling_key, texts))
    return {text for text in texts if counts[spelling_key(text)] > 1}


def _reconcile(logged: np.ndarray, actions: np.ndarray, stated: np.ndarray | None) -> _Reconciled:
    """Make rows sum to 1 and agree with the `stated` propensities, where rounding explains the gap.

    Where a propensity has more digits than its row, it is kept, and the other actions give way.
    """
    rows = np.arange(len(logged))
    totals, chosen = logged.sum(axis=1), logged[rows, actions]
    propensities = chosen if stated is None else stated
    off_sum = np.abs(totals - 1) > SUM_TOLERANCE
    gaps = np.abs(propensities - chosen)
    off_chosen = gaps > SUM_TOLERANCE * propensities
    suspect = np.flatnonzero(off_sum | off_chosen)
    errors, own_errors = np.zeros(logged.shape), np.zeros(len(logged))
    errors[suspect] = _rounding_errors(logged[suspect])
    own_errors[suspect] = _rounding_errors(propensities[suspect, None])[:, 0]
    chosen_errors = errors[rows, actions]
    slack = np.minimum(errors.sum(axis=1), _MOST_ROUNDING) + SUM_TOLERANCE
    bad_sum = np.abs(totals - 1) > slack
    disagrees = off_chosen & (gaps > np.maximum(chosen_errors, own_errors) * (1 + 1e-6))

    fixed = logged.copy()
    scaled = off_sum & ~bad_sum
    fixed[scaled] /= totals[scaled, None]
    finer = np.flatnonzero(off_chosen & (own_errors < chosen_errors) & (totals > chosen))
    fixed[finer] = logged[finer] * ((1 - propensities[finer]) / (totals - chosen)[finer])[:, None]
    fixed[finer, actions[finer]] = propensities[finer]
    scaled[finer] = True
    return _Reconciled(np.minimum(fixed, 1), bad_sum, disagrees, scaled)


def _rounding_errors(values: np.ndarray) -> np.ndarray:
    """How far off each value may be, if its row was rounded by decimals or significant digits."""
    magnitudes = 10 ** np.ceil(np.log10(np.where(values > 1e-30, values, 1e-30)) + 1e-12)
    errors = np.zeros(values.shape)
    for digits in reversed(_DIGITS):
        for units in (np.full(values.shape, 10.0**-digits), np.minimum(magnitudes, 1) / 10**digits):
            steps = values / units
            # The margin lets through rounded values that were then stored as float32.
            cut = np.abs(steps - steps.round()) <= np.minimum(2e-7 * steps, 1e-3)
            errors = np.where(cut.all(axis=1, keepdims=True), np.maximum(errors, units / 2), errors)
    return errors


def uneven_skips(
    skipped: np.ndarray, rounds: np.ndarray, labels: Sequence[Label], what: str, advice: str = _FILL
) -> dict[str, str]:
    """A fault, if the share of each action's rounds that was skipped differs beyond chance."""
    played = np.flatnonzero(rounds)
    if not skipped.any() or len(played) < 2:
        return {}
    cells = np.stack([np.minimum(skipped, rounds), np.maximum(rounds - skipped, 0)])[:, played]
    expected = np.outer(cells.sum(axis=1), cells.sum(axis=0)) / cells.sum()
    deviance = 2 * xlogy(cells, cells / np.maximum(expected, 1e-300)).sum()
    shares = cells[0] / rounds[played]
    gap = np.ptp(shares) * math.sqrt(rounds.sum())
    if chdtrc(len(played) - 1, deviance) > _ALPHA or gap < _HARMLESS:
        return {}
    most, least = (
        f"{shares[place]:.1%} for {labels[played[place]]!r}"
        for place in (shares.argmax(), shares.argmin())
    )
    return {
        what: f"The share of {what} differs by action: {most}, and {least}. So the actions cannot "
        f"be compared. {advice}"
    }
