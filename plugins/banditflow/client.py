"""A client for applications. It needs httpx alone, and goes on working while the server is down."""

import json
import logging
import math
import os
import threading
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import httpx

from banditflow.errors import BanditflowError
from banditflow.schema import MAX_NAME, MAX_REWARD
from banditflow.values import BadValueError, as_action_features, as_name, as_names, as_observation, as_unit

log = logging.getLogger(__name__)
TOKEN = "BANDITFLOW_TOKEN"
MAX_PENDING = 100_000
MAX_HELD = 100_000  # units whose sticky action a client remembers
RESEND_BATCH_SIZE = 500
BACKOFF_SECONDS = 1.0  # after a failure, so that an outage does not cost every call its timeout
_UNAVAILABLE = "The banditflow server is unavailable"
Name = str | int
_Features = Sequence[Any] | Mapping[str, Any]


def token_from_environment() -> str | None:
    """Return the token in this process's environment, if there is one."""
    return os.environ.get(TOKEN, "").strip() or None


class RefusedReport(NamedTuple):
    """A report that had waited for the server, and that the server then refused."""

    report: dict[str, Any]  # a reward or a not-shown notice, as it was sent
    reason: str

    def log(self) -> None:
        """Write the refusal to Python's log as an error."""
        log.error("A report that had waited was refused: %s. It is %s", self.reason.rstrip("."), self.report)


class RefusedReportsError(BanditflowError):
    """Some reports that had waited for the server were refused. All the others are logged."""

    def __init__(self, refused: list[RefusedReport]) -> None:
        super().__init__(refused)
        self.refused = refused

    def __str__(self) -> str:
        report, reason = self.refused[0]
        return f"{len(self.refused):,} of the waiting reports were refused. The first is {report}: {reason}"


class BadBodyError(BanditflowError):
    """The server refused the content of a request, and not its token or address."""


@dataclass(frozen=True)
class Decision:
    """The action that `Client.decide` has chosen.

    :param action: The action to take. None only beside an empty slate.
    :param event_id: What to report its reward under.
    :param action_prob: The probability with which it was chosen.
    :param model_id: The model that chose it; None for the uniform policy.
    :param fallback: Whether the server was down, so that this is the baseline action; or under `sticky`,
        the action that this client last got for the unit.
    :param slate: With `slots`, the action for each place, the best first. It is shorter if too few items are
        eligible.
    :param passed_over: The ids that were offered, but are not in the catalogue, fail its rules, or were
        excluded.
    :param repeat_of: Under `sticky`, the id of the earlier event that chose the action, if there is one.
    """

    action: Name | None
    event_id: str
    action_prob: float | None = None
    model_id: str | None = None
    fallback: bool = False
    slate: tuple[Name, ...] = ()
    passed_over: tuple[Name, ...] = ()
    repeat_of: str | None = None


class _Held(NamedTuple):
    """What a client knows of one unit's sticky decision."""

    event_id: str
    actions: list[Name]
    slots: int  # as many as were asked for
    until: float
    has_catalogue: bool


class _HeldActions:
    """The sticky actions that a client has been given, so that its fallback does not change them."""

    def __init__(self) -> None:
        self._by_unit: OrderedDict[str, _Held] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, body: dict[str, Any], answer: dict[str, Any], actions: list[Name]) -> None:
        """Record the actions with which the server has answered this request."""
        unit, slots, repeat_of = as_unit(body["unit_id"]), body.get("slots") or 1, answer.get("repeat_of")
        with self._lock:
            earlier = self._by_unit.pop(unit, None)
            if earlier and earlier.event_id == repeat_of and earlier.slots > slots:
                actions, slots = earlier.actions, earlier.slots  # the unit still holds the whole slate
            event_id, has_catalogue = repeat_of or answer["event_id"], answer.get("has_catalogue", False)
            self._by_unit[unit] = _Held(event_id, actions, slots, answer["held_until"], has_catalogue)
            if len(self._by_unit) > MAX_HELD:
                self._by_unit.popitem(last=False)

    def for_request(self, body: dict[str, Any]) -> list[Name]:
        """Return what the request's unit holds; or nothing, if the server would decide for it again."""
        with self._lock:
            held = None if body["unit_id"] is None else self._by_unit.get(as_unit(body["unit_id"]))
        slots, features = body.get("slots") or 1, body["action_features"]
        if not held or time.time() >= held.until or slots > held.slots:
            return []
        # With a catalogue, `action_features` describes some items without ruling out the others.
        described = features if isinstance(features, dict) and not held.has_catalogue else None
        actions = held.actions[:slots]
        menu = body["actions"] or described or actions
        eligible = set(map(str, menu)) - set(map(str, body.get("exclude") or ()))
        return actions if eligible.issuperset(map(str, actions)) else []


