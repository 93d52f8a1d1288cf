"""Reach clouds, databases and Ray through Airflow's connections."""

import json
import os
import ssl
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import httpx
from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowException, AirflowNotFoundException

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.storage.session import Session
from banditflow.times import Clock, now

if TYPE_CHECKING:
    from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

    from banditflow.storage.sql.warehouse import Warehouse
    from banditflow.store.store import Store

_S3_SETTINGS = ("proxies", "proxies_config", "client_cert", "s3", "retries", "signature_version")
clock: Clock = now  # the demo replaces it, to replay past days


class ConnectionSession(Session):
    """A Session that looks up a connection when it is first used. That blocks, so a trigger uses a thread."""

    def __init__(
        self, aws_connection: str | None, region: str | None, **cloud_connections: str | None
    ) -> None:
        super().__init__(region)
        self._aws_connection, self._cloud_connections = aws_connection, cloud_connections

    def ray(self, connection: str) -> Any:
        if "ray" not in self._clients:
            self._clients["ray"] = _ray_client(connection)
        return self._clients["ray"]

    def warehouse(self, connection: str) -> "Warehouse":
        return open_warehouse(connection)

    def _connection_text(self, connection: str, setting: str) -> str:
        return _get_connection(connection, setting).as_json()

    def _credentials(self, cloud: str) -> dict[str, Any]:
        if not (name := self._cloud_connections.get(cloud)):
            return {}
        connection = _get_connection(name, f"{cloud}.connection")
        return google_options(connection) if cloud == "gcp" else azure_options(connection)

    def _new_client(self, service: str) -> Any:
        return self._aws_hook(service).get_conn()

    def _s3_options(self) -> dict[str, Any]:
        hook = self._aws_hook("s3")
        return {
            "session": hook.get_session(hook.region_name, deferrable=True),
            "endpoint_url": hook.conn_config.get_service_endpoint_url("s3"),
            "client_kwargs": {"region_name": hook.region_name, "verify": hook.verify},
            "config_kwargs": {name: value for name in _S3_SETTINGS if (value := getattr(hook.config, name))},
        }

    def _aws_hook(self, service: str) -> "AwsBaseHook":
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        connection = self._aws_connection or AwsBaseHook.default_conn_name
        hook = AwsBaseHook(connection, region_name=self.region, client_type=service)
        # Otherwise the hook would fall back on the worker's credentials, which may be another account's.
        if self._aws_connection and not hook.conn_config:
            raise ConfigError(f"aws.connection is {connection!r}, but Airflow has no such connection.")
        return hook


def _get_connection(name: str, setting: str) -> Connection:
    try:
        return BaseHook.get_connection(name)
    except AirflowNotFoundException:
        raise ConfigError(f"{setting} is {name!r}, but Airflow has no such connection.") from None


def open_warehouse(name: str) -> "Warehouse":
    """Open the SQL database of the connection with this name."""
    from airflow.providers.common.sql.hooks.sql import DbApiHook

    from banditflow.storage.sql.warehouse import Warehouse

    connection = _get_connection(name, "A query's or a table's connection")
    try:
        hook = _sql_hook(connection)
    except (AirflowException, ImportError) as error:
        raise ConfigError(
            f"The connection {name!r} has no hook: {error}. Install its Airflow provider."
        ) from None
    if not isinstance(hook, DbApiHook):
        raise ConfigError(
            f"The connection {name!r} is of type {connection.conn_type}. Name one to a SQL database."
        )
    return Warehouse(name, hook)


def _sql_hook(connection: Connection) -> Any:
    """Return the connection's hook. For Databricks and Google Cloud, Airflow's choice runs no SQL."""
    if connection.conn_type == "databricks":
        hooks = import_module("airflow.providers.databricks.hooks.databricks_sql")
        return hooks.DatabricksSqlHook(connection.conn_id)
    if connection.conn_type in ("google_cloud_platform", "gcpbigquery"):
        hooks = import_module("airflow.providers.google.cloud.hooks.bigquery")
        return hooks.BigQueryHook(gcp_conn_id=connection.conn_id, use_legacy_sql=False)
    return connection.get_hook()


