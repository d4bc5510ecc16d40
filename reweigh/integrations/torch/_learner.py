"""`TorchLearner`: which rounds train a module, which stop it, and on what risk."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import cast

import numpy as np
import torch

from reweigh._support.validation import real_number, whole_number
from reweigh.integrations.torch._descent import Descent, Examples
from reweigh.integrations.torch._network import Conversion, InputScaling
from reweigh.learning.objectives import PenalisedRisk, PlainRisk, SelfNormalisedRisk
from reweigh.learning.task import (
    RuleLearner,
    Task,
    TaskLearner,
    checked_scores,
    fit_criteria,
)
from reweigh.models.pairs import context_keys
from reweigh.policy.graph import GraphPolicy
from reweigh.policy.scorers import Scorer, as_features

_OBJECTIVES = "plain", "self-normalised", "variance"
_MANY_UNITS, _MANY_CONTEXTS = 12, 200
_CUT_SHORT = (
    "The time limit cut the training short, so this is the best network found by then, and "
    "another run may give another."
)
_random_state = threading.RLock()  # torch has one for all threads


@dataclass(frozen=True, repr=False)
class TorchLearner(RuleLearner[GraphPolicy], TaskLearner):
    """Trains a module of your own to minimise the weighted risk of the softmax of its logits.

    The policy holds the trained module as an ONNX graph, and needs no PyTorch.

    Args:
        build: `build(n_features, n_actions)` makes the module. It is given standardised features
            as float32 of shape (n, n_features), and gives logits of shape (n, n_actions).
        objective: "plain" is minus the mean score. "self-normalised" divides the weighted terms
            by the policy's mean weight. "variance" adds `penalty` standard errors.
        penalty: That number of standard errors.
        stochastic: Whether the policy draws from the softmax, or plays its likeliest action.
        epochs: The most passes over the training rounds.
        patience: Training stops after so many epochs without a lower risk on the held-out rounds.
        holdout: The later rounds' share. With 0, all rounds are trained on for all the `epochs`.
        refit: Whether to train afresh on all the rounds, for the number of epochs that did best.
        batch_size: The rounds in a step.
        learning_rate: That of AdamW at first. It falls along a cosine over the `epochs`.
        weight_decay: That of AdamW.
        seed: For the initial weights, the batches and dropout. By default it is that of `learn`.
        device: Where to train, such as "cuda". The policy runs on the CPU.
    """

    build: Callable[[int, int], torch.nn.Module]
    _: KW_ONLY
    objective: str = "plain"
    penalty: float = 1.0
    stochastic: bool = False
    epochs: int = 30
    patience: int = 10
    holdout: float = 0.2
    refit: bool = True
    batch_size: int = 256
    learning_rate: float = 0.015
    weight_decay: float = 0.1
    seed: int | None = None
    device: str | torch.device = "cpu"

    def __post_init__(self) -> None:
        if isinstance(self.build, torch.nn.Module) or not callable(self.build):
            raise ValueError(
                "build must be a function that makes the module from n_features and n_actions, "
                f"not a {type(self.build).__name__}"
            )
        if self.objective not in _OBJECTIVES:
            raise ValueError(f"objective must be one of {_OBJECTIVES}, not {self.objective!r}")
        if real_number("penalty", self.penalty, 0) != 1 and self.objective != "variance":
            raise ValueError("only objective='variance' has a penalty")
        if real_number("holdout", self.holdout, 0, 1) == 1:
            raise ValueError("a holdout of 1 leaves no round to train on")
        for name in "epochs", "patience", "batch_size":
            whole_number(name, vars(self)[name], 1)
        real_number("learning_rate", self.learning_rate, 0, strict=True)
        real_number("weight_decay", self.weight_decay, 0)
        if self.seed is not None:
            whole_number("seed", self.seed)

    def __repr__(self) -> str:
        """With no address in it, since studies and trackers go by it."""
        named = inspect.isroutine(self.build) or inspect.isclass(self.build)
        changed = (each.name for each in fields(self)[1:] if vars(self)[each.name] != each.default)
        settings = (f"{name}={vars(self)[name]!r}" for name in changed)
        name = (self.build if named else type(self.build)).__name__
        return f"TorchLearner({', '.join([name, *settings])})"

    def _fit(
        self, features: np.ndarray, scores: np.ndarray, allowed: np.ndarray | None
    ) -> GraphPolicy:
        return cast(GraphPolicy, self._learn(Task(features, scores, allowed)))

    def _learn(self, task: Task) -> Scorer:
        if task.described is not None:
            return fit_criteria(self, task, task.described)
        features, device = np.ascontiguousarray(as_features(task.contexts)), _available(self.device)
        scores, allowed = checked_scores(task.scores, len(features), task.mask)
        task, scaling = replace(task, scores=scores, mask=allowed), InputScaling(features)
        inputs = scaling(torch.tensor(features))
        whole = self._examples(task, inputs, slice(None), len(scores))
        with _seeded(task.fitting.seed if self.seed is None else self.seed, device):
            initial = self._built(inputs, scores.shape[1])
            # Untrained weights, such as a last layer of zeros, could hide a disagreement.
            tried = self._descent(initial, whole).try_out()
            conversion = Conversion(initial, scaling, features)
            conversion.policy(tried)
            later = _held_out(features, task.logged and task.logged.units, self.holdout)
            module = self._trained(initial, task, whole, later)
            return replace(conversion.policy(module), stochastic=bool(self.stochastic))

    def _built(self, inputs: torch.Tensor, n_actions: int) -> torch.nn.Module:
        """A copy, so that a module which `build` hands out twice learns nothing in between."""
        rows, (_, width) = inputs[[0, -1, 0]], inputs.shape
        if not isinstance(module := self.build(width, n_actions), torch.nn.Module):
            raise ValueError(f"build must return a torch.nn.Module, not {type(module).__name__}")
        name = type(module).__name__
        try:
            module = deepcopy(module).to("cpu", torch.float32).eval()
            with torch.no_grad():
                logits = module(rows)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"a copy of {name} cannot be run on the {width} encoded features: {error}"
            ) from error
        given = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        if given != (len(rows), n_actions):
            raise ValueError(
                f"{name} must give a logit for each row and action, here a tensor of shape "
                f"{len(rows), n_actions}, not {given}"
            )
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise ValueError(f"{name} has no parameter that can be trained")
        return module

    def _examples(
        self, task: Task, inputs: torch.Tensor, rounds: np.ndarray | slice, trained_on: int
    ) -> Examples:
        """A standard error is that of the `trained_on` rounds, whichever it is measured on."""
        risk = PlainRisk(task.scores[rounds])
        if self.objective == "variance":
            risk = PenalisedRisk(risk.scores, self.penalty / trained_on**0.5)
        elif self.objective == "self-normalised":
            if task.logged is None:
                raise ValueError(
                    "the self-normalised objective needs the importance weights, which scores do "
                    "not show: use learn(log, learner)"
                )
            risk = SelfNormalisedRisk(risk.scores, task.logged.take(rounds))
        return Examples(inputs[rounds], None if task.mask is None else task.mask[rounds], risk)

    def _descent(self, initial: torch.nn.Module, examples: Examples) -> Descent:
        module = deepcopy(initial).to(self.device)
        optimiser = torch.optim.AdamW(
            module.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, self.epochs)
        return Descent(module, schedule, examples, self.batch_size, self.stochastic)

    def _trained(
        self, initial: torch.nn.Module, task: Task, whole: Examples, later: np.ndarray
    ) -> torch.nn.Module:
        fitting, best, epochs = task.fitting, None, self.epochs
        if later.any():
            count = int((~later).sum())
            earlier, held_out = (
                self._examples(task, whole.inputs, side, count) for side in (~later, later)
            )
            descent = self._descent(initial, earlier)
            epochs = descent.stop_early(held_out, self.epochs, self.patience, fitting)
            best = descent.module
            fitting.reasons.append(
                f"Of {descent.epoch} epoch(s) on {count:,} rounds, epoch {epochs} had the least "
                f"risk on {later.sum():,} later ones, which were not trained on."
            )
        if best is None or (self.refit and fitting.deadline.left > 0):
            descent = self._descent(initial, whole)
            descent.run(epochs, fitting)
            if best is None or fitting.deadline.left > 0:
                best = descent.module
                fitting.reasons.append(
                    f"The network is from {descent.epoch} epoch(s) on all the rounds."
                )
        if fitting.deadline.left < 0:
            fitting.warnings.append(_CUT_SHORT)
        return best


def _held_out(features: np.ndarray, units: np.ndarray | None, share: float) -> np.ndarray:
    """The rounds of the last units to arrive, or else of the last contexts, or else the last.

    A network can learn a unit or a context by heart. But a few contexts are all that there will
    ever be, and then that is what it should do.
    """
    groups = np.arange(len(features))
    if units is not None and len(np.unique(units)) >= _MANY_UNITS:
        groups = units
    elif len(np.unique(contexts := context_keys(features))) >= _MANY_CONTEXTS:
        groups = contexts
    _, arrivals, group = np.unique(groups, return_index=True, return_inverse=True)
    return arrivals[group] > np.sort(arrivals)[-1 - int(share * len(arrivals))]


def _available(name: str | torch.device) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise ValueError(f"cannot train on the device {name!r}: {cause}") from error
    return torch.device(name)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Torch draws from this seed, and afterwards goes on from where it was."""
    count = 0 if device.type == "cpu" else torch.get_device_module(device).device_count()
    with _random_state, torch.random.fork_rng(range(count), device_type=device.type):
        start = int(np.random.SeedSequence(seed).generate_state(1)[0])
        # `torch.manual_seed` reaches every device, whether or not its state was put aside.
        (torch if count else torch.default_generator).manual_seed(start)
        with torch.enable_grad():
            yield
