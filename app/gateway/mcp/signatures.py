"""A graph as a tool: its arguments and its structured result."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from deerflow.config.files import dotted
from deerflow.errors import InvalidInputError
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.graphs.inspection import Interface
from deerflow.runtime.ids import check_id

from .library import Json
from .schemas import compact, problems_in, with_defs

_MAX_PROBLEMS = 5
_MAX_PROBLEM_LENGTH = 300
_MESSAGES = {"type": "string", "description": "What to say. A list of chat messages is taken too."}
_INTERRUPTS = {
    "type": "array",
    "description": "The questions that wait for an answer. It is there only if the run has paused.",
    "items": {"type": "object", "properties": {"id": {"type": "string"}, "value": {}}},
}


@dataclass(frozen=True, slots=True)
class Arguments:
    thread_id: str | None
    resume: Any
    #: The graph's input, or None if the call only takes up its thread.
    input: Any


@dataclass(frozen=True, slots=True)
class Signature:
    input_schema: Json
    output_schema: Json
    #: Whether it takes `messages`, and keeps its thread.
    is_chat: bool
    #: Whether it answers with a message, and not with its output.
    replies: bool
    #: Whether the graph's input is the one argument `input`, or its output the one key `result`.
    wraps_input: bool
    wraps_output: bool
    #: The names of the server's own keys. Each gives way to a key of the graph's.
    thread_id: str
    resume: str
    interrupts: str

    @classmethod
    def of(cls, graph: Graph, interface: Interface) -> Self:
        is_chat = interface.is_chat
        takes, input_defs = compact(interface.input_schema, formats=True)
        # Some clients enforce a format, which JSON from Python need not meet.
        gives, output_defs = compact(interface.output_schema, formats=False)
        has_keys = not isinstance(graph.output_channels, str)
        wraps_input = not (takes.get("type") == "object" or (has_keys and not takes) or is_chat)
        wraps_output = not (has_keys or gives.get("type") == "object")
        keys = set(graph.output_channels) if has_keys else set(gives.get("properties", ()))
        replies = "messages" in keys and (is_chat or len(keys) == 1)

        inputs = {"input": takes} if wraps_input else dict(takes.get("properties", {}))
        outputs = {"result": gives} if wraps_output else dict(gives.get("properties", {}))
        required = ["input"] if wraps_input else _required(graph, takes)
        others = takes.get("additionalProperties", not inputs) if not wraps_input else False
        if is_chat:
            inputs = {"messages": _MESSAGES} | {k: v for k, v in inputs.items() if k != "messages"}
            required = [key for key in required if key != "messages"]
        if replies:
            outputs = {key: outputs[key] for key in outputs.keys() & {"structured_response"}}
            outputs = {"reply": {"type": "string"}} | outputs
        thread_id, resume, interrupts = (
            _free(name, inputs | outputs) for name in ("thread_id", "resume", "interrupts")
        )
        inputs |= _own_arguments(thread_id, resume, is_chat=is_chat)
        outputs |= {thread_id: {"type": "string"}, interrupts: _INTERRUPTS}
        arguments: Json = {"type": "object", "properties": inputs, "additionalProperties": others}
        arguments |= {"$schema": takes["$schema"]} if "$schema" in takes else {}
        return cls(
            with_defs(arguments | ({"required": required} if required else {}), input_defs),
            # Nothing is required of it, since a run may pause, or leave a key unset.
            with_defs({"type": "object", "properties": outputs}, output_defs),
            is_chat,
            replies,
            wraps_input,
            wraps_output,
            thread_id,
            resume,
            interrupts,
        )

    def read(self, arguments: Json) -> Arguments:
        """Check a call's arguments. Models fill the keys that they do not need with null or ""."""
        given = dict(arguments)
        thread_id, resume = given.pop(self.thread_id, None), given.pop(self.resume, None)
        if thread_id in (None, ""):
            if resume not in (None, ""):
                raise InvalidInputError(f"{self.resume}: needs the {self.thread_id} that asked")
            return Arguments(None, None, self._input(given))
        try:
            check_id(thread_id)
        except (TypeError, ValueError):
            raise InvalidInputError(f"{self.thread_id}: is not the id of a thread") from None
        if self.is_chat and given.get("messages"):
            if resume not in (None, ""):
                raise InvalidInputError(f"Give either messages or {self.resume}, not both")
            return Arguments(thread_id, None, self._input(given))
        # A client that checks the schema must send the required arguments with an answer too.
        if resume is not None or all(value in (None, "") for value in given.values()):
            return Arguments(thread_id, resume, None)
        return Arguments(thread_id, None, self._input(given))

    def fitting(self, output: Json) -> Json:
        """Leave out the keys that break the schema, for which a client would refuse the result.

        LangGraph does not hold a node to its types.
        """
        unfit = {problem.path[0] for problem in problems_in(output, self.output_schema)}
        return {key: value for key, value in output.items() if key not in unfit}

    def _input(self, given: Json) -> Any:
        required = self.input_schema.get("required", ())
        checked = {k: v for k, v in given.items() if v is not None or k in required}
        if self.is_chat:
            messages = given.get("messages")
            if not (messages and isinstance(messages, str | list)):
                raise InvalidInputError("messages: is required, as text or as a list of messages")
            checked["messages"] = ""
            if isinstance(messages, str):
                given["messages"] = [{"role": "user", "content": messages}]
        problems = [
            f"{dotted(tuple(problem.path)) or 'arguments'}: {_shortened(problem.message)}"
            for problem in islice(problems_in(checked, self.input_schema), _MAX_PROBLEMS)
        ]
        if problems:
            raise InvalidInputError("; ".join(problems))
        if self.wraps_input:
            return given["input"]
        nulls = dict.fromkeys(given.keys() - checked.keys())
        unfit = {each.path[0] for each in problems_in(nulls, self.input_schema) if each.path}
        return {key: value for key, value in given.items() if key not in unfit}


def _required(graph: Graph, schema: Json) -> list[str]:
    """A `TypedDict` that is also the state has the keys that nodes fill, which no caller knows."""
    builder = getattr(graph, "builder", None)
    if builder and builder.input_schema is builder.state_schema:
        state = builder.state_schema
        if isinstance(state, type) and issubclass(state, dict):
            return []
    return list(schema.get("required", ()))


def _free(name: str, taken: Json) -> str:
    return _free(f"mcp_{name}", taken) if name in taken else name


def _own_arguments(thread_id: str, resume: str, *, is_chat: bool) -> Json:
    purpose = "to continue its conversation" if is_chat else "that has paused"
    return {
        thread_id: {
            "type": "string",
            "description": f"From an earlier result {purpose}. Leave it out to start anew.",
        },
        resume: {
            "anyOf": [{"type": kind} for kind in ("string", "number", "boolean", "object")],
            "description": f"The answer to what an earlier result asked. It needs {thread_id}, "
            "and the other arguments are then not used.",
        },
    }


def _shortened(text: str) -> str:
    """A problem quotes the value, and its cause comes last."""
    half = _MAX_PROBLEM_LENGTH // 2
    return text if len(text) <= _MAX_PROBLEM_LENGTH else f"{text[:half]}...{text[-half:]}"
