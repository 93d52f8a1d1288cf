"""Errors that a retry cannot fix. Any other exception is taken to be transient."""

from collections.abc import Iterator
from contextlib import contextmanager


class BanditflowError(Exception):
    """Bad configuration, data or request; the message says what to do."""


class ConfigError(BanditflowError):
    """An experiment file or an option is wrong."""


class DataError(BanditflowError):
    """An input file or something in the store cannot be used."""


class HealthError(DataError):
    """A health check found data that should not be learned from."""


class NoRowsError(DataError):
    """There is nothing to learn from."""


class RetiredError(DataError):
    """The experiment has been retired. A task skips."""


class PausedError(Exception):
    """Someone has paused this trial. It is no fault: the trial goes on once it is resumed."""


_SERVE_LIBRARIES = (
    "aiobotocore boto3 botocore croniter dateutil duckdb fastapi fastapi_offline fsspec lightgbm numpy "
    "pendulum prometheus_client pyarrow pydantic pydantic_core rich s3fs starlette threadpoolctl typer "
    "uvicorn vowpalwabbit yaml"
)
_INSTALL_ADVICE = {  # each key lists top-level modules, separated by spaces
    _SERVE_LIBRARIES: "the extra `serve` of banditflow-slim: pip install './slim[serve]'",
    "jinja2 plotly": "the extra `report` of banditflow-slim: pip install './slim[report]'",
    "gcsfs": "the extra `gcs`: pip install '.[gcs]', or './slim[serve,gcs]'",
    "adlfs azure": "the extra `azure`: pip install '.[azure]', or './slim[serve,azure]'",
    "airflow sqlalchemy": "the whole of banditflow: pip uninstall banditflow-slim, then pip install .",
}


class MissingDependencyError(BanditflowError, ImportError):
    """A library of an optional extra is not installed."""


@contextmanager
def explain_missing_dependency() -> Iterator[None]:
    """Turn a failed import of an optional library into a MissingDependencyError."""
    try:
        yield
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        for libraries, advice in _INSTALL_ADVICE.items():
            if library in libraries.split():
                raise MissingDependencyError(
                    f"This needs {library}, which is not installed. "
                    f"From banditflow's checkout, install {advice}"
                ) from None
        raise
