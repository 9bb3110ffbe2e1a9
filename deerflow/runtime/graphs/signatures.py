"""Which arguments a project's graph factory takes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from langgraph.runtime import Runtime

#: `either` is the config, with the attributes of the `ServerRuntime`.
Role = Literal["config", "runtime", "either"]

#: Optional parameters that let a script or a test build the graph from parts of its own.
_PARTS = frozenset({"checkpointer", "store", "model", "llm", "tools"})
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    role: Role
    by_keyword: bool
    #: The `X` of `ServerRuntime[X]`.
    context_type: Any


def arguments_of(factory: Callable[..., Any]) -> list[Argument]:
    """Return what to pass. Raises `TypeError` if `factory` requires anything else."""
    parameters = [
        each
        for each in inspect.signature(factory).parameters.values()
        if each.kind not in _VARIADIC
    ]
    hints = {each.name: _resolved(each.annotation, factory) for each in parameters}
    runtimes = [each for each in parameters if _is_server_runtime(each, hints[each.name])]
    roles: dict[str, Role] = dict.fromkeys((each.name for each in runtimes), "runtime")
    others = [each for each in parameters if each not in runtimes]
    if len(others) == 1 and len(runtimes) <= 1:  # the forms that LangChain's Agent Server takes
        (only,) = others
        if only.name == "runtime" and not runtimes:
            roles[only.name] = "either"
        elif _is_config(only) or not _keeps_default(only, hints[only.name], factory):
            roles[only.name] = "config"
    else:
        roles = _in_order(parameters, runtimes)
    arguments = [
        Argument(
            each.name,
            roles[each.name],
            each.kind is each.KEYWORD_ONLY or any(p.name not in roles for p in parameters[:index]),
            next(iter(get_args(hints[each.name])), None),
        )
        for index, each in enumerate(parameters)
        if each.name in roles
    ]
    if _takes_positional(factory, sum(not each.by_keyword for each in arguments)):
        return arguments
    return [replace(each, by_keyword=True) for each in arguments]


def function_of(factory: Any) -> Any:
    """Return the function behind partials, decorators, a class or a callable object."""
    factory = inspect.unwrap(factory)
    if isinstance(factory, partial):
        return function_of(factory.func)
    if inspect.isroutine(factory):
        return factory
    return inspect.unwrap(factory.__init__ if inspect.isclass(factory) else factory.__call__)


def _in_order(parameters: list[Parameter], runtimes: list[Parameter]) -> dict[str, Role]:
    """Fill parameters from the left, up to the first optional one that asks for neither."""
    roles: dict[str, Role] = {}
    for each in parameters:
        role: Role = "runtime" if each in runtimes or each.name == "runtime" else "config"
        is_taken = role in roles.values()
        if each.default is not each.empty and (
            is_taken or not (role == "runtime" or _is_config(each))
        ):
            break
        if is_taken:
            raise TypeError(f"a factory takes a config and a runtime, but not {each.name}")
        roles[each.name] = role
    return roles


def _is_config(parameter: Parameter) -> bool:
    return parameter.name == "config" or "Config" in str(parameter.annotation)


def _is_server_runtime(parameter: Parameter, hint: Any) -> bool:
    """An annotation that is imported only for type checkers counts by its text."""
    return "ServerRuntime" in f"{parameter.annotation} {hint}"


def _keeps_default(parameter: Parameter, hint: Any, factory: Callable[..., Any]) -> bool:
    """Whether an optional parameter is plainly meant for something other than the config."""
    default = parameter.default
    if default is parameter.empty:
        return False
    if isinstance(factory, partial) and parameter.name in factory.keywords:
        return True
    if hint is not None:
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        if not any(map(_admits_config, kinds)):
            return True
    is_open = default is None or type(default) is object or isinstance(default, Mapping)
    return parameter.name in _PARTS or not is_open


def _admits_config(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is Literal or kind is NoneType:
        return False
    return (
        kind in (Any, object) or not isinstance(kind, type) or issubclass(kind, Mapping | Runtime)
    )


def _resolved(annotation: Any, factory: Callable[..., Any]) -> Any:
    """Evaluate one annotation, or return None. The factory's others need not be resolvable."""
    if annotation is Parameter.empty:
        return None
    alone = SimpleNamespace(__annotations__={"it": annotation})
    try:
        hint = get_type_hints(alone, getattr(function_of(factory), "__globals__", {}))["it"]
    except Exception:  # noqa: BLE001 - a string may hold any expression, or none
        return None
    is_alias = type(hint).__name__ == "TypeAliasType" and hint.__name__ != "ServerRuntime"
    return _resolved_alias(hint) if is_alias else hint


def _resolved_alias(alias: Any) -> Any:
    try:
        return alias.__value__
    except NameError:  # the statement `type` evaluates lazily
        return None


def _takes_positional(factory: Callable[..., Any], count: int) -> bool:
    """A decorator's wrapper may take only keywords, whatever the function inside it does."""
    try:
        inspect.signature(factory, follow_wrapped=False).bind_partial(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # the wrapper is built in, as that of `functools.cache` is
        pass
    return True
