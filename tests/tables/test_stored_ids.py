"""A table that is read otherwise today still finds its batch, and replaces its import."""

import pytest

from banditflow.batch.decide import decide_table
from banditflow.batch.rows import CheckedRows
from banditflow.tables.mapping import MappedTable
from banditflow.tables.readers import ReaderVersion
from tests.importers.bring import bring
from tests.serving.servers import logged
from tests.tables.tables import save

# As the reader that worked row by row named them
STORED = {
    "u1,41": ("import-e603d57ec4183203", "batch-9a1137d7c294fb12"),
    "1001.0,41": ("import-15ebc2f70c78ec6c", "batch-9307821f3161b38d"),
    "u1,12E3": ("import-053968a2986ed06e", "batch-7b3f32c8f8a23d92"),
    "NULL,1234567890123456781": ("import-ecc001fb0a07fa5e", "batch-f243f6d447ac0e74"),
    'u1,"{""a"": 1}"': ("import-295d1ef688ea1b78", "batch-f2ffd2ec56bb0bf7"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("row", "ids"), STORED.items())
def test_stored_ids_hold(rig, monkeypatch, row, ids):
    path = save(rig.folder / "t.csv", f"action,action_prob,reward,unit_id,x,slate\na,0.5,1,{row},\n")

    def store_both():
        report, added = bring(rig, path)
        batch = decide_table(rig.store, rig.store.locate(str(path)), None)
        return report.import_id, batch["batch_id"], added, not batch["repeated"]

    def as_before(table, *arguments, init=MappedTable.__init__, **options):
        init(table, *arguments, **options | {"version": ReaderVersion.RESERVED_NAMES})

    with monkeypatch.context() as patch:
        patch.setattr(MappedTable, "__init__", as_before)
        assert store_both() == (*ids, True, True)
    is_same = row.startswith(("u1,41", 'u1,"'))
    import_id, *others = store_both()
    assert (import_id == ids[0], *others) == (is_same, ids[1], not is_same, False)
    assert list(rig.store.ledger.state().imports) == [import_id]


NAMES, DATES = "unit_id,catalogue_version,slate\n2.0,v3,x\n", "unit_id,x,born\n1.0,9E-3579,01.03.2026\n"
# The digests of batches that releases stored
DIGESTS = [
    ("age,city\n41,Lyon\n", "dec8d6741dbb791e1e01956cd0e813c275d13325442329b810a0d51294ad38cf"),
    ('age,cart\n41,"{""items"": 2}"\n', "020ba05407e4ff74bb9b5662cb716165fa278e2962700e8abd3c5ee2dfe43585"),
    (NAMES, "48fb25e66f1196cd7d2f18834f7e41c641d95dd29d1016b96a6b839f20a49518"),
    (NAMES, "2c61afa82ceb30eb2c8f455d0e5449eacf1b8ac1c88b0cd27f46f288e388be78"),
    ("unit_id,random_actions\nu,1\n", "53f746e7d66ed851944adc31254be36f9aeb5fd9cd10ede8a2d384ffecc555b2"),
    (DATES, "3a26f38ffc95231c90379a80cc7bac211d4c17f6c77cf7917d230b59d6c24895"),
    (DATES, "f54815f17f75cce3d832e388ab701a0564a3ae37942c147d410fb3d47c3a8464"),
]


@pytest.mark.parametrize("name", [None, "monday"])
@pytest.mark.parametrize(("content", "digest"), DIGESTS)
def test_a_batch_of_an_earlier_release_is_not_decided_again(rig, monkeypatch, content, digest, name):
    store = rig.configure(features={"times": ["born"]}).store
    contexts = store.locate(str(save(rig.folder / "t.csv", content)))
    with monkeypatch.context() as patch:
        patch.setattr(CheckedRows, "digest", digest)
        decide_table(store, contexts, None, name=name)
    assert decide_table(store, contexts, None, name=name)["repeated"]
    assert len(logged(rig, "decisions")) == 1
