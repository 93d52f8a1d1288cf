"""Open DuckDB within a limit of memory, for joins and any other query on local files."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from tempfile import TemporaryDirectory

import duckdb

from banditflow.errors import ConfigError
from banditflow.runtime import cached_property

Connection = duckdb.DuckDBPyConnection


class _Engine(ExitStack):
    """A DuckDB that starts on first use, spills to disk beyond `memory_mb`, and never downloads anything."""

    def __init__(self, memory_mb: int) -> None:
        super().__init__()
        self.memory_mb = memory_mb

    @cached_property
    def connection(self) -> Connection:
        options: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": f"{self.memory_mb}MB",
            "temp_directory": self.enter_context(TemporaryDirectory(prefix="banditflow-")),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        connection = self.enter_context(duckdb.connect(config=options))
        connection.execute("SET GLOBAL TimeZone = 'UTC'")
        return connection


_current: ContextVar[_Engine | None] = ContextVar("engine", default=None)


@contextmanager
def one_engine(memory_mb: int) -> Iterator[_Engine]:
    """Let every `database()` in the block share one engine: one limit of memory, and the schema `main`."""
    if outer := _current.get():
        yield outer
        return
    with _Engine(memory_mb) as engine:
        token = _current.set(engine)
        engine.callback(_current.reset, token)
        yield engine


@contextmanager
def one_thread(connection: Connection) -> Iterator[None]:
    """Run the whole engine on one thread for a while."""
    [(threads,)] = connection.execute("SELECT current_setting('threads')").fetchall()
    connection.execute("SET GLOBAL threads = 1")
    try:
        yield
    finally:
        connection.execute(f"SET GLOBAL threads = {threads}")


@contextmanager
def database(memory_mb: int = 1024) -> Iterator[Connection]:
    """Yield a connection with a fresh schema, which is dropped afterwards."""
    schema = f"work_{uuid.uuid4().hex}"
    with one_engine(memory_mb) as engine:
        try:
            with engine.connection.cursor() as connection:
                connection.execute(f"CREATE SCHEMA {schema}; SET search_path = '{schema},main'")
                connection.execute("SET enable_progress_bar = false")
                yield connection
        except duckdb.OutOfMemoryException as error:
            raise ConfigError(f"join.memory_mb is {engine.memory_mb}; raise it. {error}") from None
        engine.connection.execute(f"DROP SCHEMA {schema} CASCADE")
