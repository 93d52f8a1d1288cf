"""Who made a change is stored as fields, and recovered for entries that lack them."""

import getpass
import json

import pytest

from banditflow.steps import deploy
from banditflow.store.ledger.actors import Actor
from tests.cli.conftest import command as command
from tests.rig import START, Rig

RUN = "manual__2025-03-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("owner", "actor"),
    [
        ("alarm/1740787200000", Actor(kind="monitor", joined_until=START)),
        ("alarm on the command line/0badcafe", Actor(kind="command", person="alarm")),
        (f"alarm/{RUN}/bandit.deploy/12345678", Actor(kind="run", dag_id="alarm", run_id=RUN)),
        ("offers/by/hand/monitor/0badcafe/7", Actor(kind="run", dag_id="offers", run_id="by/hand")),
        ("simulation", None),
    ],
)
def test_only_an_entry_without_the_field_gets_its_actor_from_its_owner(rig, owner, actor):
    deploy.set_frozen(rig.store, True, "", owner)
    assert Rig(rig.folder).state.deployments[0].by is None
    file = rig.folder / "store/ledger/0000000001.json"
    entry = json.loads(file.read_text())
    del entry["event"]["by"]
    file.write_text(json.dumps(entry))
    assert Rig(rig.folder).state.deployments[0].by == actor


def test_a_command_records_its_user(rig, command):
    command("freeze", rig.config)
    command("exclude", rig.config, "--start", 0, "--end", START)
    shown = json.loads(command("status", rig.config, "--json"))
    actors = [Actor(**shown[key][0]["by"]) for key in ("deployments", "excluded")]
    assert actors == [Actor(kind="command", person=getpass.getuser())] * 2
