"""How the process of the `reweigh` command starts, finds users' modules, and ends on a failure.

The package imports NumPy and Gymnasium before the command's `main` is reached, so this runs first.
"""

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType, TracebackType

# As Python and NumPy, DuckDB, torch and the system say it. Few of them raise a MemoryError.
_NO_MEMORY = (
    "MemoryError",
    "OutOfMemoryException",
    "can't allocate memory",
    "can't start new thread",
    "failed to map segment",
)
_interrupted = False


def prepare_process() -> None:
    """Only in the command and its workers, and not in a program that imports reweigh."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # as it is until Python has found the module
        program = sys.orig_argv[-len(sys.argv) :][0].removeprefix("-m")
    if os.path.basename(program) in ("reweigh", "reweigh.exe"):
        sys.excepthook = _last_resort
        search_working_folder()
        _remember_interrupts()
    hide_working_folder_from_libraries()


def report_failure(error: BaseException) -> int | None:
    """Print one message and give the exit status, unless the error looks like a bug."""
    # An extension module that is interrupted as it loads raises some other error.
    if _interrupted or isinstance(error, KeyboardInterrupt):
        message, status = "Interrupted.", 130
    elif any(sign in f"{type(error).__name__}: {error}" for sign in _NO_MEMORY):
        message, status = f"Error: out of memory. {error}".splitlines()[0].strip(), 2
    elif isinstance(error, ValueError | OSError | ImportError):
        message, status = f"Error: {error}", 2
    else:
        return None
    with suppress(OSError):
        print(message, *getattr(error, "__notes__", ()), file=sys.stderr)
    return status


def drop_unwritable_output() -> None:
    """Or else Python tries it again as it exits, and prints that failure too."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _last_resort(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if status := report_failure(error):
        sys.exit(status)
    sys.__excepthook__(kind, error, trace)
    sys.exit(70)  # Python's own 1 would pass for a requirement that is not met


def _remember_interrupts() -> None:
    import signal
    import threading

    def interrupt(number: int, frame: FrameType | None) -> None:
        global _interrupted
        _interrupted = True
        raise KeyboardInterrupt

    def ignored(failure: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception in a finalizer or in a callback from C, so it is sent again.
        if failure.exc_type is KeyboardInterrupt:
            again = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
            again.daemon = True
            again.start()
        elif not _interrupted:
            sys.__unraisablehook__(failure)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = ignored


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
