"""A project's React components: bundled, served, and drawn by the SDK on another origin's page."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html import unescape
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import httpx
import pytest
from playwright.sync_api import expect
from support.browsing import Tab, chromium
from support.scratch_projects import answers, write_project
from support.servers import PROJECTS, ROOT, Server, deerflow, eventually
from support.tenants import Tenant

from deerflow.config.project import load_project
from deerflow.ui.bundle import Bundle
from deerflow.ui.bundler import VERSION

pytestmark = pytest.mark.skipif(
    not (shutil.which("npm") or os.environ.get("REQUIRE_BROWSER")), reason="needs Node.js"
)

KEY = "a-key-of-sixteen-characters"
NO_NODE = {"PATH": ""}
BUNDLE = ".deerflow/ui/bundle.json"
BUILT = "bundled the UI components"
ODD_NAME = "\"'></script>{{shadowRootId}}&amp;\\ü"


def copy_project(folder, **keys):
    project = folder / "project"
    shutil.copytree(PROJECTS / "ui", project, ignore=shutil.ignore_patterns("page", "__pycache__"))
    manifest = project / "langgraph.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | keys))
    return project


def card_source(text):
    return f"export default {{ card: () => <p>{text}</p> }};"


def tags(server, namespace="agent", name="weather", headers=None):
    return server.http.post(f"/ui/{namespace}", json={"name": name}, headers=headers)


def urls(response):
    assert response.status_code == 200, response.text
    return [unescape(url) for url in re.findall(r'(?:href|src)="([^"]*)"', response.text)]


def script(server, namespace="agent"):
    return server.http.get(urls(tags(server, namespace))[-1]).text


def refusal(response):
    return response.status_code, response.json()["detail"]


def program(folder, name, source):
    """Return a PATH on which `name` is a Python script."""
    file = folder / "bin" / name
    file.parent.mkdir()
    file.write_text(f"#!{sys.executable}\n{source}")
    file.chmod(0o755)
    return {"PATH": f"{file.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def page_folder(tmp_path_factory):
    """The page, and the installation of its packages, which goes on beside the server's own."""
    folder = shutil.copytree(PROJECTS / "ui/page", tmp_path_factory.mktemp("ui") / "page")
    command = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline", "--silent"]
    with subprocess.Popen(command, cwd=folder) as installing:
        yield folder, installing


@pytest.fixture(scope="module")
def server(tmp_path_factory, page_folder):
    """It starts with no bundle and no bundler."""
    folder = tmp_path_factory.mktemp("ui")
    with Server(copy_project(folder), folder) as server:
        urls(server.http.post("/ui/agent", json={"name": "weather"}, timeout=100))
        yield server


@pytest.fixture(scope="module")
def packages(server):
    return server.project / f".deerflow/ui/bundler-{VERSION}/node_modules"


@pytest.fixture(scope="module")
def locked_server(tmp_path_factory, server):
    """In delta mode, with a key and a prefix, a bundle built beforehand, no sources and no Node."""
    folder = tmp_path_factory.mktemp("ui")
    project = copy_project(folder, http={"mount_prefix": "/agents"})
    shutil.rmtree(project / "cards")
    shutil.copy(server.project / BUNDLE, folder / "cards.json")
    env = NO_NODE | {"DEERFLOW_SERVER_API_KEYS": KEY, "DEERFLOW_SERVER_UI_BUNDLE": "cards.json"}
    with Server(project, folder, mode="delta", env=env) as locked:
        yield locked


@pytest.fixture(scope="module")
def page_url(page_folder, packages):
    folder, installing = page_folder
    assert installing.wait() == 0
    options = ["--bundle", "--jsx=automatic", "--minify", "--outfile=main.js", "--log-level=error"]
    subprocess.run([packages / ".bin/esbuild", "main.jsx", *options], cwd=folder, check=True)
    files = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site:
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        yield f"http://localhost:{site.server_port}/"  # another site than 127.0.0.1
        site.shutdown()


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser, page_url):
    with browser.new_context() as context:
        tab = Tab(context, None)

        def open_page(server, **query):
            tab.page.goto(f"{page_url}?{urlencode({'url': server.url, **query})}")
            return tab.page

        yield open_page
        assert tab.errors == []


@pytest.fixture
def project(tmp_path, packages):
    """A small project that has installed the bundler itself."""
    folder = write_project(
        tmp_path / "project", {"ui.tsx": card_source("first")}, ui={"agent": "./ui.tsx"}
    )
    (folder / "node_modules").symlink_to(packages)
    return folder


