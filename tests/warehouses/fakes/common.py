"""An HTTP server on loopback, and DuckDB behind another database's dialect."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import duckdb
import sqlglot
from sqlglot import exp

SQL_ERRORS = duckdb.Error, sqlglot.errors.SqlglotError


@contextmanager
def serving(answer):
    """Give the port of a server. `answer(request, body)` gives a status, JSON or bytes, and any headers."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers.get("Content-Encoding") == "gzip":
                body = gzip.decompress(body)
            status, content, *headers = answer(self, body)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for header in (("Content-Length", len(content)), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Engine:
    """Runs one statement of a dialect at a time. What sqlglot cannot parse in that dialect is an error."""

    def __init__(self, dialect):
        self.dialect, self.statements = dialect, []
        self.duckdb = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
        self.duckdb.execute("SET TimeZone = 'UTC'; CREATE SCHEMA shop; USE shop")

    def parse(self, sql):
        self.statements.append(sql)
        [statement] = sqlglot.parse(sql, self.dialect)
        if isinstance(statement, exp.Command) or statement.find(exp.Placeholder, exp.PrimaryKey):
            raise sqlglot.errors.ParseError(f"{self.dialect} does not take {sql[:200]}")
        return statement

    def run(self, statement):
        """Return the result as an Arrow table."""
        sql = statement.sql("duckdb", copy=False, unsupported_level=sqlglot.ErrorLevel.RAISE)
        return self.duckdb.execute(sql).to_arrow_table()
