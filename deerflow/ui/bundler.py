"""Making a bundle with `@langchain/langgraph-ui`: the project's own, or one that we install."""

import asyncio
import json
import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import structlog
from filelock import FileLock, Timeout

from deerflow.config.data_folder import keep_out_of_git
from deerflow.config.project import Project
from deerflow.ui import node
from deerflow.ui.bundle import Bundle, BundleError, Namespace, asset_name, root_of

logger = structlog.get_logger(__name__)

PACKAGE, VERSION = "@langchain/langgraph-ui", "1.7.0"

_SCRIPT = Path(__file__).with_name("build.mjs")
_POLL_SECONDS = 0.1


class Bundler:
    def __init__(self, project: Project, data_folder: Path) -> None:
        self._project = project
        self._folder = data_folder / "ui"
        self._installation = self._folder / f"bundler-{VERSION}"
        #: Where a bundle is kept, unless the user names a place.
        self.default_file = self._folder / "bundle.json"

    def check(self) -> None:
        """Raise if a build could not start."""
        root = root_of(self._project)
        for name, path in self._project.ui.items():
            if not os.path.isfile(root / path):
                raise BundleError(f"{self._project.file.name}: ui.{name}: there is no file {path}")
        node.find_program("node")
        if not self._package():
            node.find_program("npm")

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no other process builds for this project, and keep them waiting."""
        lock = FileLock(self._folder / "lock")
        keep_out_of_git(self._folder.parent)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            while not _acquire(lock):  # noqa: ASYNC110 - its holder is another process
                await asyncio.sleep(_POLL_SECONDS)
            yield
        except OSError as error:
            raise BundleError(
                f"The components in `ui` cannot be bundled here: {error}. "
                "For a read-only project, run `deerflow ui build` beforehand."
            ) from None
        finally:
            lock.release()

    async def build(self) -> Bundle:
        """Call it within `alone`."""
        project, package = self._project, self._package() or await self._install()
        ids = {name: _identifier(name, number) for number, name in enumerate(project.ui)}
        # Tailwind is looked for from the stylesheet, and a Python project seldom has installed it.
        search = [os.environ.get("NODE_PATH"), str(package.parents[1])]
        with TemporaryDirectory(prefix="deerflow-ui-") as output:
            job = {
                "bundler": str(package),
                "namespaces": [{"id": ids[name], "path": project.ui[name]} for name in ids],
                "shared": project.ui_config.shared,
                "output": output,
            }
            warnings = await node.run(
                "node",
                str(_SCRIPT),
                json.dumps(job),
                cwd=root_of(project),
                env={"NODE_PATH": os.pathsep.join(filter(None, search))},
                failure="The components in `ui` do not compile",
            )
            if warnings:
                logger.warning(f"The bundler of the components in `ui` warns:\n{warnings}")
            return await asyncio.to_thread(self._collect, Path(output), ids)

    def _collect(self, output: Path, ids: dict[str, str]) -> Bundle:
        namespaces = {}
        for name, identifier in ids.items():
            files = sorted((output / "public" / identifier).iterdir())
            texts = {file.name: file.read_bytes().decode() for file in files}
            assets = {asset_name(file, text): text for file, text in texts.items()}
            namespaces[name] = Namespace(variable=f"__LGUI_{identifier}", assets=assets)
        return Bundle(
            entry_points=self._project.ui,
            shared=self._project.ui_config.shared,
            namespaces=namespaces,
            **json.loads((output / "sources.json").read_bytes()),
        )

    def _package(self) -> Path | None:
        """Look where Node would from each entry point, and then at our own installation."""
        entries = [root_of(self._project) / path for path in self._project.ui.values()]
        folders = [folder for entry in entries for folder in entry.resolve().parents]
        packages = (folder / "node_modules" / PACKAGE for folder in [*folders, self._installation])
        return next((each.resolve() for each in packages if os.path.isdir(each)), None)

    async def _install(self) -> Path:
        logger.info("installing the UI bundler", package=f"{PACKAGE}@{VERSION}")
        for abandoned in self._folder.glob("installing-*"):
            await asyncio.to_thread(shutil.rmtree, abandoned, ignore_errors=True)
        draft = mkdtemp(prefix="installing-", dir=self._folder)
        await node.run(
            "npm",
            *("install", f"{PACKAGE}@{VERSION}", "--prefix", draft, "--ignore-scripts"),
            *("--include=optional", "--no-audit", "--no-fund", "--loglevel=error"),
            cwd=self._folder,
            failure=f"npm could not install {PACKAGE}, which bundles the components in `ui`",
        )
        await asyncio.to_thread(shutil.rmtree, self._installation, ignore_errors=True)
        os.rename(draft, self._installation)
        return self._installation / "node_modules" / PACKAGE


def _acquire(lock: FileLock) -> bool:
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return False
    return True


def _identifier(namespace: str, number: int) -> str:
    """The bundler makes a folder and a variable of it. `a-b` and `a_b` must stay apart."""
    return f"{re.sub('[^a-zA-Z0-9]', '_', namespace)[:64]}_{number}"
