"""A real PgBouncer in front of a test's database."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import sqlalchemy as sa

from support.servers import eventually


def _program():
    if found := shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin"):
        return found
    assert os.environ.get("REQUIRE_PGBOUNCER") != "1", "pgbouncer is not installed"
    pytest.skip("pgbouncer is not installed")


def tracks_prepared_statements():
    """Whether this PgBouncer has the setting `max_prepared_statements`."""
    printed = subprocess.check_output([_program(), "--version"], text=True)
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", printed).groups())) >= (1, 21)


@contextmanager
def pgbouncer(database, **settings):
    """Yield the URL of `database` through a pooler. By default it tracks no statements."""
    url = sa.make_url(database)
    if tracks_prepared_statements():
        settings.setdefault("max_prepared_statements", 0)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    target = f"host={url.host} port={url.port or 5432} user={url.username}"
    target += f" password={url.password}" if url.password else ""
    settings |= {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
    lines = ["[databases]", f"{url.database} = {target}", "[pgbouncer]", "auth_type = any"]
    lines += [f"{key} = {value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "pgbouncer.ini"), Path(folder, "log")
        config.write_text("\n".join(lines) + "\n")
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if user:
            shutil.chown(folder, user)
            shutil.chown(config, user)
        with log.open("w") as output:
            process = subprocess.Popen([_program(), config], stderr=output, user=user)

        def is_up():
            assert process.poll() is None, log.read_text()
            return "process up" in log.read_text()

        try:
            eventually(is_up)
            yield url.set(host="127.0.0.1", port=port).render_as_string(hide_password=False)
        finally:
            process.kill()
            process.wait()
