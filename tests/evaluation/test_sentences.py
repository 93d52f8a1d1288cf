"""A verdict gives its decision first, and is short."""

import pytest

from banditflow.evaluation.gate import Comparison
from banditflow.evaluation.messages import Ruling, describe, parts_of, verdict


@pytest.mark.parametrize(
    ("outcome", "low", "high", "conclusion"),
    [
        ("promote", 0.01, 0.05, "(+1.0% to +5.0%, on 1,200 decisions): surely more."),
        ("promote", -0.01, 0.05, ": within the 2.0% loss allowed."),
        ("reject", -0.09, -0.01, ": surely less."),
        ("not_enough_evidence", -0.04, 0.05, ": not proved. About 3,000 more events would decide."),
    ],
)
def test_the_evidence_ends_in_what_follows_from_it(outcome, low, high, conclusion):
    figures = {"rows": 1200, "rewarded": 90, "allowance": 0.02, "more_events": 3000}
    comparison = Comparison(verdict=outcome, difference=(low + high) / 2, low=low, high=high, **figures)
    assert describe("It", "#1", comparison).endswith(conclusion)


def test_all_decisions_come_before_any_evidence_and_an_idle_one_gives_way():
    ended, tried = Ruling("End the canary #2", "#2 trails."), Ruling("Try #3 on 10% of traffic", "#3 may do.")
    waits = Ruling("Do not promote #3 yet", "#3 may do.", idle=True)
    evidence = "#2 trails. #3 may do."
    assert parts_of(verdict(ended, tried)) == ("End the canary #2, then try #3 on 10% of traffic", evidence)
    assert parts_of(verdict(ended, waits)) == ("End the canary #2", evidence)
    assert verdict(None, waits) == "Do not promote #3 yet. #3 may do."


def test_the_loops_verdicts_lead_with_a_few_words(rig):
    rig.configure(gate={"refits": "prove"})
    said = [rig.cycle(hour, events=20)[1] for hour in range(3)]
    first, second, third = map(rig.state.numbered, said)
    assert first == "Promote #1. No model is live yet."
    assert second.startswith("Try #2 on 10% of traffic. It earns ")
    assert " the canary #2" in parts_of(third)[0] and " #3 earns " in third
    assert len(second.split()) <= 40 and len(parts_of(third)[0].split()) <= 11
