import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def postgres():
    """A connection to a PostgreSQL server of the tests' own, on loopback."""
    debian = [*map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if not (found := shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *debian]))):
        give_up = pytest.fail if os.environ.get("REWEIGH_REQUIRE_POSTGRES") else pytest.skip
        give_up("PostgreSQL's server is not installed")
    import psycopg

    # It refuses to run as root, and only their owner may enter pytest's own folders.
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(found).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True)

        if user:
            shutil.chown(folder, user)
        run("initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-A", "trust", "-U", "tests")
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        options = f"-F -h 127.0.0.1 -p {port} -c unix_socket_directories="
        run("pg_ctl", "start", "--wait", "-o", options, "-l", "server.log")
        try:
            with psycopg.connect(
                host="127.0.0.1", port=port, user="tests", dbname="postgres", autocommit=True
            ) as connection:
                yield connection
        finally:
            run("pg_ctl", "stop", "--mode", "immediate")
