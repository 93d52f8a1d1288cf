"""Requests that arrive together are scored together, since a few rows cost no more than one."""

import asyncio
from collections.abc import Callable, Sequence

from banditflow.serving.decider import Line
from banditflow.serving.requests import DecisionRequest

MAX_TOGETHER = 256
_Waiting = tuple[DecisionRequest, asyncio.Future[Line]]


class Batcher:
    """Decides the requests of one turn of the event loop together. Nothing waits on a timer."""

    def __init__(self, decide: Callable[[Sequence[DecisionRequest]], list[Line]]) -> None:
        self._decide = decide
        self._waiting: list[_Waiting] = []

    def submit(self, request: DecisionRequest) -> asyncio.Future[Line]:
        """Queue a request, and return the future of its log line."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        answer: asyncio.Future[Line] = loop.create_future()
        self._waiting.append((request, answer))
        return answer

    def _flush(self) -> None:
        waiting = [(request, answer) for request, answer in self._waiting if not answer.cancelled()]
        self._waiting = []
        for first in range(0, len(waiting), MAX_TOGETHER):
            self._answer(waiting[first : first + MAX_TOGETHER])

    def _answer(self, batch: list[_Waiting]) -> None:
        try:
            lines = self._decide([request for request, _ in batch])
        except Exception as error:  # noqa: BLE001 - it is raised in the request that caused it
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            else:  # one request's fault must not fail the others
                self._answer(batch[: len(batch) // 2])
                self._answer(batch[len(batch) // 2 :])
        else:
            for (_, answer), line in zip(batch, lines, strict=True):
                answer.set_result(line)
