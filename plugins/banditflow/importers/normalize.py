"""Check rows of already-joined history by the join's rules, and give them the shape of a join's rows."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from banditflow.features.paths import drop_paths
from banditflow.features.spelling import to_nfc
from banditflow.jobs.join.parsing import LineParser
from banditflow.schema import CARRIED, CATALOGUE_VERSION, FIELDS, MAX_DEPTH
from banditflow.storage.batching import batched_by_size
from banditflow.store.rows import sample_prob
from banditflow.tables import cells
from banditflow.tables.chunks import Fault, MappedRow
from banditflow.times import DAY_MS
from banditflow.values import too_deep

NO_PROBABILITY = "action_prob is missing (--without-probabilities trains on such rows)"
REWARD_WITHOUT_ITEM = "the slate has a reward, but none of its items has. Give each place its `reward`"
BATCH_BYTES = 4 * 2**20  # of rows that are checked at once
_RESERVED_COLUMN = "{0} is not {1} (if the column is a feature, rename it or give --column {0}=)"
# A log line needs these fields, but an imported row may lack them.
_PLACEHOLDERS = {"type": "actions", "event_id": "unnamed", "timestamp": 1e9, "action_prob": 1}
_FIELD_OF_FAULT = {FIELDS[name].fault: name for name in ("action", "action_prob", "sample_prob")}
_INTEGERS = [field.name for field in CARRIED if field.kind == "integer"]  # which a table gives as text
_LEGACY_NO_ID = "not-apply-to-warm-start"


class Normalizer:
    """Checks and shapes the rows of one file, which must come in order."""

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
        self._running_hash = hashlib.sha256()
        self._id_counts: Counter[str] = Counter()
        self.repeats_kept = 0

    def checked(self, rows: Iterable[MappedRow]) -> Iterator[MappedRow]:
        """Yield each row with its fault, if it has one. The join's SQL holds the rules for a decision."""
        partly_checked = (mapped if mapped.fault else self._with_import_rules(mapped) for mapped in rows)
        for batch in batched_by_size(partly_checked, lambda mapped: len(mapped.row.as_json()), BATCH_BYTES):
            yield from self._with_join_rules(batch)

    def shape(self, mapped: MappedRow) -> dict[str, Any] | Fault:
        """Return a row from `checked` as a joined row, or why it cannot be one."""
        if mapped.fault:
            return mapped.fault
        fields, menu = mapped.fields, self._menu(mapped.fields)
        observation = drop_paths(fields["observation"], self.drop)
        # The SageMaker RL orchestrator's joined data has arrays and a split, but no times.
        is_legacy = isinstance(observation, list) and "sample_prob" in fields and "timestamp" not in fields
        if is_legacy:
            observation = list(map(_number_if_numeric, observation))
        elif isinstance(observation, dict):  # sort, so that the order of columns does not change the id
            observation = dict(sorted(observation.items()))
        time_ms = round(fields.get("timestamp", 0) * 1000)
        event_id = self._event_id(mapped, time_ms, is_legacy)
        has_probability = not fields.get("sampled") and "action_prob" in fields
        action_features = self._without_dropped(fields.get("action_features"))
        if "sample_prob" not in fields:
            fields = fields | {"sample_prob": sample_prob(fields.get("unit_id") or event_id)}
        # The import's id hashes these rows. Add further fields only where they are set, so old ids hold.
        row = {
            "event_id": event_id,
            "time_ms": time_ms,
            "observation": _json_text(observation),
            "actions": _menu_text(menu) if menu else None,  # None stands for all that the file names
            "action_features": _json_text(action_features) if action_features else None,
            "action": fields["action"],
            "action_prob": min(fields["action_prob"], 1) if has_probability else None,
            "action_probs": fields.get("action_probs") if has_probability else None,
            "reward": fields.get("reward", self._default),
            "rewards": int("reward" in fields),
            "sample_prob": fields["sample_prob"],
            "model_id": fields.get("model_id"),
            "baseline_action": spelled_as_in(menu, fields.get("baseline_action")),
            "unit_id": fields.get("unit_id"),
            "holdout": fields.get("holdout", False),
        }
        row |= {name: fields[name] for name, *_ in CARRIED if name in fields and name not in row}
        row |= {name: int(row[name]) for name in _INTEGERS if name in row}
        if self._catalogue and not action_features:
            row.setdefault("catalogue_version", self._catalogue)
        if "catalogue_version" in row:
            self.catalogues.add(row["catalogue_version"])
        return self._with_slate(row, fields["slate"]) if len(fields.get("slate", ())) > 1 else row

    def _with_import_rules(self, mapped: MappedRow) -> MappedRow:
        """Spell actions as the menu does, and apply the few rules that hold for imports alone."""
        fields, fault = mapped.fields, None
        fields["action"] = spelled_as_in(self._menu(fields), fields.get("action"))
        observation, action_features = fields.get("observation", []), fields.get("action_features") or []
        if "action_prob" not in fields and self._needs_probability:
            fault = Fault(NO_PROBABILITY)
        elif too_deep(observation, MAX_DEPTH) or too_deep(action_features, MAX_DEPTH + 1):
            fault = Fault(f"features are nested over {MAX_DEPTH} deep")
        elif (version := fields.get("catalogue_version")) and not re.fullmatch(CATALOGUE_VERSION, version):
            fault = Fault(_RESERVED_COLUMN.format("catalogue_version", "a version of the catalogue"), version)
        elif wrong := next(
            (name for name in _INTEGERS if not re.fullmatch(r"[0-9]{1,9}", fields.get(name, "0"))), None
        ):
            fault = Fault(_RESERVED_COLUMN.format(wrong, "a whole number"), fields[wrong])
        elif "slate" in fields:
            try:
                fields["slate"] = list(map(_place, fields["slate"]))
            except (KeyError, TypeError, ValueError):
                fault = Fault(
                    _RESERVED_COLUMN.format("slate", "a list of places with action and action_prob")
                )
        return MappedRow(mapped.row, fields, fault)

    def _with_join_rules(self, batch: list[MappedRow]) -> Iterator[MappedRow]:
        lines = [b"{}" if mapped.fault else _as_log_line(mapped.fields) for mapped in batch]
        for mapped, reason in zip(batch, LineParser(self._actions or None).faults(lines), strict=True):
            if reason and not mapped.fault:
                yield mapped._replace(fault=Fault(reason, mapped.fields.get(_FIELD_OF_FAULT.get(reason, ""))))
            else:
                yield mapped

    def _menu(self, fields: dict[str, Any]) -> tuple[str, ...]:
        """Return the eligible actions, as a join works them out, or () if nothing lists them."""
        action_features = fields.get("action_features")
        named_actions = action_features if isinstance(action_features, dict) else None
        menu = fields.get("actions") or named_actions or self._actions
        if not menu and (action_features or fields.get("action_probs")) and fields.get("action"):
            return (fields["action"],)
        return tuple(menu)

    def _without_dropped(self, action_features: Any) -> Any:
        if isinstance(action_features, dict):
            return {action: drop_paths(features, self.drop) for action, features in action_features.items()}
        return action_features and [drop_paths(features, self.drop) for features in action_features]

    def _with_slate(self, row: dict[str, Any], slate: list[dict[str, Any]]) -> dict[str, Any] | Fault:
        """Add a slate to the row. Its places carry their rewards, and the row's reward is their sum."""
        amounts = [place.pop("reward") for place in slate]
        rewards = [self._default if amount is None else amount for amount in amounts]
        rewarded = len(amounts) - amounts.count(None)
        if not rewarded and row["reward"] not in (self._default, sum(rewards)):
            return Fault(REWARD_WITHOUT_ITEM, row["reward"])
        places = {"slate": to_json(slate).decode(), "slate_rewards": rewards}
        return row | places | {"reward": sum(rewards), "rewards": rewarded}

    def _event_id(self, mapped: MappedRow, time_ms: int, is_legacy: bool) -> str:
        """Return a row's id. A row without one gets a hash of its content, which holds in a later export."""
        name = mapped.fields.get("event_id")
        if name and name != _LEGACY_NO_ID:
            if not is_legacy:
                return str(name)
            # The orchestrator's trainer learned every row of its join, repeated ids included.
            self.repeats_kept += name in self._id_counts
        else:
            content = to_json(list(mapped.row.cells.values()), bytes_mode="hex")
            self._running_hash.update(content)
            # Without a time of day, equal rows in two files may be different decisions: hash all rows so far.
            name = (hashlib.sha256(content) if time_ms % DAY_MS else self._running_hash).hexdigest()[:24]
        self._id_counts[name] += 1
        return str(name) if self._id_counts[name] == 1 else f"{name}#{self._id_counts[name]}"


