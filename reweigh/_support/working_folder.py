"""Users' modules in the working folder, which a command finds and a library does not."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

# A study's workers inherit the folder in `sys.path`, and learn from this which entry it is.
_VARIABLE = "REWEIGH_WORKING_FOLDER"


def search_working_folder() -> None:
    """Look there for what is not installed, unless the user has put it on the path."""
    folder = os.getcwd()
    # `python -m` puts it first, where it would shadow even the standard library.
    if sys.argv[0] == "-m" and not sys.flags.safe_path and _is_foreign(folder):
        del sys.path[0]
    if folder not in sys.path:
        sys.path.append(folder)
        os.environ[_VARIABLE] = folder


def hide_working_folder_from_libraries() -> None:
    if folder := os.environ.get(_VARIABLE):
        sys.path_importer_cache[folder] = _UsersFinder(folder)


def _is_foreign(folder: str) -> bool:
    """Whether reweigh itself was found elsewhere."""
    return not __file__.startswith(os.path.join(folder, "reweigh", ""))


class _UsersFinder:
    """As it loads, numba tries `import coverage`, and torch tries dozens of such names."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._finder = sys.path_hooks[-1](folder)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        frame: FrameType | None = sys._getframe()
        while frame and not (frame.f_code.co_name == "<module>" and "__file__" in frame.f_globals):
            frame = frame.f_back
        if frame and not self._is_users(frame.f_globals["__name__"], frame.f_globals["__file__"]):
            return None
        return self._finder.find_spec(name, target)

    def _is_users(self, module: str, file: str) -> bool:
        # Not just any file below the folder, which may hold a virtual environment.
        home = os.path.join(self._folder, module.partition(".")[0])
        return module == "__main__" or file.startswith((home + os.sep, home + "."))
