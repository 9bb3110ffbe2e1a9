"""docs/compatibility.md lists exactly what the server has."""

import re

from support.servers import ROOT

from app.gateway.application import create_app
from deerflow.config.project import Project

PAGE = (ROOT / "docs/compatibility.md").read_text()


def test_the_page_has_each_route_and_no_other():
    listed = {
        (path, method.lower())
        for path, methods in re.findall(r"^\| `(/\S*)` \| (.+?) \|", PAGE, re.MULTILINE)
        for method in methods.split(", ")
        if method != "WebSocket" and path != "/docs"  # neither is in the OpenAPI document
    }
    paths = create_app().openapi()["paths"]
    assert listed == {(path, method) for path, methods in paths.items() for method in methods}


def test_the_page_has_each_key_of_a_project():
    def keys(model, prefix=""):
        return [prefix + name for name in [*model.model_fields, *model.unsupported]]

    split = ("http", "store", "checkpointer")
    expected = [key for key in keys(Project) if key not in ("file", *split)]
    for name in split:
        expected += keys(Project.model_fields[name].annotation, f"{name}.")
    assert [key for key in expected if f"`{key}`" not in PAGE] == []
