"""Each database keeps one assignment for each unit."""

import shutil
from datetime import timedelta

import pytest

from banditflow.config.sticky import Sticky
from banditflow.errors import ConfigError, DataError
from banditflow.store.assignments import dynamodb, sql
from banditflow.store.assignments.assignments import Assignments, version_of
from banditflow.store.assignments.table import Assignment, Insertion
from tests.rig import Rig


def on_dynamodb(cloud):
    """Make an experiment sticky, with the table of include/aws/stack.yaml."""
    cloud.aws.client("dynamodb").create_table(
        TableName=(table := f"{cloud.name}-sticky"),
        KeySchema=[{"AttributeName": "unit", "KeyType": "HASH"}],
        AttributeDefinitions=[
            {"AttributeName": "unit", "AttributeType": "S"},
            {"AttributeName": "log_after", "AttributeType": "N"},
        ],
        GlobalSecondaryIndexes=[
            {
                "IndexName": dynamodb.INDEX,
                "KeySchema": [{"AttributeName": "log_after", "KeyType": "HASH"}],
                "Projection": {"ProjectionType": "KEYS_ONLY"},
            }
        ],
        BillingMode="PAY_PER_REQUEST",
    )
    return cloud.configure(sticky={"duration": "28d", "dynamodb": table})


