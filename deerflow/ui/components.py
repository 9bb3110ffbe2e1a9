"""The bundle that a server serves: one that it finds, or one that it builds in the background."""

import asyncio
import os
import time
from dataclasses import dataclass, field

import structlog

from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.ui.bundle import Bundle, BundleError
from deerflow.ui.bundler import Bundler
from deerflow.ui.node import MissingProgramError

logger = structlog.get_logger(__name__)

#: How long a failure stands before a request has the build tried again.
_RETRY_SECONDS = 10


@dataclass(slots=True)
class Found:
    """The best of the bundles that were built before."""

    bundle: Bundle | None = None
    is_current: bool = False
    #: What is wrong with each file that was passed over.
    problems: list[str] = field(default_factory=list)


class Components:
    """With `follows_changes`, each call of `current` compares the bundle with its sources."""

    def __init__(self, config: AppConfig, project: Project, *, follows_changes: bool = False):
        self._project, self._follows_changes = project, follows_changes
        self._named_file = config.server.ui_bundle
        self.bundler = Bundler(project, config.data_folder)
        self._loading: asyncio.Task[Bundle | BundleError] | None = None
        self._failed_at = 0.0
        self._logged: set[str] = set()

    def start(self) -> asyncio.Task[Bundle | BundleError]:
        self._loading = asyncio.create_task(self._load_or_fail())
        return self._loading

    async def close(self) -> None:
        if self._loading and self._loading.cancel():
            await asyncio.wait([self._loading])

    async def current(self) -> Bundle:
        """Wait for the bundle. Raises `BundleError`."""
        loading = self._loading
        if loading is None or (loading.done() and self._is_due(loading.result())):
            loading = self.start()
        if isinstance(result := await asyncio.shield(loading), BundleError):
            raise BundleError(str(result))
        return result

    async def asset(self, namespace: str, name: str) -> str | None:
        """Anyone may ask for one, so this starts no build and tells of no failure."""
        result = await asyncio.shield(self._loading) if self._loading else None
        if not isinstance(result, Bundle):  # another process may have had more luck
            result = (await asyncio.to_thread(self.find)).bundle
        found = result.namespaces.get(namespace) if result else None
        return found.assets.get(name) if found else None

    def find(self) -> Found:
        found, default = Found(), self.bundler.default_file
        files = [self._named_file, default if os.path.exists(default) else None]
        for file in dict.fromkeys(filter(None, files)):
            try:
                bundle = Bundle.read(file)
            except BundleError as error:
                found.problems.append(f"The UI bundle {error}")
                continue
            if not (change := bundle.first_change(self._project)):
                return Found(bundle, True, found.problems)
            found.problems.append(f"The UI bundle {file} is stale: {change} has changed")
            if not found.bundle and bundle.namespaces.keys() >= self._project.ui.keys():
                found.bundle = bundle
        return found

    def _is_due(self, last: Bundle | BundleError) -> bool:
        has_waited = time.monotonic() > self._failed_at + _RETRY_SECONDS
        return self._follows_changes or (isinstance(last, BundleError) and has_waited)

    async def _load_or_fail(self) -> Bundle | BundleError:
        try:
            return await self._load()
        except BundleError as error:
            self._failed_at = time.monotonic()
            self._log_once(str(error))
            return error

    async def _load(self) -> Bundle:
        found = await asyncio.to_thread(self.find)
        if self._named_file or not self._follows_changes:  # else changes are what is expected
            for problem in found.problems:
                self._log_once(problem)
        if found.bundle and found.is_current:
            return found.bundle
        try:
            await asyncio.to_thread(self.bundler.check)
        except MissingProgramError as error:
            if not found.bundle:
                raise
            self._log_once(f"A stale UI bundle is served. {error}")
            return found.bundle
        async with self.bundler.alone():
            found = await asyncio.to_thread(self.find)  # another process may have built it
            if found.bundle and found.is_current:
                return found.bundle
            bundle = await self.bundler.build()
            await asyncio.to_thread(bundle.write, self.bundler.default_file)
        self._logged.clear()
        logger.info("bundled the UI components", namespaces=", ".join(bundle.namespaces))
        return bundle

    def _log_once(self, problem: str) -> None:
        if problem not in self._logged:
            self._logged.add(problem)
            logger.warning(problem)