@pytest.mark.parametrize("which", ["server", "locked_server"])
def test_a_page_of_another_origin_draws_a_card_that_starts_a_run(request, open_page, which):
    page = open_page(request.getfixturevalue(which), key=KEY)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("h2")).to_have_text(["Oslo: 21 °C"])
    expect(page.locator("section")).to_have_css("background-color", "rgb(2, 132, 199)")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    page.get_by_role("button", name="Next city").click()
    expect(page.locator("h2")).to_have_text(["Oslo: 21 °C", "Bergen: 21 °C"])
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def test_a_components_name_stays_text(server, open_page):
    expect(open_page(server, name=ODD_NAME).locator("p")).to_have_text("An odd name")


def test_an_unknown_component_leaves_the_page_its_fallback(server, browser, page_url):
    with browser.new_context() as context:
        tab = Tab(context, None)
        with tab.page.expect_console_message(lambda message: message.type == "warning"):
            tab.page.goto(f"{page_url}?{urlencode({'url': server.url, 'name': 'snow'})}")
        expect(tab.page.locator("i")).to_have_text("No card")
        (warning,) = tab.errors
        assert "exports no component named snow" in warning


@pytest.mark.parametrize(("which", "mode"), [("server", "full"), ("locked_server", "delta")])
def test_cards_are_streamed_and_kept_in_the_state(request, which, mode):
    server, headers = request.getfixturevalue(which), {"x-api-key": KEY}
    assert re.search(f"Mode +{mode}", server.log)
    thread_id = server.sdk.threads.create(headers=headers)["thread_id"]
    for city in ("Oslo", "Bergen"):
        parts = server.sdk.runs.stream(
            thread_id, "agent", input={"messages": [city]}, stream_mode="custom", headers=headers
        )
        props = [part.data["props"] for part in parts if part.event == "custom"]
        assert props == [{"city": city}, {"degrees": 21}]
    values = server.sdk.threads.get_state(thread_id, headers=headers)["values"]
    assert [(card["props"], card["metadata"]["message_id"]) for card in values["ui"]] == [
        ({"city": "Oslo", "degrees": 21}, values["messages"][1]["id"]),
        ({"city": "Bergen", "degrees": 21}, values["messages"][3]["id"]),
    ]


def test_only_the_servers_own_folder_is_written_to(server):
    written = set(os.listdir(server.project)) - set(os.listdir(PROJECTS / "ui"))
    assert written - {"__pycache__"} == {".deerflow"}
    assert (server.project / ".deerflow/.gitignore").read_text() == "*\n"


def test_assets_are_cached_for_good_and_the_tags_never(server):
    response = tags(server)
    assert response.headers["content-type"].startswith("text/html")
    assert response.headers["cache-control"] == "no-store"
    for url, kind in zip(urls(response), ["text/css", "text/javascript"], strict=True):
        headers = server.http.get(url).headers
        assert headers["content-type"] == f"{kind}; charset=utf-8"
        assert (headers["cache-control"], headers["vary"]) == (
            "max-age=31536000, immutable",
            "Origin",
        )
        assert server.http.get(url, headers={"origin": "https://other.example"}).status_code == 403


def test_an_assistants_id_leads_to_its_graphs_components(server):
    assistant_id = server.sdk.assistants.create("agent")["assistant_id"]
    assert tags(server, assistant_id).text == tags(server).text
    for name in ("other", "%00", "%ff", "a" * 5000):
        status, detail = refusal(tags(server, name))
        assert (status, "a key of `ui`" in detail) == (404, True)


@pytest.mark.parametrize(
    ("headers", "root"),
    [
        ({"host": "localhost:81"}, "http://localhost:81"),
        ({"host": "[::1]:81"}, "http://[::1]:81"),
        ({"host": "a.example"}, "//a.example"),
        ({"host": "a.example", "x-forwarded-proto": "https"}, "https://a.example"),
        ({"host": "a.example", "x-forwarded-proto": "javascript"}, "//a.example"),
        ({"host": "a.example", "x-forwarded-port": "8443"}, "//a.example:8443"),
        ({"x-forwarded-host": "a.example, inner", "x-forwarded-prefix": "/v1/"}, "//a.example/v1"),
        ({"forwarded": 'proto=https;Host="a.example:81", host=inner'}, "https://a.example:81"),
        ({"host": "a", "x-forwarded-prefix": '"><b>{{x}}?'}, "//a/%22%3E%3Cb%3E%7B%7Bx%7D%7D%3F"),
    ],
)
def test_urls_are_right_behind_a_proxy(locked_server, headers, root):
    headers = headers | {"x-api-key": KEY, "x-forwarded-for": "192.0.2.1"}
    for url in urls(tags(locked_server, headers=headers)):
        assert url.startswith(f"{root}/agents/ui/agent/entrypoint-")


