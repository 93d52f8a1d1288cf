import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from banditflow import ExportedModel, LocalClient
from banditflow.backends.transfer import input_paths
from banditflow.batch.decide import decide_table
from banditflow.errors import BanditflowError, DataError
from banditflow.monitoring.condition import check_condition
from banditflow.serving.decider import Decider
from banditflow.serving.export import export
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import train
from banditflow.steps.options import TrainOptions
from banditflow.store.catalogues import Catalogue
from banditflow.store.machine import spool_folder
from banditflow.store.reading import read_rows
from banditflow.store.rows import RowRange
from banditflow.tables import items as item_tables
from tests.importers.bring import bring
from tests.rig import hours, learn
from tests.serving.servers import eventually, in_thread, logged
from tests.serving.shop import ITEMS, shop, stock

RED = {"observation": {"likes": "red"}}


def chances(rig, **request):
    (decider := Decider(rig.store)).refresh()
    [line] = decider.decide([DecisionRequest(**RED, **request)])
    return dict(zip(line["actions"], line["action_probs"], strict=True))


def test_a_log_line_has_ids_and_the_version_and_nothing_that_is_dropped(rig):
    with in_thread(stock(rig).store) as server:
        body = {"observation": {"likes": "red", "Contact": "me@example.org"}}
        assert server.post("/decide", json=body).json()["action"] in ITEMS
        version = server.get("/model").json()["catalogue_version"]
    [line] = logged(rig, "decisions")
    assert (line["catalogue_version"], set(line["actions"])) == (version, set(ITEMS))
    assert line["observation"] == {"likes": "red"} and "action_features" not in line
    assert Catalogue(rig.store).items(version)[0] == {"colour": "red"}


def test_a_changed_file_reaches_a_running_server_and_a_broken_one_does_not(rig):
    new = RED | {"actions": ["new", "newer"]}
    with in_thread(stock(rig).store) as server:
        refused = server.post("/decide", json=new)
        assert refused.status_code == 422
        assert "'new' is not in the catalogue" in refused.text and "nor are 1 more" in refused.text
        stock(rig, ITEMS | {"new": "red", "newer": "blue"})
        eventually(lambda: server.post("/decide", json=new).is_success)
        good = server.get("/model").json()["catalogue_version"]
    assert not check_condition(rig.store).findings
    (rig.folder / "items.csv").write_text("id,colour\na,red\na,blue\n")
    [finding] = check_condition(rig.store).findings
    assert (finding.kind, finding.level) == ("catalogue", "warning")
    assert good in finding.sentence and "line 3: the id 'a' is in line 2 too" in finding.sentence
    shutil.rmtree(spool_folder(rig.store))
    with LocalClient(rig.config) as restarted:
        assert restarted.decide(**new).action in new["actions"]
    stock(rig)
    assert not check_condition(rig.store).findings


def test_a_server_restarts_with_its_own_copy_when_file_and_store_are_gone(rig):
    with LocalClient(stock(rig, serving={"spool": "spool"}).config) as client:
        client.decide(**RED)
    shutil.rmtree(rig.folder / "store"), (rig.folder / "items.csv").unlink()
    with LocalClient(rig.config) as client:
        assert client.decide(**RED).action in ITEMS


def test_without_any_good_version_a_server_does_not_start(rig):
    stock(rig, {})
    with pytest.raises(DataError, match="has no items"):
        LocalClient(rig.config)
    assert check_condition(rig.store).name == "alarm"


@pytest.mark.parametrize("skip_menus", [False, True])
def test_training_sees_the_features_that_each_decision_saw(rig, skip_menus):
    recoloured = dict.fromkeys(ITEMS, "black")
    shop(stock(rig), 0, 20), shop(stock(rig, recoloured), 1, 20)
    shop(rig, 2, 20, action_features={name: {"colour": "gold", "rank": 1} for name in ITEMS})
    join = rig.join(hours(0, 3), ignore_checks=["match_rate"]).join
    examples = read_rows(
        rig.store, [RowRange(output=join.id, start=join.start, end=join.end)], 100, skip_menus=skip_menus
    ).examples()
    taken = list(examples.taken_with_features)
    assert all(features == {"colour": ITEMS[name]} for name, features in taken[:20])
    assert [features for _, features in taken[20:]] == [{"colour": "black"}] * 20 + [
        {"colour": "gold", "rank": 1}
    ] * 20
    assert len(examples.contexts.actions[0]) == (1 if skip_menus else len(ITEMS))
    assert sum(path.endswith("items.parquet") for path in input_paths(rig.store, [join.id])) == 2


@pytest.mark.parametrize("learner", ["default", "vw"])
def test_a_new_item_is_scored_from_its_features_at_once(rig, learner):
    shop(stock(rig, learner=learner), 0, 1000)
    learn(rig.store, hours(0))
    stock(rig, ITEMS | {"new red": "red", "new blue": "blue"})
    among = chances(rig, actions=["new red", "new blue", "i1", "i2"])
    assert among["new red"] > 0.8 and among["new blue"] > 0
    export(
        rig.store, rig.state.models[rig.state.serving.live], rig.store.locate(str(rig.folder / "m.tar.gz"))
    )
    exported = ExportedModel(rig.folder / "m.tar.gz")
    assert exported.probabilities(RED["observation"], list(among)) == pytest.approx(among, abs=1e-7)
    with pytest.raises(BanditflowError, match="'gone' is not in the catalogue"):
        exported.probabilities(RED["observation"], ["gone"])


