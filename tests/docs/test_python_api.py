"""docs/python-api.md lists names that exist, and all that the manual's examples import."""

import ast
import re
from importlib import import_module

import pytest
from support.servers import ROOT

PAGE = (ROOT / "docs/python-api.md").read_text()
PUBLIC = {
    (module, name)
    for module, names in re.findall(r"^\| `(deerflow[\w.]*)` \| (.+?) \|", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}


@pytest.mark.parametrize(("module", "name"), sorted(PUBLIC))
def test_a_public_name_can_be_imported(module, name):
    for path in {module, module.replace("deerflow_gateway", "app.gateway")}:
        assert hasattr(import_module(path), name)


def test_the_manual_and_the_example_import_only_public_names():
    pages = [page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))]
    sources = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page, re.S)]
    sources += [file.read_text() for file in (ROOT / "backend").rglob("*.py")]
    imported = {
        (node.module, each.name)
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("deerflow")
        for each in node.names
    }
    modules = {tuple(module.rsplit(".", 1)) for module, _ in PUBLIC}
    assert ("deerflow.checkpoint", "SqlSaver") in imported
    assert imported - PUBLIC - modules == set()
