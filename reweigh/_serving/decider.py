"""Live use: one decision at a time, with rewards that arrive later."""

import math
import threading
import uuid
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reweigh._core.columns import Columns, as_contexts, default_names
from reweigh._core.lineage import remember
from reweigh._core.log import (
    BanditLog,
    rounds_of,
    with_header,
)
from reweigh._core.matching import distribution_to_draw, takes_names
from reweigh._core.sampling import draw_actions, spawn_streams
from reweigh._core.views import part_id
from reweigh._support.files import PathLike
from reweigh._support.labels import Label, as_labels
from reweigh._support.validation import as_mask, real_number
from reweigh.formats.stored._archive import blamed_on, read_archive, write_archive
from reweigh.formats.stored._checkpoint import AgentState

FORMAT_VERSION = 1


class Decision(NamedTuple):
    id: int
    action: Label
    probability: float


class _Record(NamedTuple):
    context: np.ndarray  # numbers, or objects where some are text
    action: int
    probabilities: np.ndarray
    mask: np.ndarray | None
    reports_before: int


class Decider:
    """Serves an agent or a policy, and keeps the log. It may be shared among threads.

    An agent learns from each reward as it is reported. A context is a sequence of features, or a
    dict by name. `action_labels` and `feature_names` default to those of a learned policy.
    """

    def __init__(
        self,
        agent_or_policy: Any,
        *,
        seed: int,
        action_labels: Sequence[Label] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        if not callable(getattr(agent_or_policy, "probabilities", None)):
            raise ValueError(f"{type(agent_or_policy).__name__} has no `probabilities` method")
        self._agent = agent_or_policy
        if action_labels is None:
            action_labels = getattr(agent_or_policy, "action_labels", None)
        if feature_names is None:
            feature_names = getattr(agent_or_policy, "feature_names", None)
        self._labels = None if action_labels is None else as_labels(action_labels)
        self._names = None if feature_names is None else tuple(feature_names)
        self._rng = spawn_streams(seed)[1]
        # No draw depends on this name, and two Deciders on one seed must not share it.
        self._run_id = uuid.uuid4().hex
        self._records: list[_Record] = []
        self._rewards: dict[int, float] = {}  # in the order of their reports
        self._lock = threading.RLock()

    @property
    def pending(self) -> list[int]:
        """The ids of decisions whose reward has not been reported."""
        with self._lock:
            return [id for id in range(len(self._records)) if id not in self._rewards]

    def decide(self, context: Any, mask: Any = None) -> Decision:
        with self._lock:
            names, row = self._as_row(context)
            shown = self._shown(row, names)
            labels = self._labels or tuple(range(self._count_actions(shown)))
            allowed = as_mask(mask, 1, len(labels))
            given = distribution_to_draw(self._agent, shown, allowed, labels, len(self._records))
            action = int(draw_actions(given, self._rng.random(1))[0])
            self._names, self._labels = names, labels
            reports = len(self._rewards) if hasattr(self._agent, "update") else 0
            mask = None if allowed is None else allowed[0]
            self._records.append(_Record(row, action, given[0], mask, reports))
            return Decision(len(self._records) - 1, labels[action], float(given[0, action]))

    def report(self, id: int, reward: float) -> None:
        """Give a decision its reward, once, at any later time."""
        with self._lock:
            if not isinstance(id, int | np.integer) or not 0 <= id < len(self._records):
                raise ValueError(f"there is no decision with the id {id!r}")
            if id in self._rewards:
                raise ValueError(f"decision {id} already has its reward, {self._rewards[id]}")
            paid = real_number("reward", +reward if isinstance(reward, bool) else reward)
            self._teach(id, paid)
            self._rewards[int(id)] = paid
            remember(self._agent, self._run_id, int(id) + 1)

    def log(self, *, unreported: float | None = None) -> BanditLog:
        """The decisions so far, in the order that they were made.

        One that has no reward yet gets `unreported`, such as 0 for "no click". Without that it
        is left out, with a warning.
        """
        with self._lock:
            default = math.nan if unreported is None else real_number("unreported", unreported)
            rewards = np.array([self._rewards.get(id, default) for id in range(len(self._records))])
            known = np.flatnonzero(~np.isnan(rewards))
            if not len(known):
                raise ValueError("no reward has been reported yet, so the log would be empty")
            log = self._log_of([self._records[id] for id in known], rewards[known])
        # A late reward changes the rounds' numbers, so a log with gaps is only part of the run.
        whole = known[-1] + 1 == len(known)
        run_id = self._run_id if whole else part_id(self._run_id, known)
        if len(known) == len(rewards):
            return with_header(log, run_id=run_id)
        note = (
            f"{len(rewards) - len(known):,} of {len(rewards):,} decisions have no reward yet and "
            "are left out. That biases the log if late rewards differ from prompt ones; "
            "`unreported` gives them a value."
        )
        warnings.warn(note, stacklevel=2)
        return with_header(log, run_id=run_id, warnings=(note,))

    def save(self, path: PathLike) -> None:
        """Store the decisions, pending ones too, the random stream and what the agent learned."""
        with self._lock:
            state = hasattr(self._agent, "get_state") and AgentState.of(self._agent, 0)
            content: dict[str, Any] = {
                "agent": type(self._agent).__name__,
                "agent_state": state.arrays if state else None,
                "action_labels": self._labels,
                "feature_names": self._names,
                "rng": self._rng.bit_generator.state,
                "reported": np.array(list(self._rewards), dtype=np.int64),
                "rewards": np.array(list(self._rewards.values())),
                "decisions": None,
            }
            if self._records:
                log = self._log_of(self._records, np.zeros(len(self._records)))
                content["decisions"] = {
                    "contexts": rounds_of(log).contexts,
                    "categories": log.categories,
                    "actions": log.actions,
                    "probabilities": log.probabilities,
                    "masks": log.masks,
                    "reports_before": np.array([each.reports_before for each in self._records]),
                }
            write_archive(path, "decider", FORMAT_VERSION, content)

    @classmethod
    def load(cls, path: PathLike, agent_or_policy: Any) -> "Decider":
        """Go on from `save`. A file holds no code, so pass the agent, newly made as before."""
        content = read_archive(path, "decider", FORMAT_VERSION)
        if content.get("agent") != type(agent_or_policy).__name__:
            raise ValueError(
                f"{path} was saved with a {content.get('agent')}, "
                f"not a {type(agent_or_policy).__name__}"
            )
        with blamed_on(path, "decider"):
            labels, names = content["action_labels"], content["feature_names"]
            decider = cls(agent_or_policy, seed=0, action_labels=labels, feature_names=names)
            decider._rng.bit_generator.state = content["rng"]
            decider._records = _stored_records(content["decisions"], names)
            reports = zip(content["reported"].tolist(), content["rewards"].tolist(), strict=True)
            decider._rewards = dict(reports)
        if content["agent_state"] is not None:
            agent_or_policy.set_state(content["agent_state"])
        else:
            for id, reward in decider._rewards.items():
                decider._teach(id, reward)
        remember(agent_or_policy, decider._run_id, max(decider._rewards, default=-1) + 1)
        return decider

    def _as_row(self, context: Any) -> tuple[tuple[str, ...], np.ndarray]:
        """The feature names, and one context's values in their order."""
        if hasattr(context, "columns") or hasattr(context, "keys"):
            table = as_contexts(context if hasattr(context, "columns") else dict(context))
            assert isinstance(table, Columns)
            names = self._names or table.names
            if absent := [name for name in names if name not in table.names]:
                raise ValueError(f"the context lacks the feature {absent[0]!r}")
            values = np.asarray(table)[:, [table.names.index(name) for name in names]]
        else:
            cells = np.asarray([0.0] if context is None else context, dtype=object)
            values = np.asarray(as_contexts(np.atleast_2d(cells)))
            names = default_names(values.shape[1]) if self._names is None else self._names
        if values.shape != (1, len(names)):
            raise ValueError(
                f"decide takes one context of {len(names)} features, not shape {values.shape}"
            )
        if any(isinstance(value, float) and math.isinf(value) for value in values[0]):
            raise ValueError(f"a context must be finite, not {values[0]}")
        return names, values[0]

    def _shown(self, row: np.ndarray, names: Sequence[str]) -> Any:
        if row.dtype != object and not takes_names(self._agent):
            return row[None].copy()
        return as_contexts({name: [value] for name, value in zip(names, row, strict=True)})

    def _count_actions(self, shown: Any) -> int:
        stated = getattr(self._agent, "n_actions", None)
        return int(stated or np.shape(self._agent.probabilities(shown))[-1])

    def _teach(self, id: int, reward: float) -> None:
        if hasattr(self._agent, "update"):
            context, action, probabilities, *_ = self._records[id]
            shown = self._shown(context, self._names or ())
            played = np.array([action])
            self._agent.update(shown, played, np.array([reward]), probabilities[played])

    def _log_of(self, records: Sequence[_Record], rewards: np.ndarray) -> BanditLog:
        contexts, actions, probabilities, masks, batches = zip(*records, strict=True)
        everything = np.ones(len(probabilities[0]), dtype=bool)
        masked = any(mask is not None for mask in masks)
        return BanditLog(
            contexts=np.array(contexts),
            actions=actions,
            rewards=rewards,
            probabilities=probabilities,
            action_labels=self._labels,
            feature_names=self._names,
            masks=[everything if mask is None else mask for mask in masks] if masked else None,
            batches=batches if batches[-1] else None,
        )


def _stored_records(stored: Mapping[str, Any] | None, names: Sequence[str]) -> list[_Record]:
    if stored is None:
        return []
    contexts = np.asarray(Columns(stored["contexts"], names, stored["categories"]))
    masks = [None] * len(contexts) if stored["masks"] is None else stored["masks"]
    parts = (
        stored["actions"].tolist(),
        stored["probabilities"],
        masks,
        stored["reports_before"].tolist(),
    )
    return [_Record(*fields) for fields in zip(contexts, *parts, strict=True)]
