"""Mapping a function over the pieces of a long job: here, on this machine's cores or on a cluster.

The pieces are the same wherever they run, and results come in their order. So is the answer.
"""

import io
import multiprocessing
import os
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, runtime_checkable

from reweigh._support.documents import fingerprint

if TYPE_CHECKING:
    from typing_extensions import Buffer

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BYTES = 120_000_000  # of a function, with all that it holds
_MOST_DEATHS = 3
_IDLE_SECONDS = 120  # after which a worker ends, as it must if its parent was killed
# joblib starts workers with `python -m`, which would search the working folder first.
_ENVIRONMENT = dict.fromkeys(
    ["PYTHONSAFEPATH", *(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA"))],
    "1",
)
# Or glibc gives each block's arrays back to the system, and the next block faults them in again.
_ENVIRONMENT |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}


@runtime_checkable
class HasScheduler(Protocol):
    """Any of Dask's cluster managers, which have no common base."""

    @property
    def scheduler_address(self) -> str: ...


class DaskClient(Protocol):
    def scheduler_info(self) -> object: ...


Cluster: TypeAlias = str | DaskClient | HasScheduler


class Unsendable(ValueError):
    """Says why some work cannot leave this process."""


class Pool(Protocol):
    def map(self, task: bytes, items: Iterable[object]) -> Iterator[object]:
        """What `run_task` gives for each item, in order. Items are taken a few at a time."""
        ...


class _Cores:
    """Processes on this machine, which start when they are first needed."""

    def __init__(self) -> None:
        self._executor: Executor | None = None

    @property
    def count(self) -> int:
        import joblib

        # A process that is itself a worker, as in a study, has its share of the cores already.
        return 1 if multiprocessing.parent_process() else int(joblib.cpu_count())

    def map(self, task: bytes, items: Iterable[object]) -> Iterator[object]:
        waiting, ahead, deaths = iter(items), 2 * self.count, 0
        taken, futures = deque[object](), deque[Future]()
        while True:
            taken += islice(waiting, ahead - len(taken))
            if not taken:
                return
            try:
                for item in islice(taken, len(futures), None):
                    futures.append(self._started().submit(run_task, task, item))
                result = futures.popleft().result()
            except BrokenExecutor as error:
                self.close()
                futures.clear()
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise ChildProcessError(
                        "workers were killed again and again, perhaps for lack of memory. Set "
                        "LOKY_MAX_CPU_COUNT to use fewer of them."
                    ) from error
            else:
                taken.popleft()
                yield result

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
        self._executor = None

    def _started(self) -> Executor:
        # Unlike Python's own, these do not run the user's script again.
        from joblib.externals.loky import ProcessPoolExecutor

        self._executor = self._executor or ProcessPoolExecutor(
            self.count,
            timeout=_IDLE_SECONDS,
            initializer=os.dup2,  # what users' code prints must not get into a command's result
            initargs=(2, 1),
            env=_ENVIRONMENT,
        )
        return self._executor


_cores: ContextVar[_Cores | None] = ContextVar("cores", default=None)
_cluster: ContextVar[Pool | None] = ContextVar("cluster", default=None)
_is_in_task = ContextVar("is_in_task", default=False)


@contextmanager
def spreading(cluster: Cluster | None = None) -> Iterator[None]:
    """Within this, every `spread` uses the same workers: the cluster's, if one is given."""
    with ExitStack() as stack:
        if cluster is not None:
            from reweigh.integrations.dask import _cluster_pool

            stack.callback(
                _cluster.reset, _cluster.set(stack.enter_context(_cluster_pool(cluster)))
            )
        if _cores.get() is None:
            stack.callback(_cores.reset, _cores.set(stack.enter_context(closing(_Cores()))))
        yield


def is_on_cluster() -> bool:
    return _cluster.get() is not None and not _is_in_task.get()


def spread(
    function: Callable[[Item], Result], items: Iterable[Item], is_long: bool
) -> Iterator[Result]:
    """`map`, on the cluster if there is one. This machine's cores serve only work that `is_long`.

    A function that cannot be sent runs here. It must give the same result if it is run again.
    """
    with ExitStack() as stack:
        pool = _cluster.get() if is_on_cluster() else None
        if pool is None and is_long and not _is_in_task.get():
            cores = _cores.get() or stack.enter_context(closing(_Cores()))
            pool = cores if cores.count > 1 else None
        unfinished = deque[Item]()

        def noted(rest: Iterator[Item]) -> Iterator[Item]:
            for item in rest:
                unfinished.append(item)
                yield item

        items = iter(items)
        try:
            for result in pool.map(_packed(function), noted(items)) if pool else ():
                unfinished.popleft()
                yield result  # type: ignore[misc]
        except Unsendable as reason:
            say_done_here("The work is done", str(reason))
        for rest in (unfinished, items):
            yield from (run_here(function, item) for item in rest)


def say_done_here(what: str, reason: str) -> None:
    if is_on_cluster():
        warnings.warn(f"{what} by this process, and not on the cluster: {reason}.", stacklevel=2)


def run_here(function: Callable[[Item], Result], item: Item) -> Result:
    """One piece of work, which spreads no further."""
    token = _is_in_task.set(True)
    try:
        return function(item)
    finally:
        _is_in_task.reset(token)


def run_task(task: bytes, item: object) -> object:
    try:
        function = pickle.loads(task)
    except Exception as error:  # a user's object may raise anything
        raise Unsendable(f"the workers cannot load it ({error})") from error
    return run_here(function, item)


@cache
def source_digest() -> str:
    """Of reweigh's own source, since a checkout changes between versions."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"), key=Path.as_posix)
    return fingerprint(*(path.read_text(encoding="utf-8") for path in paths))


class _Parcel(io.BytesIO):
    def write(self, data: "Buffer", /) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_BYTES:
            raise Unsendable("it needs rounds or arrays that only this process holds")
        return super().write(data)


def _packed(function: object) -> bytes:
    import cloudpickle

    try:
        cloudpickle.dump(function, parcel := _Parcel())
    except Unsendable:
        raise
    except Exception as error:  # a user's object may raise anything
        raise Unsendable(f"it holds an object that cannot be pickled ({error})") from error
    return parcel.getvalue()
