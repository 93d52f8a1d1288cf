"""Read Airflow's PostgreSQL, HTTP and Slack webhook connections as their own hooks do."""

import json
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from banditflow.errors import ConfigError

# The extras of an HTTP connection that are options. All others are headers.
_OPTIONS = {"proxy", "proxies", "verify", "verify_ssl", "cert", "timeout", "stream", "trust_env"}
_OPTIONS |= {"allow_redirects", "max_redirects", "check_response"}
_NO_PATH = ("", "http", "https")  # Airflow's `schema` holds the URL's scheme, or else its path


@dataclass(frozen=True, repr=False)  # the address and the headers are secrets
class Webhook:
    """Where and how to post."""

    url: str
    headers: dict[str, str] = field(default_factory=dict)
    proxies: dict[str, str] | None = None  # by scheme. By default, those of the environment.
    verify: bool | str = True  # or the path of a CA file


def postgres_arguments(value: str) -> dict[str, Any]:
    """Return psycopg's arguments for a connection as `AIRFLOW_CONN_ID` holds it: as JSON, or as a URI."""
    if not value.startswith("{"):
        return {"conninfo": value}
    connection = json.loads(value)
    names = {"host": "host", "port": "port", "login": "user", "password": "password", "schema": "dbname"}
    arguments = {name: connection[key] for key, name in names.items() if connection.get(key)}
    extra = _as_object(connection.get("extra"))
    return arguments | {key: option for key, option in extra.items() if key.startswith(("ssl", "options"))}


def webhook_of_variable(value: str) -> Webhook:
    """Return the webhook of a connection as `AIRFLOW_CONN_ID` holds it: as JSON, or as a URI."""
    if value.startswith("{"):
        return webhook_of(json.loads(value))
    uri = urlsplit(value)
    extra = dict(parse_qsl(uri.query, keep_blank_values=True))
    return webhook_of(
        {
            "conn_type": uri.scheme,
            "host": unquote(uri.netloc.rpartition("@")[2]),
            "schema": uri.path[1:],
            "login": unquote(uri.username or ""),
            "password": unquote(uri.password or ""),
            "extra": extra.get("__extra__", extra),
            "query": uri.query,
        }
    )


def webhook_of(connection: dict[str, Any]) -> Webhook:
    """Return the webhook of a connection, from its fields."""
    kind, schema, login, password = (
        connection.get(key) or "" for key in ("conn_type", "schema", "login", "password")
    )
    extra = _as_object(connection.get("extra"))
    query = ""
    if kind == "https" or schema not in _NO_PATH:  # written as an address, whose query became its extras
        query, extra = connection.get("query") or urlencode(extra), {}
    if extra.get("cert"):
        raise ConfigError("The connection of monitor.webhook has a cert, which is not sent. Use on_alert.")
    headers = {}
    if kind != "slackwebhook":
        headers = {name: str(value) for name, value in extra.items() if name not in _OPTIONS}
        if login and "://" not in password:
            headers["Authorization"] = f"Basic {b64encode(f'{login}:{password}'.encode()).decode()}"
    proxy = extra.get("proxies") or extra.get("proxy")
    if isinstance(proxy, str) and not proxy.startswith("{"):
        proxy = {"http": proxy, "https": proxy}
    verify = extra.get("verify_ssl", extra.get("verify", True))
    verify = {"true": True, "false": False}.get(str(verify).lower(), verify)
    return Webhook(_address(connection, query), headers, _as_object(proxy) or None, verify)


def _as_object(value: Any) -> dict[str, Any]:
    return dict((json.loads(value) if value and isinstance(value, str) else value) or {})


def _address(connection: dict[str, Any], query: str) -> str:
    kind, host, schema, password = (
        connection.get(key) or "" for key in ("conn_type", "host", "schema", "password")
    )
    if "://" in password:
        return str(password)
    if kind == "slackwebhook":
        host = f"{host or 'hooks.slack.com/services'}/{password}"
    scheme = schema if schema in ("http", "https") else "http" if kind == "http" else "https"
    url = urlsplit(host if "://" in host else f"{scheme}://{host}")
    port = f":{connection['port']}" if connection.get("port") and not url.port else ""
    path = url.path if schema in _NO_PATH else f"{url.path.rstrip('/')}/{schema}"
    return str(url._replace(netloc=url.netloc + port, path=path, query=url.query or query).geturl())