@pytest.mark.parametrize("header", ["host", "x-forwarded-host"])
def test_a_host_that_is_no_name_is_refused(server, header):
    status, detail = refusal(tags(server, headers={header: 'a"><script>', "via": "proxy"}))
    assert (status, detail.startswith("Host: expected a name")) == (422, True)


def test_a_malformed_or_oversized_request_is_refused(server):
    bodies = ["", "{", "[]", '{"name": 1}', '{"name": ""}', "[" * 1000]
    for body in [*bodies, json.dumps({"name": "a" * 1001})]:
        assert server.http.post("/ui/agent", content=body).status_code == 422, body
    assert server.http.post("/ui/agent", content=b" " * (2**25 + 1)).status_code == 413


def test_nothing_but_the_bundles_assets_is_served(server):
    names = ["entrypoint.js", "bundle.json", "..%2Fbundle.json", "%2e%2e", "%00", "a/b"]
    own = urls(tags(server))[0].rpartition("/")[2]
    for path in [*(f"agent/{name}" for name in names), "%2e%2e/langgraph.json", f"other/{own}"]:
        response = server.http.get(f"/ui/{path}")
        assert (response.status_code, response.headers.get("cache-control")) == (404, None), path


def test_the_tags_need_a_key_and_their_assets_none(locked_server):
    assert tags(locked_server).status_code == 401
    for url in urls(tags(locked_server, headers={"x-api-key": KEY})):
        assert locked_server.http.get(url).status_code == 200
    assert "warning" not in locked_server.log


def test_users_share_the_components_and_not_their_assistants(serve, server, tmp_path):
    project = copy_project(tmp_path, auth={"path": f"{PROJECTS}/tenants/tenant_auth.py:auth"})
    bundle = {"DEERFLOW_SERVER_UI_BUNDLE": str(server.project / BUNDLE)}
    guarded = serve(project, env=NO_NODE | bundle)
    alice, bob = Tenant(guarded, "alice"), Tenant(guarded, "bob")
    hers = alice("POST", "/assistants", {"graph_id": "agent"})["assistant_id"]
    assert tags(guarded).status_code == 401
    assert tags(guarded, hers, headers=bob.headers).status_code == 404
    for_bob = urls(tags(guarded, headers=bob.headers))
    assert urls(tags(guarded, hers, headers=alice.headers)) == for_bob
    assert guarded.http.get(for_bob[0]).status_code == 200


def test_without_node_the_server_runs_and_says_what_is_missing(serve, project):
    server, missing = serve(project, env=NO_NODE), "`node` is not on PATH"
    eventually(lambda: missing in server.log)
    assert answers(server) == ["first"]
    status, detail = refusal(tags(server))
    assert (status, missing in detail, "deerflow ui build" in detail) == (503, True, True)
    assert server.http.get("/ui/agent/entrypoint.js").status_code == 404
    for command in (["doctor"], ["ui", "build"]):
        done = deerflow(*command, cwd=project, env=NO_NODE)
        assert (done.returncode, missing in done.stdout + done.stderr) == (1, True)


def test_a_bundle_built_beforehand_is_noticed_when_it_is_stale(serve, project):
    assert deerflow("ui", "build", cwd=project).returncode == 0
    assert not list(project.glob(".deerflow/ui/bundler-*"))
    assert "ui: the bundle is up to date" in deerflow("doctor", cwd=project, env=NO_NODE).stdout

    (project / "ui.tsx").write_text(card_source("second"))
    stale = "is stale: ui.tsx has changed"
    assert stale in deerflow("doctor", cwd=project).stdout
    server = serve(project, env=NO_NODE)
    assert ('"first"' in script(server), stale in server.log) == (True, True)
    server.env = {}
    assert '"second"' in script(server.restart())


def test_every_source_of_a_bundle_is_known(server, tmp_path):
    bundle, folder = Bundle.read(server.project / BUNDLE), copy_project(tmp_path)
    project = load_project(folder / "langgraph.json")
    for file in (folder / "cards").iterdir():
        assert bundle.first_change(project) is None
        content = file.read_bytes()
        file.write_bytes(content + b"\n")
        assert bundle.first_change(project) == f"cards/{file.name}"
        file.write_bytes(content)
    (folder / "cards/parts.ts").unlink()
    assert bundle.first_change(project) == "cards/parts.ts"
    project.ui_config.shared = []
    assert bundle.first_change(project) == "ui or ui_config in langgraph.json"


