"""The ledger's terms, as the pages say them."""

import re

from banditflow.formatting import format_number
from banditflow.store.ledger.records import BASELINE, Deployment, spoken
from banditflow.store.ledger.state import State

RULE, RANDOM = "the application's rule", "random actions"
CONDITIONS = {"alarm": "Alarm", "unknown": "Unknown", "warning": "Warning", "waiting": "Waiting", "ok": "OK"}
_POWER = re.compile(r"(?<![\w.])\d(\.\d+)?e[+-]\d\d\b")


def name_of(state: State, model_id: str | None) -> str:
    return RULE if model_id == BASELINE else state.numbered(model_id) if model_id else RANDOM


def said(state: State, sentence: str) -> str:
    """One that a step wrote, perhaps in an earlier release."""
    sentence = state.numbered(sentence).replace(spoken(BASELINE), RULE)
    return _POWER.sub(lambda found: format_number(float(found[0])), sentence)


def who(deployment: Deployment) -> str:
    """Who made a change. One that came from no run, command or alarm shows its request's name."""
    return str(deployment.by or deployment.owner)
