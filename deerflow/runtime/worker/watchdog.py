"""A thread that notices when an event loop stands still."""

import asyncio
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import structlog

import deerflow

logger = structlog.get_logger(__name__)

_TICK_SECONDS = 0.1
#: Ticks are counted, and not seconds, since a process that was suspended has not been blocked.
_TICKS_TO_REPORT = 10
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(deerflow.__file__).parent),
)


class Watchdog:
    """Does the duties of loops that are blocked, and says what blocks the server's."""

    def __init__(self, *, is_isolated: bool) -> None:
        #: Each is called, on the watchdog's thread, at every tick.
        self.duties: set[Callable[[], None]] = set()
        self.on_block: Callable[[], None] = lambda: None
        self._advice = "Move the call to a thread, as with asyncio.to_thread."
        if not is_isolated:
            self._advice += " Or set BG_JOB_ISOLATED_LOOPS=true, and it holds up only its own run."
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._stop = threading.Event()
        self._has_answered = True
        self._ticks = 0

    def is_blocked(self) -> bool:
        return self._ticks >= _TICKS_TO_REPORT

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="deerflow-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def _watch(self) -> None:
        blocker = None
        while not self._stop.wait(_TICK_SECONDS):
            try:
                for duty in self.duties.copy():
                    duty()
                task = id(asyncio.current_task(self._loop))
                # A loop that is only busy gets through many tasks before it answers.
                self._ticks = 0 if self._has_answered or task != blocker else self._ticks + 1
                blocker = task
                if self._has_answered:
                    self._has_answered = False
                    self._loop.call_soon_threadsafe(self._answer)
                elif self._ticks == _TICKS_TO_REPORT:
                    self._report(sys._current_frames()[self._loop_thread])
            except Exception:
                logger.exception("watchdog failed")

    def _answer(self) -> None:
        self._has_answered = True

    def _report(self, frame: FrameType) -> None:
        self.on_block()
        stack = traceback.extract_stack(frame)
        own = [entry for entry in stack[::-1] if not entry.filename.startswith(_LIBRARIES)]
        # The outermost frames are those of the command, and of the loop.
        place = own[0] if own and _is_inside_task(stack, own[0]) else stack[-1]
        logger.warning(
            "event loop is blocked, so this process answers nothing",
            **_run_and_node(frame),
            line=f"{place.filename}:{place.lineno}",
            code=place.line,
            waits_in=f"{stack[-1].filename}:{stack[-1].lineno} in {stack[-1].name}",
            advice=self._advice,
        )


def _is_inside_task(stack: traceback.StackSummary, entry: traceback.FrameSummary) -> bool:
    folder = str(Path(asyncio.__file__).parent)
    return any(outer.filename.startswith(folder) for outer in stack[: stack.index(entry)])


def _run_and_node(innermost: FrameType) -> dict[str, Any]:
    """Another thread's context variables are out of reach, but LangGraph's frames are not."""
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_globals.get("__name__", "").startswith(("langgraph.", "langchain_core.")):
            match frame.f_locals.get("config"):
                case {"metadata": {"run_id": run_id} as metadata, "configurable": dict() as at}:
                    return {
                        "graph_id": metadata.get("graph_id"),
                        "thread_id": at.get("thread_id"),
                        "run_id": run_id,
                        "node": metadata.get("langgraph_node"),
                    }
    return {}
