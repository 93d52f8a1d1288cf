"""The shares of an A/B test's arms, which stand in for the probabilities that it did not log."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from banditflow.errors import ConfigError, DataError
from banditflow.importers.normalize import spelled_as_in
from banditflow.schema import MIN_PROBABILITY
from banditflow.store.duplicates import drawing_rows

MAX_STANDARD_DEVIATIONS = 5  # chance alone refuses one arm in two million
ROUNDING_TOLERANCE = 0.03  # so that 0.33 may stand for a third
Probability = float | Mapping[str, float]  # the share of every arm, or the shares by arm
_ARM = r"\s*([^=]+?)\s*=([^=,]+)(?:,|$)"  # a name may hold a comma
_BY_ARM = "as in --probability control=0.94,coupon=0.06"


def parse_probability(text: str) -> Probability:
    """Read the option --probability: a share such as 0.5, 1/3 or 6%, or ARM=SHARE for each arm."""
    try:
        if not re.fullmatch(f"(?:{_ARM})++", text):
            return _parse_share(text)
        pairs = re.findall(_ARM, text)
        shares = {arm: _parse_share(share) for arm, share in pairs}
    except (ValueError, ZeroDivisionError):
        raise ConfigError(
            f"--probability is {text!r}: give one share, such as 0.5 or 1/3, or one for each arm, {_BY_ARM}."
        ) from None
    if len(shares) < len(pairs):
        raise ConfigError(f"--probability is {text!r}: name each arm once.")
    return shares


def _parse_share(text: str) -> float:
    numerator, _, denominator = re.sub(r"%\s*$", "/100", text).partition("/")
    return float(numerator) / float(denominator or 1)


class ArmShares:
    """Gives rows their probabilities, and checks that the arms had those shares."""

    def __init__(self, probability: Probability, actions: Sequence[str]) -> None:
        """`actions` are the experiment's, if it lists any."""
        self._actions = tuple(actions)
        self._common = None if isinstance(probability, Mapping) else probability
        for share in probability.values() if isinstance(probability, Mapping) else [probability]:
            if not MIN_PROBABILITY <= share <= 1:
                raise ConfigError(
                    f"--probability has {share:g}: give each arm's share, from 1e-6 to 1, such as 0.5."
                )
        self._by_arm = self._checked(probability) if isinstance(probability, Mapping) else {}

    def fill(self, fields: dict[str, Any]) -> None:
        """Add the probability to a row's fields. Raise ValueError if the row contradicts the option."""
        arm = spelled_as_in(tuple(self._by_arm), fields.get("action"))
        if (share := self._share(arm or "")) is None:
            if arm is not None:
                raise ValueError(f"--probability has no share for {arm[:80]!r}. Name every arm.")
            fields["action_prob"] = 1  # so that the row's fault is its missing action
            return
        if abs((logged := fields.setdefault("action_prob", share)) - share) > 1e-6:
            raise ValueError(
                f"the probability {logged:g} was logged, but --probability is {share:g}. Leave it out."
            )
        if self._by_arm and fields.keys().isdisjoint(("actions", "action_probs", "action_features")):
            fields |= {"actions": list(self._by_arm), "action_probs": list(self._by_arm.values())}

    def require_in(self, table: pa.Table, source: object) -> None:
        """Raise unless each arm has about its share of the rows. A wrong share biases every estimate."""
        draws = table.select(["actions", "action"]).take(np.unique(drawing_rows(table)))
        noun = "rows" if len(draws) == len(table) else "units"
        chosen, menus, offered = Counter[str](), Counter[str](), Counter[str]()
        for group in draws.group_by(["actions", "action"]).aggregate([([], "count_all")]).to_pylist():
            chosen[group["action"]] += group["count_all"]
            menus[group["actions"]] += group["count_all"]
        for menu, rows in menus.items():
            offered.update(dict.fromkeys(from_json(menu), rows))
        advice = f"Give the share that each arm had, {_BY_ARM}. If it changed, add a column action_prob."
        if self._common and len(menus) == 1 and len(chosen) * self._common > 1 + ROUNDING_TOLERANCE:
            raise DataError(
                f"{source} has {len(chosen):,} actions, which cannot each have had the probability "
                f"{self._common:g}. {advice}"
            )
        for action in (*dict(chosen.most_common()), *self._by_arm):
            share = self._share(spelled_as_in(tuple(self._by_arm), action) or "") or 0
            expected = share * offered[action]
            by_chance = MAX_STANDARD_DEVIATIONS * math.sqrt(expected * (1 - share)) + 3
            if abs(chosen[action] - expected) > ROUNDING_TOLERANCE * expected + by_chance:
                raise DataError(
                    f"{source}: {action[:80]!r} was chosen in {chosen[action] / offered[action]:.1%} of "
                    f"{offered[action]:,} {noun}, which does not fit --probability {share:g}. "
                    f"One file or folder must hold all arms. {advice}"
                )

    def tested_arms(self, table: pa.Table, chosen: Collection[str]) -> list[str] | None:
        """Return the `chosen` actions if one share shows that the test had none of the other actions."""
        menus = table["actions"].unique().to_pylist()
        is_plain = all(table[name].null_count == len(table) for name in ("action_features", "action_probs"))
        if not (self._common and is_plain) or len(menus) != 1 or tuple(from_json(menus[0])) != self._actions:
            return None
        is_whole = abs(len(chosen) * self._common - 1) <= ROUNDING_TOLERANCE
        arms = [action for action in self._actions if action in chosen]
        return arms if is_whole and len(arms) < len(self._actions) else None

    def _share(self, arm: str) -> float | None:
        return self._common or self._by_arm.get(arm)

    def _checked(self, shares: Mapping[str, float]) -> dict[str, float]:
        """Return the shares by the experiment's names and in its order, with a sum of 1."""
        by_arm = {spelled_as_in(self._actions, arm) or arm: share for arm, share in shares.items()}
        if unknown := [arm for arm in by_arm if self._actions and arm not in self._actions]:
            raise ConfigError(
                f"--probability names {unknown[0][:80]!r}. Add it to the experiment's `actions`."
            )
        if abs((total := math.fsum(by_arm.values())) - 1) > ROUNDING_TOLERANCE / 2:
            raise ConfigError(f"The shares of --probability add up to {total:g}, not 1. Name every arm once.")
        return {arm: by_arm[arm] / total for arm in self._actions or sorted(by_arm) if arm in by_arm}
