"""Requests made up from the OpenAPI document find no server error.

`make soak` searches longer, with FUZZ_SEED and FUZZ_EXAMPLES. Postgres is then searched too.

Hypothesis also draws constants from those of our modules that are imported, and which they are
depends on the tests that ran before. So that a seed always gives the same requests, they are made
in a new interpreter.
"""

import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from langgraph_sdk import get_sync_client
from schemathesis import GenerationMode
from support.talking import new_thread

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 3))
DATABASES = ["sqlite", "postgres"] if "FUZZ_EXAMPLES" in os.environ else ["sqlite"]


def aim(case, known):
    """Name things that exist, without which most requests would end at a 404."""
    for name in case.path_parameters or ():
        case.path_parameters[name] = known.get(name, case.path_parameters[name])
    if isinstance(case.body, dict):
        for name in case.body.keys() & {"assistant_id", "graph_id"}:
            case.body[name] = "logs"
        case.body.pop("webhook", None)


def answers(url, sdk, session, operation):
    """Return the status of each request to `operation`, with the request if that is a 5xx."""
    found, thread = [], new_thread(sdk, "hi", graph="logs")
    known = {
        "thread_id": thread,
        "run_id": sdk.runs.list(thread)[0]["run_id"],
        "assistant_id": sdk.assistants.create("logs")["assistant_id"],
        "cron_id": sdk.crons.create("logs", schedule="0 0 1 1 *")["cron_id"],
    }
    graphless = {"thread_id": session.post(f"{url}/api/threads").json()["thread_id"]}
    cases = st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode)

    @seed(int(os.environ.get("FUZZ_SEED", 1)))
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.sampled_from([known, known, known | graphless, None]))
    def send(case, target):
        if target:
            aim(case, target)
        # Some responses never end, so only their beginning is read.
        arguments = case.as_transport_kwargs(base_url=url)
        with session.request(**arguments, stream=True, allow_redirects=False, timeout=60) as answer:
            status = answer.status_code
            found.append((status, status >= 500 and f"{case.as_curl_command()}: {answer.text}"))

    send()
    return found


def all_answers(url):
    with requests.Session() as session, get_sync_client(url=url, api_key=None, timeout=60) as sdk:
        session.trust_env = False
        schema = schemathesis.openapi.from_dict(session.get(f"{url}/openapi.json").json())
        return [
            answer
            for operation in schema.get_all_operations()
            for answer in answers(url, sdk, session, operation.ok())
        ]


@pytest.mark.parametrize("database", DATABASES)
def test_no_request_is_a_server_error(serve, request, database):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    server = serve("operations", database=url)  # its webhooks are off, so it calls nobody
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
        found = interpreter.submit(all_answers, server.url).result()
    statuses = Counter(status for status, _ in found)
    print(statuses)
    assert [failure for _, failure in found if failure] == []
    assert "request failed" not in server.log  # which it may also do after its status is sent
    assert {200, 404, 422} <= statuses.keys()
