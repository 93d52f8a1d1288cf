"""Queries and tables of any database that has a hook of Airflow's common SQL provider."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from banditflow.errors import DataError
from banditflow.values import as_plain

MAX_ROWS = 5_000_000  # of one query
VALUES_AT_ONCE = 999  # bound values in one statement; the lowest limit of any database
# Matches strings, comments and casts, to skip them. Only a `:name` parameter fills the group.
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|::\w+|:(\w+)""", re.DOTALL)


class Warehouse:
    """A database, reached through the hook of an Airflow connection."""

    def __init__(self, connection: str, hook: Any) -> None:
        self.connection, self.hook = connection, hook

    def dump(self, sql: str, parameters: Mapping[str, Any], target: Path) -> int:
        """Write a query's rows as JSON lines, and count them. `:name` in it is bound to that parameter."""

        def write_rows(cursor: Any) -> list[tuple[int]]:
            if not cursor.description:
                raise DataError(f"The query on {self.connection} gives no table. Write a SELECT.")
            names, count = [column[0] for column in cursor.description], 0
            if len(set(names)) < len(names):
                raise DataError(
                    f"The query on {self.connection} has two columns of one name: {names}. Rename one."
                )
            with target.open("wb") as file:
                while rows := cursor.fetchmany(10_000):
                    count += len(rows)
                    if count > MAX_ROWS:
                        raise DataError(
                            f"The query on {self.connection} gives over {MAX_ROWS:,} rows. Ask for fewer."
                        )
                    file.writelines(_as_line(names, row) for row in rows)
            row_counts.append(count)
            return []

        row_counts: list[int] = []  # how the handler hands back its count
        statement, values = self._bind_parameters(sql, parameters)
        self.hook.run(statement, parameters=values or None, handler=write_rows, split_statements=False)
        return row_counts[0]

    def add_missing(
        self, table: str, columns: Mapping[str, str], rows: Iterable[Sequence[Any]], batch: str, key: int
    ) -> int:
        """Insert the rows of a batch that the table lacks, and return their number.

        The first column names the batch, and the first `key` columns tell its rows apart.
        """
        hook, placeholder = self.hook, self.hook.placeholder
        name = ".".join(map(self._quoted, table.split(".")))
        quoted = list(map(self._quoted, columns))
        escaped = name.replace("%", "%%") if placeholder == "%s" else name
        select = f"SELECT {', '.join(quoted[:key])} FROM {escaped} WHERE {quoted[0]} = {placeholder}"
        try:
            stored_keys = hook.get_records(select, (batch,))
        except Exception:  # noqa: BLE001 - each driver has its own exceptions
            # Assume that the table is missing; any other fault recurs below. Selecting first lets a
            # role without the right to create tables use an existing one.
            definitions = (f"{column} {kind}" for column, kind in zip(quoted, columns.values(), strict=True))
            primary_key = f"PRIMARY KEY ({', '.join(quoted[:key])})"
            hook.run(f"CREATE TABLE IF NOT EXISTS {name} ({', '.join(definitions)}, {primary_key})")
            stored_keys = hook.get_records(select, (batch,))
        present = {tuple(map(str, row)) for row in stored_keys}
        added = 0
        missing = (row for row in rows if tuple(map(str, row[:key])) not in present)
        with closing(hook.get_conn()) as connection, closing(connection.cursor()) as cursor:
            while chunk := list(islice(missing, VALUES_AT_ONCE // len(columns))):
                one_row = ", ".join([placeholder] * len(columns))
                placeholders = ", ".join([f"({one_row})"] * len(chunk))
                values = tuple(value for row in chunk for value in row)
                cursor.execute(f"INSERT INTO {escaped} ({', '.join(quoted)}) VALUES {placeholders}", values)
                added += len(chunk)
            connection.commit()
        return added

    def _quoted(self, name: str) -> str:
        # MySQL's hook knows its quotes, but the hooks of these others do not.
        backticks = self.hook.conn_type in ("gcpbigquery", "databricks")
        form: str = "`{}`" if backticks else self.hook.escape_word_format
        return form.format(name.replace(form[-1], 2 * form[-1]))

    def _bind_parameters(self, sql: str, parameters: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
        names = [name for name in _TOKENS.findall(sql) if name in parameters]
        placeholder = self.hook.placeholder
        sql = sql.replace("%", "%%") if names and placeholder == "%s" else sql
        marked = _TOKENS.sub(lambda token: placeholder if token[1] in parameters else token[0], sql)
        return marked, tuple(parameters[name] for name in names)


def _as_line(names: list[str], row: Sequence[Any]) -> bytes:
    return to_json(as_plain(dict(zip(names, row, strict=True))), inf_nan_mode="null") + b"\n"
