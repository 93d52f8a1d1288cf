"""Who made a change is stored as fields."""

import getpass
import json

from banditflow.report.page import render
from banditflow.steps import deploy
from banditflow.store.ledger.actors import Actor
from tests.cli.conftest import command as command
from tests.rig import START, Rig


def test_an_entry_without_the_field_shows_its_owner_as_it_is(rig):
    deploy.set_frozen(rig.store, True, "", "ada on the command line/0badcafe")
    file = rig.folder / "store/ledger/0000000001.json"
    entry = json.loads(file.read_text())
    del entry["event"]["by"]
    file.write_text(json.dumps(entry))
    assert Rig(rig.folder).state.deployments[0].by is None
    assert "ada on the command line/0badcafe" in render(Rig(rig.folder).store)


def test_a_command_records_its_user(rig, command):
    command("freeze", rig.config)
    command("exclude", rig.config, "--start", 0, "--end", START)
    shown = json.loads(command("status", rig.config, "--json"))
    actors = [Actor(**shown[key][0]["by"]) for key in ("deployments", "excluded")]
    assert actors == [Actor(kind="command", person=getpass.getuser())] * 2
