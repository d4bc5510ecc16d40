"""The check that a graph must pass before it is written: it is run beside the policy itself."""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from reweigh._support.labels import shown
from reweigh._support.sampling import spawn_streams
from reweigh.data.candidates import Candidates
from reweigh.data.columns import Columns
from reweigh.io.export.assembly import PolicyGraph
from reweigh.io.export.interface import Interface, as_inputs
from reweigh.io.export.probes import Probes
from reweigh.policy.adapt import adapt
from reweigh.policy.graph import open_session
from reweigh.policy.policy import pick
from reweigh.protocols import PolicyLike

_PROBES, _FEWEST_PROBES, _PROBED_PLACES = 2000, 100, 200_000
_ROWS_AT_ONCE, _PLACES_AT_ONCE = 1000, 20_000
_MOST_TIES = 0.001
_CLOSE, _TIED = 1e-5, 1e-7  # for chances, which a network has in single precision, and for scores


class Agreement(NamedTuple):
    rows: int
    ties: int  # on which the two chose differently


class _CheckedRows(NamedTuple):
    """With None for what is left to the graph's defaults."""

    contexts: Columns
    offers: Candidates | None
    mask: np.ndarray | None


def require_agreement(
    graph: PolicyGraph, served: PolicyLike, table: Columns | None, seed: int
) -> Agreement:
    """`served` is the policy, or that policy exploring."""
    interface, session = graph.interface, open_session(graph.model)
    rng, rows, ties = spawn_streams(seed)[1], 0, 0
    for contexts, given, mask in _batches(interface, table, rng):
        expected = pick(served, contexts, mask, given, deepcopy(rng))
        uniforms = rng.random(len(contexts))  # the ones that it drew
        offers = interface.policy.described(given, len(contexts))
        feeds = _feeds(interface, _CheckedRows(contexts, given, mask), offers, uniforms)
        try:
            actions, chances = session.run(None, feeds)
        except Exception as error:  # the runtime's errors share no narrower class
            raise _failure(f"it refused rows that `predict` takes: {error}") from error
        stated = expected.probabilities
        if grid := interface.policy.grid:
            stated = stated @ (adapt(served).grid or grid).onto(grid)  # `Deployed` cuts it finer
            wanted = grid.draw(stated, uniforms)
            agrees = np.abs(actions - wanted) <= _CLOSE * grid.length
        else:
            agrees = actions == (wanted := interface.typed(expected.actions[:, 0]))
        gaps = chances - stated
        differs = ~(agrees & (np.abs(gaps) <= _CLOSE).all(axis=1))
        for row in np.flatnonzero(differs).tolist():
            own = offers.within(mask).take([row])
            scores = interface.policy.offered(contexts[row : row + 1], own).scored().scores[0]
            if not _is_tie(gaps[row], scores):
                cells = {
                    name: column.tolist()[0]
                    for name, column in contexts[row : row + 1].to_dict().items()
                }
                raise _failure(
                    f"it plays {shown(actions.tolist()[row])} where `predict` plays "
                    f"{shown(wanted.tolist()[row])}, and their chances differ by "
                    f"{np.abs(gaps[row]).max():.3g}, on the row {str(cells)[:500]}"
                )
        rows, ties = rows + len(contexts), ties + int(differs.sum())
    if ties > _MOST_TIES * rows:
        raise _failure(f"it breaks ties otherwise than `predict` on {ties:,} of {rows:,} rows")
    return Agreement(rows, ties)


def _batches(
    interface: Interface, table: Columns | None, rng: np.random.Generator
) -> Iterator[_CheckedRows]:
    """Half of the probes have masks and candidates. Other rows have those only if they must."""
    probes, size = Probes(interface, rng), len(interface.labels or ())
    count = max(min(_PROBES, _PROBED_PLACES // max(size, 1)), _FEWEST_PROBES) // 2
    step = min(_ROWS_AT_ONCE, _PLACES_AT_ONCE // max(size, 1) + 1)
    has_offers = interface.policy.grid is None
    tables = [(probes.contexts(count), varied) for varied in (has_offers, False)]
    for contexts, varied in tables if table is None else [*tables, (table, False)]:
        for start in range(0, len(contexts), step):
            block = contexts[start : start + step]
            offers = probes.offers(len(block)) if varied or not size else None
            mask = probes.mask(len(block), offers.shape[1] if offers else size) if varied else None
            yield _CheckedRows(block, offers, mask)


def _feeds(
    interface: Interface, batch: _CheckedRows, offers: Candidates, uniforms: np.ndarray
) -> dict[str, np.ndarray]:
    featurizer, catalogue = interface.policy.featurizer, offers.catalogue
    raw = as_inputs(featurizer.contexts, batch.contexts)
    feeds = {interface.columns[name]: cells for name, cells in raw.items()}
    about_offers = {}
    if interface.candidates and featurizer.actions:
        raw = as_inputs(featurizer.actions, catalogue.features)
        about_offers = {interface.features[name]: cells[offers.rows] for name, cells in raw.items()}
        labels = interface.typed(catalogue.labels)
        about_offers[interface.candidates] = labels[catalogue.actions[offers.rows]]
    feeds |= {p: v for p, v in about_offers.items() if batch.offers or p.default is None}
    mask = interface.mask
    if mask and (batch.mask is not None or mask.default is None or not interface.columns):
        feeds[mask] = offers.within(batch.mask).mask
    if interface.uniform:
        feeds[interface.uniform] = uniforms
    return {port.name: np.ascontiguousarray(value) for port, value in feeds.items()}


def _is_tie(gaps: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the two give their chances to places that are worth the same."""
    moved = np.abs(gaps) > _CLOSE
    gaps, scores = gaps[moved], scores[moved]
    is_possible = moved.any() and np.isfinite(scores).all() and abs(gaps.sum()) <= _CLOSE
    return bool(is_possible and abs(gaps @ scores) <= _TIED * (1 + np.abs(scores).max()))


def _failure(cause: str) -> ValueError:
    return ValueError(
        f"the graph failed its check, so nothing was written: {cause}. Serve this policy with "
        "`predict` or a Decider"
    )
