"""An env's offers are played and checkpointed by place, and logged as candidates."""

from dataclasses import replace
from functools import partial

import numpy as np

from reweigh.data.candidates import Candidates, offer_size
from reweigh.data.log import BanditLog, changed_log, header_of, rounds_of
from reweigh.data.rounds import Header, Rounds, from_places
from reweigh.envs._on_offer import OfferEnv
from reweigh.online.collecting.sources import AnyEnv, env_spaces


def offer_env(env: AnyEnv) -> OfferEnv | None:
    """The env itself, if it has offers and no wrapper has changed what it shows."""
    inner = getattr(env.unwrapped, "single_env", env.unwrapped)
    return inner if isinstance(inner, OfferEnv) and env_spaces(env) == env_spaces(inner) else None


def with_candidates_of(env: AnyEnv, log: BanditLog) -> BanditLog:
    if (known := offer_env(env)) is None:
        return log
    each = [np.unique(known.items_in(rounds_of(block).contexts)) for block in log.blocks()]
    items = np.setdiff1d(np.concatenate(each), [-1])
    played = known.catalogue(items)
    catalogue, contexts = played.fixed() or played, known.unfold(rounds_of(log[:1]).contexts)[0]
    header = replace(
        header_of(log),
        action_labels=catalogue.labels,
        feature_names=contexts.names,
        categories=contexts.categories,
        named_contexts=True,
        action_name="action",
        catalogue=catalogue,
        offer_size=offer_size(len(catalogue.labels), known.n_actions),
    )
    rows = played.actions if catalogue.is_fixed else np.arange(len(items))
    return changed_log(log, header, partial(_unfolded, known, header, items, rows))


def _unfolded(
    env: OfferEnv, header: Header, items: np.ndarray, rows: np.ndarray, flat: Rounds
) -> Rounds:
    """`rows` has the catalogue's row for each of the `items`."""
    assert header.catalogue is not None
    offered = env.items_in(flat.contexts)
    places = np.where(offered >= 0, rows[items.searchsorted(offered)], -1).astype(np.int32)
    offers = Candidates(header.catalogue, places)
    rounds = flat._replace(contexts=env.contexts_of(flat.contexts).matrix.copy())
    return from_places(rounds, offers, header.offer_size)
