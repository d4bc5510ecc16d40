"""Tables that are already in memory: data frames, dicts of columns, Open Bandit Pipeline's dict."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from reweigh._support.labels import label_text, listed
from reweigh._support.strict_json import Document
from reweigh._support.validation import as_floats, require_cells, whole_number
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns, default_names
from reweigh.data.extras import EXACT_BELOW
from reweigh.data.log import MAX_ACTIONS
from reweigh.io.readers.json_lines import flattened
from reweigh.io.readers.source_table import (
    ColumnType,
    SourceTable,
    Workspace,
    require_width,
    tidy_name,
)

_Column = tuple[str, np.ndarray, ColumnType]
_PANDAS_MISSING = ("NAType", "NaTType")
_OBP_KEYS = {
    *("n_rounds", "n_actions", "context", "action_context", "action", "position", "reward"),
    *("pscore", "pi_b", "expected_reward", "action_embed", "q_x_e", "p_e_a"),
    *("n_strata", "pi_b_avg", "pi_b_star"),
}
# With several loggers: which one chose, and the played action's chance under their mixture.
_OBP_LOGGERS = ("stratum_idx", "strata", "pscore_avg", "pscore_star")


def memory_table(space: Workspace, source: object, origin: str) -> SourceTable:
    if isinstance(source, Columns):
        columns: list[_Column] = [
            (name, cells, "category" if name in source.categories else "number")
            for name, cells in source.to_dict().items()
        ]
    elif isinstance(source, Mapping):
        columns = [leaf for name, cells in source.items() for leaf in _columns(str(name), cells)]
    elif isinstance(source, list):
        columns = list(_record_columns(source))
    else:
        columns = list(_frame_columns(source))
    if not columns:
        raise ValueError(f"{origin} has no columns")
    require_width(origin, len(columns))
    rows = len(columns[0][1])
    for name, cells, _ in columns:
        if len(cells) != rows:
            raise ValueError(
                f"{origin}: column {name!r} has {len(cells):,} rows, "
                f"but {columns[0][0]!r} has {rows:,}"
            )
    arrays = {f"c{index}": np.ascontiguousarray(column[1]) for index, column in enumerate(columns)}
    view = space.new_name()
    space.database.register(view, {"line": np.arange(rows), **arrays})
    selected = ", ".join(
        f"{key}::VARCHAR AS {key}" if cells.dtype == object else key
        for key, cells in arrays.items()
    )
    return SourceTable(
        origin,
        [tidy_name(name) for name, _, _ in columns],
        [kind for _, _, kind in columns],
        f"SELECT line, NULL::VARCHAR AS flaw, {selected} FROM {view}",
        unit="row",
    )


def is_obp(source: object) -> bool:
    """Whether it is Open Bandit Pipeline's dict, and not just a table with a column `pscore`."""
    if not isinstance(source, Mapping) or not ("pscore" in source or "n_rounds" in source):
        return False
    return (
        source.keys() <= _OBP_KEYS
        or any(isinstance(source.get(key), Integral) for key in ("n_rounds", "n_actions"))
        or any(np.asarray(source.get(key), object).ndim > 1 for key in ("context", "pi_b"))
    )


def dict_table(
    space: Workspace, source: Mapping[str, object], origin: str, expected: Collection[str]
) -> SourceTable:
    """`pscore` is the propensity, unless a column has that name or `expected` names another."""
    obp = is_obp(source)
    columns, actions, warnings = (
        _obp_columns(dict(source), origin, "position" in expected) if obp else (source, None, [])
    )
    table = memory_table(space, columns, origin)
    if "pscore" in columns:
        _refuse_continuous(columns.get("action"), origin)
    if "pscore" in columns and "propensity" in expected:
        if table.find("propensity") is None:
            names = ["propensity" if name == "pscore" else name for name in table.names]
            table = replace(table, names=names)
        else:
            warnings.append(
                "The table has both 'propensity' and 'pscore', and the first is taken for the "
                "played action's probability. If the second is, name it in --propensity."
            )
    table.actions, table.warnings = actions, warnings
    if "pscore" in columns:
        table.indexes = [*_OBP_LOGGERS, *["pscore"] * obp]
    if obp and source.get("action_context") is not None:
        table.catalogue = _obp_catalogue(source["action_context"], actions, origin)
    table.positional = (
        "position" not in expected
        and obp
        and all(key in (*_OBP_KEYS, *_OBP_LOGGERS) or key not in columns for key in source)
    )
    return table


