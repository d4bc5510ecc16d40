"""A stream of rounds as under a hundred rows of means and extremes."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from reweigh.data.log import BanditLog, rounds_of
from reweigh.data.rounds import Rounds
from reweigh.evaluation.diagnostics._exploration import gammas

_WINDOWS = 60
_SHORTEST = 50
_FEW_ACTIONS = 16


class Windows:
    """Windows start short, where an agent changes fastest, and grow to 1/60 of the run."""

    def __init__(self) -> None:
        self._longest = 1000
        self._round = 0
        self._regret_so_far: float | None = 0.0
        self._open(0)

    def expect(self, total: int | None) -> None:
        if total is not None:
            self._longest = max(total // _WINDOWS, min(_SHORTEST, total // 10), 1)
            self._open(self._round)

    def add(self, block: BanditLog) -> Iterator[dict[str, float]]:
        """The row of each window that `block` completes."""
        if block.first_round != self._round:
            yield from self.close()
            # A resumed run's earlier regret was not seen.
            self._regret_so_far = None if block.first_round else 0.0
            self._open(block.first_round)
        rounds, start = rounds_of(block), 0
        while start < rounds.size:
            part = rounds.cut(start, start + self._end - self._round)
            self._sum(part, block.n_actions)
            start += part.size
            if self._round == self._end:
                yield from self.close()

    def close(self) -> Iterator[dict[str, float]]:
        """The row of the open window, if it holds any round."""
        if not (size := self._round - self._start):
            return
        row = {
            "round": self._round,
            "collect/reward": self._reward / size,
            "collect/min_propensity": self._least,
            "collect/gamma": self._gamma / size,
            "collect/gamma_max": self._gamma_max,
        }
        if self._regret is not None:
            row["collect/regret"] = self._regret / size
            if self._regret_so_far is not None:
                self._regret_so_far += self._regret
                row["collect/cumulative_regret"] = self._regret_so_far
        self._open(self._round)
        yield row

    def _open(self, start: int) -> None:
        self._start = self._round = start
        self._end = start + min(max(start // 2, _SHORTEST), self._longest)
        self._reward = self._gamma = self._gamma_max = 0.0
        self._regret: float | None = 0.0
        self._least = math.inf

    def _sum(self, part: Rounds, n_actions: int) -> None:
        gamma = _gammas(part, n_actions)
        self._round += part.size
        self._reward += float(part.rewards.sum())
        stated = part.propensities if part.densities is None else part.densities
        self._least = min(self._least, float(stated.min()))
        self._gamma += float(gamma.sum())
        self._gamma_max = max(self._gamma_max, float(gamma.max()))
        if self._regret is None or part.regrets is None:
            self._regret = None
        else:
            self._regret += float(part.regrets.sum())


class LossWindows:
    """A model may train after every step, so its losses are averaged over 1/60 of the run."""

    def __init__(self, total: int | None) -> None:
        self._length = 1000 if total is None else total // _WINDOWS
        self._sent_at = self._round = 0.0
        self._held: dict[str, list[float]] = {}

    def add(self, record: Mapping[str, float]) -> Iterator[dict[str, float]]:
        self._round = record["round"]
        for key in record.keys() - {"round"}:
            self._held.setdefault(f"losses/{key.removeprefix('train/')}", []).append(record[key])
        if self._round - self._sent_at >= self._length:
            yield from self.close()

    def close(self) -> Iterator[dict[str, float]]:
        held, self._held, self._sent_at = self._held, {}, self._round
        if held:
            yield {"losses/round": self._round} | {key: sum(x) / len(x) for key, x in held.items()}


def _gammas(rounds: Rounds, n_actions: int) -> np.ndarray:
    if rounds.probabilities is None or rounds.masks is not None or n_actions > _FEW_ACTIONS:
        return gammas(rounds, n_actions)
    # numpy is slow to reduce short rows, which would show beside the compiled loop.
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / (n_actions * np.abs(reduce(np.minimum, rounds.probabilities.T)))
