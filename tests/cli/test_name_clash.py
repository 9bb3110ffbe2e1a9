"""A project whose own package is `deerflow`."""

import os
import shutil
import subprocess
import sys

import pytest
from support.forked import ROOT, Forked, clean_environment
from support.scratch_projects import graph_source, write_project

RULE = "A project whose own package is `deerflow` cannot share an environment with deerflow-threads"


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def version(*paths):
    """Run `deerflow --version` in a new interpreter with these folders on its import path."""
    return subprocess.run(
        [sys.executable, "-P", "-m", "deerflow_cli", "--version"],
        env=clean_environment({"PYTHONPATH": os.pathsep.join(map(str, paths))}),
        capture_output=True,
        text=True,
    )


def assert_refused(result, detail):
    assert result.returncode == 1
    assert RULE in result.stderr
    assert str(detail) in result.stderr
    assert "Traceback" not in result.stderr


@pytest.fixture
def site(tmp_path):
    """A folder that our packages are installed in."""
    for name in ("deerflow", "deerflow_cli"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.pyc"))
    write(tmp_path / "deerflow_threads-1.dist-info/RECORD", "deerflow/__init__.py,,\n")
    return tmp_path


def test_another_copy_of_ours_is_no_clash(site):
    assert version(site, ROOT).stdout.startswith("deerflow-threads ")


@pytest.mark.parametrize("is_first", [True, False])
def test_one_on_the_import_path(tmp_path, is_first):
    write(tmp_path / "deerflow/__init__.py", "raise RuntimeError('it must not be imported')")
    paths = (tmp_path, ROOT) if is_first else (ROOT, tmp_path)
    assert_refused(version(*paths), tmp_path / "deerflow")


@pytest.mark.parametrize("is_later", [True, False])
def test_one_that_is_installed_in_the_same_folder(site, is_later):
    write(site / "deerflow_harness-2.dist-info/RECORD", "deerflow/__init__.py,,\n")
    if is_later:
        write(site / "deerflow/__init__.py")
    assert_refused(version(site), "installed by deerflow-harness")


def test_one_that_took_our_files_along_when_it_was_uninstalled(site):
    (site / "deerflow/__init__.py").unlink()
    assert_refused(version(site), "Reinstall deerflow-threads")


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("deerflow/agents.py", {"graphs": {"agent": "deerflow.agents:make_lead_agent"}}),
        ("src/deerflow/__init__.py", {}),
        ("libs/deerflow/__init__.py", {"dependencies": ["./libs"]}),
        ("a/deerflow/__init__.py", {"graphs": {"agent": "./a/deerflow/__init__.py:graph"}}),
    ],
)
def test_one_in_the_project(tmp_path, file, keys):
    write_project(tmp_path, {file: graph_source("1")}, **keys)
    for command in (["serve", "--port", 0], ["doctor"]):
        with Forked(*command, cwd=tmp_path) as refused:
            assert refused.wait() == 1
            assert RULE in refused.output


def test_a_folder_or_a_subpackage_of_that_name_is_no_clash(tmp_path):
    files = {"kit/__init__.py": "", "kit/deerflow/__init__.py": graph_source("1")}
    graphs = {"agent": "./kit/deerflow/__init__.py:graph"}
    folder = write_project(tmp_path / "deerflow", files | {"deerflow/a.txt": ""}, graphs=graphs)
    with Forked("doctor", cwd=folder) as doctor:
        assert doctor.wait() == 0, doctor.output


def test_the_manual_says_the_same():
    page = " ".join((ROOT / "docs" / "projects.md").read_text().split())
    assert RULE.replace("deerflow-threads", "`deerflow-threads`") in page
