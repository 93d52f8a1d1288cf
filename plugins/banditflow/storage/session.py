"""Clients for the clouds and Ray. No library is imported and no request is made until a client is needed."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from banditflow.errors import ConfigError, explain_missing_dependency
from banditflow.runtime import cached_property
from banditflow.storage.connections import Webhook, postgres_arguments, webhook_of_variable

if TYPE_CHECKING:
    from banditflow.storage.sql.warehouse import Warehouse

_UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}
_AZURE_ACCOUNTS = {"AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_NAME"}
_AZURE_SECRETS = {f"AZURE_STORAGE_{name}" for name in ("CONNECTION_STRING", "ACCOUNT_KEY", "SAS_TOKEN")}
_CONFLICT_ATTEMPTS = 8
_THROTTLING_CODES = {"ThrottlingException", "Throttling", "TooManyRequestsException", "RequestLimitExceeded"}


class Session:
    """Makes clients with the environment's credentials. Airflow's subclass takes them from connections."""

    def __init__(self, region: str | None = None) -> None:
        self.region = region
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()  # clients are thread-safe, but making one is not

    def client(self, service: str) -> Any:
        """Return the boto3 client of an AWS service."""
        from botocore.exceptions import NoRegionError

        with self._lock:
            if service not in self._clients:
                try:
                    self._clients[service] = self._new_client(service)
                except NoRegionError:
                    raise ConfigError(f"No AWS region is known for {service}. Set aws.region.") from None
            return self._clients[service]

    def warehouse(self, connection: str) -> "Warehouse":
        """Return the database of an Airflow connection."""
        raise ConfigError(f"The query on {connection!r} needs Airflow, for its connection.")

    def file_system(self, scheme: str) -> Any:
        """Return the fsspec file system for `s3`, `gs` or `az`."""
        with explain_missing_dependency():
            return getattr(self, f"_{scheme}")

    @cached_property
    def _gs(self) -> Any:
        from gcsfs.core import GCSFileSystem  # the package's own name gives an experimental subclass

        # Like Google's client, send no credentials to an emulator unless some are given.
        token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
        return GCSFileSystem(**{"token": token} | self._credentials("gcp"), **_UNCACHED)

    @cached_property
    def _az(self) -> Any:
        from adlfs import AzureBlobFileSystem

        logging.getLogger("azure").setLevel(logging.WARNING)  # at INFO, it logs each request
        options = self._credentials("azure")
        if not options and not _AZURE_ACCOUNTS & os.environ.keys():
            raise ConfigError(
                "az:// needs a storage account. Set AZURE_STORAGE_CONNECTION_STRING or "
                "AZURE_STORAGE_ACCOUNT_NAME; in Airflow, azure.connection will do."
            )
        if options and "connection_string" not in options and (secrets := _AZURE_SECRETS & os.environ.keys()):
            raise ConfigError(
                f"{min(secrets)} is set, and would win over azure.connection. Keep one of them."
            )
        try:
            return AzureBlobFileSystem(**options, anon=False, **_UNCACHED)
        except ValueError:  # its message may repeat the secret
            raise ConfigError(
                "Azure's connection string or account cannot be read. Check its form."
            ) from None

    @cached_property
    def _s3(self) -> Any:
        from s3fs import S3FileSystem  # type: ignore[import-untyped]

        options = self._s3_options()
        options["session"].register("needs-retry.s3.PutObject", _delay_after_conflict)
        return S3FileSystem(**options, **_UNCACHED)

    def ray(self, connection: str) -> Any:
        """Return an httpx client for the cluster's dashboard."""
        raise ConfigError(f"ray.connection is {connection!r}, which only Airflow can look up.")

    def webhook(self, connection: str) -> Webhook:
        """Return the webhook of an Airflow connection."""
        return webhook_of_variable(self._connection_text(connection, "monitor.webhook"))

    def postgres(self, connection: str) -> dict[str, Any]:
        """Return psycopg's arguments for an Airflow connection."""
        return postgres_arguments(self._connection_text(connection, "sticky.postgres"))

    def _connection_text(self, connection: str, setting: str) -> str:
        """Return a connection as JSON or as a URI, from the environment variable that Airflow would read."""
        variable = f"AIRFLOW_CONN_{connection.upper()}"
        if value := os.environ.get(variable, "").strip():
            return value
        raise ConfigError(f"{setting} is {connection!r}. Outside Airflow, set {variable} to its address.")

    def _credentials(self, cloud: str) -> dict[str, Any]:
        """Return options for the file system of `gcp` or `azure`, to override the environment's."""
        return {}

    def _new_client(self, service: str) -> Any:
        return self._boto3.client(service)

    @cached_property
    def _boto3(self) -> Any:
        import boto3

        return boto3.Session(region_name=self.region)

    def _s3_options(self) -> dict[str, Any]:
        from aiobotocore.session import AioSession  # type: ignore[import-untyped]

        return {"session": AioSession(), "client_kwargs": {"region_name": self.region}}


def error_code(error: BaseException | None) -> str:
    """Return AWS's name for an error, or "" if the error is not an answer from AWS."""
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


def is_transient(error: BaseException) -> bool:
    """Return whether the error is throttling, a fault on AWS's side or a broken connection."""
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        return (
            error_code(error) in _THROTTLING_CODES
            or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
        )
    if isinstance(error, exceptions.SSLError):
        return False
    return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)


@contextmanager
def as_config_error(setting: str, *codes: str) -> Iterator[None]:
    """Turn errors with these codes, and a lack of permission, into a ConfigError about `setting`."""
    from botocore.exceptions import ClientError, NoCredentialsError

    try:
        yield
    except (ClientError, NoCredentialsError) as error:
        if isinstance(error, ClientError) and error_code(error) not in (*codes, "AccessDeniedException"):
            raise
        raise ConfigError(f"{setting}: {error}. `banditflow doctor` checks the whole set-up.") from None


def _delay_after_conflict(response: Any, attempts: int, **_: Any) -> float | None:
    """S3 may answer simultaneous creates with 409, which names no winner. Have botocore ask again."""
    conflict = response and response[1].get("Error", {}).get("Code") == "ConditionalRequestConflict"
    return 0.05 * attempts if conflict and attempts < _CONFLICT_ATTEMPTS else None
