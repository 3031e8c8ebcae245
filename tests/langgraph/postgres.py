"""Starts a PostgreSQL server of the tests' own, which listens only on a socket in its folder."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def postgres_server():
    """Yield a connection string."""
    found = [shutil.which("pg_ctl"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))]
    pg_ctl = next(filter(None, found), None)
    if pg_ctl is None:
        pytest.skip("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*words):
            command = [pg_ctl, "--silent", "-D", f"{folder}/data", *words]
            subprocess.run(command, user=user, cwd=folder, check=True, timeout=50)

        control("init", "-o", "--auth=trust --no-sync --username=postgres --encoding=UTF8")
        options = f"-k {folder} -c listen_addresses='' -c fsync=off"
        control("start", "-l", f"{folder}/log", "-o", options)
        try:
            yield f"host={folder} user=postgres"
        finally:
            control("stop", "-m", "immediate")
