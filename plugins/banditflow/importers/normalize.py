"""Already-joined history, checked and brought into the shape of a join's rows."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from banditflow.features.paths import drop_paths
from banditflow.importers import slates
from banditflow.schema import CARRIED, CATALOGUE_VERSION, FIELDS, MAX_ACTIONS, MAX_DEPTH, MIN_PROBABILITY
from banditflow.store.rows import sample_prob
from banditflow.tables.cells import as_number
from banditflow.tables.mapping import Fault, Mapped
from banditflow.values import too_deep

NO_PROBABILITY = "action_prob is missing (--without-probabilities trains on such rows)"
_LEGACY_NO_ID = "not-apply-to-warm-start"
_DAY_MS = 86_400_000


class Normalizer:
    """Takes one file's rows in order."""

    def __init__(
        self,
        actions: Sequence[str],
        default_reward: float,
        *,
        needs_probability: bool,
        drop: Sequence[str] = (),
        catalogue: str | None = None,
    ) -> None:
        self._actions, self._default = tuple(actions), default_reward
        self._needs_probability, self.drop = needs_probability, drop
        self._catalogue = catalogue  # for rows that neither name a version nor describe their actions
        self.catalogues: set[str] = set()
        self._so_far = hashlib.sha256()
        self._times_seen: Counter[str] = Counter()
        self.repeats_kept = 0

    def shape(self, mapped: Mapped) -> dict[str, Any] | Fault:
        fields = mapped.fields
        menu = self._menu(fields)
        action = _spelled_as_in(menu, fields.get("action"))
        if fault := mapped.fault or self._fault(fields, menu, action):
            return fault
        observation = drop_paths(fields["observation"], self.drop)
        # The SageMaker RL orchestrator's joined data has arrays and a split, but no times.
        legacy = isinstance(observation, list) and "sample_prob" in fields and "timestamp" not in fields
        if legacy:
            observation = list(map(_unquoted, observation))
        elif isinstance(observation, dict):  # the order of columns makes no other data set
            observation = dict(sorted(observation.items()))
        time_ms = round(fields.get("timestamp", 0) * 1000)
        event_id = self._id(mapped, time_ms, legacy)
        known = not fields.get("sampled") and "action_prob" in fields
        described = self._described(fields.get("action_features"))
        # The content names the import, so a later field is only there where it is given.
        row = {
            "event_id": event_id,
            "time_ms": time_ms,
            "observation": to_json(observation, inf_nan_mode="null").decode(),
            "actions": _as_json(menu) if menu else None,  # None stands for all that the file names
            "action_features": to_json(described, inf_nan_mode="null").decode() if described else None,
            "action": action,
            "action_prob": min(fields["action_prob"], 1) if known else None,
            "action_probs": fields.get("action_probs") if known else None,
            "reward": fields.get("reward", self._default),
            "rewards": int("reward" in fields),
            "sample_prob": fields["sample_prob"]
            if "sample_prob" in fields
            else sample_prob(fields.get("unit_id") or event_id),
            "model_id": fields.get("model_id"),
            "baseline_action": _spelled_as_in(menu, fields.get("baseline_action")),
            "unit_id": fields.get("unit_id"),
            "holdout": fields.get("holdout", False),
        }
        row |= {name: fields[name] for name, *_ in CARRIED if name in fields and name not in row}
        if self._catalogue and not described:
            row.setdefault("catalogue_version", self._catalogue)
        if re.fullmatch(CATALOGUE_VERSION, version := row.get("catalogue_version", "")):
            self.catalogues.add(version)
        if not slates.is_slate(fields.get("slate")):
            return row
        placed = slates.shaped(fields["slate"], menu, action, fields.get("reward"), self._default)
        return placed if isinstance(placed, Fault) else row | placed

    def _described(self, described: Any) -> Any:
        if isinstance(described, dict):
            return {action: drop_paths(own, self.drop) for action, own in described.items()}
        return described and [drop_paths(own, self.drop) for own in described]

    def _menu(self, fields: dict[str, Any]) -> tuple[str, ...]:
        described = fields.get("action_features")
        return tuple(fields.get("actions") or (isinstance(described, dict) and described) or self._actions)

    def _fault(self, fields: dict[str, Any], menu: tuple[str, ...], action: str | None) -> Fault | None:
        chance, chances = fields.get("action_prob"), fields.get("action_probs")
        described = fields.get("action_features")
        if action is None:
            return Fault("action is missing")
        if "observation" not in fields:
            return Fault("observation is missing")
        if menu and action not in menu:
            return _wrong("action", action)
        if menu is not self._actions and (len(menu) > MAX_ACTIONS or len(set(menu)) < len(menu)):
            return _wrong("actions")
        if chance is None and self._needs_probability:
            return Fault(NO_PROBABILITY)
        if chance is not None and not MIN_PROBABILITY <= chance <= 1 + 1e-6:
            return _wrong("action_prob", chance)
        if chance and chances is not None and not _agree(chances, menu, action, chance):
            return _wrong("action_probs")
        if isinstance(described, list) and len(described) not in (0, len(menu)):
            return _wrong("action_features")
        if not 0 <= fields.get("sample_prob", 0) <= 1:
            return _wrong("sample_prob", fields["sample_prob"])
        if too_deep(fields["observation"], MAX_DEPTH) or too_deep(described or [], MAX_DEPTH + 1):
            return Fault(f"features are nested over {MAX_DEPTH} deep")
        return None

    def _id(self, mapped: Mapped, time_ms: int, legacy: bool) -> str:
        """A row without an id is named by its content, so that it keeps its name in a later export."""
        name = mapped.fields.get("event_id")
        if name and name != _LEGACY_NO_ID:
            if not legacy:
                return str(name)
            # The old trainer learned every row of its join, repeated ids included.
            self.repeats_kept += name in self._times_seen
        else:
            content = to_json(list(mapped.row.cells.values()), bytes_mode="hex")
            self._so_far.update(content)
            # Without a time of day, equal rows in two files may well be different decisions.
            name = (hashlib.sha256(content) if time_ms % _DAY_MS else self._so_far).hexdigest()[:24]
        self._times_seen[name] += 1
        return str(name) if self._times_seen[name] == 1 else f"{name}#{self._times_seen[name]}"


def _wrong(field: str, value: object = None) -> Fault:
    return Fault(FIELDS[field].fault, value)


@lru_cache(maxsize=1000)
def _as_json(menu: tuple[str, ...]) -> str:
    return to_json(menu).decode()


def _spelled_as_in(menu: tuple[str, ...], action: str | None) -> str | None:
    """A spreadsheet turns 3 into 3.0, and people type Banner for banner."""
    if action is None or action in menu:
        return action
    typed = action.strip().casefold()
    alike = [each for each in menu if each.casefold() in (typed, typed.removesuffix(".0"))]
    return alike[0] if len(alike) == 1 else action


def _agree(chances: list[float], menu: tuple[str, ...], action: str, chance: float) -> bool:
    return (
        len(chances) == len(menu) > 0
        and min(chances) >= 0
        and abs(sum(chances) - 1) < 0.01
        and abs(chances[menu.index(action)] / chance - 1) < 0.01
    )


def _unquoted(value: Any) -> Any:
    """Athena wrote the old system's numbers as text."""
    number = as_number(value, ",") if isinstance(value, str) else None
    return value if number is None else number
