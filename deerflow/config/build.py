"""The keys of `langgraph.json` that describe a container image."""

import re
from typing import Any, Literal

from pydantic import field_validator

from deerflow.config.files import Section


class SourceConfig(Section):
    kind: Literal["uv"]
    root: str = "."
    """The folder with `uv.lock`."""
    package: str | None = None
    """The member of a workspace to install."""


class BuildConfig(Section):
    unsupported = {
        "api_version": "it chooses a release of LangChain's server",
        "_INTERNAL_docker_tag": "it chooses an image of LangChain's server",
    }

    python_version: str | None = None
    base_image: str | None = None
    image_distro: Literal["debian", "bookworm", "bullseye", "trixie", "wolfi"] | None = None
    dockerfile_lines: list[str] = []
    pip_config_file: str | None = None
    pip_installer: Literal["auto", "pip", "uv"] = "auto"
    keep_pkg_tools: bool | list[Literal["pip", "setuptools", "wheel"]] = False
    node_version: str | None = None
    source: SourceConfig | None = None

    @field_validator("python_version", mode="before")
    @classmethod
    def _is_python(cls, version: Any) -> str:
        found = re.fullmatch(r"3\.(\d+)(\.\d+)?", str(version).strip(), re.ASCII)
        if not found or int(found[1]) < 11:
            raise ValueError(f'expected "3.11" or a later version, not {version!r}')
        return found[0]

    @field_validator("node_version", mode="before")
    @classmethod
    def _is_node(cls, version: Any) -> str:
        found = re.fullmatch(r"(\d+)(\.\d+){0,2}", str(version).strip(), re.ASCII)
        if not found or int(found[1]) < 20:
            raise ValueError(f'expected "20" or a later version, not {version!r}')
        return found[0]

    @field_validator("base_image")
    @classmethod
    def _is_image(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w./:@-]*", name.strip(), re.ASCII):
            raise ValueError(f"expected an image such as python:3.12, not {name!r}")
        return name.strip()


BUILD_KEYS = frozenset({*BuildConfig.model_fields, *BuildConfig.unsupported})
