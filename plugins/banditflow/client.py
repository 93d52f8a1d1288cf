"""A client for applications. It needs httpx alone, and outlasts the server's absence."""

import json
import logging
import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import httpx

from banditflow.errors import BanditflowError

log = logging.getLogger(__name__)
MAX_PENDING = 100_000
SENT_AT_ONCE = 500
PAUSE_SECONDS = 1.0  # after a failure, so that an outage does not cost every call its timeout
Name = str | int
_Features = Sequence[Any] | Mapping[str, Any]


class _NotLetInError(BanditflowError):
    """The token or the address is at fault, not what was sent."""


@dataclass(frozen=True)
class Decision:
    action: Name
    event_id: str
    action_prob: float | None = None
    model_id: str | None = None
    fallback: bool = False  # the server was away, and this is the baseline action


class Client:
    """Asks a banditflow server for actions and reports rewards. Threads may share one."""

    def __init__(self, url: str, *, token: str | None = None, timeout: float = 1.0) -> None:
        token = (token or os.environ.get("BANDITFLOW_TOKEN", "")).strip()
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        self._pending: deque[dict[str, Any]] = deque()
        self._sending = threading.Lock()
        self._paused_until = 0.0

    def decide(
        self,
        observation: _Features,
        *,
        baseline_action: Name | None = None,
        event_id: Name | None = None,
        unit_id: Name | None = None,
        actions: Sequence[Name] | None = None,
        action_features: Sequence[_Features] | Mapping[str, _Features] | None = None,
    ) -> Decision:
        """Without a baseline action to fall back on, an absent server raises ConnectionError."""
        may_be_retried = event_id is not None
        event_id = _checked(uuid.uuid4() if event_id is None else event_id, "event_id")
        body = {
            "observation": observation,
            "event_id": event_id,
            "baseline_action": baseline_action,
            "unit_id": unit_id,
            "actions": actions,
            "action_features": action_features,
        }
        if baseline_action is not None and self._is_paused():
            self._hold({"event_id": event_id, "shown": False})
            return Decision(baseline_action, event_id, fallback=True)
        try:
            answer = self._post("/decide", body)
        except ConnectionError:
            # The server may have logged a decision whose answer was lost.
            if baseline_action is not None or not may_be_retried:
                self._hold({"event_id": event_id, "shown": False})
            if baseline_action is None:
                raise
            return Decision(baseline_action, event_id, fallback=True)
        self._catch_up()
        return Decision(answer["action"], event_id, answer["action_prob"], answer["model_id"])

    def reward(self, event_id: Name, reward: float, *, reward_id: Name | None = None) -> None:
        """While the server is away the reward waits in memory, and keeps the time of this call."""
        if not abs(reward := float(reward)) <= 1e15:
            raise BanditflowError(f"reward is {reward}: give a number within 1e15 of zero.")
        line = {"event_id": _checked(event_id, "event_id"), "reward": reward, "timestamp": time.time()}
        if reward_id is not None:
            line["reward_id"] = _checked(reward_id, "reward_id")
        try:
            if self._is_paused():
                self._hold(line)
            else:
                self._post("/reward", line)
                self._catch_up()
        except ConnectionError:
            self._hold(line)

    def flush(self) -> None:
        """Send all that waits. Raises ConnectionError if the server is still away."""
        with self._sending:
            while self._pending:
                self._send_some()

    def close(self) -> None:
        try:
            self.flush()
        except ConnectionError:
            log.error("%d rewards and not-shown notices were never delivered.", len(self._pending))
        finally:
            self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _hold(self, line: dict[str, Any]) -> None:
        if len(self._pending) < MAX_PENDING:
            self._pending.append(line)
        else:
            log.error("%d reports wait for the server, so this one is lost: %s", MAX_PENDING, line)

    def _catch_up(self) -> None:
        """A little with each call, so that no call pays for a whole outage."""
        if self._pending and self._sending.acquire(blocking=False):
            try:
                self._send_some()
            except ConnectionError:
                log.warning("%d reports still wait for the server.", len(self._pending))
            except BanditflowError:
                log.exception("The server refused reports that had waited for it.")
            finally:
                self._sending.release()

    def _send_some(self) -> None:
        batch = [self._pending.popleft() for _ in range(min(len(self._pending), SENT_AT_ONCE))]
        try:
            if batch:
                self._post("/reward", batch)
        except (ConnectionError, _NotLetInError):
            self._pending.extendleft(reversed(batch))
            raise

    def _post(self, route: str, body: object) -> Any:
        try:
            response = self._http.post(route, content=json.dumps(body, default=as_plain))
        except httpx.TransportError as error:
            raise self._absence(repr(error)) from error
        if response.is_server_error or response.status_code in (408, 429):
            raise self._absence(f"{response.status_code} {response.text[:300]}")
        if not response.is_success:
            kind = BanditflowError if response.status_code in (400, 413, 422) else _NotLetInError
            raise kind(f"{route} was refused with {response.status_code}: {response.text[:1000]}")
        self._paused_until = 0
        return response.json()

    def _absence(self, why: str) -> ConnectionError:
        self._paused_until = time.monotonic() + PAUSE_SECONDS
        log.warning("The banditflow server is away: %s", why)
        return ConnectionError(f"The banditflow server is away: {why}")


def as_plain(value: Any) -> Any:
    """Features are often NumPy arrays and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} cannot be sent: use numbers, text, lists and dictionaries.")
    return value.tolist()


def _checked(name: object, field: str) -> str:
    """Before a report is held, since the server refuses a batch for one bad item."""
    if name is None or not 1 <= len(str(name)) <= 1000:
        raise BanditflowError(f"{field} is {repr(name)[:80]}: use 1 to 1000 characters.")
    return str(name)
