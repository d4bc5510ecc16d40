"""Threads for the tree search, with the flag that stops them at a time limit or on Ctrl-C."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Self, TypeVar

import numpy as np

T = TypeVar("T")

_WORTH_A_THREAD = 0.0005  # seconds of work
_UNNOTICED = 0.05


class SearchThreads:
    """Runs kernels that release the GIL and look at `stop` as they go.

    Long work never runs on the calling thread, which stays free to take a KeyboardInterrupt.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stop = np.zeros(1, np.uint8)
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="reweigh-tree")
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop.fill(1)
        if self._timer:
            self._timer.cancel()
        self._pool.shutdown(cancel_futures=True)

    @property
    def stopped(self) -> bool:
        return bool(self.stop[0])

    def stop_after(self, seconds: float) -> None:
        if math.isfinite(seconds):
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self.stop.fill, [1])
            self._timer.start()

    def shares(self, seconds: float) -> int:
        """Into how many parts work of this length is worth dividing."""
        return max(1, min(self.threads, int(seconds / _WORTH_A_THREAD)))

    def map(
        self, kernel: Callable[..., T], tasks: Sequence[Sequence[object]], seconds: float
    ) -> list[T]:
        """`kernel(*task, stop)` for each task, which all together should take about `seconds`."""
        if self.shares(seconds) == 1 and seconds < _UNNOTICED:
            return [kernel(*task, self.stop) for task in tasks]
        results: dict[int, T] = {}
        waiting = enumerate(tasks)  # shared: a future for each task would cost more than some do

        def work() -> None:
            for index, task in waiting:
                results[index] = kernel(*task, self.stop)

        futures = [self._pool.submit(work) for _ in range(min(self.threads, len(tasks)))]
        while wait(futures, _UNNOTICED).not_done:
            pass  # on Windows, a wait without a timeout is deaf to Ctrl-C
        for future in futures:
            future.result()
        return [results[index] for index in range(len(tasks))]
