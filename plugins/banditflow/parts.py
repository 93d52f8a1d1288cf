"""What to install when a library is missing: the slim wheel has few, and some are extras of both wheels."""

from collections.abc import Iterator
from contextlib import contextmanager

from banditflow.errors import BanditflowError

_SERVE = (
    "aiobotocore boto3 botocore croniter dateutil duckdb fastapi fastapi_offline fsspec lightgbm numpy "
    "pendulum prometheus_client pyarrow pydantic pydantic_core rich s3fs starlette threadpoolctl typer "
    "uvicorn vowpalwabbit yaml"
)
_ADVICE = {
    _SERVE: "the extra `serve` of banditflow-slim: pip install './slim[serve]'",
    "jinja2 plotly": "the extra `report` of banditflow-slim: pip install './slim[report]'",
    "gcsfs": "the extra `gcs`: pip install '.[gcs]', or './slim[serve,gcs]'",
    "adlfs azure": "the extra `azure`: pip install '.[azure]', or './slim[serve,azure]'",
    "airflow sqlalchemy": "the whole of banditflow: pip uninstall banditflow-slim, then pip install .",
}


class MissingPartError(BanditflowError, ImportError):
    pass


def missing_part(library: str) -> MissingPartError | None:
    advice = next((advice for libraries, advice in _ADVICE.items() if library in libraries.split()), None)
    message = f"This needs {library}, which is not installed. From banditflow's checkout, install {advice}"
    return MissingPartError(message) if advice else None


@contextmanager
def needing_parts() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if missing := missing_part((error.name or "").partition(".")[0]):
            raise missing from None
        raise
