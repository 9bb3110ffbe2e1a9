"""What happens to a thread when something else comes between a run's steps."""

import asyncio
from collections import Counter

from benchmarks.faults.suite import Suite, request, turn

RACERS = 20


async def race(strategy: str, suite: Suite) -> None:
    """Start many runs on one thread at the same moment."""
    thread = await suite.thread()
    pauses = (5, 0) if strategy == "reject" else (0.05, 0.05)
    bodies = {f"r{i}": request(f"r{i}", pauses, multitask_strategy=strategy) for i in range(RACERS)}
    posts = (suite.http.post(f"{thread}/runs", json=body) for body in bodies.values())
    responses = dict(zip(bodies, await asyncio.gather(*posts), strict=True))
    codes = Counter(response.status_code for response in responses.values())
    wanted = {200: RACERS} if strategy == "enqueue" else {200: 1, 409: RACERS - 1}
    suite.report("admission", codes == wanted, f"status codes {dict(codes)}")

    runs = {tag: r.json()["run_id"] for tag, r in responses.items() if r.is_success}
    statuses = await suite.settle([*(f"{thread}/runs/{run}" for run in runs.values()), thread])
    texts = await suite.texts(thread)
    want = Counter(text for tag in runs for text in turn(tag))
    lost, extra = (want - Counter(texts)).total(), (Counter(texts) - want).total()
    in_order = all(texts[i : i + 3] == turn(texts[i]) for i in range(0, len(texts), 3))
    suite.report(
        "every accepted run recorded once",
        statuses == ["success"] * len(runs) + ["idle"] and not lost and not extra and in_order,
        f"runs {dict(Counter(statuses[:-1]))}, thread {statuses[-1]}, {lost} of {want.total()} "
        f"messages lost, {extra} extra{'' if in_order else ', turns interleaved'}",
    )


async def update_during_run(suite: Suite) -> None:
    """The update may be refused or kept. It may not be acknowledged and then dropped."""
    thread = await suite.thread()
    run = await suite.run_to_midpoint(thread, "run", 4)
    body = {"values": {"messages": [{"role": "user", "content": "edit"}]}, "as_node": "second"}
    response = await suite.http.post(f"{thread}/state", json=body)
    statuses = await suite.settle([run, thread])
    texts = await suite.texts(thread)
    suite.report(
        "refused or kept",
        (response.is_success or response.status_code == 409)
        and Counter(texts) == Counter(turn("run") + ["edit"] * response.is_success)
        and statuses == ["success", "idle"],
        f"{response.status_code}, then {statuses}, {texts}",
    )


async def disconnect(suite: Suite) -> None:
    """Drop the connection of a streamed run during its second step."""
    for policy in ("continue", "cancel"):
        thread = await suite.thread()
        body = request("run", (0, 8), on_disconnect=policy, stream_mode=["updates"])
        async with suite.http.stream("POST", f"{thread}/runs/stream", json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                if "run/first" in line:
                    break
        listed = (await suite.http.get(f"{thread}/runs")).raise_for_status().json()
        status, thread_status = await suite.settle([f"{thread}/runs/{listed[0]['run_id']}", thread])
        texts = await suite.texts(thread)
        if policy == "continue":
            passed = (status, thread_status, texts) == ("success", "idle", turn("run"))
        else:
            passed = status == "interrupted" and thread_status != "busy"
            passed = passed and "run/second" not in texts
        suite.report(f"on_disconnect={policy}", passed, f"run {status}, thread {thread_status}")
