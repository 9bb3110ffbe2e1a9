"""A2A on the wire, as one user of the project `a2a`."""

import json
import uuid
from contextlib import contextmanager

from support.tenants import Tenant

AT_ONCE = {"returnImmediately": True}


def message(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts} | fields


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def text(parts):
    return "".join(part.get("text", "") for part in parts)


def reply(task):
    return "".join(text(artifact["parts"]) for artifact in task.get("artifacts", ()))


def said(task):
    return text(task["status"]["message"]["parts"])


class Agent:
    def __init__(self, server, name, user=None):
        self.user = Tenant(server, user)
        self.path = f"/a2a/{name}"

    def post(self, method, **params):
        return self.user.send("POST", self.path, _call(method, params))

    def __call__(self, method, **params):
        answer = self.post(method, **params).json()
        assert "error" not in answer, answer
        return answer["result"]

    def error(self, method, **params):
        error = self.post(method, **params).json()["error"]
        return error["code"], error["message"]

    def send(self, *parts, configuration=None, **fields):
        settings = {"configuration": configuration} if configuration else {}
        return self("SendMessage", message=message(*parts, **fields), **settings)["task"]

    def get(self, task, **params):
        return self("GetTask", id=task["id"], **params)

    @contextmanager
    def stream(self, method, **params):
        """Give an iterator over the results, or the errors, of the events."""
        http, body = self.user.server.http, _call(method, params)
        with http.stream("POST", self.path, json=body, headers=self.user.headers) as response:
            lines = (line for line in response.iter_lines() if line.startswith("data:"))
            yield (event.get("result", event) for event in (json.loads(x[5:]) for x in lines))


def _call(method, params):
    return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
