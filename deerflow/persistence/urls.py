"""Database URLs, as providers and other drivers write them.

An error here quotes no value, since in a URL that is not understood any could be the password.
"""

import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote, urlencode

import sqlalchemy as sa

from deerflow.errors import ConfigError

_FORM = "must look like sqlite:///threads.db or postgresql://user:password@host/name"
_ESCAPES = "In a password or a name, write @ as %40, / as %2F, ? as %3F and & as %26."

_SECRETS = {
    "password",
    "sslpassword",
    "oauth_client_secret",
    "scram_client_key",
    "scram_server_key",
}
#: The other parameters of libpq 18.
_LIBPQ = """
    application_name channel_binding client_encoding connect_timeout dbname
    fallback_application_name gssdelegation gssencmode gsslib host hostaddr keepalives
    keepalives_count keepalives_idle keepalives_interval krbsrvname load_balance_hosts
    max_protocol_version min_protocol_version oauth_client_id oauth_issuer oauth_scope options
    passfile port replication require_auth requirepeer requiressl service ssl_max_protocol_version
    ssl_min_protocol_version sslcert sslcertmode sslcompression sslcrl sslcrldir sslkey
    sslkeylogfile sslmode sslnegotiation sslrootcert sslsni target_session_attrs tcp_user_timeout
    user
""".split()  # noqa: SIM905
_SYNONYMS = {
    "ApplicationName": "application_name",
    "connectTimeout": "connect_timeout",
    "database": "dbname",
    "timeout": "connect_timeout",
    "username": "user",
}
#: Labels that Supabase adds, and requests for what libpq does anyway.
_WITHOUT_EFFECT = re.compile(
    r"supa=.*|workaround=supabase-pooler.*|pgbouncer=false|uselibpqcompat=true"
    r"|sslaccept=accept_invalid_certs"
)
_UNPREPARED = {
    ("pgbouncer", "true"),
    ("prepareThreshold", "0"),
    ("prepared_statement_cache_size", "0"),
    ("statement_cache_size", "0"),
}
#: Parameters of other drivers that are refused, each with the reason.
_FOREIGN = {
    "connection_limit": "a process opens up to 19 connections, which only a pooler can limit",
    "loadBalanceHosts": "write load_balance_hosts=random",
    "pgbouncer": "it can only be true or false",
    "pool_timeout": "a request waits 30 seconds for a connection",
    "prepareThreshold": "it can only be 0",
    "prepared_statement_cache_size": "it can only be 0",
    "socket_timeout": "write tcp_user_timeout, in milliseconds",
    "sslaccept": "write sslmode=verify-full and sslrootcert=FILE",
    "sslfactory": "write sslmode=require or sslmode=verify-full",
    "sslidentity": "write sslcert=FILE and sslkey=FILE",
    "statement_cache_size": "it can only be 0",
    "targetServerType": "write target_session_attrs",
}

