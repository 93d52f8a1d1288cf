"""Choosing actions under whatever the ledger says is served."""

import hashlib
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from banditflow.errors import BanditflowError
from banditflow.learners.base import Contexts, Features
from banditflow.learners.policy import Chooser, Uniform
from banditflow.serving.requests import DecisionRequest, RewardRequest
from banditflow.store.models import load_chooser
from banditflow.store.records import Serving
from banditflow.store.store import Store

log = logging.getLogger(__name__)
Line = dict[str, Any]


class RequestError(BanditflowError):
    """A request that is well-formed, but does not fit the experiment."""


@dataclass(frozen=True)
class _Loaded:
    serving: Serving
    choosers: dict[str | None, Chooser]


class Decider:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loaded = _Loaded(Serving(), {None: Uniform()})

    @property
    def serving(self) -> Serving:
        return self._loaded.serving

    def refresh(self) -> None:
        """Follow the ledger. The swap is one assignment, made once every model has loaded."""
        serving, known = self._store.ledger.state().serving, self._loaded.choosers
        if serving.revision > self.serving.revision:
            choosers = {
                each: known.get(each) or load_chooser(self._store.outputs, each) for each in serving.shares
            }
            self._loaded = _Loaded(serving, choosers)
            log.info("Revision %s: serving %s.", serving.revision, serving)

    def decide(self, requests: Sequence[DecisionRequest]) -> list[Line]:
        """One decision for each request, as it is logged."""
        loaded, timestamp = self._loaded, self._now()
        menus = [self._menu(request) for request in requests]
        names = [tuple(map(str, menu)) for menu in menus]
        described = list(map(_described, requests, names))
        contexts = Contexts([request.observation for request in requests], names, described)
        shares = loaded.serving.shares
        # Drawing a model and an action at once makes the mixture the distribution sampled from.
        joint = np.stack(
            [share * loaded.choosers[each].probabilities(contexts) for each, share in shares.items()], axis=1
        )
        ids = [str(uuid.uuid4() if request.event_id is None else request.event_id) for request in requests]
        running = joint.reshape(len(requests), -1).cumsum(axis=1)
        draws = np.array([self._draw(event_id) for event_id in ids])[:, None] * running[:, -1:]
        models, columns = np.divmod((running <= draws).sum(axis=1), joint.shape[2])
        mixtures, model_ids = joint.sum(axis=1).tolist(), list(shares)
        lines = []
        for row, (request, menu, column) in enumerate(zip(requests, menus, columns.tolist(), strict=True)):
            optional = {
                "action_features": described[row],
                "baseline_action": request.baseline_action,
                "unit_id": request.unit_id,
            }
            lines.append(
                {
                    "event_id": ids[row],
                    "timestamp": timestamp,
                    "action": menu[column],
                    "action_prob": mixtures[row][column],
                    "model_id": model_ids[models[row]],
                    "revision": loaded.serving.revision,
                    "sample_prob": sample_prob(ids[row]),
                    "observation": request.observation,
                    "actions": menu,
                    "action_probs": mixtures[row][: len(menu)],
                    **{field: value for field, value in optional.items() if value is not None},
                }
            )
        return lines

    def reward(self, request: RewardRequest) -> Line:
        return request.model_dump(exclude_none=True) | {
            "event_id": str(request.event_id),
            "received_at": self._now(),
        }

    def _now(self) -> float:
        return round(self._store.clock().timestamp(), 3)

    def _menu(self, request: DecisionRequest) -> Sequence[int | str]:
        if request.actions:
            if len(set(map(str, request.actions))) < len(request.actions):
                raise RequestError("actions: list each action once")
            return request.actions
        if isinstance(request.action_features, dict) and request.action_features:
            return list(request.action_features)
        if not self._store.experiment.actions:
            raise RequestError("actions is missing, and the experiment's file lists none")
        return self._store.experiment.actions

    def _draw(self, event_id: str) -> float:
        """Uniform on [0, 1), and the same for a retried request."""
        seed = hashlib.sha256(f"{self._store.experiment.name}\n{event_id}".encode()).digest()
        return int.from_bytes(seed[:6]) / 2**48


def sample_prob(event_id: str) -> float:
    """As the join derives it for a line that has none."""
    return int.from_bytes(hashlib.md5(event_id.encode(), usedforsecurity=False).digest()[:4]) / 2**32


def _described(request: DecisionRequest, menu: tuple[str, ...]) -> Sequence[Features] | None:
    features = request.action_features
    if isinstance(features, dict):
        return [features.get(action, {}) for action in menu]
    if features and len(features) != len(menu):
        raise RequestError(f"action_features has {len(features)} entries for {len(menu)} actions")
    return features or None
