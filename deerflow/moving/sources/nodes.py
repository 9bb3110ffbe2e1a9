"""Whether a node's code can return a `goto`, which an API does not show. It is never called."""

import dis
import inspect
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from langgraph.pregel import Pregel
from langgraph.types import Command, Send

from deerflow.langgraph_private import functions_of, unwrapped_tools
from deerflow.runtime.checkpoint_state.channels import named_by

#: The instructions that leave a dict, a text or a constant on the stack.
_LITERALS = {"BUILD_MAP", "BUILD_CONST_KEY_MAP", "DICT_UPDATE", "BUILD_STRING", "LOAD_CONST"}


def may_return_command(node: object) -> bool:
    """False only if the code rules it out. A subgraph returns its state."""
    if isinstance(node, Pregel):
        return False
    owners = unwrapped_tools(node) if hasattr(node, "tools_by_name") else [node]
    functions = [[*functions_of(each)] for each in owners]
    return not (functions and all(each and all(map(_returns_state, each)) for each in functions))


@lru_cache(maxsize=1024)
def _returns_state(function: FunctionType) -> bool:
    if _returns_literals(function.__code__):
        return True
    if any(value is Command or value is Send for value in named_by(function)):
        return False
    try:
        return _excludes_command(get_type_hints(function).get("return", Any))
    except Exception:  # noqa: BLE001 - a hint is any expression of the project's
        return False


def _returns_literals(code: CodeType) -> bool:
    return not code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) and all(
        before.opname in _LITERALS and not instruction.is_jump_target
        for before, instruction in pairwise(dis.get_instructions(code))
        if instruction.opname == "RETURN_VALUE"
    )


def _excludes_command(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind in (Union, UnionType, list, tuple, Sequence):
        return bool(get_args(hint)) and all(map(_excludes_command, get_args(hint)))
    is_known = isinstance(kind, type) and kind is not Any and kind not in Command.__mro__
    return is_known and {Command, Send}.isdisjoint(kind.__mro__)
