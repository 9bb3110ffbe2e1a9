"""The clients of docs/protocols.md, against the example project. Only the URL is replaced."""

import re
import subprocess
import sys

import pytest
from support.forked import clean_environment
from support.servers import ROOT

PAGE = (ROOT / "docs/protocols.md").read_text()


@pytest.mark.parametrize("protocol", ["MCP", "A2A", "AG-UI"])
def test_the_client_has_ten_lines_and_gets_a_reply(shared_server, protocol):
    script = re.search(rf"^## {protocol}\n.*?^```python\n(.*?)^```", PAGE, re.M | re.S)[1]
    assert len([line for line in script.splitlines() if line]) <= 10
    script = script.replace("http://127.0.0.1:2024", shared_server(ROOT / "backend").url)
    done = subprocess.run(
        [sys.executable, "-c", script], env=clean_environment(), capture_output=True, text=True
    )
    assert "I am a scripted model." in done.stdout and '"Hello"' in done.stdout, done.stderr
