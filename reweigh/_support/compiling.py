"""Compiling with numba, and keeping the result on disk where that is possible."""

from collections.abc import Callable
from typing import TypeVar

from numba import njit
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

# For arithmetic that compiled loops call. It allocates nothing, so it skips reference counting.
jitable = register_jitable(error_model="numpy", _nrt=False)


def compiled(**options: object) -> Callable[[Function], Function]:
    """numba's `njit(**options)`, with a cache wherever a folder for one can be written."""

    def decorate(function: Function) -> Function:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # numba found no such folder, as on a read-only install with no home
            return njit(**options)(function)

    return decorate


def compile_for(enclosed: Callable[..., object], function: Function) -> Function:
    """Compile a closure, with a cache file of its own for each module that it may enclose from."""
    function.__qualname__ = function.__name__ + enclosed.__module__.rpartition(".")[2]
    return compiled(error_model="numpy")(function)
