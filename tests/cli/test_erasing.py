"""`erase` fails when the store may still hold the units."""

import gzip
import json
from contextlib import suppress

import pytest

from banditflow.cli import retention
from banditflow.errors import DataError
from banditflow.monitoring.condition import check_condition
from tests.rig import decision


@pytest.fixture
def erasing(rig, capsys):
    """Gives the command's answer, and whether it succeeded."""

    def erasing(*units):
        succeeded = False
        with suppress(DataError):
            retention.erase(rig.config, unit=list(units), as_json=True)
            succeeded = True
        return json.loads(capsys.readouterr().out), succeeded

    return erasing


@pytest.mark.parametrize(
    ("observation", "unit", "succeeds"),
    [
        ({"age": 31}, "31", True),
        ({"31": "a key"}, "31", True),
        ({"who": {"ids": ["31"]}}, "31", False),
        ({"customer": 4_400_213}, "4400213", False),
        ({"age": 31}, "nobody's", False),
    ],
)
@pytest.mark.parametrize("logs_kept", [True, False])
def test_decisions_without_a_unit_id_fail_it_if_they_may_be_theirs(
    rig, erasing, observation, unit, succeeds, logs_kept
):
    rig.log("decisions", [decision(n, unit_id=who) for n, who in enumerate(["31", "4400213"])])
    anonymous = rig.log("decisions", [decision("anonymous", observation=observation)])
    if not logs_kept:
        rig.join(), anonymous.remove()
    for _ in range(2):
        answer, succeeded = erasing(unit)
        assert (succeeded, len(answer["cannot_tell"]), answer["without_unit_id"]) == (
            succeeds,
            1 - succeeds,
            1,
        )


def test_an_unknown_unit_is_no_fault_where_each_decision_names_one(rig, erasing):
    rig.log("decisions", [decision(1, unit_id="someone")])
    answer, succeeded = erasing("another")
    assert succeeded and answer["not_found"] == ["another"]


def test_a_damaged_file_is_shown_until_it_is_mended(rig, erasing):
    whole = gzip.compress(json.dumps(decision(1, unit_id="leaves")).encode() + b"\n")
    (file := rig.store.root / "decisions/2024/01/01/00/old.gz").replace(whole[:-9])
    answer, succeeded = erasing("leaves")
    assert not succeeded and answer["left"] == {"decisions/2024/01/01/00/old.gz": "unreadable"}
    assert "erasure" in {finding.kind for finding in check_condition(rig.store).findings}
    file.replace(whole), rig.join()
    assert "erasure" not in {finding.kind for finding in check_condition(rig.store).findings}
    assert not gzip.decompress(file.read()).strip()
