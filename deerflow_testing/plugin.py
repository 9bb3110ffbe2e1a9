"""The pytest plugin. Until a test asks for a server, it imports nothing that pytest has not."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient

    from deerflow_testing.pool import ServerPool
    from deerflow_testing.server import Server


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("deerflow", "testing against a deerflow-threads server")
    group.addoption(
        "--deerflow-mode",
        choices=["full", "delta", "both"],
        help="The checkpoint mode of tests whose marker names none. Default: the project's.",
    )
    group.addoption(
        "--deerflow-postgres",
        metavar="URL",
        help="Create scratch databases on this Postgres server, instead of SQLite files. "
        "Default: $DEERFLOW_TEST_POSTGRES_URL.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "deerflow(**options): the options of this test's server, such as mode='both'"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "deerflow_mode" in metafunc.fixturenames and _mode_of(metafunc.definition) == "both":
        metafunc.parametrize("deerflow_mode", ["full", "delta"], indirect=True)


@pytest.fixture(scope="session")
def deerflow_options() -> dict[str, Any]:
    """The options of every server. Override it in a conftest.py, in any scope."""
    return {}


@pytest.fixture
def deerflow_mode(request: pytest.FixtureRequest) -> str | None:
    """The checkpoint mode that this test asks for, or None for the project's own."""
    return getattr(request, "param", None) or _mode_of(request.node)


@pytest.fixture
def deerflow_serve(
    request: pytest.FixtureRequest,
    deerflow_options: dict[str, Any],
    deerflow_mode: str | None,
    _deerflow_pool: ServerPool,
) -> Iterator[Callable[..., Server]]:
    """A function that takes options, and returns one more server for this test."""
    config = request.config
    postgres = config.getoption("deerflow_postgres") or os.environ.get("DEERFLOW_TEST_POSTGRES_URL")
    defaults = {"folder": _folder_of(request), "postgres": postgres or None}
    marked = _marked(request.node) | ({"mode": deerflow_mode} if deerflow_mode else {})

    def serve(**given: Any) -> Server:
        __tracebackhide__ = True
        options = _merged(defaults, deerflow_options, marked, given)
        for name in ("folder", "project", "config"):
            if options.get(name) is not None:
                options[name] = config.rootpath / options[name]
        return _deerflow_pool.acquire(**options)

    yield serve
    _deerflow_pool.release_all()


@pytest.fixture
def deerflow_server(deerflow_serve: Callable[..., Server]) -> Server:
    """The project's server, on a scratch database that has nothing of other tests."""
    from deerflow_testing.process import ModeUnavailableError, ServerError

    try:
        return deerflow_serve()
    except ModeUnavailableError as error:
        pytest.skip(str(error))
    except ServerError as error:
        problem = str(error)
    pytest.fail(problem, pytrace=False)


@pytest.fixture
def deerflow_client(deerflow_server: Server) -> SyncLangGraphClient:
    """The SDK's sync client, for `deerflow_server`."""
    return deerflow_server.client


@pytest.fixture
def deerflow_async_client(deerflow_server: Server) -> LangGraphClient:
    """The SDK's async client, for `deerflow_server`. It works on any event loop."""
    return deerflow_server.async_client


@pytest.fixture(scope="session")
def _deerflow_pool(pytestconfig: pytest.Config) -> Iterator[ServerPool]:
    from deerflow_testing.pool import ServerPool

    pool = ServerPool()
    pytestconfig.pluginmanager.register(pool)  # only now, so other runs do not pay for its hook
    yield pool
    pytestconfig.pluginmanager.unregister(pool)
    pool.close()


def _marked(node: pytest.Item) -> dict[str, Any]:
    """A test's marker beats its class's, and that beats its module's."""
    marks = [*node.iter_markers("deerflow")]
    if any(mark.args for mark in marks):
        pytest.fail('The marker deerflow takes only keywords, such as mode="both"', pytrace=False)
    return _merged(*(dict(mark.kwargs) for mark in reversed(marks)))


def _mode_of(node: pytest.Item) -> str | None:
    mode: str | None = _marked(node).get("mode") or node.config.getoption("deerflow_mode")
    return mode


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    """Later options replace earlier ones, except that their variables add up."""
    options = {name: value for layer in layers for name, value in layer.items()}
    env = {name: value for layer in layers for name, value in (layer.get("env") or {}).items()}
    return options | {"env": env}


def _folder_of(request: pytest.FixtureRequest) -> Path:
    """Return the folder of the project that the test's file lies in, or else pytest's root."""
    for folder in request.path.parents:
        if (folder / "langgraph.json").is_file() or (folder / "deerflow.yaml").is_file():
            return folder
    return request.config.rootpath
