"""Work on a Dask cluster: a study's cells, or a log's stretches. Use it through `cluster=`."""

import logging
import pickle
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TypeVar

from reweigh._support.spreading import Cluster, HasScheduler, source_digest
from reweigh._support.validation import missing_extra

try:
    import dask
    import distributed
except ImportError as error:
    raise missing_extra("Dask", "dask") from error

__all__: list[str] = []

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_IN_FLIGHT = 4096
_UNSEEN = FileNotFoundError, PermissionError
_AHEAD = 4  # pieces for each thread, whose results may have to wait for an earlier one
_PATIENCE = 5  # seconds between looks at how many workers there are


def _map_unordered(
    function: Callable[[Item], Result], items: Sequence[Item], cluster: Cluster
) -> Iterator[Result]:
    """Results as they finish. The scheduler hands a dead worker's items to the others."""
    with _connected(cluster) as client, _explained(client, "cell", "run the study again to resume"):
        _threads(client)
        waiting, pending = iter(items), distributed.as_completed(loop=client.loop)
        in_flight: set[distributed.Future] = set()
        try:
            while True:
                for item in islice(waiting, _MOST_IN_FLIGHT - len(in_flight)):
                    in_flight.add(future := _submitted(client, partial(function, item)))
                    pending.add(future)
                if not in_flight:
                    return
                future = next(pending)
                yield future.result()
                in_flight.remove(future)
        finally:
            for future in in_flight:
                future.release()


class _ClusterPool:
    """The scheduler keeps each task, and hands a dead worker's to the others."""

    def __init__(self, client: distributed.Client) -> None:
        self._client = client

    def map(self, task: bytes, items: Iterable[object]) -> Iterator[object]:
        client, waiting, digest = self._client, iter(items), source_digest()

        # Defined here, it is sent whole, and so runs where reweigh is another version or absent.
        def run(item: bytes, task: bytes) -> object:
            try:
                from reweigh._support import spreading

                is_same = spreading.source_digest() == digest
            except ImportError:
                is_same = False
            if not is_same:
                raise ValueError(
                    "a worker of the cluster lacks reweigh, or has another version of it. Install "
                    "this one on every worker, and start them again"
                )
            try:
                return spreading.run_task(task, pickle.loads(item))
            except (OSError, ValueError) as error:
                if not isinstance(cause := error.__cause__ or error, _UNSEEN):
                    raise
                raise ValueError(
                    f"a worker of the cluster cannot open {cause.filename}: {cause.strerror}. "
                    "Every worker must see the files at the same path, as on a shared disk"
                ) from None

        with _explained(client, "piece of the work", "nothing was written, so run it again"):
            shared, futures = _submitted(client, partial(bytes, task)), deque[distributed.Future]()
            try:
                threads = _threads(client)
                while True:
                    for item in islice(waiting, max(_AHEAD * max(threads, 1) - len(futures), 0)):
                        futures.append(_submitted(client, partial(run, pickle.dumps(item)), shared))
                    if not futures:
                        return
                    try:
                        futures[0].exception(_PATIENCE)
                    except TimeoutError:
                        threads = _threads(client)
                    else:
                        yield futures.popleft().result()
            finally:
                for future in (shared, *futures):
                    future.release()


@contextmanager
def _cluster_pool(cluster: Cluster) -> Iterator[_ClusterPool]:
    with _connected(cluster) as client:
        yield _ClusterPool(client)


def _threads(client: distributed.Client) -> int:
    if not (count := sum(client.nthreads().values())):
        warnings.warn("The cluster has no workers yet; the work waits for one.", stacklevel=2)
    return count


def _submitted(
    client: distributed.Client, task: Callable[..., object], *inputs: distributed.Future
) -> distributed.Future:
    """`task` holds any other arguments itself, or Dask would read tuples in them as tasks."""

    # On the client's own thread, which goes through all futures when it loses the scheduler.
    async def submit() -> distributed.Future:
        if client.status != "running":
            raise distributed.CancelledError
        # Dask's advice on a large one is for its author: only a task outlives its worker.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return client.submit(task, *inputs, key=f"reweigh-{uuid.uuid4().hex}")

    return client.sync(submit)


@contextmanager
def _explained(client: distributed.Client, piece: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker as error:
        raise ChildProcessError(
            f"one {piece} killed several workers in turn, perhaps for lack of memory."
        ) from error
    except Exception as error:
        if client.status == "running" and not isinstance(error, distributed.CancelledError):
            raise
        raise ChildProcessError(f"the cluster went away: {remedy}.") from error


@contextmanager
def _connected(cluster: Cluster) -> Iterator[distributed.Client]:
    """A client for an address or a cluster object. A caller's own client is left open."""
    if isinstance(cluster, distributed.Client):
        yield cluster
        return
    address = cluster.scheduler_address if isinstance(cluster, HasScheduler) else cluster
    # Given no address, Dask would start a cluster of its own.
    if not isinstance(address, str) or not address.strip():
        raise ValueError(f"cluster must be a Dask scheduler's address or a Client, not {cluster!r}")
    try:
        client = distributed.Client(cluster, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot reach a Dask scheduler at {address!r}: {error}") from error
    # Dask logs a traceback for each try at a scheduler that has gone, which is reported anyway.
    with distributed.utils.silence_logging_cmgr(logging.CRITICAL), client:
        yield client
