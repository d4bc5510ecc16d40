"""What an agent or a policy is called in a journal, and which actions and features it serves."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from reweigh._core.columns import default_names
from reweigh._core.policy import LearnedPolicy, Rule
from reweigh._support.digests import fingerprint
from reweigh._support.labels import Label, as_labels, label_text, name_key, refuse_repeats
from reweigh._support.wording import listed
from reweigh.agents import Deployed
from reweigh.formats.stored._journal_file import Version
from reweigh.formats.stored._policy_file import pack_policy

_DEPTH = 4  # of a user's object, in attributes and items


class Wish(NamedTuple):
    """What the user said of the actions and the features."""

    labels: tuple[Label, ...] | None
    features: tuple[str, ...] | None

    @classmethod
    def of(cls, labels: Sequence[Label] | None, features: Sequence[str] | None) -> "Wish":
        names = None if features is None else tuple(map(str, features))
        refuse_repeats("feature name", names or ())
        return cls(None if labels is None else as_labels(labels), names)

    def after(self, earlier: Version | None, agent: object, by_table: bool | None = None) -> "Wish":
        """What is unsaid stays in its place, so that masks and lists mean what they did.

        Where decisions go `by_table`, each names its own actions, and the labels stay as they are.
        """
        own = Wish.of(getattr(agent, "action_labels", None), getattr(agent, "feature_names", None))
        labels, features = own
        if earlier is not None:
            labels = None if by_table else labels
            texts, keys = {*map(label_text, earlier.labels)}, {*map(name_key, earlier.features)}
            if (stated := self.labels or labels) and texts.isdisjoint(map(label_text, stated)):
                raise ValueError(
                    f"the actions so far are {listed(earlier.labels, 10)}, and none of "
                    f"{listed(stated, 10)} is among them. Another bandit needs another journal"
                )
            labels = earlier.labels + tuple(a for a in labels or () if label_text(a) not in texts)
            by_position = earlier.features == default_names(len(features or ()))
            new = () if by_position else [n for n in features or () if name_key(n) not in keys]
            features = (*earlier.features, *new)
        return Wish(self.labels or labels, features if self.features is None else self.features)


def learns(agent: object) -> bool:
    return hasattr(agent, "update") and getattr(type(agent), "update", None) is not Deployed.update


def version_name(agent: object, state: Mapping[str, np.ndarray] | None) -> str:
    """Alike in every process for the same settings and the same `state` to start from."""
    contents = _contents(agent, _DEPTH) if state is None else [_settings(agent), dict(state)]
    return f"{type(agent).__name__}-{fingerprint(json.dumps(contents, default=_plain))[:8]}"


def _settings(agent: object) -> str:
    # Another's repr may hold an address, which differs from run to run.
    return (
        repr(agent) if type(agent).__module__.startswith("reweigh.") else type(agent).__qualname__
    )


def _contents(value: object, depth: int) -> object:
    if value is None or isinstance(value, str | int | float | np.ndarray | np.generic):
        return value
    if isinstance(value, LearnedPolicy | Rule):
        with suppress(ValueError):  # it may hold code, and so have no stored form
            return pack_policy(value)
    if not depth:
        return type(value).__qualname__
    if isinstance(value, list | tuple):
        return [_contents(item, depth - 1) for item in value]
    items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    inner = {str(key): _contents(item, depth - 1) for key, item in list(items.items())}
    return [type(value).__qualname__, inner]


def _plain(value: np.ndarray | np.generic) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    return None if value.dtype == object else fingerprint(np.asarray(value))
