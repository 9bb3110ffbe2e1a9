"""The key `http` of `langgraph.json`."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, AliasChoices, Field, field_validator

from deerflow.config.files import ImportPath, Section

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^\s/*?#@]+")
#: A token of HTTP: the name of a header or of a method.
HTTP_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

#: Headers that carry credentials. Only their exact name in `includes` lets one through.
_CREDENTIALS = re.compile(
    r".*(auth(?!or\b)|cookie|credential|csrf|xsrf|jwt|passw|secret|signature|assertion|oidc).*"
    r"|.*(key|token|capability)(-.*)?|x-tenant-id"
)


def is_credential(name: str) -> bool:
    """Whether a header or a query parameter of this name is likely to hold a secret."""
    return bool(_CREDENTIALS.fullmatch(name.lower()))


def _origin(text: str) -> str:
    """Spell an origin as browsers send it."""
    origin = text.strip().lower().removesuffix("/")
    if origin not in ("*", "null") and not _ORIGIN.fullmatch(origin):
        raise ValueError(
            f"expected an origin such as https://example.com, not {text!r}. "
            "Patterns go in allow_origin_regex."
        )
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin)


def _token(text: str) -> str:
    if not HTTP_TOKEN.fullmatch(text.strip()):
        raise ValueError(f"expected one name, in which * stands for any characters, not {text!r}")
    return text.strip().lower()


Token = Annotated[str, AfterValidator(_token)]


class CorsConfig(Section):
    allow_origins: list[Annotated[str, AfterValidator(_origin)]] | None = None
    allow_origin_regex: str | None = None
    allow_methods: list[Token] = ["*"]
    allow_headers: list[Token] = ["*"]
    allow_credentials: bool = False
    expose_headers: list[Token] = []
    max_age: int = Field(default=600, ge=0)

    @field_validator("allow_origin_regex")
    @classmethod
    def _compiles(cls, pattern: str) -> str | None:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern or None

    @property
    def names_origins(self) -> bool:
        return self.allow_origins is not None or self.allow_origin_regex is not None


class HeaderRules(Section):
    """Which request headers a graph gets to see."""

    includes: list[Token] = Field(default=[], validation_alias=AliasChoices("includes", "include"))
    excludes: list[Token] = Field(default=[], validation_alias=AliasChoices("excludes", "exclude"))

    def admits(self, name: str) -> bool:
        included, excluded = self._patterns
        if not included.fullmatch(name) or excluded.fullmatch(name):
            return False
        return name in self.includes or not is_credential(name)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [
            re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in names))
            for names in (self.includes, self.excludes)
        ]


class HttpConfig(Section):
    unsupported = {"logging_headers": "this server logs no request headers"}

    app: ImportPath | None = None
    mount_prefix: str = ""
    cors: CorsConfig = Field(default_factory=CorsConfig)
    configurable_headers: HeaderRules = Field(default_factory=HeaderRules)
    disable_assistants: bool = False
    disable_threads: bool = False
    disable_runs: bool = False
    disable_store: bool = False
    disable_meta: bool = False
    disable_ui: bool = False
    disable_webhooks: bool = False
    disable_mcp: bool = False
    disable_a2a: bool = False
    disable_ag_ui: bool = False
    middleware_order: Literal["auth_first", "middleware_first"] = "middleware_first"
    enable_custom_route_auth: bool = False

    @field_validator("mount_prefix")
    @classmethod
    def _is_a_path(cls, prefix: str) -> str:
        if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~-]+)*/?", prefix, re.ASCII):
            raise ValueError(f"expected a path such as /api, not {prefix!r}")
        return prefix.removesuffix("/")

    @property
    def has_console(self) -> bool:
        return not (self.disable_ui or self.disable_meta or self.disable_threads)

    def warnings(self) -> Iterator[str]:
        if "*" in (self.cors.allow_origins or ()):
            yield "http.cors.allow_origins has *, so any web page may use this server"