def test_the_command_writes_where_it_is_told_and_over_nothing_else(project):
    entry_points = {"a-b": "ui.tsx", "a_b": ".\\more\\ui.tsx", "//": "a comment"}
    write_project(project, {"more/ui.tsx": card_source("more")}, ui=entry_points)
    assert deerflow("ui", "build", "--output", "out/ui.json", cwd=project).returncode == 0
    bundle = json.loads((project / "out/ui.json").read_text())
    assert bundle["modules"].keys() == {"ui.tsx", "more/ui.tsx"}
    assert '"more"' in "".join(bundle["namespaces"]["a_b"]["assets"].values())
    assert '"first"' in "".join(bundle["namespaces"]["a-b"]["assets"].values())

    done = deerflow("ui", "build", "--output", "langgraph.json", cwd=project)
    assert (done.returncode, "is not a bundle" in done.stderr) == (1, True)
    for entry_points, cause in [
        ({}, "has no `ui`"),
        ({"agent": "./gone.tsx"}, "ui.agent: there is no file ./gone.tsx"),
        ({"../a": "ui.tsx"}, "one part of a URL's path"),
        ({"agent": " "}, "expected a file"),
    ]:
        done = deerflow("ui", "build", cwd=write_project(project, ui=entry_points))
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_reload_bundles_a_change_and_shows_a_compile_error(serve, project):
    (project / BUNDLE).parent.mkdir(parents=True)
    (project / BUNDLE).write_text("{")
    server = serve(project, arguments=["--reload"])
    first = urls(tags(server))

    (project / "ui.tsx").write_text("export default {\n  card: <p>,\n")
    status, detail = refusal(tags(server))
    assert (status, "do not compile" in detail, "ui.tsx:3:0" in detail) == (503, True, True)
    assert "ui.tsx:3:0" in server.log

    (project / "ui.tsx").write_text(card_source("second"))
    assert ('"second"' in script(server), urls(tags(server)) != first) == (True, True)
    assert (server.log.count(BUILT), "Restarting" in server.log) == (2, False)


def test_processes_share_one_build(serve, project, postgres_url):
    server = serve(project, database=postgres_url, arguments=["--workers", "2"])

    def anew(_):
        with httpx.Client(
            trust_env=False, timeout=60, limits=httpx.Limits(keepalive_expiry=0)
        ) as c:
            return c.get(urls(c.post(f"{server.url}/ui/agent", json={"name": "card"}))[0]).text

    with ThreadPoolExecutor(4) as pool:
        assert all('"first"' in text for text in pool.map(anew, range(12)))
    assert server.log.count(BUILT) == 1


def test_a_build_that_hangs_holds_up_neither_the_start_nor_the_stop(serve, project, tmp_path):
    pid = tmp_path / "pid"
    source = f"import os, time\nos.symlink(str(os.getpid()), {str(pid)!r})\ntime.sleep(100)"
    server = serve(project, env=program(tmp_path, "node", source))
    assert answers(server) == ["first"]
    eventually(pid.is_symlink)
    server.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(pid)), 0)


def test_the_example_in_the_docs_works(serve, project):
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/generative-ui.md").read_text(), re.S)
    write_project(
        project, dict(zip(["langgraph.json", "ui.tsx", "agent.py"], blocks, strict=False))
    )
    server = serve(project)
    (card,) = server.sdk.runs.wait(None, "agent", input={"messages": ["Hello"]})["ui"]
    assert (card["name"], "Sunny in" in script(server)) == ("weather", True)


def test_a_failure_of_npm_is_shown(project, tmp_path):
    (project / "node_modules").unlink()
    env = program(tmp_path, "npm", "raise SystemExit('the registry is away')")
    done = deerflow("ui", "build", cwd=project, env=env)
    assert done.returncode == 1
    assert re.search(r"npm could not install .*\nthe registry is away", done.stderr)


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_nothing_is_bundled_for_a_worker_or_with_disable_ui(request, project, tmp_path, command):
    is_worker = command == "worker"
    write_project(project, ui={"agent": "./ui.tsx"}, http={"disable_ui": not is_worker})
    database = request.getfixturevalue("postgres_url") if is_worker else None
    server = Server(project, tmp_path, database=database, env=NO_NODE)
    server.command = command
    with server:
        assert tags(server).status_code == 404
    assert "Node.js" not in server.log
    assert ("ui is unused" in server.log) == (not is_worker)
