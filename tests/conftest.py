"""Fixtures for every area. Tests on Postgres run when POSTGRES_URL names a server."""

import gc
import os
import ssl
from contextlib import ExitStack

import pytest
from support.databases import new_postgres_database
from support.fake_model import FakeModel
from support.servers import Server


def pytest_configure():
    """Each httpx client would spend 80 ms on a file of certificates. A folder is read on demand."""
    os.environ.pop("SSL_CERT_FILE", None)
    os.environ.setdefault("SSL_CERT_DIR", ssl.get_default_verify_paths().openssl_capath)


def pytest_collection_finish():
    """Spare the garbage collector the imported modules and the collected tests."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def postgres_url():
    with new_postgres_database() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """An empty database of each kind."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'threads.db'}"


@pytest.fixture
def serve(tmp_path):
    """Start a server of this test's own: `serve("core", mode="delta")`."""
    with ExitStack() as stack:
        yield lambda project, **options: stack.enter_context(Server(project, tmp_path, **options))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Return a server that tests share: `shared_server("core", "delta", "postgres")`."""
    servers = {}
    with ExitStack() as stack:

        def get(project, mode="full", database="sqlite"):
            key = project, mode, database
            if key not in servers:
                is_postgres = database == "postgres"
                url = stack.enter_context(new_postgres_database()) if is_postgres else None
                server = Server(project, tmp_path_factory.mktemp("server"), mode=mode, database=url)
                servers[key] = stack.enter_context(server)
            return servers[key]

        yield get


@pytest.fixture(scope="session")
def fake_model():
    with FakeModel() as model:
        yield model


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory, fake_model):
    """Return a shared server of the project `agent`, on `fake_model` with 4,000 tokens of context.

    `agent_server("delta", "text")` is on Postgres, if there is one.
    """
    servers = {}
    with ExitStack() as stack:

        def get(mode="full", protocol="native"):
            if (mode, protocol) not in servers:
                is_postgres = protocol == "text" and os.environ.get("POSTGRES_URL")
                url = stack.enter_context(new_postgres_database()) if is_postgres else None
                env = fake_model.environment(tool_protocol=protocol, context_tokens=4000)
                folder = tmp_path_factory.mktemp("server")
                server = Server("agent", folder, mode=mode, database=url, env=env)
                servers[mode, protocol] = stack.enter_context(server)
            return servers[mode, protocol]

        yield get
