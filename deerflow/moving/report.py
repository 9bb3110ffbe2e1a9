"""What came, what did not, and why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from deerflow.errors import DeerflowError, describe
from deerflow.maintenance.changes import Outcome

THREAD, CHECKPOINT, RUN = "thread", "checkpoint", "run"
ASSISTANT, VERSION, ITEM, CRON = "assistant", "assistant version", "store item", "cron"
#: What a thread was about to do, such as to wait for an answer.
PENDING_STEP = "pending step"
#: A thread's hidden subgraphs, if it is not known whether it has any.
SUBGRAPH_LIST = "subgraph list"
#: The word of `--without` for those.
HIDDEN_SUBGRAPHS = "hidden-subgraphs"
#: A key that a thread's checkpoints have in the source, and not here.
STATE_KEY = "state key"
#: A loss of which there is no sign, and which the source cannot rule out. It makes a note.
DOUBT = "doubt"

_EXAMPLES = 5
_REASONS = 50
_OTHER_REASONS = "other reasons, each of which was printed above"


class Omission(NamedTuple):
    """A part that did not come, of something that did."""

    kind: str
    reason: str
    number: int = 1
    #: Whether another import would find the same, as long as the source is unchanged.
    is_final: bool = False


@dataclass(slots=True)
class Group:
    number: int = 0
    #: The first few names. The name of a thread stands for its parts.
    examples: list[str] = field(default_factory=list)
    has_more: bool = False


#: By kind and reason.
Groups = dict[tuple[str, str], Group]


@dataclass(slots=True)
class Report:
    """It stays small however much is moved. The callbacks hear of each case as it happens."""

    on_thread: Callable[[str, Outcome], None] = lambda *_: None
    on_failure: Callable[[str, str, str], None] = lambda *_: None
    on_skip: Callable[[str], None] = lambda _: None
    imported: Counter[str] = field(default_factory=Counter)
    unchanged: Counter[str] = field(default_factory=Counter)
    #: All that was left behind, the threads that were skipped included.
    failures: Groups = field(default_factory=dict)
    notes: Groups = field(default_factory=dict)
    has_doubts: bool = False
    skipped: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    #: The crons that are enabled in the source, and not here.
    to_enable: list[str] = field(default_factory=list)

    @property
    def failed(self) -> int:
        return sum(group.number for group in self.failures.values())

    def count(self, kind: str, *, changed: bool) -> None:
        (self.imported if changed else self.unchanged)[kind] += 1

    def thread(self, thread_id: str, outcome: Outcome) -> None:
        self.count(THREAD, changed=outcome.changed)
        if outcome.changed:
            self.imported[CHECKPOINT] += outcome.checkpoints
            self.bytes_before += outcome.bytes_before
            self.bytes_after += outcome.bytes_after
            for note in filter(None, outcome.note.split("; ")):
                self.note(THREAD, thread_id, note)
        self.on_thread(thread_id, outcome)

    def fail(self, kind: str, name: str, cause: Exception | str, number: int = 1) -> None:
        reason = str(cause) if isinstance(cause, DeerflowError | str) else describe(cause)
        self.on_failure(kind, name, reason)
        general = reason.replace(f" {name} ", " ") if name else reason
        if (kind, general) not in self.failures and len(self.failures) >= _REASONS:
            general = _OTHER_REASONS
        _add(self.failures, kind, general, name, number)

    def omit(self, thread_id: str, omission: Omission) -> None:
        if omission.kind == DOUBT:
            self.has_doubts = True
            self.note(THREAD, thread_id, omission.reason)
        else:
            self.fail(omission.kind, thread_id, omission.reason, omission.number)

    def skip(self, thread_id: str) -> None:
        self.skipped += 1
        self.on_skip(thread_id)
        _add(self.failures, THREAD, "it is running: import again later", thread_id, 1)

    def note(self, kind: str, name: str, text: str, number: int = 1) -> None:
        _add(self.notes, kind, text, name, number)


def _add(groups: Groups, kind: str, reason: str, name: str, number: int) -> None:
    group = groups.setdefault((kind, reason), Group())
    group.number += number
    if name and name not in group.examples:
        if len(group.examples) < _EXAMPLES:
            group.examples.append(name)
        else:
            group.has_more = True
