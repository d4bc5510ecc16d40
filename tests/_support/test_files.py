import errno
import os
import subprocess
import sys

import pytest

from reweigh._support.files import atomic_path, require_writable, sole_writer

HOLDER = """
import sys
from reweigh._support.files import sole_writer
with sole_writer(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_lock(tmp_path):
    out, pipe = tmp_path / "log [1].parquet", subprocess.PIPE
    out.write_text("old")
    (link := tmp_path / "link").symlink_to(out)
    command = [sys.executable, "-c", HOLDER, out]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        with pytest.raises(ValueError, match="link is locked"), sole_writer(link):
            pass
        holder.kill()
    with sole_writer(out), pytest.raises(ValueError, match="is locked"), sole_writer(out):
        pass
    assert (set(tmp_path.iterdir()), out.read_text()) == ({out, link}, "old")


def test_an_unwritable_output_is_found_at_once(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for name in ("", "pipe", "file/policy.rwp", "x" * 250):
        with pytest.raises(ValueError, match=f"cannot write {tmp_path / name}: "):
            require_writable(tmp_path / name)
    require_writable(tmp_path / "new" / "policy.rwp")
    assert list((tmp_path / "new").iterdir()) == []


def test_a_failed_write_names_the_users_file_and_keeps_the_old_one(tmp_path):
    (out := tmp_path / "policy.rwp").write_text("old")
    with pytest.raises(OSError) as failure, atomic_path(out) as scratch:
        scratch.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device", str(scratch))
    assert str(failure.value) == f"cannot write {out}: No space left on device"
    assert failure.value.errno == errno.ENOSPC
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "old")
