"""Compiling with numba, and keeping the result on disk where that is possible."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable

from reweigh._support.documents import fingerprint

Function = TypeVar("Function", bound=Callable[..., object])

# For arithmetic that compiled loops call. It allocates nothing, so it skips reference counting.
jitable = register_jitable(error_model="numpy", _nrt=False)

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"\n(?:from|import) ([\w.]+)")


def compiled(**options: object) -> Callable[[Function], Function]:
    """numba's `njit(**options)`, with a cache wherever a folder for one can be written."""

    def decorate(function: Function) -> Function:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError):  # no such folder, as on a read-only install with no home
            dispatcher._cache = _SourceCache(function)
        return dispatcher

    return decorate


class _SourceCache(FunctionCache):
    """numba's own watches only the outer function's file, and lets a failed write stop the run."""

    def _index_key(self, signature: object, codegen: object) -> object:
        # Each key gets files of its own. A shared index is written before the code that it names,
        # so after a failed write, or beside a second writer, it can lead to other code.
        key = super()._index_key(signature, codegen)
        name = f"{self._impl.filename_base}.{fingerprint(key)}.{_source_digest()}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, _source_digest())
        return key

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, result: object) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            for path in Path(self.cache_path).glob("*.nb[ic]"):
                if _source_digest() not in path.name:
                    path.unlink(missing_ok=True)  # pip leaves these behind on an upgrade
            super().save_overload(signature, result)


@cache
def _source_digest() -> str:
    """Of all that can get into compiled code: the modules that compile, and what they import."""
    sources = {
        ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts): path.read_bytes()
        for path in _PACKAGE.rglob("*.py")
    }
    imports = {name: {*map(bytes.decode, _IMPORT.findall(sources[name]))} for name in sources}
    reached: set[str] = set()
    new = {name for name in sources if __name__ in imports[name] or b" numba" in sources[name]}
    while new:
        reached |= new
        prefixes = tuple({f"{other}." for name in new for other in imports[name]})
        new = {name for name in sources if f"{name}.".startswith(prefixes)} - reached
    return fingerprint(*(sources[name] for name in sorted(reached)))
