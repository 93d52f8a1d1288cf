"""Google's and Azure's connections, as their providers spell them. Those providers need not be installed."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import Connection

from banditflow.errors import ConfigError


def google_options(connection: Connection) -> dict[str, Any]:
    extra = _extra(
        connection, "impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url"
    )
    key = extra.get("keyfile_dict")
    if not key and "key_path" in extra and not os.path.isfile(extra["key_path"]):  # noqa: PTH113
        # gcsfs would send it to Google as a token. It is not shown, since it may be the key itself.
        raise ConfigError(
            f"The connection {connection.conn_id!r} has a key_path that is no file on this machine."
        )
    try:
        token = (json.loads(key) if isinstance(key, str) else key) or extra.get("key_path")
    except ValueError:
        raise ConfigError(
            f"The connection {connection.conn_id!r} has a keyfile_dict that is not JSON."
        ) from None
    return {"token": token} if token else {}


def azure_options(connection: Connection) -> dict[str, Any]:
    extra = _extra(connection, "managed_identity_client_id", "workload_identity_tenant_id")
    if "connection_string" in extra:
        return {"connection_string": extra["connection_string"]}
    host = connection.host or ""
    host = urlsplit(host).hostname or host
    if not (account := extra.get("account_name") or host.partition(".")[0] or connection.login):
        raise ConfigError(
            f"The connection {connection.conn_id!r} names no storage account. Give it as the host."
        )
    where = {"account_name": account, **({"account_host": host} if "." in host else {})}
    if "tenant_id" in extra:
        client = {"client_id": connection.login, "client_secret": connection.password}
        return where | client | {"tenant_id": extra["tenant_id"]}
    if "sas_token" in extra:
        return where | {"sas_token": extra["sas_token"].rpartition("?")[2]}
    return where | {
        "account_key": extra.get("shared_access_key") or extra.get("account_key") or connection.password
    }


def _extra(connection: Connection, *unsupported: str) -> dict[str, Any]:
    """Passing over one of these would act as somebody else than the connection says."""
    extra = {key.rpartition("__")[2]: value for key, value in connection.extra_dejson.items() if value}
    if given := next(filter(extra.get, unsupported), None):
        raise ConfigError(
            f"The connection {connection.conn_id!r} has {given}, which banditflow cannot use. "
            "Give one with a key, or none, for the worker's own identity."
        )
    return extra
