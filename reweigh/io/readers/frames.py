"""Tables that are already in memory: data frames, dicts of columns, Open Bandit Pipeline's dict."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral

import numpy as np

from reweigh._support.documents import Document
from reweigh._support.labels import label_text, listed
from reweigh._support.validation import as_floats, require_cells
from reweigh.data.arrays import action_count
from reweigh.data.candidates import Catalogue
from reweigh.data.columns import Columns, default_names
from reweigh.data.extras import EXACT_BELOW
from reweigh.data.table import Categorical, as_cells, as_table
from reweigh.io.duck import Workspace
from reweigh.io.readers.json_lines import flattened
from reweigh.io.readers.source_table import ColumnType, SourceTable, require_width, tidy_name

_Column = tuple[str, np.ndarray, ColumnType]
_OBP_KEYS = {
    *("n_rounds", "n_actions", "context", "action_context", "action", "position", "reward"),
    *("pscore", "pi_b", "expected_reward", "action_embed", "q_x_e", "p_e_a"),
    *("n_strata", "pi_b_avg", "pi_b_star"),
}
# With several loggers: which one chose, and the played action's chance under their mixture.
_OBP_LOGGERS = ("stratum_idx", "strata", "pscore_avg", "pscore_star")


def memory_table(space: Workspace, source: object, origin: str) -> SourceTable:
    for name, cells in source.items() if isinstance(source, Mapping) else ():
        if isinstance(cells, str | Mapping) or not np.iterable(cells):
            raise ValueError(f"column {name!r} must hold a value for each row, not {cells!r:.60}")
    if (table := as_table(source)) is None:
        raise ValueError(
            "a path, several paths, a data frame or a dict of columns is needed, "
            f"not a {type(source).__name__}"
        )
    if isinstance(source, Columns):
        table |= {name: table[name].view(Categorical) for name in source.categories}
    columns = [leaf for name, cells in table.items() for leaf in _flat_columns(name, cells)]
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
    return columns, None if n_actions is None else range(action_count(n_actions)), warnings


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


def _flat_columns(name: str, cells: np.ndarray) -> Iterator[_Column]:
    """Numbers and booleans as they are, all else as text, and a column for each nested value."""
    if cells.ndim > 1:
        require_width("the table", cells.shape[1])
        for at in range(cells.shape[1]):
            yield from _flat_columns(f"{name}.{at}", as_cells(cells[:, at]))
    elif isinstance(cells, Categorical):
        yield name, _texts(cells), "category"
    elif cells.dtype.kind in "biuf":
        readable = cells.dtype.newbyteorder("=") if cells.itemsize <= 8 else np.dtype(float)
        kind: ColumnType = "boolean" if cells.dtype == bool else "number"
        yield name, cells.astype(readable, copy=False), kind
    else:
        kinds = set(map(type, cells)) - {type(None)}
        if any(issubclass(kind, dict | list | tuple | np.ndarray) for kind in kinds):
            for part, items in _parts(name, cells, kinds <= {list, tuple, np.ndarray}):
                yield from _flat_columns(part, as_cells(items))
        elif kinds and kinds <= {bool, np.bool_}:
            yield name, _texts(c if c is None else str(c).lower() for c in cells), "boolean"
        else:
            yield (
                name,
                _texts(cells),
                "string" if any(issubclass(k, str) for k in kinds) else "value",
            )


def _parts(name: str, cells: np.ndarray, are_lists: bool) -> Iterator[tuple[str, list[object]]]:
    if are_lists:  # an item at a time, since a dict for each row takes many times the memory
        lists = [() if cell is None else cell for cell in cells]
        require_width("the table", longest := max(map(len, lists)))
        require_cells(len(lists), longest, f"the lists of {name!r}, each as long as the longest,")
        for at in range(longest):
            yield f"{name}.{at}", [each[at] if at < len(each) else None for each in lists]
        return
    rows = [{} if cell is None else dict(flattened({name: cell})) for cell in cells]
    require_width("the table", len(parts := dict.fromkeys(part for row in rows for part in row)))
    require_cells(len(rows), len(parts), "the rows, with a column for each key,")
    for part in parts:
        yield part, [row.get(part) for row in rows]


def _texts(cells: Iterable[object]) -> np.ndarray:
    """A float too large to be exact is spelled as a float, so that it is not taken for an id."""

    def text(cell: object) -> str:
        is_inexact = isinstance(cell, float) and abs(cell) >= EXACT_BELOW
        return str(cell) if is_inexact else label_text(cell)

    texts = (cell if cell is None or type(cell) is str else text(cell) for cell in cells)
    return np.fromiter(texts, dtype=object)
