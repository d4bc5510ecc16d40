"""Which of a command's arguments are its inputs, so that no command can overwrite one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from reweigh._support.files import read_only, require_writable

_OUTPUT_FILES, _OUTPUT_FOLDER = ("out", "report"), "folder"
# These take a file or a name. A folder of that name, as in `study rates --out rates`, is no input.
_FILES_OR_NAMES = ("policy", "baseline", "reference", "agent", "name")


@contextmanager
def sparing_inputs(options: Mapping[str, object]) -> Iterator[None]:
    """Refuse any write to an input. The output files are tried at once, before any long work."""
    inputs = [
        path
        for name, given in options.items()
        if name not in (*_OUTPUT_FILES, _OUTPUT_FOLDER)
        for value in (given if isinstance(given, list | tuple) else [given])
        if (path := _input(name, value))
    ]
    with read_only(inputs):
        outputs = [each for each in map(options.get, _OUTPUT_FILES) if isinstance(each, Path)]
        if len({require_writable(path).resolve() for path in outputs}) < len(outputs):
            raise ValueError(f"{outputs[0]} is named for two outputs; one would be overwritten")
        yield


def _input(option: str, value: object) -> str | Path | None:
    if not isinstance(value, str):
        return value if isinstance(value, Path) else None
    if option.endswith("_arg"):
        option, _, value = (part.strip() for part in value.partition("="))
    elif option not in ("arguments", *_FILES_OR_NAMES):
        return None
    # The logs of `compare`, and a table env's data, may be folders.
    return value if option in ("arguments", "data") or os.path.isfile(value) else None  # noqa: PTH113
