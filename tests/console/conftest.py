"""The servers and the browser of the console's tests."""

import pytest
from support.browsing import Tab, chromium
from support.databases import new_postgres_database
from support.fake_model import FakeModel
from support.servers import Server


@pytest.fixture(scope="session")
def model():
    with FakeModel() as model:
        yield model


@pytest.fixture(scope="session")
def delta_on_sqlite(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("console")
    with Server("console", folder, mode="delta", env=model.environment()) as server:
        yield server


@pytest.fixture(scope="session")
def full_on_postgres(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("console")
    with (
        new_postgres_database() as url,
        Server("console", folder, database=url, env=model.environment()) as server,
    ):
        yield server


@pytest.fixture
def server(request):
    """A test names another of the two by parametrizing this indirectly."""
    return request.getfixturevalue(getattr(request, "param", "delta_on_sqlite"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")


@pytest.fixture
def tab_on(browser):
    tabs = []
    yield lambda server: tabs.append(Tab(browser, server)) or tabs[-1]
    for tab in tabs:
        tab.check()


@pytest.fixture
def tab(tab_on, server):
    return tab_on(server)
