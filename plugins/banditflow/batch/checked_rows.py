"""A batch's requests, in a temporary file that is far quicker to read again than the table is."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from pydantic_core import from_json

from banditflow.errors import DataError
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest, RequestError
from banditflow.store.erased import Erased

ROWS_AT_ONCE = 10_000
_UNSET = dict.fromkeys(DecisionRequest.model_fields)
_ByLine = dict[int, DecisionRequest]  # by their line in the user's table


class BadRowError(DataError):
    """A row of the contexts cannot be used, which stops the batch."""

    def __init__(self, source: object, line: int, problem: str) -> None:
        super().__init__(f"{source}, line {line}: {problem}. Nothing was decided.")
        self.line, self.problem = line, problem


def as_checked_row(line: int, request: bytes) -> bytes:
    """Return a line of the file, for a valid request as JSON."""
    return b"[%d,%b]\n" % (line, request)


class CheckedRows:
    """Reads the file. It leaves out the rows of erased units, and gives each row an `event_id`."""

    def __init__(self, file: IO[bytes], source: str, batch_id: str, erased: Erased) -> None:
        self._file, self._source, self._batch_id, self._erased = file, source, batch_id, erased
        self.count = sum(1 for _ in self._numbered())

    def chunks(self) -> Iterator[tuple[int, _ByLine]]:
        """Yield all requests in order, in chunks, each with the number of rows before it."""
        rows = self._numbered()
        for start in range(0, self.count, ROWS_AT_ONCE):
            if requests := self._requests(islice(rows, ROWS_AT_ONCE)):
                yield start, requests

    def sample(self) -> _ByLine:
        """Return one chunk's worth of requests, from all over the batch and in random order."""
        size = min(self.count, ROWS_AT_ONCE)
        texts = dict.fromkeys((np.random.default_rng(0).choice(self.count, size, False) + 1).tolist(), b"")
        texts |= {number: text for number, text in self._numbered() if number in texts}
        return self._requests(texts.items())

    @contextmanager
    def naming_the_line(self, decider: Decider, requests: _ByLine) -> Iterator[None]:
        """Turn the decider's refusal of these requests into an error that names the table's line."""
        try:
            yield
        except RequestError:
            for line in sorted(requests):
                try:
                    decider.resolve([requests[line]])
                except RequestError as error:
                    raise BadRowError(self._source, line, str(error)) from None
            raise

    def _numbered(self) -> Iterator[tuple[int, bytes]]:
        self._file.seek(0)
        return enumerate(self._file, 1)

    def _requests(self, rows: Iterable[tuple[int, bytes]]) -> _ByLine:
        requests: dict[int, Any] = {}
        for number, text in rows:
            line, fields = from_json(text)
            if not self._erased.has_unit(fields["unit_id"]):
                fields["event_id"] = fields["event_id"] or f"{self._batch_id}-{number}"
                requests[line] = SimpleNamespace(**_UNSET | fields)  # valid already
        return requests
