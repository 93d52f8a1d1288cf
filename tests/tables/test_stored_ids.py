"""A table that is read otherwise today still finds its batch, and replaces its import."""

import pytest

from banditflow.batch.decide import decide_table
from banditflow.tables.mapping import MappedTable
from banditflow.tables.readers import ReaderVersion
from tests.importers.bring import bring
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
        init(table, *arguments, **options | {"version": ReaderVersion.IDS_AS_WRITTEN})

    with monkeypatch.context() as patch:
        patch.setattr(MappedTable, "__init__", as_before)
        assert store_both() == (*ids, True, True)
    is_same = row.startswith(("u1,41", 'u1,"'))
    import_id, *others = store_both()
    assert (import_id == ids[0], *others) == (is_same, ids[1], not is_same, False)
    assert list(rig.store.ledger.state().imports) == [import_id]