def _as_log_line(fields: dict[str, Any]) -> bytes:
    """Return a row as a decision's log line. Its observation is already parsed, so an empty one stands in."""
    line = (
        _PLACEHOLDERS | fields | {name: fields.get(name) or None for name in ("actions", "action_features")}
    )
    line["observation"] = [] if "observation" in fields else None
    if "action_prob" not in fields:
        line.pop("action_probs", None)
    return to_json(line, inf_nan_mode="null")


def _place(place: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a slate's place, with its action as text and its numbers as floats."""
    chosen = {"action": cells.name(place["action"]), "action_prob": cells.number(place["action_prob"])}
    return place | chosen | {"reward": None if place.get("reward") is None else cells.number(place["reward"])}


def _json_text(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


_menu_text = lru_cache(maxsize=1000)(_json_text)


def spelled_as_in(menu: tuple[str, ...], action: str | None) -> str | None:
    """Return the action as the menu spells it, so that 3.0 matches 3, and Banner matches banner."""
    if action is None or action in menu:
        return action
    folded = _folded(action.strip())
    matches = [name for name in menu if _folded(name) in (folded, folded.removesuffix(".0"))]
    return matches[0] if len(matches) == 1 else action


def _folded(name: str) -> str:
    return to_nfc(name).casefold()


def _number_if_numeric(value: Any) -> Any:
    """Return numeric text as a number, since Athena wrote the orchestrator's numbers as text."""
    number = cells.as_number(value, ",") if isinstance(value, str) else None
    return value if number is None else number
