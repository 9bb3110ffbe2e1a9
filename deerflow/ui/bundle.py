"""A bundle: one file with the scripts and stylesheets of every namespace, and where they came from.

Being one file, it is replaced at once, and no name in a request ever becomes a path.
"""

import os
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from deerflow.config.project import Project
from deerflow.errors import UnavailableError

_START = b'{"deerflow_ui_format":'


class BundleError(UnavailableError):
    """The components could not be bundled, or a bundle could not be read."""


class Namespace(BaseModel):
    #: The global variable in which the script leaves its `render` function.
    variable: str
    #: The text of each file, by a name that has its hash.
    assets: dict[str, str]


class Bundle(BaseModel):
    deerflow_ui_format: Literal[1] = 1
    #: `ui` and `ui_config.shared`, as they were.
    entry_points: dict[str, str]
    shared: list[str]
    #: The SHA-256 of each of the project's modules in the bundle, by its path from `root_of`.
    modules: dict[str, str]
    #: The same for the files that choose packages and compiler options.
    manifests: dict[str, str]
    namespaces: dict[str, Namespace]

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_bytes())
        except OSError as error:
            raise BundleError(f"{file} cannot be read: {error.strerror}") from None
        except ValidationError:
            raise BundleError(f"{file} is not a bundle of this release") from None

    @classmethod
    def is_in(cls, file: Path) -> bool:
        """Whether `file` has a bundle, of whichever release."""
        try:
            with file.open("rb") as stream:
                return stream.read(len(_START)) == _START
        except OSError:
            return False

    def write(self, file: Path) -> None:
        draft = file.with_name(f".{uuid4().hex}.draft")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(self.model_dump_json().encode())
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise BundleError(f"{file} cannot be written: {error.strerror}") from None

    def first_change(self, project: Project) -> str | None:
        """Name what has changed since the build. An image may have left the sources out."""
        if (self.entry_points, self.shared) != (project.ui, project.ui_config.shared):
            return f"ui or ui_config in {project.file.name}"
        root = root_of(project)
        has_sources = any(os.path.exists(root / path) for path in project.ui.values())
        for name, expected in (self.modules | self.manifests).items():
            try:
                if sha256((root / name).read_bytes()).hexdigest() != expected:
                    return name
            except OSError:
                if has_sources and name in self.modules:
                    return name
        return None


def root_of(project: Project) -> Path:
    """Return the folder at which the paths in `ui` start."""
    for folder in (project.folder, project.working_folder):
        if any(os.path.exists(folder / path) for path in project.ui.values()):
            return folder
    return project.folder


def asset_name(name: str, text: str) -> str:
    """The hash lets a browser keep the file for good, and nobody can guess it."""
    stem, suffix = os.path.splitext(name)
    return f"{stem}-{sha256(text.encode()).hexdigest()[:32]}{suffix}"