_PASTED = re.compile(r"""(?:psql\s+)?(['"]?)(.*)\1""", re.DOTALL)
_SCHEME = re.compile(r"(jdbc:)?(\w+)(?:\+\w+)?://")
_SQLITE = re.compile(r"sqlite(?:\+\w+)?://(?:/([^?]*))?(?:\?(.*))?", re.DOTALL)
#: Parameters that ask for another file than the one named, or for no writes to it.
_OTHER_STORAGE = re.compile(r"mode=(?:ro|memory)|(?:uri|immutable)=(?i:1|true|yes|on)")
_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+|:(?=[/,]|$))?"
#: What follows the user and the password.
_ADDRESS = re.compile(rf"({_HOST}(?:,{_HOST})*)(?:/([^?@]*))?(?:\?(\w+[=&].*|\w*))?")
_KEYWORD = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|(?!')((?:\\.|[^\\\s])*+))\s*")
_PATH_OPTION = re.compile(r"(?:^|(?<!\\)\s)(?:-c\s*|--)(?i:search[_-]path)=((?:\\.|\S)*)")


def parse_url(url: str) -> sa.URL:
    """Return `url` for the driver that this project uses, with libpq's parameters only."""
    if found := _SQLITE.fullmatch(url):
        return sa.URL.create("sqlite", database=found[1] and unquote(found[1]))
    given = _libpq_parameters(url)
    # The authority has room for one host, and not for the folder of a socket.
    is_plain = re.fullmatch(r"[\w.:-]+", given.get("host", "")) and "," not in given.get("port", "")
    return sa.URL.create(
        "postgresql+psycopg",
        username=given.pop("user", None),
        password=given.pop("password", None),
        host=given.pop("host") if is_plain else None,
        port=int(given.pop("port")) if is_plain and "port" in given else None,
        database=given.pop("dbname", None),
        query=given,
    )


def display_url(url: str) -> str:
    """Return `url` without its password, for people and logs."""
    parsed = parse_url(url)
    if parsed.get_backend_name() == "sqlite":
        return "sqlite://" if parsed.database is None else f"sqlite:///{parsed.database}"
    shown = sorted(pair for pair in parsed.query.items() if pair[0] not in _SECRETS)
    query = urlencode(shown, safe='/,:="$', quote_via=quote)
    return f"{parsed.set(drivername='postgresql', query={})}{query and '?'}{query}"


def allows_prepared_statements(url: str) -> bool:
    """Whether a Postgres URL has none of the parameters by which other drivers switch them off."""
    return _UNPREPARED.isdisjoint(_postgres_parameters(url))


def unused_sqlite_parameters(url: str) -> list[str]:
    """Return the names of a SQLite URL's parameters, or refuse one that cannot be passed over."""
    found = _SQLITE.fullmatch(url)
    pairs = parse_qsl(found and found[2], keep_blank_values=True)
    if refused := [key for key, value in pairs if _OTHER_STORAGE.fullmatch(f"{key}={value}")]:
        names = ", ".join(refused)
        raise _refusal(f"of SQLite is the path of a file that will be written. Remove {names}.")
    return [key for key, _ in pairs]


def split_search_path(url: sa.URL) -> tuple[sa.URL, str | None]:
    """Return `url` without the `search_path` in its `options`, and that path."""
    options = str(url.query.get("options", ""))
    if not (paths := _PATH_OPTION.findall(options)):
        return url, None
    url = url.difference_update_query(["options"])
    if others := _PATH_OPTION.sub("", options).strip():
        url = url.update_query_dict({"options": others})
    return url, _unescaped(paths[-1])


def _postgres_parameters(url: str) -> list[tuple[str, str]]:
    """Return all that a URL or a string of `key=value` says, as it says it."""
    pasted = _PASTED.fullmatch(url.strip())
    text = pasted[2] if pasted else ""
    if re.search("[\0\ud800-\udfff]", text):
        raise _refusal("has a character that is not text")
    if not (scheme := _SCHEME.match(text)):
        return [*_keywords(text)]
    if scheme[2] == "sqlite":
        raise _refusal("of a SQLite file must look like sqlite:///threads.db, with three slashes")
    if scheme[2].lower() not in ("postgresql", "postgres"):
        raise ConfigError(f"The database must be sqlite or postgresql, not {scheme[2]}")
    pairs = [*_url_parts(text[scheme.end() :])]
    if scheme[1] and not {("ssl", "true"), ("ssl", "")}.isdisjoint(pairs):
        pairs.append(("ssl", "verify-full"))  # which is what JDBC means by it
    return pairs


def _keywords(text: str) -> Iterator[tuple[str, str]]:
    at = 0
    while not at or at < len(text):
        if not (found := _KEYWORD.match(text, at)):
            raise _refusal(_FORM)
        yield found[1], _unescaped(found[2] or found[3] or "")
        at = found.end()


def _url_parts(text: str) -> Iterator[tuple[str, str]]:
    # A password that is not escaped ends at the first @ that an address follows.
    starts = [0, *(at.end() for at in re.finditer("@", text))]
    address = next(filter(None, (_ADDRESS.fullmatch(text, start) for start in starts)), None)
    if address is None:
        raise _refusal(f"{_FORM}. {_ESCAPES}")
    user, _, password = text[: address.start()].removesuffix("@").partition(":")
    if "/" in user or (re.search("@.*/", password) and address[2] is None):
        raise _refusal(f"has an @ after its host. {_ESCAPES}")
    if re.search(r"(?i)/.*[&;](password|pwd)=", password):
        raise _refusal("has a password within its dbname. Is a separator wrong or missing?")
    places = [re.split(r":(?=\d*$)", place) for place in address[1].split(",")]
    yield "user", _decoded(user)
    yield "password", _decoded(password)
    yield "host", ",".join(_decoded(host.strip("[]")) for host, *_ in places)
    yield "port", ",".join("".join(port) for _, *port in places)
    yield "dbname", _decoded(address[2] or "")
    pairs = parse_qsl(address[3] or "", keep_blank_values=True)
    # SQLAlchemy's way to name several hosts is host=one:5432&host=two:5432.
    hosts = [value for key, value in pairs if key == "host"]
    if len(hosts) > 1 or any(re.fullmatch(r"[\w.-]*:\d+", host) for host in hosts):
        pairs = [pair for pair in pairs if pair[0] != "host"]
        yield "host", ",".join(host.partition(":")[0] for host in hosts)
        yield "port", ",".join(host.partition(":")[2] for host in hosts)
    yield from pairs


def _libpq_parameters(url: str) -> dict[str, str]:
    """Return libpq's parameters for those of any driver. Of one that is repeated, the last."""
    given: dict[str, str] = {}
    ssl, path, refused = None, None, []
    for key, value in _postgres_parameters(url):
        key = _SYNONYMS.get(key, key)
        if key in _SECRETS or key in _LIBPQ:
            given |= {key: value} if value else {}
        elif key == "ssl":
            ssl = value.lower()
        elif key == "schema":
            path = value and '"{}"'.format(value.replace('"', '""'))
        elif key in ("currentSchema", "search_path"):
            path = value
        elif (key, value) not in _UNPREPARED and not _WITHOUT_EFFECT.fullmatch(f"{key}={value}"):
            refused.append(key)
    if refused:
        raise _unknown_parameters(refused, url)
    if ssl is not None:
        modes = dict.fromkeys(["", "true", "1"], "require") | {"false": "disable", "0": "disable"}
        given.setdefault("sslmode", modes.get(ssl, ssl))
    if given.get("sslmode") == "no-verify":
        given["sslmode"] = "require"
    if path:
        escaped = re.sub(r"[\s\\]", r"\\\g<0>", path)
        given["options"] = f"{given.get('options', '')} -csearch_path={escaped}".lstrip()
    _check_values(given)
    return given


def _check_values(given: dict[str, str]) -> None:
    for key, value in given.items():
        if key not in _SECRETS and re.search(r"(?i)(password|pwd)\s*=|://.*@", value):
            raise _refusal(f"has a password within its {key}. Is a separator wrong or missing?")
    ports = given.get("port", "").split(",")
    if not all(re.fullmatch("[0-9]{0,5}", port) and int(port or 0) < 2**16 for port in ports):
        raise _refusal(f"has a port that is not a number below 65536. {_ESCAPES}")
    # psycopg reads these two itself, and its errors are not those of a connection.
    if not re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", given.get("connect_timeout", "0")):
        raise _refusal("has a connect_timeout that is not a number of seconds")
    try:
        for host in given.get("host", "").split(","):
            if not host.startswith("/"):
                host.encode("idna")
    except UnicodeError:
        raise _refusal("has a host that is not a valid name") from None


def _unknown_parameters(keys: list[str], url: str) -> ConfigError:
    if foreign := [f"{key} ({_FOREIGN[key]})" for key in keys if key in _FOREIGN]:
        return _refusal(f"has what only other drivers take. Remove {', '.join(foreign)}.")
    # The rest of a password that is not escaped can read as a parameter.
    secrets = "|".join(_SECRETS)
    if not keys[0].isidentifier() or re.search(rf"(?s)({secrets})\s*=|\?.*@", url):
        return _refusal(f"has a parameter that libpq does not know. {_ESCAPES}")
    return _refusal(f"has a parameter that libpq does not know: {keys[0]}")


def _decoded(text: str) -> str:
    """A % that starts no escape of a character stands for itself."""
    try:
        return text if "%00" in text else unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text)


def _refusal(cause: str) -> ConfigError:
    return ConfigError(f"The database URL {cause}")
