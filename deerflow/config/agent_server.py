"""The environment variables of LangChain's Agent Server: which apply here, and which do not.

A message never has a variable's value, which may be a password or a key.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from deerflow.config.files import validate
from deerflow.config.http import CorsConfig, HttpConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError

Environment = Mapping[str, str]

#: Variables that are settings under another name.
_RENAMED = {
    "BG_JOB_ISOLATED_LOOPS": "server.isolated_loops",
    "BG_JOB_SHUTDOWN_GRACE_PERIOD_SECS": "server.drain_seconds",
    "BG_JOB_TIMEOUT_SECS": "server.max_run_seconds",
    "LANGGRAPH_AES_JSON_KEYS": "encryption.metadata_keys",
    "LANGGRAPH_AES_KEY": "encryption.key",
    "RESUMABLE_STREAM_TTL_SECONDS": "server.resumable_retention_seconds",
}
_LEVELS = {level: level for level in ("debug", "info", "warning", "error")} | {
    "warn": "warning",
    "critical": "error",
    "fatal": "error",
}
_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)
#: An application may have these too, so a value that means nothing here is not an error.
_LOG_VARIABLES: dict[str, tuple[str, Mapping[str, object]]] = {
    "LOG_COLOR": ("log.color", _BOOLEANS),
    "LOG_JSON": ("log.format", {k: "json" if on else "console" for k, on in _BOOLEANS.items()}),
    "LOG_LEVEL": ("log.level", _LEVELS),
}
_TRACING_SWITCHES = ("LS_APM_OTEL_ENABLED", "LS_OTEL_INSTRUMENT")

_DATABASES = ("DATABASE_URI", "POSTGRES_URI", "POSTGRES_URI_CUSTOM")
_OLD_KEYS = ("LANGGRAPH_AES_FALLBACK_KEYS", "LANGGRAPH_AES_LEGACY_KEY")
_NO_A2UI = "this server speaks A2A, but not its extension A2UI"
_OWN_SAVER = "checkpoints are in the server's database, unless checkpointer.path names a saver"

#: Why each variable has no effect.
UNUSED = {
    "A2A_A2UI_ENABLED": _NO_A2UI,
    "A2A_A2UI_TOOL_CALL_RESULTS": _NO_A2UI,
    "DD_API_KEY": "for Datadog, start the server with ddtrace-run, or set telemetry.otlp_endpoint",
    "LANGGRAPH_CLOUD_LICENSE_KEY": "this server needs no license",
    "LANGGRAPH_POSTGRES_POOL_MAX_SIZE": "the number of connections to Postgres cannot be set",
    "LANGGRAPH_SERVER_HOST": "pass --host",
    "LANGGRAPH_THREAD_TTL": "threads expire by checkpointer.ttl in langgraph.json",
    "LS_CHECKPOINT_DELETE": "checkpoints are deleted with their thread, and not later",
    "LS_DEFAULT_CHECKPOINTER_BACKEND": _OWN_SAVER,
    "LS_MONGODB_URI": _OWN_SAVER,
    **dict.fromkeys(
        (
            "REDIS_CLUSTER",
            "REDIS_KEY_PREFIX",
            "REDIS_MAX_CONNECTIONS",
            "REDIS_URI",
            "REDIS_URI_CUSTOM",
        ),
        "this server needs no Redis",
    ),
    # An image of the Agent Server has its manifest in these.
    **{
        f"LANGGRAPH_{key.upper()}": f"only the key {key} of langgraph.json counts"
        for key in ("auth", "checkpointer", "http", "store", "ui", "ui_config", "webhooks")
    },
    "LANGGRAPH_PRIORITY": Project.unsupported["priority"],
}


@dataclass(frozen=True, slots=True)
class Default:
    """What a variable makes of a setting that is given nowhere else."""

    variable: str
    value: object


def defaults(environment: Environment) -> dict[str, Default]:
    """Return the defaults that the variables give, by the dotted keys of the settings."""
    given = _given(environment)
    found = {key: Default(name, given[name]) for name, key in _RENAMED.items() if name in given}
    if (jobs := given.get("N_JOBS_PER_WORKER")) == "0":
        found["server.worker"] = Default("N_JOBS_PER_WORKER", False)
    elif jobs:
        found["server.max_concurrent_runs"] = Default("N_JOBS_PER_WORKER", jobs)
    if names := [name for name in _OLD_KEYS if name in given]:
        found["encryption.old_keys"] = Default(names[0], ",".join(map(given.__getitem__, names)))
    if retries := given.get("BG_JOB_MAX_RETRIES"):
        attempts = int(retries) + 1 if retries.isdecimal() else retries
        found["server.max_run_attempts"] = Default("BG_JOB_MAX_RETRIES", attempts)
    for name, (key, values) in _LOG_VARIABLES.items():
        if (word := given.get(name, "").lower()) in values:
            found[key] = Default(name, values[word])
    if _tracing_switches(given) and (endpoint := _otlp_endpoint(given)):
        found["telemetry.otlp_endpoint"] = endpoint
    return found


def apply_http_variables(project: Project, environment: Environment) -> None:
    """Fill in what the project's `http` leaves out, and note the variables that it overrides."""
    given, http = _given(environment), project.http
    if (prefix := given.get("MOUNT_PREFIX")) and not http.mount_prefix:
        wanted = validate(HttpConfig, {"mount_prefix": prefix}, lambda _: "MOUNT_PREFIX")
        http.mount_prefix = wanted.mount_prefix
    elif prefix and prefix.removesuffix("/") != http.mount_prefix:
        project.add_warning("http.mount_prefix is set, so MOUNT_PREFIX is unused")
    if http.cors.names_origins:
        for name in sorted(given.keys() & {"CORS_CONFIG", "CORS_ALLOW_ORIGINS"}):
            project.add_warning(f"http.cors names origins, so {name} is unused")
    elif _origins(given) and "CORS_CONFIG" in given and _cors_config(given).names_origins:
        project.add_warning("CORS_CONFIG names origins, so CORS_ALLOW_ORIGINS is unused")
    http.cors = cors_with_variables(http.cors, environment)