def _refuse_continuous(actions: object, origin: str) -> None:
    """Actions that recur, such as discounts of 0.1 and 0.2, are only labels."""
    played = np.asarray(actions, object).ravel().tolist()
    fractions = {each for each in played if isinstance(each, float | np.floating) and each % 1 > 0}
    if len(fractions) > max(len(played) / 2, 2):
        raise ValueError(
            f"{origin}: the actions are continuous, such as {min(fractions):.6g}, so 'pscore' is "
            "a density and no probability. Only a choice among a set of actions can be read"
        )


def _obp_columns(
    feedback: Document, origin: str, by_position: bool
) -> tuple[Mapping[str, object], range | None, list[str]]:
    """And the actions, and warnings."""
    feedback = {key: value for key, value in feedback.items() if value is not None}
    columns: dict[str, object] = {
        key: feedback[key] for key in ("action", "reward", "pscore") if key in feedback
    }
    warnings = []
    if "context" in feedback:
        contexts = np.asarray(feedback["context"])
        if contexts.ndim != 2:
            raise ValueError(f"{origin}: 'context' must be a matrix, not of shape {contexts.shape}")
        columns |= dict(zip(default_names(contexts.shape[1]), contexts.T, strict=True))
    rows = np.asarray(feedback.get("action"), object).shape
    others = {key: value for key, value in feedback.items() if key not in _OBP_KEYS}
    columns |= {k: v for k, v in others.items() if np.asarray(v, object).shape == rows != ()}
    if unused := [key for key in others if key not in columns]:
        warnings.append(f"Left out {listed(unused)}, for want of one value for each round.")
    positions = feedback.get("position")
    if positions is not None and by_position:
        columns["position"] = positions
    elif positions is not None and len(np.unique(positions)) > 1:
        warnings.append(
            "The rounds were shown at different positions. Each counts as a round of its own, "
            "and the position is not a feature. With position='position' it is one."
        )
    n_actions = feedback.get("n_actions")
    if feedback.get("pi_b") is not None:
        logged = _at_positions(as_floats("'pi_b'", feedback["pi_b"]), positions, origin)
        columns |= {f"prob_{action}": cells for action, cells in enumerate(logged.T)}
        n_actions = logged.shape[1] if n_actions is None else n_actions
    if n_actions is not None and whole_number("n_actions", n_actions, 1) > MAX_ACTIONS:
        raise ValueError(f"{n_actions:,} actions are past the limit of {MAX_ACTIONS:,}")
    return columns, None if n_actions is None else range(n_actions), warnings


def _obp_catalogue(given: object, actions: range | None, origin: str) -> Catalogue | None:
    features = as_floats("'action_context'", given)
    if features.ndim != 2 or len(features) != len(actions or features) or np.isinf(features).any():
        raise ValueError(
            f"{origin}: 'action_context' must be a finite matrix with a row for each action, and "
            f"has shape {features.shape}"
        )
    if features.shape[0] == features.shape[1] and np.array_equal(features, np.eye(len(features))):
        return None  # it only says which action is which
    names = [f"action_context.{at}" for at in range(features.shape[1])]
    return Catalogue.of(range(len(features)), Columns(features.copy(), names))


def _at_positions(logged: np.ndarray, positions: object, origin: str) -> np.ndarray:
    if logged.ndim == 2:
        return logged
    if logged.ndim == 3 and logged.shape[2] == 1:
        return logged[:, :, 0]
    slots = np.asarray(positions)
    fits = logged.ndim == 3 and slots.shape == logged.shape[:1]
    if not fits or not np.isin(slots, range(logged.shape[2])).all():
        raise ValueError(
            f"{origin}: 'pi_b' must have shape (rounds, actions, positions), with a 'position' "
            f"from 0 for each round, but its shape is {logged.shape}"
        )
    return logged[np.arange(len(logged)), :, slots.astype(int)]


