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
VALUES_AT_ONCE = 999  # the fewest that a database allows in one statement
_TOKENS = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|::\w+|:(\w+)""", re.DOTALL)


class Warehouse:
    """A database, reached through the hook of an Airflow connection."""

    def __init__(self, connection: str, hook: Any) -> None:
        self.connection, self.hook = connection, hook

    def dump(self, sql: str, parameters: Mapping[str, Any], target: Path) -> int:
        """Write a query's rows as JSON lines, and count them. `:name` in it is bound to that parameter."""

        def write(cursor: Any) -> list[tuple[int]]:
            if not cursor.description:
                raise DataError(f"The query on {self.connection} gives no table. Write a SELECT.")
            names, count = [column[0] for column in cursor.description], 0
            if len(set(names)) < len(names):
                raise DataError(
                    f"The query on {self.connection} has two columns of one name: {names}. Rename one."
                )
            with target.open("wb") as file:
                while rows := cursor.fetchmany(10_000):
                    if (count := count + len(rows)) > MAX_ROWS:
                        raise DataError(
                            f"The query on {self.connection} gives over {MAX_ROWS:,} rows. Ask for fewer."
                        )
                    file.writelines(_as_line(names, row) for row in rows)
            counted.append(count)
            return []

        counted: list[int] = []
        statement, values = self._bound(sql, parameters)
        self.hook.run(statement, parameters=values or None, handler=write, split_statements=False)
        return counted[0]

    def add_missing(
        self, table: str, columns: Mapping[str, str], rows: Iterable[Sequence[Any]], batch: str, key: int
    ) -> int:
        """Insert the rows of a batch that the table lacks, and return their number.

        The first column names the batch, and the first `key` columns tell its rows apart.
        """
        hook, mark = self.hook, self.hook.placeholder
        name, quoted = ".".join(map(self._quoted, table.split("."))), list(map(self._quoted, columns))
        escaped = name.replace("%", "%%") if mark == "%s" else name
        select = f"SELECT {', '.join(quoted[:key])} FROM {escaped} WHERE {quoted[0]} = {mark}"
        try:
            known = hook.get_records(select, (batch,))
        except Exception:  # noqa: BLE001 - each driver has its own
            # Looking first needs no right to create. Any fault but a missing table is raised again below.
            typed = (f"{column} {kind}" for column, kind in zip(quoted, columns.values(), strict=True))
            unique = f"PRIMARY KEY ({', '.join(quoted[:key])})"
            hook.run(f"CREATE TABLE IF NOT EXISTS {name} ({', '.join(typed)}, {unique})")
            known = hook.get_records(select, (batch,))
        present, added = {tuple(map(str, row)) for row in known}, 0
        missing = (row for row in rows if tuple(map(str, row[:key])) not in present)
        with closing(hook.get_conn()) as connection, closing(connection.cursor()) as cursor:
            while chunk := list(islice(missing, VALUES_AT_ONCE // len(columns))):
                marks = ", ".join([f"({', '.join([mark] * len(columns))})"] * len(chunk))
                values = tuple(value for row in chunk for value in row)
                cursor.execute(f"INSERT INTO {escaped} ({', '.join(quoted)}) VALUES {marks}", values)
                added += len(chunk)
            connection.commit()
        return added

    def _quoted(self, name: str) -> str:
        # MySQL's hook knows its quotes, but the hooks of these others do not.
        backticks = self.hook.conn_type in ("gcpbigquery", "databricks")
        form: str = "`{}`" if backticks else self.hook.escape_word_format
        return form.format(name.replace(form[-1], 2 * form[-1]))

    def _bound(self, sql: str, parameters: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
        names = [name for name in _TOKENS.findall(sql) if name in parameters]
        mark = self.hook.placeholder
        sql = sql.replace("%", "%%") if names and mark == "%s" else sql
        marked = _TOKENS.sub(lambda token: mark if token[1] in parameters else token[0], sql)
        return marked, tuple(parameters[name] for name in names)


def _as_line(names: list[str], row: Sequence[Any]) -> bytes:
    return to_json(as_plain(dict(zip(names, row, strict=True))), inf_nan_mode="null") + b"\n"
