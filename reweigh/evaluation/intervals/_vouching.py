"""How much narrower an interval would be if the user vouched for the other columns."""

from collections.abc import Sequence

import numpy as np

from reweigh._support.labels import listed
from reweigh.data.columns import select_columns
from reweigh.data.log import BanditLog
from reweigh.data.views import sampled
from reweigh.evaluation.diagnostics._audit import Audit
from reweigh.evaluation.weights._importance import at_played

_FEWEST_ROUNDS, _MOST_ROUNDS = 100, 4096
_WORTH_SAYING = 0.05


def on_vouching(log: BanditLog, audit: Audit, used: Sequence[str]) -> list[str]:
    """Judged by what a reward model leaves of a sample's spread, with those columns and without."""
    unused = [name for name in audit.plain_features if name not in used]
    if not unused or len(log) < _FEWEST_ROUNDS:
        return []
    from reweigh.models.crossed import CrossFittedModel  # it loads numba
    from reweigh.models.forward import ModelRecipe

    sample, spreads = sampled(log, _MOST_ROUNDS)[0], []
    for names in (used, audit.plain_features):
        contexts = select_columns(names, audit.sample.contexts)
        recipe = ModelRecipe(contexts, log.n_actions, None, 0, audit.model_catalogue, True)
        means = CrossFittedModel(sample, recipe, 2).predict(sample)
        spreads.append(np.std(sample.rewards - at_played(means, sample)))
    if not spreads[1] < (1 - _WORTH_SAYING) * spreads[0]:
        return []
    return [
        f"The interval does not lean on {listed(unused, 10)}, since any of them may have been "
        "recorded after the action. Naming those that were known before it, in --features, would "
        f"make it up to about {1 - spreads[1] / spreads[0]:.0%} narrower."
    ]