def _frame_columns(native: object) -> Iterator[_Column]:
    import narwhals

    frame = narwhals.from_native(native, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, narwhals.DataFrame):
        raise ValueError(
            f"a path, several paths, a data frame or a dict of columns is needed, "
            f"not a {type(native).__name__}"
        )
    for series in frame.iter_columns():
        name, kind, absent = str(series.name), series.dtype, series.is_null().to_numpy()
        if not absent.any() and (kind.is_integer() or kind.is_float() or kind == narwhals.Boolean):
            yield from _columns(name, series.to_numpy())
        elif kind.is_float():
            yield name, series.cast(narwhals.Float64).to_numpy(), "number"
        else:
            cells = [
                None if gap else cell for cell, gap in zip(series.to_list(), absent, strict=True)
            ]
            if kind in (narwhals.Categorical, narwhals.Enum):
                yield name, _texts(cells), "category"
            else:
                yield from _columns(name, cells)


def _columns(name: str, cells: object) -> Iterator[_Column]:
    if isinstance(cells, str | Mapping) or not np.iterable(cells):
        raise ValueError(f"column {name!r} must hold a value for each row, not {cells!r:.60}")
    if np.ma.is_masked(cells):
        cells = np.ma.asarray(cells).tolist()
    if hasattr(cells, "__array__") and (array := np.asarray(cells)).dtype.kind in "biuf":
        if array.ndim == 1:
            readable = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.dtype(float)
            native = array.astype(readable, copy=False)
            yield name, native, "boolean" if array.dtype == bool else "number"
            return
        cells = array
    cells = [None if type(cell).__name__ in _PANDAS_MISSING else cell for cell in cells]
    kinds = set(map(type, cells)) - {type(None)}
    if kinds and kinds <= {list, tuple, np.ndarray}:
        # An item at a time, since a dict for each row would take many times the lists' own memory.
        lists = [() if cell is None else cell for cell in cells]
        require_width("the table", longest := max(map(len, lists)))
        require_cells(len(lists), longest, f"the lists of {name!r}, each as long as the longest,")
        for at in range(longest):
            items = [each[at] if at < len(each) else None for each in lists]
            if any(item is not None for item in items):
                whole = all(type(item) in (int, np.int64, np.int32) for item in items)
                yield from _columns(f"{name}.{at}", np.array(items) if whole else items)
    elif any(issubclass(kind, dict | list | tuple | np.ndarray) for kind in kinds):
        yield from _record_columns([{} if cell is None else {name: cell} for cell in cells])
    elif kinds and kinds <= {bool, np.bool_}:
        yield (
            name,
            _texts([cell if cell is None else str(cell).lower() for cell in cells]),
            "boolean",
        )
    else:
        yield name, _texts(cells), "string" if any(issubclass(k, str) for k in kinds) else "value"


def _record_columns(records: Sequence[Mapping[str, object]]) -> Iterator[_Column]:
    rows = [dict(flattened(record)) for record in records]
    names = dict.fromkeys(name for row in rows for name in row)
    require_width("the table", len(names))
    require_cells(len(rows), len(names), "the rows, with a column for each key,")
    for name in names:
        yield from _columns(name, [row.get(name) for row in rows])


def _texts(cells: Sequence[object]) -> np.ndarray:
    texts = np.empty(len(cells), dtype=object)
    texts[:] = [None if cell is None else _text(cell) for cell in cells]
    return texts


def _text(cell: object) -> str | None:
    """A float too large to be exact is spelled as a float, so that it is not taken for an id."""
    if isinstance(cell, float) and not abs(cell) < EXACT_BELOW:
        return None if cell != cell else str(cell)
    return label_text(cell)