def on_postgres(rig, url, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_PRICES", url)
    return rig.configure(sticky={"duration": "28d", "postgres": "prices"})


SHARED = [pytest.param(name, marks=pytest.mark.slow) for name in ("postgres", "dynamodb")]


@pytest.fixture(params=["sqlite", *SHARED])
def sticky(request, rig, monkeypatch):
    if request.param == "sqlite":
        return rig.configure(sticky="28d")
    if request.param == "postgres":
        return on_postgres(rig, request.getfixturevalue("postgres"), monkeypatch)
    return on_dynamodb(request.getfixturevalue("cloud"))


def line(rig, unit_id, action):
    return {"unit_id": unit_id, "event_id": "e", "timestamp": rig.clock().timestamp(), "action": action}


def insert(rig, stored, unit_id, action, model_id=None, replaces=""):
    """Return the unit's assignment after trying to insert this one."""
    now, key = rig.clock().timestamp(), stored.key(unit_id)
    new = Assignment(key, version_of(line(rig, unit_id, action)), now, model_id, action, b"\0line", now + 30)
    return stored.insert([Insertion(new, replaces)])[key]


def test_the_first_insertion_wins_and_only_its_version_replaces_it(sticky):
    with Assignments(sticky.store) as stored, Assignments(sticky.store) as other:
        first = insert(sticky, stored, "kim", "a")
        assert insert(sticky, other, "kim", "b") == first
        assert insert(sticky, other, "kim", "b", replaces=first.version).choice == "b"
        assert insert(sticky, stored, "kim", "c", replaces=first.version).choice == "b"
        assert list(stored.look_up(map(stored.key, [*range(120), "kim", "kim"]))) == [stored.key("kim")]


def test_a_line_waits_until_its_own_decision_is_marked(sticky):
    with Assignments(sticky.store) as stored:
        logged, other_decision = line(sticky, "kim", "a"), line(sticky, "lee", "b")
        _, lee = (insert(sticky, stored, unit, "a") for unit in ("kim", "lee"))
        stored.mark_logged([logged, other_decision, line(sticky, "nobody", "a")])
        assert stored.unlogged() == []
        sticky.clock.time += timedelta(seconds=31)
        assert (stored.unlogged(), lee.log_line) == ([lee], b"\0line")
        assert stored.look_up([stored.key("nobody")]) == {}


def test_release_erasure_and_pruning_touch_only_their_units(sticky):
    def held():
        return {unit for unit in "uvwxy" if stored.look_up([stored.key(unit)])}

    with Assignments(sticky.store) as stored:
        for unit, model_id, days in zip(
            "uvwxy", ["bad", "bad", "good", None, None], [20, 9, 0, 0, 0], strict=True
        ):
            insert(sticky, stored, unit, "a", model_id)
            stored.mark_logged([line(sticky, unit, "a")])
            sticky.clock.time += timedelta(days=days)
        assert [stored.holding({"bad"}, release=release) for release in (False, True, False)] == [1, 1, 0]
        assert (stored.prune(dry_run=True), stored.erase(["x", "z"], dry_run=True), len(held())) == (2, 1, 5)
        assert (stored.prune(), stored.erase(["x", "z"]), held()) == (2, 1, {"w", "y"})
        assert (stored.delete_all(), held()) == (2, set())
        assert insert(sticky, stored, "w", "b").choice == "b"


@pytest.mark.parametrize("sticky", SHARED, indirect=True)
def test_experiments_share_a_table_only_under_different_names(sticky, tmp_path):
    rig = sticky
    settings = {"sticky": rig.store.experiment.sticky.model_dump(mode="json")}
    name = rig.store.experiment.name
    neighbour = Rig(tmp_path / "neighbour", name=f"{name}.2", **settings)
    with Assignments(rig.store) as ours, Assignments(neighbour.store) as theirs:
        assert [insert(rig, ours, "kim", "a").choice, insert(rig, theirs, "kim", "b").choice] == ["a", "b"]
        neighbour.clock.time += timedelta(minutes=1)
        assert [one.choice for one in theirs.unlogged()] == ["b"]
        assert (theirs.delete_all(), len(ours.look_up([ours.key("kim")]))) == (1, 1)
    with Assignments(Rig(tmp_path / "staging", name=name, **settings).store) as namesake:
        for call in (namesake.require_marker, namesake.delete_all):
            with pytest.raises(ConfigError, match="another name"):
                call()


@pytest.mark.slow
def test_keys_that_dynamodb_leaves_unread_are_asked_for_again(cloud, monkeypatch):
    stored, client = Assignments(on_dynamodb(cloud).store), cloud.store.session.client("dynamodb")
    units = {insert(cloud, stored, unit, "a").unit for unit in "xyz"}

    def throttled(RequestItems, read=client.batch_get_item):
        [(table, request)] = RequestItems.items()
        assert request["ConsistentRead"]
        first, *others = request["Keys"]
        unread = {table: request | {"Keys": others}} if others else {}
        return read(RequestItems={table: request | {"Keys": [first]}}) | {"UnprocessedKeys": unread}

    monkeypatch.setattr(client, "batch_get_item", throttled)
    assert stored.look_up(units).keys() == units


def test_a_deleted_database_or_store_is_no_new_start(rig):
    with Assignments(rig.configure(sticky="28d").store) as stored:
        insert(rig, stored, "kim", "a")
        shutil.rmtree(rig.folder / "store/sticky")
        assert insert(rig, stored, "kim", "b").choice == "a"
    with Assignments(rig.store) as stored:
        assert insert(rig, stored, "kim", "b").choice == "a"
        shutil.rmtree(rig.folder / "store/assignments")
        with pytest.raises(ConfigError, match="release CONFIG --all"):
            insert(rig, stored, "kim", "b")
        stored.delete_all()
        assert insert(rig, stored, "kim", "b").choice == "b"


def test_a_unit_is_the_same_in_either_form_of_an_accent_and_with_spaces_around_it(rig):
    with Assignments(rig.configure(sticky="28d").store) as stored:
        first = insert(rig, stored, "Jos\u00e9", "a")
        assert [insert(rig, stored, unit, "b") for unit in ("Jose\u0301", "Jos\u00e9  ")] == [first, first]
        assert insert(rig, stored, "Jose", "b") != first


def test_the_duration_is_written_so_that_it_can_be_read_again(rig):
    sticky = rig.configure(sticky="36h").store.experiment.sticky
    assert type(sticky).model_validate(sticky.model_dump(mode="json")) == sticky


def test_an_empty_mount_gets_no_database(rig):
    (rig.folder / "spool/test").mkdir(parents=True)
    with Assignments(rig.configure(sticky="28d", serving={"spool": "spool"}).store) as stored:
        insert(rig, stored, "kim", "a")
        shutil.rmtree(rig.folder / "store")
        with pytest.raises(DataError, match="is gone"):
            insert(rig, stored, "kim", "b")
    assert not (rig.folder / "store").exists()


def test_sqlite_serves_one_machine_at_a_time(rig, monkeypatch):
    here = Assignments(rig.configure(sticky="28d").store)
    monkeypatch.setattr(sql, "machine_id", lambda: "another")
    with here, Assignments(rig.store) as there:
        first = insert(rig, here, "kim", "a")
        with pytest.raises(ConfigError, match="Another machine"):
            insert(rig, there, "kim", "b")
        here.close()  # as in a reboot
        assert insert(rig, there, "kim", "b") == first


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"store": "s3://bucket/prices", "sticky": "28d"}, "all machines share"),
        ({"sticky": "28d", "retention": "20d"}, "retention is 20d"),
        ({"sticky": "0s"}, "sticky.duration"),
        ({"sticky": True}, "sticky.duration"),
        ({"sticky": 28}, "28d"),
        ({"sticky": {"duration": "28"}}, "28d"),
        ({"sticky": {"duration": "1d", "postgres": "db", "dynamodb": "table"}}, "keep one"),
        ({"sticky": {"duration": "1d", "postgres": "postgresql://app:sesame@127.0.0.1/db"}}, "id of a conn"),
    ],
)
def test_settings_that_could_give_two_actions_or_hold_a_secret_are_refused(rig, settings, advice):
    with pytest.raises(ConfigError, match=advice) as refused:
        rig.configure(**settings)
    assert "sesame" not in str(refused.value)


def test_an_endpoint_needs_dynamodb():
    with pytest.raises(ValueError, match="needs DynamoDB"):
        Sticky(duration="1d", postgres="db").check("s3://bucket/prices", None, has_endpoint=True)


@pytest.mark.parametrize("address", ["postgresql://app:open@sesame@127.0.0.1/db", "app:sesame@127.0.0.1", ""])
def test_an_address_that_cannot_be_read_is_not_repeated(rig, monkeypatch, address):
    monkeypatch.setenv("AIRFLOW_CONN_DB", address)
    with pytest.raises(ConfigError, match=r"sticky\.postgres is 'db'") as refused:
        Assignments(rig.configure(sticky={"duration": "1d", "postgres": "db"}).store)
    assert "sesame" not in str(refused.value)
