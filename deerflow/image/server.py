"""How the server gets into an image: never by its name, which is not ours on PyPI."""

import base64
import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement

import deerflow
from deerflow.config.files import read_bytes
from deerflow.errors import ConfigError

NAME = "deerflow-threads"
EXTRAS = ("a2a", "ag-ui", "encryption", "mcp", "otel", "postgres")

_PACKAGES = ("app/gateway", "deerflow", "deerflow_cli", "deerflow_gateway", "deerflow_testing")
_WHEEL = b"Wheel-Version: 1.0\nGenerator: deerflow\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True, slots=True)
class Wheel:
    name: str
    content: bytes


def find_server(given: str | None) -> Wheel | str:
    """Return a wheel of this installation, or else the wheel or the URL that is `given`."""
    if given is None:
        return _installed_wheel()
    if re.fullmatch(r"(https?|git\+https?)://\S+", given):
        require_no_credentials(given, "--server")
        return given
    file = Path(given)
    if not re.fullmatch(r"deerflow_threads-[\w.+!-]+\.whl", file.name):
        raise ConfigError(
            "--server takes a wheel of deerflow-threads, or a URL that starts with https:// or "
            "git+https://. For a checkout, run its own `deerflow dockerfile` without --server."
        )
    return Wheel(file.name, read_bytes(file))


def require_no_credentials(requirement: str, place: str) -> None:
    for url in re.findall(r"https?://\S+", requirement):
        if "@" in urlsplit(url).netloc:
            raise ConfigError(
                f"{place}: a URL has credentials, which would stay in the image. Take them out, "
                "and build with `--secret id=netrc,src=FILE`."
            )


def installed_extras() -> set[str]:
    """Return the extras whose packages are all in this environment."""
    needs = [Requirement(text) for text in metadata.requires(NAME) or ()]
    return {
        extra
        for extra in EXTRAS
        if all(
            _is_installed(need)
            for need in needs
            if need.marker and need.marker.evaluate({"extra": extra})
        )
    }


def _is_installed(need: Requirement) -> bool:
    try:
        return need.specifier.contains(metadata.version(need.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _installed_wheel() -> Wheel:
    """The same files give the same bytes, so a second run changes nothing."""
    installed = metadata.distribution(NAME)
    stem = f"deerflow_threads-{installed.version}"
    files = dict(_sources())
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in files.items()]
    files[record] = "\n".join([*rows, f"{record},,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return Wheel(f"{stem}-py3-none-any.whl", buffer.getvalue())


def _sources() -> Iterator[tuple[str, bytes]]:
    root = Path(deerflow.__file__).parents[1]
    for package in _PACKAGES:
        for file in sorted((root / package).rglob("*")):
            name = file.relative_to(root)
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in name.parts):
                yield name.as_posix(), file.read_bytes()


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(sha256(content).digest()).rstrip(b"=").decode()
