"""Reading another server's API: in pages, with retries, and without showing its credentials."""

import asyncio
import base64
import random
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from deerflow import jsonio
from deerflow.errors import ConfigError, DeerflowError, InvalidInputError
from deerflow.moving.records import SourceUnavailableError

_ATTEMPTS, _ATTEMPTS_AT_A_FAULT = 7, 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 60
_TIMEOUT = httpx.Timeout(120, connect=10)
#: After a larger answer, pages are made shorter.
_PAGE_BYTES = 8 * 2**20
#: What a server or a proxy may answer when it is the page's size that it objects to.
_TOO_LARGE = (413, 422, 500, 502, 504)
_DETAIL_CHARACTERS = 300


class RefusedError(DeerflowError):
    """The source has answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True)
class Limit:
    """How many rows to ask for. It shrinks when a page is too much for the source, or for us."""

    rows: int
    least: int = 1
    #: How many the last request asked for, and how many bytes all have got.
    asked: int = 0
    received: int = 0

    def shrink(self) -> bool:
        before, self.rows = self.rows, max(self.least, self.rows // 4)
        return self.rows < before


class Client:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if not parsed.host or parsed.query or parsed.fragment:
            raise ConfigError("--from: expected a server's URL, such as https://example.com")
        self.name = str(parsed.copy_with(userinfo=b"")).rstrip("/")
        if parsed.userinfo:
            basic = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
            headers = {"authorization": f"Basic {basic}", **headers}
        # A redirect is not followed, as it would take the headers along.
        self._http = httpx.AsyncClient(base_url=self.name, headers=headers, timeout=_TIMEOUT)
        values = [*headers.values(), parsed.password]
        words = {*values, *(value.rpartition(" ")[2] for value in values)}
        self._secrets = sorted(filter(None, words), key=len, reverse=True)

    async def aclose(self) -> None:
        await self._http.aclose()

    async def request(
        self, method: str, path: str, fields: Mapping[str, Any], limit: Limit | None = None
    ) -> Any:
        """`fields` are a GET's query, or a POST's body. Every request only reads."""
        attempt = 0
        while True:
            sent = {**fields, "limit": limit.rows} if limit else fields
            where: dict[str, Any] = {"params" if method == "GET" else "json": sent}
            pause = _FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(0.75, 1.25)
            problem: DeerflowError
            try:
                response = await self._http.request(method, path, **where)
            except httpx.RequestError as error:
                if isinstance(error, httpx.ReadTimeout) and limit and limit.shrink():
                    continue
                cause = self._scrubbed(str(error)) or type(error).__name__
                problem = SourceUnavailableError(f"{self.name} cannot be reached: {cause}")
            else:
                if response.is_success:
                    return self._parsed(response, limit)
                problem, status = self._refusal(response), response.status_code
                if status in _TOO_LARGE and limit and limit.shrink():
                    continue
                if status == 501 or (status < 500 and status not in (408, 429)):
                    raise problem
                if (told := response.headers.get("retry-after", "")).isdecimal():
                    pause = min(int(told), _LONGEST_PAUSE_SECONDS)
            # A 500 is more often a fault that stays, and each thread may have it.
            is_fault = isinstance(problem, RefusedError) and problem.status == 500
            if (attempt := attempt + 1) >= (_ATTEMPTS_AT_A_FAULT if is_fault else _ATTEMPTS):
                raise problem
            await asyncio.sleep(pause)

    async def pages(
        self,
        method: str,
        path: str,
        fields: Mapping[str, Any],
        key: Callable[[Any], Hashable],
        within: str | None = None,
    ) -> AsyncIterator[list[Any]]:
        """Yield each row once. `within` is the key of the answer that has the rows.

        Each page begins with the last row of the one before. If that is a new one, earlier rows
        have been deleted meanwhile, and the offset has to go back or it would pass over others.
        """
        seen: set[int] = set()
        offset, limit = 0, Limit(100, least=2)
        while True:
            answer = await self.request(method, path, {**fields, "offset": offset}, limit)
            page = answer[within] if within else answer
            if offset and not (page and hash(key(page[0])) in seen):
                offset = max(0, offset - limit.asked + 1)
                continue
            new = {hash(key(row)): row for row in page if hash(key(row)) not in seen}
            seen.update(new)
            if new:
                yield [*new.values()]
            if len(page) < limit.asked:
                return
            if offset > 2 * len(seen) + limit.asked:
                raise DeerflowError(f"{path} gives the same rows at every offset")
            offset += len(page) - 1

    def _parsed(self, response: httpx.Response, limit: Limit | None) -> Any:
        if limit:
            limit.asked, limit.received = limit.rows, limit.received + len(response.content)
            if len(response.content) > _PAGE_BYTES:
                limit.shrink()
        try:
            return jsonio.loads(response.content)
        except InvalidInputError:
            raise RefusedError("the source's answer is not JSON", response.status_code) from None

    def _refusal(self, response: httpx.Response) -> DeerflowError:
        try:
            detail = str(response.json()["detail"])
        except (ValueError, KeyError, TypeError):
            detail = response.reason_phrase
        status, detail = response.status_code, self._scrubbed(detail)[:_DETAIL_CHARACTERS]
        if status == 401:
            return SourceUnavailableError(f"{self.name} answered 401: {detail}")
        return RefusedError(f"the source answered {status}: {detail}", status)

    def _scrubbed(self, text: str) -> str:
        """A server may quote the token that it refuses."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text
