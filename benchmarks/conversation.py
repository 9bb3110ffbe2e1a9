"""What a thread must hold, worked out from the corpus without any server."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.errors import expect
from benchmarks.project import corpus

#: A message's type, its text, and the arguments of its tool calls.
Message = tuple[str, str, list[dict[str, str]]]

_PROMPT_BYTES = 200


def messages_of(values: dict[str, Any]) -> list[Message]:
    return [
        (m["type"], m["content"], [call["args"] for call in m.get("tool_calls") or ()])
        for m in values.get("messages", ())
    ]


@dataclass
class Conversation:
    graph: str
    seed: str
    thread_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    messages: list[Message] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    turns: int = 0

    def next_turn(self) -> "Turn":
        start, files = len(self.messages), self.files
        prompt = corpus.prose(f"{self.seed}:{start}", _PROMPT_BYTES)
        self.messages.append(("human", prompt, []))
        size = 1000
        if self.graph == "coder":
            call = corpus.plan_edit(prompt, self.turns, files)
            changed, result = corpus.apply_edit(call, files)
            self.files = files | changed
            self.messages += [("ai", "", [call.args]), ("tool", result, [])]
            size = 300
        self.messages.append(("ai", corpus.reply(prompt, len(self.messages), size), []))
        self.turns += 1
        return Turn(self, prompt, start, len(self.messages), files, self.files)

    def copied_to(self, thread_id: str) -> "Conversation":
        return replace(self, thread_id=thread_id, messages=list(self.messages))

    def text_bytes(self) -> int:
        """Message text and tool-call arguments, each counted once."""
        return sum(
            len(text.encode()) + sum(len(v.encode()) for args in calls for v in args.values())
            for _, text, calls in self.messages
        )

    def check(self, values: dict[str, Any]) -> None:
        _check_values(values, self.messages, self.files)

    def check_history(self, states: Sequence[dict[str, Any]], limit: int) -> None:
        # A turn adds a checkpoint for each message, and one for its input, which repeats the
        # count of the turn before.
        per_turn = len(self.messages) // self.turns
        ends = range(len(self.messages), 0, -per_turn)
        counts = [end - back for end in ends for back in range(per_turn + 1)][:limit]
        got = [messages_of(state["values"]) for state in states]
        expect(got == [self.messages[:count] for count in counts], "wrong states in the history")
        self.check(states[0]["values"])


@dataclass(frozen=True)
class Turn:
    """A prompt, and its place among the conversation's messages."""

    talk: Conversation
    prompt: str
    start: int
    end: int
    files_before: dict[str, str]
    files: dict[str, str]

    def check_values(self, values: dict[str, Any]) -> None:
        _check_values(values, self.talk.messages[: self.end], self.files)

    def check_updates(self, updates: Iterable[dict[str, Any]]) -> None:
        got = [m for update in updates for values in update.values() for m in messages_of(values)]
        # The update of a subgraph node is the subgraph's whole state.
        first = 0 if self.talk.graph == "subgraph" else self.start + 1
        expect(got == self.talk.messages[first : self.end], "wrong updates")


def _check_values(values: dict[str, Any], messages: list[Message], files: dict[str, str]) -> None:
    expect("__error__" not in values, str(values.get("__error__")))
    got = messages_of(values)
    expect(len(got) == len(messages), f"{len(got)} messages instead of {len(messages)}")
    expect(got == messages, "wrong message content")
    expect(values.get("files", {}) == files, "wrong files")