class Client:
    """Asks a banditflow server for actions and reports rewards. Threads may share one.

    :param url: The server's address.
    :param token: The server's token. By default, BANDITFLOW_TOKEN.
    :param timeout: The seconds after which the server counts as down.
    """

    def __init__(self, url: str, *, token: str | None = None, timeout: float = 1.0) -> None:
        token = token.strip() if token else token_from_environment()
        headers = {"Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        self._reset_state()

    def decide(
        self,
        observation: _Features,
        *,
        baseline_action: Name | Sequence[Name] | None = None,
        event_id: Name | None = None,
        unit_id: Name | None = None,
        actions: Sequence[Name] | None = None,
        action_features: Sequence[_Features] | Mapping[str, _Features] | None = None,
        exclude: Iterable[Name] | None = None,
        slots: int | None = None,
    ) -> Decision:
        """Choose an action. If the server is down, return the baseline action or raise ConnectionError.

        :param observation: Features, as a list, a dict, a NumPy array or a pandas row.
        :param baseline_action: What the application's own rule would do. With `slots`, a list.
        :param event_id: Give one, and a retry gets the same answer.
        :param unit_id: Whom the decision is for, such as a customer.
        :param actions: The eligible actions. By default, the experiment's.
        :param action_features: Features of each action, in their order or by name.
        :param exclude: Actions that must not be chosen.
        :param slots: How many different actions to choose, up to 10.
        """
        given_id = _checked_name(event_id, "event_id")
        if isinstance(baseline := as_name(baseline_action), list):
            fallbacks = baseline = as_names(baseline)
        else:
            fallbacks = [] if baseline is None else [baseline]
        event_id = given_id or self._new_event_id()
        body = {
            "observation": as_observation(observation),
            "event_id": event_id,
            "baseline_action": baseline,
            "unit_id": as_name(unit_id),
            "actions": as_names(actions),
            "action_features": as_action_features(action_features),
        }
        if exclude is not None:
            body["exclude"] = _excluded(exclude)
        if slots is not None:
            body["slots"] = slots = as_name(slots)
            fallbacks = list({str(action): action for action in fallbacks}.values())  # without duplicates
            if isinstance(slots, int) and 0 < len(fallbacks) < slots:  # too few to fill a slate
                raise BanditflowError(
                    f"baseline_action names {len(fallbacks)} for {slots} slots: list one for each."
                )
        excluded = set(map(str, body.get("exclude") or ()))
        fallbacks = [action for action in fallbacks if str(action) not in excluded]
        try:
            if fallbacks and self._is_backing_off():
                raise ConnectionError(_UNAVAILABLE)
            answer = self._post("/decide", body)
        except ConnectionError:
            # The server may have logged a decision whose answer was lost, so report it as not shown,
            # unless the caller may still retry it under the same id.
            if fallbacks or not given_id:
                self._enqueue({"event_id": event_id, "shown": False, "timestamp": time.time()})
            if not fallbacks:
                raise
            fallbacks = self._held.for_request(body) or fallbacks
            return Decision(fallbacks[0], event_id, fallback=True, slate=tuple(fallbacks[: slots or 0]))
        self._resend_pending()
        slate = tuple(place["action"] for place in answer.get("slate", [answer])) if slots else ()
        if "held_until" in answer:
            self._held.remember(body, answer, list(slate or [answer["action"]]))
        return Decision(
            answer["action"],
            event_id,
            answer["action_prob"],
            answer["model_id"],
            slate=slate,
            passed_over=tuple(answer.get("passed_over", ())),
            repeat_of=answer.get("repeat_of"),
        )

    def reward(
        self,
        event_id: Name | None,
        reward: float,
        *,
        reward_id: Name | None = None,
        metric: str | None = None,
        action: Name | None = None,
        unit_id: Name | None = None,
    ) -> None:
        """Report a reward. While the server is down it waits in memory, and keeps the time of this call.

        :param event_id: That of the decision.
        :param reward: Higher is better.
        :param reward_id: Calls with the same one are one reward. Without it, every call is a new reward.
        :param metric: One of the experiment's `rewards.parts` or `guardrails`, which the number counts for.
        :param action: Of a slate, the item that earned it.
        :param unit_id: Who earned it. Under `rewards.match: unit_id`, `event_id` may then be None.
        """
        line = self._reward_body(event_id, reward, reward_id, metric, action, unit_id)
        try:
            if self._is_backing_off():
                self._enqueue(line)
            else:
                self._post("/reward", line)
                self._resend_pending()
        except ConnectionError:
            self._enqueue(line)

    def flush(self) -> None:
        """Send all that waits. Raises ConnectionError if the server is still down.

        If it refuses some, the others are logged, and the BanditflowError lists those under `refused`.
        """
        refused: list[RefusedReport] = []
        with self._send_lock:
            while self._pending:
                refused += self._send_oldest()
        if refused:
            raise RefusedReportsError(refused)

    def close(self) -> None:
        """Send all that waits, if the server is there, and close the connections."""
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

    def _new_event_id(self) -> str:
        return str(uuid.uuid4())

    def _new_reward_id(self) -> str:
        return uuid.uuid4().hex

    def _reward_body(
        self,
        event_id: Name | None,
        reward: float,
        reward_id: Name | None,
        metric: str | None,
        action: Name | None,
        unit_id: Name | None,
    ) -> dict[str, Any]:
        try:
            amount = float(reward)
        except (TypeError, ValueError):
            amount = math.nan
        if not abs(amount) <= MAX_REWARD:  # also for NaN
            raise BadValueError(f"reward is {str(reward)[:80]}: give a number within 1e15 of zero.")
        if not (_checked_name(event_id, "event_id") or _checked_name(unit_id, "unit_id")):
            raise BanditflowError(f"event_id is {event_id}: give that of the decision.")
        line: dict[str, Any] = {"reward": amount, "timestamp": time.time()}
        names = {
            "event_id": event_id,
            "reward_id": reward_id,
            "metric": metric,
            "action": action,
            "unit_id": unit_id,
        }
        for field, value in names.items():
            if name := _checked_name(value, field):
                line[field] = name
        if "reward_id" not in line:  # so that two equal calls count twice, and a resend of one counts once
            line["reward_id"] = self._new_reward_id()
        return line

    def _reset_state(self) -> None:
        self._pending: deque[dict[str, Any]] = deque()
        self._send_lock = threading.Lock()
        self._backoff_until = 0.0
        self._held = _HeldActions()

    def _is_backing_off(self) -> bool:
        return time.monotonic() < self._backoff_until

    def _enqueue(self, line: dict[str, Any]) -> None:
        if len(self._pending) < MAX_PENDING:
            self._pending.append(line)
        else:
            log.error("%d reports wait for the server, so this one is lost: %s", MAX_PENDING, line)

    def _resend_pending(self) -> None:
        """Send some of the waiting reports, so that no single call pays for a whole outage."""
        if self._pending and self._send_lock.acquire(blocking=False):
            try:
                self._send_oldest()
            except ConnectionError:
                log.warning("%d reports still wait for the server.", len(self._pending))
            except BanditflowError:
                log.exception("The server refuses this client's token or address, so its reports still wait.")
            finally:
                self._send_lock.release()

    def _send_oldest(self) -> list[RefusedReport]:
        """Send the oldest reports. They leave the queue only once the server has answered for them."""
        batch = [self._pending[index] for index in range(min(len(self._pending), RESEND_BATCH_SIZE))]
        return self._send(batch) if batch else []

    def _send(self, batch: list[dict[str, Any]]) -> list[RefusedReport]:
        try:
            items = self._post("/reward", batch).get("refused", [])
            refused = [RefusedReport(batch[item["index"]], item["detail"]) for item in items]
        except BadBodyError as error:  # the whole batch is refused, perhaps for its size: try its halves
            if half := len(batch) // 2:
                return self._send(batch[:half]) + self._send(batch[half:])
            refused = [RefusedReport(batch[0], str(error))]
        for _ in batch:
            self._pending.popleft()
        for report in refused:
            report.log()
        return refused

    def _post(self, route: str, body: object) -> Any:
        try:
            response = self._http.post(route, content=json.dumps(body))
        except httpx.TransportError as error:
            raise self._back_off(f"{_UNAVAILABLE}: {error!r}") from error
        if response.is_server_error or response.status_code in (408, 429):
            raise self._back_off(f"{_UNAVAILABLE}: {response.status_code} {response.text[:300]}")
        if not (response.is_success or _lists_refused(response)):
            kind = BadBodyError if response.status_code in (400, 413, 422) else BanditflowError
            raise kind(f"{route} was refused with {response.status_code}: {response.text[:1000]}")
        self._backoff_until = 0
        return response.json()

    def _back_off(self, why: str) -> ConnectionError:
        """Start a pause in which calls skip the server, and return the error to raise."""
        self._backoff_until = time.monotonic() + BACKOFF_SECONDS
        log.warning("%s", why)
        return ConnectionError(why)


def _lists_refused(response: httpx.Response) -> bool:
    """Return whether the server has logged an array of rewards, apart from those that it lists."""
    try:
        return response.status_code == 422 and "refused" in response.json()
    except ValueError:  # a proxy's page
        return False


def _checked_name(name: object, field: str) -> str | None:
    """Return an id as text, or None if it is missing. A bad id is refused even while the server is down."""
    try:
        name = as_name(name)  # as `decide` spells units and actions, or the join could not match them
    except BadValueError:
        if isinstance(name, Real):  # a rounded id. Any other class, such as a database's, goes as its text.
            raise
    if name is None:
        return None
    if not 1 <= len(str(name)) <= MAX_NAME:
        raise BanditflowError(f"{field} is {repr(name)[:80]}: use 1 to {MAX_NAME} characters.")
    return str(name)


def _excluded(exclude: object) -> list[Name] | None:
    """Return `exclude` as a list. Anything else is refused even while the server is down."""
    names = as_names(exclude)
    if not isinstance(names, list | None):
        raise BanditflowError(f"exclude is {repr(exclude)[:80]}: give a list of actions.")
    return names
