"""A study's cells on a Dask cluster. Use it through `run_study(cluster=)` or `--cluster`."""

import logging
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Protocol, TypeAlias, TypeVar, runtime_checkable

from reweigh._support.validation import missing_extra

try:
    import distributed
except ImportError as error:
    raise missing_extra("Dask", "dask") from error

__all__: list[str] = []


@runtime_checkable
class _HasScheduler(Protocol):
    """Any of Dask's cluster managers, which have no common base."""

    @property
    def scheduler_address(self) -> str: ...


Cluster: TypeAlias = str | distributed.Client | _HasScheduler
Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_IN_FLIGHT = 4096


def _map_unordered(
    function: Callable[[Item], Result], items: Sequence[Item], cluster: Cluster
) -> Iterator[Result]:
    """Results as they finish. The scheduler hands a dead worker's items to the others."""
    with _connected(cluster) as client:
        if not client.nthreads():
            warnings.warn("The cluster has no workers yet; the study waits for one.", stacklevel=2)
        waiting, run = enumerate(items), uuid.uuid4().hex
        pending = distributed.as_completed(loop=client.loop)
        in_flight: set[distributed.Future] = set()

        # On the client's own thread, which goes through all futures when it loses the scheduler.
        async def submit(index: int, item: Item) -> distributed.Future:
            if client.status != "running":
                raise distributed.CancelledError
            task = partial(function, item)  # or Dask would read tuples in it as tasks
            return client.submit(task, key=f"cell-{run}-{index}")

        try:
            while True:
                for index, item in islice(waiting, _MOST_IN_FLIGHT - len(in_flight)):
                    in_flight.add(future := client.sync(submit, index, item))
                    pending.add(future)
                if not in_flight:
                    return
                future = next(pending)
                yield future.result()
                in_flight.remove(future)
        except distributed.KilledWorker as error:
            raise OSError(
                "one cell killed several workers in turn, perhaps for lack of memory."
            ) from error
        except Exception as error:
            if client.status == "running" and not isinstance(error, distributed.CancelledError):
                raise
            raise OSError("the cluster went away: run the study again to resume.") from error
        finally:
            for future in in_flight:
                future.release()


@contextmanager
def _connected(cluster: Cluster) -> Iterator[distributed.Client]:
    """A client for an address or a cluster object. A caller's own client is left open."""
    if isinstance(cluster, distributed.Client):
        yield cluster
        return
    address = cluster.scheduler_address if isinstance(cluster, _HasScheduler) else cluster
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
