"""What a test may ask of its server."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Mode = Literal["full", "delta"]
Variables = Mapping[str, object]


@dataclass(frozen=True)
class Options:
    """Tests with equal options can share a server."""

    folder: str
    project: str | None
    config: str | None
    mode: Mode | None
    graphs: list[str] | None
    setup: str | None
    own_storage: bool
    timeout: float
    # These may hold passwords, and pytest prints the arguments in a traceback.
    postgres: str | None = field(repr=False)
    #: They beat the project's own. None unsets one.
    env: dict[str, str | None] = field(repr=False)
    #: The test process's variables, which the project's own beat.
    inherited: dict[str, str] = field(repr=False)


def options_of(
    project: str | Path | None = None,
    *,
    config: str | Path | None = None,
    folder: str | Path = ".",
    mode: Mode | None = None,
    graphs: Sequence[str] | None = None,
    env: Variables | None = None,
    setup: str | Callable[[], object] | None = None,
    postgres: str | None = None,
    own_storage: bool = False,
    timeout: float = 120,
    **unknown: object,
) -> Options:
    __tracebackhide__ = True
    if unknown:
        known = [*inspect.signature(options_of).parameters][:-1]
        raise TypeError(f"A server has no option {', '.join(unknown)}. It has {', '.join(known)}.")
    return Options(
        folder=os.path.abspath(folder),
        project=None if project is None else os.path.abspath(project),
        config=None if config is None else os.path.abspath(config),
        mode=checked_mode(mode),
        graphs=None if graphs is None else [graphs] if isinstance(graphs, str) else [*graphs],
        setup=_import_path(setup) if callable(setup) else setup,
        own_storage=own_storage,
        timeout=timeout,
        postgres=postgres,
        env=as_text(env),
        inherited={k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
    )


def checked_mode(mode: Mode | None) -> Mode | None:
    if mode not in (None, "full", "delta"):
        raise ValueError(
            f'A server\'s mode is "full" or "delta", not {mode!r}. To run a test in each, use '
            'the marker deerflow(mode="both") or --deerflow-mode both.'
        )
    return mode


def as_text(env: Variables | None) -> dict[str, str | None]:
    return {name: None if value is None else str(value) for name, value in (env or {}).items()}


def _import_path(function: Callable[[], object]) -> str:
    name = getattr(function, "__qualname__", "")
    if not name.isidentifier():
        raise ValueError(
            "setup runs in the server's process, so it must be a function at the top level of a "
            f"module, not {function!r}. Pass values to it in `env`."
        )
    return f"{os.path.abspath(inspect.getfile(inspect.unwrap(function)))}:{name}"
