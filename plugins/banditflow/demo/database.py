"""Where a private Airflow keeps its own tables, as settings for its processes."""

import shlex
import sys

from sqlalchemy import URL, NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from banditflow.errors import ConfigError

SQLITE = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS": "banditflow.demo.sqlite_locks.CONNECT_ARGS"}
CONNECT_SECONDS = 10
MARK = "banditflow_up"  # an empty table, which says that the others are ours


def postgresql(given: str) -> dict[str, str]:
    """Claim an empty database, or find it ours already. Airflow gets the password apart from the URL."""
    url = _parse(given)
    public = url._replace(password=None).render_as_string()
    _claim(url, public)
    settings = {
        # The one driver serves both of Airflow's engines.
        f"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN{engine}": public.replace("://", "+psycopg://", 1)
        for engine in ("", "_ASYNC")
    }
    return settings | ({"PGPASSWORD": url.password} if url.password else {})


def _parse(given: str) -> URL:
    """Nothing of a bad URL is repeated, since any part of it may be a password."""
    try:
        url = make_url(given.strip())
    except (ArgumentError, ValueError):
        url = None
    if (
        not url
        or url.get_backend_name() not in ("postgresql", "postgres")
        or not url.database
        or given.count("@") > 1
        or any("password" in key.lower() for key in url.query)
    ):
        raise ConfigError(
            "--database (or BANDITFLOW_DATABASE) must look like postgresql://USER@HOST:PORT/NAME. "
            "Give the password in PGPASSWORD, or as USER:PASSWORD with any @ in it written %40."
        )
    return url.set(drivername="postgresql")


def _claim(url: URL, public: str) -> None:
    """Airflow upgrades the tables that it finds and takes over their runs, so they must be nobody else's."""
    try:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            poolclass=NullPool,
            connect_args={"connect_timeout": CONNECT_SECONDS},
        )
        with engine.begin() as connection:
            if (tables := inspect(connection).get_table_names()) and MARK not in tables:
                raise ConfigError(
                    f"{public} has tables that `banditflow up` did not make, such as {min(tables)!r}. "
                    "Give --database an empty database."
                )
            connection.execute(text(f"CREATE TABLE IF NOT EXISTS {MARK} ()"))
    except ImportError:
        raise ConfigError(
            "--database needs PostgreSQL's driver. In the checkout, run: "
            f"{shlex.quote(sys.executable)} -m pip install -c constraints.txt -e '.[postgres]'"
        ) from None
    except (ArgumentError, DBAPIError) as error:
        said = str(getattr(error, "orig", error)).splitlines()[0].rstrip(".")
        raise ConfigError(
            f"{public} cannot be used: {said}. Check --database, the password, and that the server runs."
        ) from None
