"""Verdicts and findings are stored as fields. Their sentences are written when they are shown."""

import ast
import json
from pathlib import Path
from string import Formatter
from typing import get_args

import pytest

import banditflow
from banditflow.evaluation.gate import Basis, CanaryEnd, Comparison
from banditflow.evaluation.guardrails import Unmeasured
from banditflow.evaluation.rulings import Ruling, RulingAction, describe, headline_of, sentence_of
from banditflow.messages.message import TEMPLATES, Message
from banditflow.store.ledger.records import Choice, Deployment, Evaluation, Finding, Join
from tests.rig import START, hours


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
    assert str(describe(comparison, "#1")).endswith(conclusion)


def test_all_actions_come_before_any_evidence_and_an_idle_one_gives_way():
    ended = Ruling(action="end_canary", model_id="#2", messages=[Message.of("already_live")])
    tried = ended.model_copy(update={"action": "try", "model_id": "#3", "share": 0.1})
    waits = tried.model_copy(update={"action": "wait"})
    assert headline_of([ended, tried]) == "End the canary #2, then try #3 on 10% of traffic"
    assert sentence_of([ended, waits]) == "End the canary #2. #2 is live already. #3 is live already."
    assert sentence_of([waits]) == "Do not promote #3 yet. It is live already."
    assert all(
        "#3" in headline_of([tried.model_copy(update={"action": name})]) for name in get_args(RulingAction)
    )


def test_the_loops_verdicts_lead_with_a_few_words_and_the_ledger_holds_none(rig):
    rig.configure(gate={"refits": "prove"})
    sentences = [rig.cycle(hour, events=20)[1] for hour in range(3)]
    first, second, third = map(rig.state.numbered, sentences)
    headline = list(rig.state.evaluations.values())[-1].headline
    assert first == "Promote #1. No model is live yet."
    assert second.startswith("Try #2 on 10% of traffic. It earns ")
    assert " the canary #2" in rig.state.numbered(headline) and " #3 earns " in third
    assert len(second.split()) <= 40 and len(headline.split()) <= 11
    events = [json.loads(file.read_text())["event"] for file in rig.folder.glob("store/ledger/*.json")]
    assert {event[key] for event in events for key in ("sentence", "reason") if key in event} == {""}


def test_a_message_is_the_same_after_storing():
    limit = Message.of("rise_allowed", share=1.0)
    message = Message.of(
        "guardrail_beyond_reference", metric="{x}", mean=25_540.0, reference=2, span=hours(0), limit=limit
    )
    stored = Message.model_validate_json(message.model_dump_json())
    assert stored == message
    assert (
        f"{{x}} has been broken since 2025-03-01 00:00 UTC: 25,540 a decision, against 2 from {hours(0)}"
        in (stored.render(since=START))
    )
    assert "7" in str(Message.of("of_a_later_release", count=7))


def test_text_that_an_old_release_stored_is_shown_as_it_is():
    text = "Its canary ends. It earns 1e+06 {less}."
    verdict = {"id": "", "model_id": "", "verdict": "reject", "against_revision": 0, "proposal": None}
    totals = {
        "rows": 0,
        "matched": 0,
        "reward_sum": 0,
        "reward_range": (0, 0),
        "rows_digest": "",
        "files_digest": "",
    }
    for record, attribute in (
        (Evaluation(sentence=text, **verdict), "sentence"),
        (Evaluation(sentence=text, **verdict), "headline"),
        (Choice(sentence=text, cycle="", winner="", rewards={}), "sentence"),
        (Finding(sentence=text, kind="store", level="alarm", since=START), "sentence"),
        (Deployment(reason=text, serving={}, cause="gate", owner="", at=START), "reason"),
    ):
        assert getattr(type(record).model_validate_json(record.model_dump_json()), attribute) == text
    assert Join(id="", problems={"late": text}, **dict(hours(0)), **totals).held_back == {"late": text}


def test_every_code_in_the_source_has_a_template_and_the_values_for_it():
    calls = [
        node
        for file in Path(banditflow.__file__).parent.rglob("*.py")
        if "Message.of" in (source := file.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Message.of"
    ]
    assert calls
    for call in calls:
        code, names = call.args[0], {keyword.arg for keyword in call.keywords}
        for choice in (code.body, code.orelse) if isinstance(code, ast.IfExp) else (code,):
            if isinstance(choice, ast.Constant):
                needed = {name for _, name, _, _ in Formatter().parse(TEMPLATES[choice.value]) if name}
                assert None in names or needed <= names | {"subject", "since"}, choice.value
    proved = set(get_args(Basis)) - {"refit", "first_model", "gate_off", "backtest"}
    for prefix, endings in {
        "needs_proof": proved,
        "canary": get_args(CanaryEnd),
        "unmeasured": get_args(Unmeasured),
    }.items():
        assert {f"{prefix}_{ending}" for ending in endings} <= TEMPLATES.keys()
