"""Compiling with numba, and keeping the result on disk."""

from collections.abc import Callable
from typing import TypeVar

from numba import njit
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., object])

# For arithmetic that compiled loops call. It allocates nothing, so it skips reference counting.
jitable = register_jitable(error_model="numpy", _nrt=False)


def compile_for(enclosed: Callable[..., object], function: Function) -> Function:
    """Compile a closure, with a cache file of its own for each module that it may enclose from."""
    function.__qualname__ = function.__name__ + enclosed.__module__.rpartition(".")[2]
    return njit(cache=True, error_model="numpy")(function)
