"""What texts, lists, codes and dates add to an agent's model of the plain columns.

Each term learns the rewards by itself. Its lines are then stacked on that model by their errors on
rounds that they had not seen, so a column of noise gets next to no weight.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
from scipy.optimize import nnls

from reweigh.data.kinds import CODE, MAX_LEVELS, TEXT
from reweigh.models import hashed_lines as lines
from reweigh.models.basis import centre_and_spread
from reweigh.models.hashed_lines import LINES, Bags
from reweigh.models.online import Batch, memory_of
from reweigh.models.online_readings import Reading, levels_in, readings_of

_PROOF = 25.0  # twice the nats by which numbers must do better as codes or dates, to count as such
_CURIOSITY = 1.5  # the least weight of the cautious lines' deviations, all together
_COUNTED, _ROWS_AT_ONCE = 2**17, 1024
_FORGETTING = 256  # rounds between two discounts of the table
_REACH, _LARGEST = 3.0, 1e15  # of a standard score, and of a reward in single precision
_SIDES = {TEXT: lines.TEXT_SIDE, CODE: lines.CODE_SIDE}

Side = tuple[int, int, int]
_NONE: Side = (lines.NO_SIDE, 0, 0)


class TokenStack:
    """It starts with no terms, and gains some whenever a column shows itself to be of a new kind.

    Rewards come to it in the units of the model below.
    """

    def __init__(self, n_actions: int, discount: float) -> None:
        self._n_actions, self._discount = n_actions, discount
        self._readings: list[Reading] = []
        self._terms: list[tuple[Side, Side]] = []
        self.wide: list[int] = []  # the columns with too many values for an input each
        self.is_active = False  # whether it changes any forecast
        # Products of 1 and, less the action's mean, of the reward, the model below and each line.
        self._products = np.zeros((3, 3))
        self._range = np.zeros(2)  # of the rewards

    def __len__(self) -> int:
        return len(self._terms)

    def review(self, window: Batch, own: int | None) -> None:
        """Take on the terms that these rounds call for. A candidate's columns start at `own`."""
        width, known = window.rows.shape[1] // 2, len(self._terms)
        found = dict.fromkeys([*self._readings, *readings_of(window.rows, window.texts)])
        if not found:
            return
        if not self._readings:
            self._open()
        self._readings = [*found]
        columns = sorted({reading.column for reading in found})
        self.wide = [
            at for at in columns if at in self.wide or len(levels_in(window.texts, at)) > MAX_LEVELS
        ]
        self._scaling = np.array(centre_and_spread(window.rows[:, :width], 1e-12))
        self._terms = [*dict.fromkeys([*self._terms, *_terms(self._readings, own, width)])]
        if len(self._terms) > known:
            self._products = np.pad(self._products, (0, LINES * (len(self._terms) - known)))
            self._lay_out()
            self._learn(self._bags(window.rows, window.texts), window, known)

    def add(self, batch: Batch, level: np.ndarray, below: np.ndarray, again: Batch, t: int) -> None:
        """Learn from rounds that follow `t` others, and from some earlier ones `again`.

        `level` is the mean of each round's action, and `below` what the model below forecast.
        """
        bags, size = self._bags(batch.rows, batch.texts), len(batch.rows)
        means = lines.forecast_lines(self._table, self._range, 1.0, *bags)[0]
        played = means[np.arange(size), :, batch.actions]
        terms = np.vstack([np.ones(size), np.vstack([batch.rewards, below, played.T]) - level])
        self._products *= np.exp(-size / min(t + 20, memory_of(self._discount)))
        self._products += terms @ terms.T
        if self._discount < 1 and (t + size) // _FORGETTING > t // _FORGETTING:
            self._table[:, :, 1] *= self._discount**_FORGETTING
        self._learn(bags, batch, 0)
        self._learn(self._bags(again.rows, again.texts), again, 0, is_again=True)

    def stack_on(self, below: np.ndarray, rows: np.ndarray, texts: np.ndarray | None) -> None:
        """Add to the forecast below: the actions' means, its own, and its deviations."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            bags = self._bags(rows[part], None if texts is None else texts[part])
            each = lines.forecast_lines(self._table, self._range, self.noise, *bags)
            lines.add_weighted(each, self._weights, below, start)

    def get_state(self) -> dict[str, np.ndarray]:
        if not self._terms:
            return {}
        used = np.flatnonzero(self._table.any(axis=(1, 2, 3)))
        state = {
            "terms": np.array(json.dumps([self._readings, self._terms, self.wide])),
            "slots": used,
            "table": self._table[used],
            "counts": self._counts,
            "products": self._products,
            "range": self._range,
            "scaling": self._scaling,
        }
        return {f"token_{name}": array for name, array in state.items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "token_terms" not in state:
            return
        readings, terms, self.wide = json.loads(str(state["token_terms"]))
        self._readings = [Reading(*each) for each in readings]
        self._terms = [(tuple(first), tuple(second)) for first, second in terms]
        self._open()
        self._table[state["token_slots"]] = state["token_table"]
        self._counts = state["token_counts"]
        self._products, self._range = state["token_products"], state["token_range"]
        self._scaling = state["token_scaling"]
        self._lay_out()
        self._weigh()

    def _open(self) -> None:
        self._table, self._counts = lines.empty_table(self._n_actions), np.zeros(_COUNTED + 1)

    def _lay_out(self) -> None:
        self._sides = np.array(self._terms, dtype=np.int64)
        self._has_plain = bool((self._sides[..., 0] == lines.PLAIN_SIDE).any())
        doubts = [
            any(self._readings[at].is_doubtful for kind, at, _ in term if kind > lines.PLAIN_SIDE)
            for term in self._terms
        ]
        self._is_doubtful = np.append(False, np.repeat(doubts, LINES))

    def _bags(self, rows: np.ndarray, texts: np.ndarray | None) -> Bags:
        each = [*chain.from_iterable(reading.tokens(rows, texts) for reading in self._readings)]
        ends = np.fromiter(accumulate((len(bag) // 4 for bag in each), initial=0), np.int64)
        keys, values = np.empty((len(rows), 0), np.int64), np.empty((len(rows), 0))
        if self._has_plain:
            (numbers, codes), (centre, spread) = np.hsplit(rows, 2), self._scaling
            with np.errstate(over="ignore"):
                scores = (numbers - centre) / np.where(spread > 0, spread, np.inf)
            values = np.ascontiguousarray(np.where(codes == 0, scores.clip(-_REACH, _REACH), 1))
            values[:, self.wide] = 0
            keys = np.ascontiguousarray(codes, np.int64) + (np.arange(codes.shape[1]) << 34)
        tokens = np.frombuffer(b"".join(each), np.uint32)
        return Bags(tokens, ends, keys, values, self._sides, self._counts)

    def _learn(self, bags: Bags, batch: Batch, first_term: int, is_again: bool = False) -> None:
        rewards = batch.rewards.clip(-_LARGEST, _LARGEST)
        low, high = rewards.min(initial=self._range[0]), rewards.max(initial=self._range[1])
        self._range[:] = low, high
        # While all are alike, none is known to be a success.
        shares = (rewards - low) / (high - low or 1)
        lines.learn_lines(self._table, bags, first_term, batch.actions, rewards, shares, is_again)
        if not is_again:
            np.add.at(self._counts, bags.tokens % _COUNTED, 1.0)
            self._counts[-1] += len(rewards)
            self._weigh()

    def _weigh(self) -> None:
        """The doubtful terms are let in only on proof, so that plain numbers stay as they are."""
        sure = ~self._is_doubtful
        weights, self.noise = self._fitted(sure)
        self.is_active = bool(sure[1:].any())
        if not sure.all():
            with_all, noise = self._fitted(np.ones(len(sure), dtype=bool))
            if 2 * self._products[0, 0] * np.log(self.noise / noise) > _PROOF:
                weights, self.noise, self.is_active = with_all, noise, True
        # That tokens say nothing of the actions played so far does not show it of the others.
        is_cautious = sure & (np.arange(len(sure)) % LINES == 1)
        least = _CURIOSITY * is_cautious / max(is_cautious.sum(), 1)
        self._weights = np.array([weights, np.maximum(weights, least)])

    def _fitted(self, among: np.ndarray) -> tuple[np.ndarray, float]:
        """The best weights of at least 0, and the deviation of the errors that they leave."""
        count, squares = self._products.diagonal()[:2]
        variance = max((squares + 0.1) / (count + 1), 1e-12)
        gram, moments = self._products[2:, 2:][among][:, among], self._products[2:, 1][among]
        prior = np.append(1.0, np.full(len(gram) - 1, 1 / len(gram)))
        root = np.linalg.cholesky(gram + np.diag(variance + 1e-9 * gram.diagonal()))
        weights = np.zeros(len(among))
        found = weights[among] = nnls(root.T, np.linalg.solve(root, moments + variance * prior))[0]
        left = max(squares - found @ (2 * moments - gram @ found), 0)
        return weights, float(np.sqrt((left + variance) / (count + 1)))


def _terms(readings: Sequence[Reading], own: int | None, width: int) -> list[tuple[Side, Side]]:
    """For candidates, all that the context has is crossed with all that a candidate has."""
    sides = [(_SIDES.get(r.part, lines.WHOLE_SIDE), at, 0) for at, r in enumerate(readings)]
    if own is None:
        return [(side, _NONE) for side in sides]
    spans = (0, own), (own, width - 1), (width - 1, width)
    context, features, label = ([(lines.PLAIN_SIDE, a, b)] * (a < b) for a, b in spans)
    theirs = [side for side, reading in zip(sides, readings, strict=True) if reading.column >= own]
    shared = [side for side in sides if side not in theirs]
    terms = [(side, other) for side in shared for other in [*features, *label, *theirs]]
    return terms + [(side, other) for side in theirs for other in [_NONE, *context]]