def cors_with_variables(cors: CorsConfig, environment: Environment) -> CorsConfig:
    """Take the origins from the first place that names any."""
    given = _given(environment)
    if not cors.names_origins and "CORS_CONFIG" in given:
        cors = _cors_config(given).model_copy(
            update=cors.model_dump(exclude_unset=True, exclude_none=True)
        )
    if not cors.names_origins and (origins := _origins(given)):
        settings = cors.model_dump() | {"allow_origins": origins}
        cors = validate(CorsConfig, settings, lambda _: "CORS_ALLOW_ORIGINS")
    return cors


def refusals(
    environment: Environment, *, has_access_rule: bool, has_handlers: bool = False
) -> Iterator[str]:
    """Describe each variable that asks for a protection which this server would not give."""
    given = _given(environment)
    if "LANGGRAPH_ENCRYPTION" in given and not has_handlers:
        yield (
            "LANGGRAPH_ENCRYPTION asks for a project's encryption handlers, but has no effect "
            "here. Add `encryption` to langgraph.json."
        )
    if not has_access_rule:
        for name in _authentication(given):
            yield (
                f"{name} asks for authentication, but has no effect here, so every request would "
                "be let in. Add `auth` to langgraph.json, set DEERFLOW_SERVER_API_KEYS, or pass "
                "--allow-anonymous."
            )


def unused(environment: Environment, database_url: str | None) -> Iterator[str]:
    """Describe each variable that is set and has no meaning here."""
    given = _given(environment)
    reasons = {name: reason for name, reason in UNUSED.items() if name in given}
    for name in _DATABASES:
        if name in given and given[name] != database_url:
            reasons[name] = (
                "it may be the application's own database. To keep threads there, pass "
                f'--database "${name}", or set DEERFLOW_DATABASE_URL'
            )
    if "LANGGRAPH_AUTH_TYPE" in _authentication(given):
        reasons["LANGGRAPH_AUTH_TYPE"] = "only the project's `auth` and server.api_keys count"
    for name, (key, values) in _LOG_VARIABLES.items():
        if name in given and given[name].lower() not in values:
            reasons[name] = f"for {key} it must be one of {', '.join(values)}"
    if not _otlp_endpoint(given):
        for name in _tracing_switches(given):
            reasons[name] = "it needs OTEL_EXPORTER_OTLP_ENDPOINT, and HTTP as the protocol"
    return (f"{name} is unused: {reason}" for name, reason in reasons.items())


def _given(environment: Environment) -> dict[str, str]:
    """An empty variable is not set, as in a `.env` that was copied from its example."""
    return {name: value.strip() for name, value in environment.items() if value.strip()}


def _authentication(given: Environment) -> list[str]:
    names = ["LANGGRAPH_AUTH"] if "LANGGRAPH_AUTH" in given else []
    is_typed = given.get("LANGGRAPH_AUTH_TYPE", "noop").lower() != "noop"
    return [*names, "LANGGRAPH_AUTH_TYPE"] if is_typed else names


def _tracing_switches(given: Environment) -> list[str]:
    return [name for name in _TRACING_SWITCHES if _BOOLEANS.get(given.get(name, "").lower())]


def _otlp_endpoint(given: Environment) -> Default | None:
    def first(ending: str) -> str | None:
        names = (f"OTEL_EXPORTER_OTLP_TRACES_{ending}", f"OTEL_EXPORTER_OTLP_{ending}")
        return next((name for name in names if name in given), None)

    endpoint, protocol = first("ENDPOINT"), first("PROTOCOL")
    if endpoint is None or (protocol and given[protocol] == "grpc"):
        return None
    return Default(endpoint, given[endpoint])


def _origins(given: Environment) -> list[str]:
    return given.get("CORS_ALLOW_ORIGINS", "").replace(",", " ").split()


def _cors_config(given: Environment) -> CorsConfig:
    try:
        settings = json.loads(given["CORS_CONFIG"])
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"CORS_CONFIG: not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError('CORS_CONFIG: expected an object such as {"allow_origins": […]}')
    return validate(CorsConfig, settings, lambda _: "CORS_CONFIG")