def test_imported_history_gets_the_features_of_the_catalogue(rig):
    rows = "".join(
        f"{name},0.1,{int(colour == 'red')},{n}\n" for n in range(30) for name, colour in ITEMS.items()
    )
    report, _ = bring(stock(rig), f"action,action_prob,reward,visit\n{rows}")
    assert report.catalogues == [Catalogue(rig.store).version()]
    model = train.run(rig.store, TrainOptions())
    assert "Read from actions as categories: colour." in rig.store.outputs.get(model.id).result["readings"]


def test_the_version_depends_on_the_items_and_not_on_how_they_were_saved(rig):
    rows = [{"id": 2, "action": "buy", "tags": ["x", "y"], "price": 1.5}, {"id": 1, "price": 2.25}]
    (rig.folder / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), rig.folder / "b.parquet")
    (rig.folder / "c.csv").write_text(
        'Our items\n\nprice;ID;tags;action\n2,25;1;;\n\n1,5;2;"[""x"",""y""]";buy\n'
    )
    names = "a.jsonl", "b.parquet", "c.csv"
    [version] = {Catalogue(rig.configure(catalogue=name).store).version() for name in names}
    assert list(Catalogue(rig.store).items(version)) == [
        {"price": 2.25},
        {"action": "buy", "price": 1.5, "tags": ["x", "y"]},
    ]


@pytest.mark.parametrize("date", ["1968-04-25", "25/04/1968", "4/25/1968", "25.04.1968", "25 Apr 1968"])
def test_a_sheet_that_is_saved_again_keeps_its_ids_and_features(rig, date):
    (stock(rig).folder / "items.csv").write_text(f"ID,First Sold,CONTACT\n7.0,{date},me@example.org\n")
    items = Catalogue(rig.store).items(Catalogue(rig.store).version())
    assert (items.ids, list(items)) == (["7"], [{"first_sold": "1968-04-25"}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sku,colour\n1,red\n", "the column id.*Call the column"),
        ("id,sold\n1,01/02/2026\n", "the day may come first or second"),
        ("id,colour\n,red\n", "line 2: id is empty"),
        ("id,colour\n1,red,large\n", "line 2: 3 values for 2 columns"),
        ("id\n1\n2\n3\n4\n", "has over 3 items"),
    ],
)
def test_a_bad_file_is_refused_by_its_fault(rig, monkeypatch, content, message):
    monkeypatch.setattr(item_tables, "MAX_ITEMS", 3)
    (stock(rig).folder / "items.csv").write_text(content)
    with pytest.raises(DataError, match=message):
        Catalogue(rig.store).version()


def test_a_large_catalogue_still_takes_a_menu(rig):
    stock(rig, {f"i{number}": "red" for number in range(1001)})
    assert chances(rig, actions=["i5", "i6", "i7"], exclude=["i6"]) == {"i5": 0.5, "i7": 0.5}


def test_an_imported_column_named_slots_is_a_feature(rig):
    report, _ = bring(rig, "action,action_prob,reward,slots\na,0.5,1,spring\n")
    part = RowRange(output=report.import_id, start=0, end=hours(0).end)
    assert read_rows(rig.store, [part], 9).examples().contexts.observations == [{"slots": "spring"}]


def test_a_change_that_keeps_size_and_time_is_seen_and_a_lost_version_is_stored_again(rig):
    first, file = Catalogue(stock(rig, {"a": "red"}).store).version(), rig.folder / "items.csv"
    before = file.stat().st_mtime_ns
    stock(rig, {"b": "red"}), os.utime(file, ns=(before, before))
    second = Catalogue(rig.store).version()
    assert second != first
    shutil.rmtree(rig.folder / "store/catalogues" / second)
    assert chances(rig) == {"b": 1}


def test_damaged_pages_of_parquet_leave_the_last_good_version_in_use(rig):
    pq.write_table(pa.table({"id": ["a", "b"]}), file := rig.folder / "items.parquet")
    good = Catalogue(rig.configure(actions=None, catalogue=file.name).store).version()
    file.write_bytes(b"PAR1" + b"\xff" * 20 + file.read_bytes()[24:])
    assert Catalogue(rig.store).in_use() == good
    assert "damaged" in check_condition(rig.store).findings[0].sentence


def test_features_for_some_items_do_not_narrow_the_menu(rig):
    assert set(chances(stock(rig), action_features={"i4": {"distance": 2}})) == set(ITEMS)


def test_a_batch_is_found_again_after_its_items_have_gone(rig):
    (rig.folder / "in.jsonl").write_text('{"actions": ["i1", "i2"], "Contact.Phone": "555 SECRET", "x": 1}\n')
    files = [rig.store.locate(str(rig.folder / name)) for name in ("in.jsonl", "out.csv")]
    first = decide_table(stock(rig).store, *files)
    assert decide_table(stock(rig, {"other": "red"}).store, *files)["repeated"]
    assert logged(rig, "decisions")[0]["observation"] == {"x": 1} and "Phone" not in str(first)


def test_an_import_names_unknown_items_and_nothing_that_is_dropped(rig):
    report, _ = bring(stock(rig), "action,action_prob,reward,contact\ni1,0.5,1,5\ngone,0.5,1,SECRET\n")
    assert "lacks 1 of the actions taken, which have none: gone." in report.notes[-1]
    assert "contact" not in str(report.notes)