def _ray_client(name: str) -> Any:
    connection = _get_connection(name, "ray.connection")
    host, verify = connection.host or "", connection.extra_dejson.get("verify", True)
    if not host or "@" in host:
        raise ConfigError(
            f"The connection {name!r} needs the address of Ray's dashboard as its host, without credentials."
        )
    scheme = "https" if "https" in (connection.schema, connection.conn_type) else "http"
    url = httpx.URL(host if "://" in host else f"{scheme}://{host}")
    return httpx.Client(
        base_url=url.copy_with(port=connection.port or url.port),
        headers={"Authorization": f"Bearer {connection.password.strip()}"} if connection.password else {},
        verify=ssl.create_default_context(cafile=verify) if isinstance(verify, str) else verify,
        timeout=20,  # a trigger has 30 s to cancel its job
    )


def portable_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the settings of an experiment's ledger and services, for a triggerer that lacks its file."""
    aws = experiment.aws.model_dump(include={"connection", "region", "dynamodb"}, exclude_none=True)
    ray = {"ray": {"connection": experiment.ray.connection}} if experiment.ray else {}
    clouds = experiment.model_dump(include={"gcp", "azure"}, exclude_defaults=True)
    return {"name": experiment.name, "store": experiment.store, "aws": aws, **ray, **clouds}


def open_session(experiment: Experiment) -> ConnectionSession:
    """Return a session with the connections that an experiment names."""
    aws, gcp, azure = experiment.aws, experiment.gcp, experiment.azure
    return ConnectionSession(aws.connection, aws.region, gcp=gcp.connection, azure=azure.connection)


def open_store(experiment: Experiment) -> "Store":
    """Open an experiment's store with the connections that it names."""
    from banditflow.store.store import Store

    return Store(experiment, clock, session=open_session(experiment))


def open_portable_store(settings: dict[str, Any]) -> "Store":
    """Open a store from what `portable_settings` returned."""
    return open_store(Experiment.model_validate(settings))


def google_options(connection: Connection) -> dict[str, Any]:
    """Turn a Google Cloud connection into the options of gcsfs."""
    extra = _supported_extras(
        connection, "impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url"
    )
    key = extra.get("keyfile_dict")
    if not key and "key_path" in extra and not os.path.isfile(extra["key_path"]):  # noqa: PTH113
        # gcsfs would send it to Google as a token. It is not shown, since it may be the key itself.
        raise ConfigError(
            f"The connection {connection.conn_id!r} has a key_path that is no file on this machine."
        )
    try:
        key = json.loads(key) if isinstance(key, str) else key
    except ValueError:
        raise ConfigError(
            f"The connection {connection.conn_id!r} has a keyfile_dict that is not JSON."
        ) from None
    token = key or extra.get("key_path")
    return {"token": token} if token else {}


def azure_options(connection: Connection) -> dict[str, Any]:
    """Turn an Azure connection into the options of adlfs."""
    extra = _supported_extras(connection, "managed_identity_client_id", "workload_identity_tenant_id")
    if "connection_string" in extra:
        return {"connection_string": extra["connection_string"]}
    host = connection.host or ""
    host = urlsplit(host).hostname or host
    if not (account := extra.get("account_name") or host.partition(".")[0] or connection.login):
        raise ConfigError(
            f"The connection {connection.conn_id!r} names no storage account. Give it as the host."
        )
    account_options = {"account_name": account, **({"account_host": host} if "." in host else {})}
    if "tenant_id" in extra:
        client = {"client_id": connection.login, "client_secret": connection.password}
        return account_options | client | {"tenant_id": extra["tenant_id"]}
    if "sas_token" in extra:
        return account_options | {"sas_token": extra["sas_token"].rpartition("?")[2]}
    return account_options | {
        "account_key": extra.get("shared_access_key") or extra.get("account_key") or connection.password
    }


def _supported_extras(connection: Connection, *unsupported: str) -> dict[str, Any]:
    """Return a connection's extras. Refuse `unsupported` ones, since ignoring them would change identity."""
    # Older connections prefix each key, as in extra__google_cloud_platform__key_path.
    extra = {key.rpartition("__")[2]: value for key, value in connection.extra_dejson.items() if value}
    if key := next(filter(extra.get, unsupported), None):
        raise ConfigError(
            f"The connection {connection.conn_id!r} has {key}, which banditflow cannot use. "
            "Give one with a key, or none, for the worker's own identity."
        )
    return extra
