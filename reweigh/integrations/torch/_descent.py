"""Gradient steps on a risk, an epoch at a time."""

import math
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from reweigh.learning.default.workers import Deadline
from reweigh.learning.objectives import Gains, PlainRisk
from reweigh.learning.task import Fitting, advantages
from reweigh.models.basis import centre_and_spread
from reweigh.policy.selectors import one_hot_best, softmax

_FEWEST_STEPS = 32  # in an epoch, for which a short log is passed over several times
_TRIAL_STEPS = 3
_BARRIER, _FADE = 0.3, 0.75  # its strength at first, and what is left of it after each epoch
_ROWS_AT_ONCE = 4096


class Examples(NamedTuple):
    inputs: torch.Tensor
    allowed: np.ndarray | None
    risk: PlainRisk


@dataclass
class Descent:
    """One module on one set of rounds. Risks are reported for the policy that would be served."""

    module: torch.nn.Module
    schedule: torch.optim.lr_scheduler.LRScheduler  # which holds the optimiser
    examples: Examples
    batch_size: int
    stochastic: bool
    epoch: int = 0

    def __post_init__(self) -> None:
        self._device = next(self.module.parameters()).device
        self._logits = self._logits_of(self.examples)

    def try_out(self) -> torch.nn.Module:
        try:
            self._descend(self._batches()[:_TRIAL_STEPS], Deadline())
        except RuntimeError as error:
            raise ValueError(f"{type(self.module).__name__} cannot be trained: {error}") from error
        return self.module

    def run(self, epochs: int, fitting: Fitting) -> None:
        for _ in range(epochs):
            risk = self._next_epoch(fitting.deadline)
            fitting.report({"epoch": self.epoch, "risk_on_all": risk})
            if fitting.deadline.left < 0:
                return

    def stop_early(self, held_out: Examples, epochs: int, patience: int, fitting: Fitting) -> int:
        """The last epoch with the least held-out risk, to whose weights the module goes back."""
        risks: list[float] = []
        for _ in range(epochs):
            risk = self._next_epoch(fitting.deadline)
            risks.append(self._risk(held_out, self._logits_of(held_out)))
            fitting.report({"epoch": self.epoch, "risk": risk, "held_out_risk": risks[-1]})
            if risks[-1] == min(risks):
                best, weights = self.epoch, deepcopy(self.module.state_dict())
            if np.argmin(risks) < len(risks) - patience or fitting.deadline.left < 0:
                break
        self.module.load_state_dict(weights)
        return best

    def _next_epoch(self, deadline: Deadline) -> float:
        self._descend(self._batches(), deadline)
        self.schedule.step()
        self.epoch += 1
        self._logits = self._logits_of(self.examples)
        return self._risk(self.examples, self._logits)

    def _batches(self) -> list[np.ndarray]:
        """Of nearly equal sizes, since batch norm cannot take a last one of a single row."""
        rounds = len(self.examples.inputs)
        count = max(rounds // self.batch_size, 1)
        orders = (torch.randperm(rounds).numpy() for _ in range(math.ceil(_FEWEST_STEPS / count)))
        return [batch for order in orders for batch in np.array_split(order, count)]

    def _descend(self, batches: list[np.ndarray], deadline: Deadline) -> None:
        (inputs, allowed, risk), chances = self.examples, softmax(self._logits)
        gains = risk.gains(chances)
        # In these units, those of the rewards do not matter.
        spread = advantages(gains(np.arange(len(inputs)), chances), allowed).reshape(-1, 1)
        scale = float(centre_and_spread(spread)[1][0]) or 1.0
        self.module.train()
        for step, rounds in enumerate(batches):
            if deadline.left < 0 and (self.epoch or step >= _FEWEST_STEPS):
                return
            logits = self.module(inputs.index_select(0, torch.from_numpy(rounds)).to(self._device))
            slopes = self._slopes(logits.numpy(force=True).astype(float), rounds, gains, scale)
            self.schedule.optimizer.zero_grad()
            logits.backward(torch.from_numpy(slopes).to(logits))
            self.schedule.optimizer.step()

    def _slopes(
        self, logits: np.ndarray, rounds: np.ndarray, gains: Gains, scale: float
    ) -> np.ndarray:
        """Those of the risk and of a fading barrier, -mean log f(a|x), in the logits.

        An action whose chance nears 0 has no slope left to bring it back. Without the barrier, one
        that is good on average soon crowds out those that are best in a corner.
        """
        mask = self.examples.allowed
        allowed = np.ones(logits.shape, bool) if mask is None else mask[rounds]
        chances = softmax(np.where(allowed, logits, -np.inf))
        gain = gains(rounds, chances) / scale
        slopes = chances * (np.vecdot(chances, gain)[:, None] - gain)
        barrier = chances - allowed / allowed.sum(axis=1, keepdims=True)
        return (slopes + _BARRIER * _FADE**self.epoch * barrier) / len(rounds)

    def _logits_of(self, examples: Examples) -> np.ndarray:
        """With -inf for a forbidden action."""
        self.module.eval()
        with torch.no_grad():
            # Copies, since a module may change its input in place.
            parts = (
                part.to(self._device, copy=True) for part in examples.inputs.split(_ROWS_AT_ONCE)
            )
            logits = torch.cat([self.module(part).cpu() for part in parts]).double()
        if not logits.isfinite().all():
            raise ValueError(
                f"{type(self.module).__name__}'s logits are not finite at epoch {self.epoch}. "
                "Lower learning_rate, or look for a root, a logarithm or a division in its forward"
            )
        allowed = True if examples.allowed is None else examples.allowed
        return np.where(allowed, logits.numpy(), -np.inf)

    def _risk(self, examples: Examples, logits: np.ndarray) -> float:
        return examples.risk.of(softmax(logits) if self.stochastic else one_hot_best(logits))
