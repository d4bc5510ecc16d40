"""Scratch files go even if their process is killed, because a small second process outlives it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Its input ends when the process that started it dies, in whatever way.
_PROGRAM = """
import sys
lines = sys.stdin.readlines()
import glob, json, os, shutil
for line in lines:
    for path in glob.glob(glob.escape(json.loads(line)) + "*"):
        (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
"""
_on_duty: list[subprocess.Popen[bytes]] = []


@contextmanager
def janitor() -> Iterator[None]:
    """For the command line: a library call starts no process behind its caller's back."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _PROGRAM],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a signal to the whole job must spare it
    ) as process:
        _on_duty.append(process)
        try:
            yield
        finally:
            _on_duty.remove(process)
            process.kill()


def remove_after_death(scratch: str | os.PathLike[str]) -> None:
    """Have this unique, absolute path removed, with all that is named after it, upon a kill."""
    for process in _on_duty:
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            process.stdin.write(f"{json.dumps(os.fspath(scratch))}\n".encode())
