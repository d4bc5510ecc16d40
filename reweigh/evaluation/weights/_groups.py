"""Groups of similar actions, and a policy whose choice within each is left to the logger."""

import heapq
import math

import numpy as np

from reweigh._support.labels import listed, matched
from reweigh.data.candidates import Catalogue
from reweigh.data.log import BanditLog, header_of
from reweigh.evaluation.weights._importance import ImportanceWeights, Weigher
from reweigh.models.featurizer import Featurizer
from reweigh.models.pairs import spread_sample

_SAMPLE, _ROWS_AT_ONCE = 20_000, 50_000
_MOST_GROUPS = 10_000


class ActionGroups:
    """By the values of one of the candidates' columns, or by nearness in all of `features`."""

    def __init__(self, log: BanditLog, features: tuple[str, ...], by: str) -> None:
        header = header_of(log)
        if header.catalogue is None or not features:
            raise ValueError(
                "method 'offcem' groups actions by their features, and this log has none. "
                "Give them with --candidates"
            )
        catalogue = header.catalogue.with_features(features)
        if by and not by.isdigit():
            if by not in (found := matched([by], features)):
                raise ValueError(
                    f"the candidates have no column {by!r}; they have {listed(features, 20)}"
                )
            self._of_row = np.unique(catalogue.features.matrix[:, found[by]], return_inverse=True)[
                1
            ]
        else:
            count = int(by) if by else math.ceil(math.sqrt(header.width))
            if not 1 <= count <= _MOST_GROUPS:
                raise ValueError(
                    f"the number of groups must be from 1 to {_MOST_GROUPS:,}, not {by}"
                )
            self._of_row = _clusters(catalogue, count)
        self.count = int(self._of_row.max()) + 1

    def weigher(self, weigh: Weigher) -> Weigher:
        def spread(block: BanditLog) -> ImportanceWeights:
            own = weigh(block)
            unknown = None if isinstance(own.unknown, float) else own.unknown
            within = ImportanceWeights.of(self._spread(own.matrix, block), block, unknown)
            return within._replace(ungrouped=own.matrix)

        return spread

    def _spread(self, policy: np.ndarray, block: BanditLog) -> np.ndarray:
        """Each group's mass is shared as the logger shares its own, or evenly if that is unlogged.

        The first makes the weight f(group)/g(group). The second has that as its mean within the
        group, so no probability is guessed.
        """
        offers = block.candidates
        assert offers is not None
        shares = 1.0 * offers.mask if block.probabilities is None else block.probabilities
        cells = (self._of_row[offers.rows] + self.count * np.arange(len(block))[:, None]).ravel()
        if self.count > offers.shape[1]:
            cells = np.unique(cells, return_inverse=True)[1]
        policy = np.broadcast_to(policy, offers.shape)
        mass, total = (
            np.bincount(cells, each.ravel())[cells].reshape(offers.shape)
            for each in (policy * offers.mask, shares)
        )
        # What the logger could not play stays where it is, and so is seen to have no support.
        return np.where(
            offers.mask & (total > 0), mass * shares / np.maximum(total, 1e-300), policy
        )


def _clusters(catalogue: Catalogue, count: int) -> np.ndarray:
    """The widest group is halved along its main axis until there are enough. No reward is seen."""
    sample = catalogue.features[spread_sample(catalogue, _SAMPLE)]
    encoder = Featurizer.fit(sample)
    points = encoder.transform(sample)
    is_number = [test is None for _, test in encoder.origins]
    scale = 1 / np.where(is_number & (points.std(axis=0) > 0), points.std(axis=0), 1)
    points = points * scale

    def entry(rows: np.ndarray) -> tuple[float, int, np.ndarray]:
        return -float(points[rows].var(axis=0).sum() * len(rows)), int(rows[0]), rows

    groups = [entry(np.arange(len(points)))]
    while len(groups) < count and groups[0][0] < -1e-9:
        rows = heapq.heappop(groups)[2]
        centred = points[rows] - points[rows].mean(axis=0)
        side = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1] > 0
        heapq.heappush(groups, entry(rows[side]))
        heapq.heappush(groups, entry(rows[~side]))
    centres = np.array([points[rows].mean(axis=0) for *_, rows in groups])
    step, nearest = _ROWS_AT_ONCE * 40 // max(len(centres), 40), []
    for start in range(0, len(catalogue), step):
        own = encoder.transform(catalogue.features[start : start + step]) * scale
        nearest.append((own @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1))
    return np.concatenate(nearest)
