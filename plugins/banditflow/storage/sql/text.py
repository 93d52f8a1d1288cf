"""Find the `:name` parameters of a user's query, and change nothing else in it."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import sqlglot
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import TokenType

from banditflow.errors import ConfigError

# After a first word such as CALL or EXEC, sqlglot would take the rest for one token.
_FIRST_WORD = "SELECT "
# A colon that touches a value is a path or a slice, as in `event:start` and `days[1:end]`.
_END_OF_VALUE = re.compile(r'[\w\])"`]')


class _Token(NamedTuple):
    kind: TokenType
    start: int
    end: int


class QueryText:
    """A query, split by the rules of its dialect for strings, names and comments."""

    def __init__(self, sql: str, dialect: str) -> None:
        try:
            tokens = sqlglot.tokenize(_FIRST_WORD + sql, dialect)[1:]
        except TokenError:
            raise ConfigError(f"A quote or a comment is not closed in the query {sql[:80]!r}.") from None
        shift = len(_FIRST_WORD)
        self._tokens = [
            _Token(token.token_type, token.start - shift, token.end + 1 - shift) for token in tokens
        ]
        while self._tokens and self._tokens[-1].kind == TokenType.SEMICOLON:  # Trino refuses a final one
            sql = sql[: self._tokens.pop().start]
        self._sql = sql

    @property
    def is_script(self) -> bool:
        """Whether it has several statements."""
        return any(token.kind == TokenType.SEMICOLON for token in self._tokens)

    def parameters(self) -> set[str]:
        """Return the names of the parameters."""
        return {name for name, _, _ in self._parameters()}

    def with_literals(self, literals: Mapping[str, str]) -> str:
        """Return the query with these parameters replaced."""
        sql = self._sql
        for name, start, end in reversed(list(self._parameters())):
            if name in literals:
                sql = sql[:start] + literals[name] + sql[end:]
        return sql

    def _parameters(self) -> Iterator[tuple[str, int, int]]:
        for colon, word in pairwise(self._tokens):
            is_parameter = colon.kind == TokenType.COLON and colon.end == word.start
            if is_parameter and not _END_OF_VALUE.fullmatch(self._sql[colon.start - 1 : colon.start]):
                yield self._sql[word.start : word.end], colon.start, word.end
