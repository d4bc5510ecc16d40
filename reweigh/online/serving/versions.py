"""Which actions and features an agent or a policy serves."""

from collections.abc import Sequence
from typing import NamedTuple

from reweigh._support.labels import Label, as_labels, label_text, listed, name_key, refuse_repeats
from reweigh.agents import Deployed
from reweigh.data.columns import default_names
from reweigh.io.stored.journal_file import Version
from reweigh.online.serving.arguments import require_storable


class Wish(NamedTuple):
    """What the user said of the actions and the features."""

    labels: tuple[Label, ...] | None
    features: tuple[str, ...] | None

    @classmethod
    def of(cls, labels: Sequence[Label] | None, features: Sequence[str] | None) -> "Wish":
        names = None if features is None else tuple(map(str, features))
        refuse_repeats("feature name", names or ())
        actions = None if labels is None else as_labels(labels)
        require_storable("a name", (*(actions or ()), *(names or ())))
        return cls(actions, names)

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


def rolled_back(present: Version, own: Version, agent: object) -> Version:
    """An agent that knows its actions or its features only by place gets back those that it had."""
    by_name = Wish.of(getattr(agent, "action_labels", None), getattr(agent, "feature_names", None))
    return Version(
        own.name,
        own.labels if by_name.labels is None else present.labels,
        own.features if by_name.features is None else present.features,
    )


def learns(agent: object) -> bool:
    return hasattr(agent, "update") and getattr(type(agent), "update", None) is not Deployed.update
