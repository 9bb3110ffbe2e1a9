"""The Kubernetes example in docs/containers.md is valid, and fits the server."""

import re

import kubernetes_validate
import pytest
import typer
import yaml
from support.servers import ROOT

from app.gateway.routers.operations import PATHS
from deerflow.config.app_config import setting_keys, variable_of
from deerflow.config.build import BuildConfig
from deerflow_cli.main import cli

PAGE = (ROOT / "docs/containers.md").read_text()
SERVICE, *DEPLOYMENTS = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
COMMANDS = typer.main.get_command(cli).commands


def test_the_example_fits_the_schema():
    for resource in (SERVICE, *DEPLOYMENTS):
        kubernetes_validate.validate(resource, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(SERVICE | {"spec": {"prots": []}}, "1.33", strict=True)


@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=["api", "worker"])
def test_the_example_fits_the_server(deployment):
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    name, *flags = container["args"]
    port = COMMANDS[name].make_context(name, flags).params["port"]
    assert container["ports"] == [{"name": "http", "containerPort": port}]
    for kind in ("startup", "readiness", "liveness"):
        assert container[f"{kind}Probe"]["httpGet"]["path"] in PATHS
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert variables.keys() <= {"LANGGRAPH_API_URL", *map(variable_of, setting_keys())}
    pause = container["lifecycle"]["preStop"]["exec"]["command"][1] if name == "serve" else 0
    drain = variables["DEERFLOW_SERVER_DRAIN_SECONDS"]
    assert pod["terminationGracePeriodSeconds"] == int(pause) + int(drain) + 20
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert (labels == SERVICE["spec"]["selector"]) == (name == "serve")


def test_the_page_has_each_flag_and_key():
    flags = [option.opts[0] for option in COMMANDS["dockerfile"].params]
    assert [name for name in [*flags, *BuildConfig.model_fields] if f"`{name}" not in PAGE] == []
