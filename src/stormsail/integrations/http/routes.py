"""Which dependency a URL belongs to, and whether it is one's own service."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stormsail.errors import SettingError
from stormsail.guards import Dependency, PerKey

_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None  # None is the scheme's usual one.

    @property
    def key(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def has_valid_host(self) -> bool:
        try:
            self.host.encode("idna")  # As a lookup does.
        except UnicodeError:
            return False
        return True


@lru_cache(maxsize=1024)
def origin(scheme: str, host: str | None, port: int | None) -> Origin:
    """From the parts as the client's own library parsed them, since that is where it will connect."""
    return Origin(scheme, (host or "").lower(), None if port == _PORTS.get(scheme) else port)


class Routes:
    def __init__(
        self, dependency: Dependency | PerKey, own_service: bool | str | Iterable[str], base_url: str
    ) -> None:
        if not isinstance(dependency, Dependency | PerKey):
            raise SettingError(
                f"guard_client needs a Dependency, or a PerKey for one per host, not {dependency!r}"
            )
        if own_service is True and not base_url:
            raise SettingError(
                "own_service=True means the client's base URL, and it has none;"
                ' name the service, as in own_service="http://payments:8000"'
            )
        urls = (base_url if own_service is True else own_service) or ()
        several = isinstance(urls, Iterable) and not isinstance(urls, str)
        self.own = frozenset(map(_parse, urls)) if several else frozenset([_parse(urls)])
        self.per_host: Any = dependency if isinstance(dependency, PerKey) else None
        self.only = dependency if isinstance(dependency, Dependency) else None


def _parse(url: object) -> Origin:
    try:
        parts = urlsplit(str(url).strip())
        if parts.scheme in ("http", "https") and parts.hostname:
            return origin(parts.scheme, parts.hostname.encode("idna").decode(), parts.port)
    except ValueError:
        pass
    raise SettingError(f'own_service must be True or URLs like "http://payments:8000", not {url!r}')
