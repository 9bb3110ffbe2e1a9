"""Requests that a server may refuse or serve, but must survive."""

import asyncio
import uuid

import httpx

from benchmarks.faults.suite import HANG_SECONDS, Suite, request, turn

JSON = {"content-type": "application/json"}


def bad_requests() -> dict[str, tuple[str, str, bytes | None]]:
    """Method, path and raw body by name. `{t}` in a path becomes a fresh thread."""

    def run(content: bytes, rest: bytes = b"") -> tuple[str, str, bytes]:
        message = b'{"role":"user","content":"%s"%s}' % (content, rest)
        body = b'{"assistant_id":"slow","input":{"tag":"bad","messages":[%s]}}' % message
        return "POST", "{t}/runs/wait", body

    def metadata(value: bytes) -> tuple[str, str, bytes]:
        return "PATCH", "{t}", b'{"metadata":{"key":%s}}' % value

    deep = b"[" * 10_000 + b"]" * 10_000
    huge = 10**20
    return {
        "malformed JSON, thread": ("POST", "/threads", b'{"metadata":'),
        "malformed JSON, run": ("POST", "{t}/runs/wait", b'{"assistant_id":"slow",'),
        "array as body": ("POST", "{t}/runs/wait", b"[]"),
        "invalid UTF-8": run(b"\xff\xfe"),
        "NUL in message": run(rb"a\u0000b"),
        "NUL in metadata": metadata(rb'"a\u0000b"'),
        "NUL in search": ("POST", "/threads/search", rb'{"metadata":{"key":"\u0000"}}'),
        "NUL in store": ("PUT", "/store/items", rb'{"namespace":["f"],"key":"\u0000","value":{}}'),
        "lone surrogate in message": run(rb"a\ud800b"),
        "lone surrogate in metadata": metadata(rb'"a\ud800b"'),
        "deep nesting in message": run(b"deep", b',"extra":' + deep),
        "deep nesting in metadata": metadata(deep),
        "huge limit, search": ("POST", "/threads/search", b'{"limit":%d}' % huge),
        "huge limit, history": ("POST", "{t}/history", b'{"limit":%d}' % huge),
        "huge limit, runs": ("GET", f"{{t}}/runs?limit={huge}", None),
        "huge offset, search": ("POST", "/threads/search", b'{"offset":%d}' % huge),
        "negative offset, search": ("POST", "/threads/search", b'{"offset":-1}'),
        "negative offset, runs": ("GET", "{t}/runs?offset=-1", None),
        "non-UUID thread, create": ("POST", "/threads", b'{"thread_id":"x%d"}' % uuid.uuid4().int),
        "non-UUID thread, state": ("GET", "/threads/not-a-uuid/state", None),
        "non-UUID run": ("GET", "{t}/runs/not-a-uuid", None),
        "non-UUID checkpoint": ("GET", "{t}/state/not-a-uuid", None),
        "100 MB message": run(b"x" * 100_000_000),
    }


async def bad_input(suite: Suite) -> None:
    """Each request may be refused or served. None may give a 5xx, hang or spoil its thread."""

    async def outcome(method: str, path: str, body: bytes | None = None) -> str:
        try:
            async with asyncio.timeout(HANG_SECONDS + len(body or b"") / 1e6):  # 1 s more per MB
                response = await suite.http.request(
                    method, path, content=body, headers=JSON, timeout=None
                )
        except TimeoutError:
            return "hang"
        except httpx.TransportError:
            return "dropped"
        return str(response.status_code)

    outcomes: dict[str, str] = {}
    spoiled = []
    for name, (method, path, body) in bad_requests().items():
        thread = await suite.thread()
        outcomes[name] = await outcome(method, path.replace("{t}", thread), body)
        print(f"        {outcomes[name]:<8}{name}", flush=True)
        if {await outcome("GET", thread), await outcome("GET", f"{thread}/state")} != {"200"}:
            spoiled.append(name)
        await outcome("DELETE", thread)

    def named(*prefixes: str) -> list[str]:
        return [name for name, result in outcomes.items() if result.startswith(prefixes)]

    # Closing the connection is a fair way to refuse an oversized body.
    dropped = [name for name in named("dropped") if name != "100 MB message"]
    for check, names in {
        "no 5xx": named("5"),
        "no hang or dropped connection": named("hang") + dropped,
        "thread still readable": spoiled,
    }.items():
        suite.report(check, not names, f"{len(names)} of {len(outcomes)} failed {names or ''}")
    thread = await suite.thread()
    await suite.post(f"{thread}/runs/wait", request("after"))
    texts = await suite.texts(thread)
    suite.report("server still works", texts == turn("after"), str(texts))
