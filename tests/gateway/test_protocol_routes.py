"""Where the routes of MCP, A2A and AG-UI are, and what they say when they cannot serve."""

from support.a2a_calls import message, state
from support.scratch_projects import write_project

KEY = "a-key-of-sixteen-characters"
CARD = "/.well-known/agent-card.json"


def test_a_card_leads_to_its_agent_behind_a_prefix_and_a_key(serve, tmp_path):
    project = write_project(tmp_path / "project", http={"mount_prefix": "/agents"})
    server = serve(project, env={"DEERFLOW_SERVER_API_KEYS": KEY})
    for path in "/mcp", "/a2a/agent", "/ag-ui/agent":
        assert server.http.post(path, json={}).status_code == 401
    assert server.http.get(CARD).status_code == 401
    card = server.http.get(CARD, headers={"x-api-key": KEY}).json()
    assert card["url"] == f"http://{server.http.base_url.netloc.decode()}/agents/a2a/agent"
    (scheme,) = (each for each in card["securitySchemes"].values() if each["type"] == "apiKey")
    params = {"message": message({"data": {"answers": []}})}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    answer = server.http.post(card["url"], json=call, headers={scheme["name"]: KEY})
    assert state(answer.json()["result"]["task"]) == "completed"


def test_a2a_can_be_disabled(serve, tmp_path):
    http = serve(write_project(tmp_path / "project", http={"disable_a2a": True})).http
    assert http.post("/a2a/agent", json={}).status_code == 404
    assert {http.get(path).status_code for path in (CARD, f"/a2a/agent{CARD}")} == {404}


def test_a_route_without_its_extra_says_what_to_install(serve, tmp_path):
    (missing := tmp_path / "missing").mkdir()
    for name in "mcp", "a2a", "ag_ui":
        (missing / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r})")
    http = serve(write_project(tmp_path / "project"), env={"PYTHONPATH": str(missing)}).http
    for extra, response in [
        ("mcp", http.post("/mcp", json={})),
        ("a2a", http.post("/a2a/agent", json={})),
        ("a2a", http.get(CARD)),
        ("ag-ui", http.post("/ag-ui/agent", json={})),
    ]:
        assert response.status_code == 501
        assert f"pip install 'deerflow-threads[{extra}]'" in response.json()["detail"]
