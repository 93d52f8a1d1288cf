"""Who may use a server: its token, where it may listen, and the pages that a browser may post from."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from banditflow.client import TOKEN
from banditflow.errors import ConfigError
from banditflow.serving.requests import RequestError


@dataclass(frozen=True)
class Access:
    """A server's access rules. Without a token or `--guarded`, it serves this machine alone."""

    token: str | None = field(default=None, repr=False)
    guarded: bool = False  # by something in front, such as a proxy that checks who calls

    def check_host(self, host: str) -> None:
        """Raise ConfigError unless the server may listen on this address."""
        if self._is_local_only and not _is_loopback(host):
            raise ConfigError(
                f"--host is {host!r}, so anyone who reaches it could decide and report rewards. Set {TOKEN}, "
                "or give --guarded if a proxy or a firewall in front of the server admits only your callers."
            )

    def check_token(self, headers: Headers) -> None:
        """Raise RequestError unless the request has the token, if there is one."""
        if not self.token:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(token.strip().encode("latin-1"), self.token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise RequestError("Send the server's token in the header Authorization: Bearer TOKEN.", 401)

    def check_origin(self, headers: Headers) -> None:
        """Raise RequestError for a POST by another site's page. Browsers name the page in Origin."""
        if (origin := headers.get("origin")) is None:
            return
        try:
            page = urlsplit(origin.lower())
        except ValueError:
            page = urlsplit("")
        if not _is_same_origin(page.netloc, headers):
            raise RequestError(
                f"Origin is {origin[:200]!r}, and another site's page may not post here. "
                "Call the server from your application's back end.",
                403,
            )
        # Any site can make its own name resolve to loopback, and its pages then count as the server's.
        if self._is_local_only and not _is_loopback(page.hostname or ""):
            raise RequestError(
                f"Origin is {origin[:200]!r}, but this server takes posts only from its pages on localhost. "
                f"Behind a proxy, set {TOKEN}, or start it with --guarded.",
                403,
            )

    @property
    def _is_local_only(self) -> bool:
        return not (self.token or self.guarded)


def _is_same_origin(page: str, headers: Headers) -> bool:
    """Return whether the page is the server's. Sec-Fetch-Site decides first, as a proxy may change Host."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    # A page can add X-Forwarded-Host only after a preflight request, which this server never grants.
    hosts = (headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0])
    return bool(page) and page in (host.strip().lower() for host in hosts)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
