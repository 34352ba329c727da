"""Who may use the server. A web page can reach loopback too: directly, or by pointing a name of its own at it."""

import hmac
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from glimmer_local.errors import InputError
from glimmer_local.server.dialects.protocol import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Guard:
    host: str  # that the server listens on
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    names: tuple[str, ...] = ()  # that a proxy may send as Host

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.split() == [self.api_key]):
            raise InputError("--api-key must be one or more ASCII characters, with no spaces.")
        if not is_loopback(self.host) and not self.api_key:
            raise InputError(f"Other machines could reach {self.host!r}. Add --api-key, or use --host 127.0.0.1.")
        for origin in self.origins:
            if "*" in origin or "/" in (rest := origin.partition("://")[2]) or not rest:
                raise InputError(f"--allow-origin needs one site, such as http://localhost:3000, not {origin!r}.")

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        """On any other address the server has names that we cannot know, and there the key keeps pages out."""
        if is_loopback(self.host) and not (is_loopback(name := _name(headers.get("host", ""))) or name in self.names):
            raise Refusal(403, f"This server does not answer to the name {name!r:.80}. Use 127.0.0.1, or --allow-host.")
        if (origin := headers.get("origin")) is not None and origin not in self.origins:
            raise Refusal(403, f"Pages from {origin!r:.80} may not use this server. --allow-origin lets them.")
        if self.api_key and needs_key:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(key.encode(), self.api_key.encode()) for key in offered):
                raise Refusal(401, "The API key is missing or wrong. Send it as a bearer token or as x-api-key.")


def _name(host: str) -> str:
    try:
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
