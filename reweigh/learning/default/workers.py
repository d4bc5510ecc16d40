"""Threads that fit models side by side, and the deadline at which they give up."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self, TypeVar

import numba
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_UNNOTICED = 0.05  # seconds; on Windows, a wait without a timeout is deaf to Ctrl-C


class OutOfTime(Exception):
    """Unwinds a fit whose deadline has passed."""


@dataclass
class Deadline:
    at: float = math.inf  # on the monotonic clock

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return self.at - time.monotonic()

    def share(self, share: float) -> Self:
        """The deadline for a stage that may use this share of the time that is left."""
        return self.after(share * self.left)


_deadline: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def check_time() -> None:
    """Long fits call this between their steps."""
    if (deadline := _deadline.get()) and deadline.left < 0:
        raise OutOfTime


class Workers:
    """Runs each task on one thread, so that no result depends on the number of threads.

    There are as many as both numba and BLAS may use, which respects a process's affinity,
    `OMP_NUM_THREADS` and the limits that joblib sets in its own workers.
    """

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline  # of the tasks that are submitted next
        self.cut_short = False
        self._deadlines: dict[Future, Deadline] = {}

    def __enter__(self) -> Self:
        blas = ThreadpoolController().select(user_api="blas")
        threads = min([numba.config.NUMBA_NUM_THREADS, *(b["num_threads"] for b in blas.info())])
        self._limit = blas.limit(limits=1)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="reweigh-learn")
        return self

    def __exit__(self, *error: object) -> None:
        for deadline in self._deadlines.values():
            deadline.at = -math.inf
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._limit.restore_original_limits()

    def submit(self, task: Callable[[], T]) -> Future[T]:
        deadline = Deadline(self.deadline.at)

        def run() -> T:
            _deadline.set(deadline)
            check_time()
            return task()

        future = self._pool.submit(run)
        self._deadlines[future] = deadline
        return future

    def result(self, future: Future[T]) -> T | None:
        """The task's result, or None once its deadline has passed without one."""
        deadline = self._deadlines[future]
        while not future.done() and deadline.left > 0:
            wait([future], min(_UNNOTICED, deadline.left))
        del self._deadlines[future]
        if future.done() and not isinstance(future.exception(), OutOfTime):
            return future.result()
        self.cut_short = True
        return None
