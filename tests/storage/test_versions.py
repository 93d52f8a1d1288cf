"""Old versions and soft delete on gs:// and az://. tests/backends/aws/test_erasure.py has S3's."""

import json
import threading

import pytest
from fsspec.asyn import sync
from werkzeug import Request, Response
from werkzeug.serving import make_server

from banditflow.cli import retention
from banditflow.errors import DataError
from banditflow.retention import erase, prune
from banditflow.storage.location import Location
from banditflow.storage.versions import Protection, old_versions, protection
from tests.rig import decision, reward


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_unit_leaves_the_logs_and_joins_of_a_bucket(bucket, scheme):
    rig = bucket(scheme)
    logs = [
        rig.log("decisions", [decision("gone", unit_id="leaves"), decision("kept", unit_id="stays")]),
        rig.log("rewards", [reward("gone"), reward("kept")]),
    ]
    joined = rig.join()
    done = erase.run(rig.store, ["leaves"])
    assert (done["files"], done["left"], done["old_versions"]) == (3, {}, 0)
    assert rig.rows(joined).keys() == {"kept"} and not any(b"gone" in file.read() for file in logs)
    assert prune.run(rig.store)["bucket"] == done["bucket"]
    assert done["bucket"]["soft_delete_days"] == {"gs": 7, "az": 0}[scheme]  # each cloud's default
    assert bool(done["soft_deleted_until"]) == (scheme == "gs")
    assert list(old_versions(rig.store.root)) == []


def test_an_erasure_fails_for_as_long_as_soft_delete_keeps_copies(bucket, capsys):
    from azure.storage.blob import RetentionPolicy

    rig = bucket("az")
    fs = rig.store.root.fs

    def retain(policy):
        sync(fs.loop, fs.service_client.set_service_properties, delete_retention_policy=policy)

    rig.log("decisions", [decision(1, unit_id="leaves")])
    retain(RetentionPolicy(enabled=True, days=3))
    try:
        for _ in range(2):
            with pytest.raises(DataError):
                retention.erase(rig.config, unit=["leaves"], as_json=True)
            answer = json.loads(capsys.readouterr().out)
            assert answer["bucket"]["soft_delete_days"] == 3 and answer["soft_deleted_until"]
    finally:
        retain(RetentionPolicy(enabled=False))


class VersionedGoogle:
    """The four requests of Google's JSON API that concern versions, which its emulator lacks."""

    def __init__(self):
        self.refuses = False
        self.objects = {
            ("store/a b", "1"): b"first",
            ("store/a b", "2"): b"now",
            ("store/c", "3"): b"deleted",
        }

    @Request.application
    def __call__(self, request):
        path, query = request.path.removeprefix("/storage/v1/b/kept"), request.args
        if self.refuses:
            return Response(json.dumps({"error": {"code": 403, "message": "denied"}}), 403)
        if not path:
            policy = {"retentionDurationSeconds": "604800"}
            return Response(json.dumps({"versioning": {"enabled": True}, "softDeletePolicy": policy}))
        if path == "/o" and (query["versions"], query["prefix"]) == ("true", "store/"):
            name, generation = list(self.objects)[place := int(query.get("pageToken", 0))]
            item = {"name": name, "generation": generation}
            item |= {} if generation == "2" else {"timeDeleted": "2025-03-01T00:00:00.000Z"}
            more = {"nextPageToken": str(place + 1)} if place + 1 < len(self.objects) else {}
            return Response(json.dumps({"items": [item]} | more))
        key = path.removeprefix("/o/"), query["generation"]
        if request.method == "DELETE":
            del self.objects[key]
            return Response(status=204)
        return Response(self.objects[key] if query["alt"] == "media" else b"{}")


def test_googles_old_generations_are_listed_read_and_deleted(emulators, monkeypatch):
    server = make_server("127.0.0.1", 0, google := VersionedGoogle())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.port}")
    try:
        root = Location.of("gs://kept/store")
        assert protection(root) == Protection(versioned=True, soft_delete_days=7)
        first, deleted = old_versions(root)
        assert (first.file, first.read(), deleted.read()) == (root / "a b", b"first", b"deleted")
        first.delete()
        assert [generation for _, generation in google.objects] == ["2", "3"]
        google.refuses = True
        assert protection(root) == Protection(None, None)
        with pytest.raises(PermissionError):
            deleted.delete()
    finally:
        server.shutdown()
