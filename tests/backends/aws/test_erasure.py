"""`erase` and `prune` in a bucket, with and without versions."""

import gzip
import json
from pathlib import Path

import pytest

from banditflow.cli import retention
from banditflow.cli.doctor import run_checks
from banditflow.errors import DataError
from banditflow.monitoring.condition import check_condition
from banditflow.retention import erase, prune
from banditflow.retention.erase_files import FileEraser
from banditflow.serving.spool import Spool
from banditflow.storage.versions import old_versions
from tests.backends.aws.fakes.server import AwsError
from tests.importers.bring import bring
from tests.rig import decision, reward
from tests.steps.test_erase_and_prune import HER, SECRET, batch, hers, traces

pytestmark = pytest.mark.slow
REQUESTS = {
    "GetBucketVersioning": lambda request: "versioning" in request.args,
    "ListBucketVersions": lambda request: "versions" in request.args,
    "DeleteObjectVersion": lambda request: request.method == "DELETE" and "versionId" in request.args,
    "GetObject erased/": lambda request: request.method == "GET" and "/erased/" in request.path,
}


@pytest.fixture
def denied(aws, monkeypatch):
    """The rights that the role lacks."""
    rights, answer = set(), aws._ours

    def checked(request, body):
        if any(REQUESTS[right](request) for right in rights):
            raise AwsError("AccessDenied", status=403)
        return answer(request, body)

    monkeypatch.setattr(aws, "_ours", checked)
    return rights


def keep_versions(cloud, status="Enabled"):
    cloud.aws.client("s3").put_bucket_versioning(
        Bucket=cloud.name, VersioningConfiguration={"Status": status}
    )


def versions(cloud):
    pages = cloud.aws.client("s3").get_paginator("list_object_versions").paginate(Bucket=cloud.name)
    return [(item["Key"], item["VersionId"]) for item in pages.search("Versions[]")]


def traces_in_bucket(cloud):
    """The names of all versions that hold the unit."""
    copies = cloud.folder / "store"
    for key, version in versions(cloud):
        body = cloud.aws.client("s3").get_object(Bucket=cloud.name, Key=key, VersionId=version)["Body"]
        path = cloud.folder / key
        (copy := path.parent / version / path.name).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(body.read())
    holding = traces(cloud)
    for copy in filter(Path.is_file, copies.rglob("*")):
        copy.unlink()
    return holding


def finding_kinds(cloud):
    return {finding.kind for finding in check_condition(cloud.store).findings}


@pytest.mark.parametrize("versioning", [False, True])
def test_nothing_of_a_unit_stays_in_a_bucket_and_the_versions_of_others_do(cloud, versioning):
    if versioning:
        keep_versions(cloud)
    cloud.log("decisions", [hers("e1"), decision("his", unit_id="bob"), b'{"unit_id": "ann-4711", "obs'])
    cloud.log("rewards", [reward("e1", 0.98765, 20)])
    cloud.log("decisions", [hers("expired")], -50).remove()
    cloud.log("rewards", [reward("expired", 0.98765)], -50).remove()
    (other := cloud.log("decisions", [decision("deleted", unit_id="bob")], -50)).remove()
    bring(cloud, f"unit_id,action,action_prob,reward\n{HER},a,0.5,0\nbob,a,0.5,1\n{HER},{SECRET},0.5,0\n")
    batch(cloud, "first"), cloud.cycle(0)
    old, before = cloud.state.serving.live, versions(cloud)
    erase.run(cloud.store, [HER], dry_run=True)
    assert versions(cloud) == before

    done = erase.run(cloud.store, [HER])
    assert (done["left"], done["bucket"]["versioned"]) == ({}, versioning)
    assert bool(done["old_versions"]) == versioning
    assert [key for key in traces_in_bucket(cloud) if not key.startswith("models/")] == []
    cloud.cycle(1)
    assert prune.run(cloud.store)["bucket"]["versioned"] == versioning
    keys = [key for key, _ in versions(cloud)]
    assert traces_in_bucket(cloud) == [] and not any(old in key for key in keys)
    assert any(key.endswith(other.name) for key in keys) == versioning
    assert "his" in cloud.rows(cloud.join()) and batch(cloud, "first")["rows"] == 1
    assert ("old versions" in next(run_checks(cloud.store)).detail) == versioning


@pytest.mark.parametrize(
    ("lacking", "obstacle"),
    [
        ({"DeleteObjectVersion"}, "old_version"),
        ({"GetBucketVersioning", "ListBucketVersions"}, "unlisted_versions"),
    ],
)
def test_versions_that_may_not_be_deleted_are_named_until_they_may(cloud, denied, capsys, lacking, obstacle):
    keep_versions(cloud)
    file = cloud.log("decisions", [hers("e1"), decision("his", unit_id="bob")])
    [(_, version)] = versions(cloud)
    denied |= lacking
    with pytest.raises(DataError) as error:
        retention.erase(cloud.config, unit=[HER], as_json=True)
    [(name, why)] = json.loads(capsys.readouterr().out)["left"].items()
    assert why == obstacle and name in str(error.value) and b"ann" not in file.read()
    assert (version in name) == (obstacle == "old_version")
    cloud.join()
    denied.clear()
    assert "erasure" in finding_kinds(cloud) and traces_in_bucket(cloud)
    cloud.join()
    assert "erasure" not in finding_kinds(cloud) and traces_in_bucket(cloud) == []


def test_a_bucket_whose_versioning_is_suspended_still_has_its_old_versions(cloud):
    keep_versions(cloud)
    cloud.log("decisions", [hers("e1")]).replace(b"\n")
    keep_versions(cloud, "Suspended")
    assert erase.run(cloud.store, [HER])["old_versions"] == 1 and traces_in_bucket(cloud) == []


def test_a_bucket_without_versions_needs_no_right_to_them(cloud, denied):
    denied |= {"GetBucketVersioning", "ListBucketVersions", "DeleteObjectVersion"}
    cloud.log("decisions", [hers("e1")])
    done = erase.run(cloud.store, [HER])
    assert (done["left"], done["files"], done["bucket"]["versioned"]) == ({}, 1, False)


def test_old_versions_are_listed_page_by_page(cloud, monkeypatch):
    keep_versions(cloud)
    for name in "aaabbc":
        (cloud.store.root / name).replace(name.encode())
    (cloud.store.root / "c").remove()
    fs = cloud.store.root.fs
    call = fs.call_s3
    monkeypatch.setattr(fs, "call_s3", lambda method, **options: call(method, MaxKeys=2, **options))
    assert sorted(version.read() for version in old_versions(cloud.store.root)) == [b"a", b"a", b"b", b"c"]


def test_an_object_keeps_its_headers_and_what_was_uploaded_meanwhile(cloud, aws, monkeypatch):
    address = {"Bucket": cloud.name, "Key": "store/decisions/app.log"}
    headers = {"ContentEncoding": "gzip", "Metadata": {"by": "app"}, "ServerSideEncryption": "aws:kms"}
    lines = [json.dumps(line).encode() + b"\n" for line in (hers("e1"), decision(2), decision(3))]
    uploads = [lines, lines[:2]]

    def upload():
        aws.client("s3").put_object(**address, **headers, Body=gzip.compress(b"".join(uploads.pop())))

    def interleaved(sweep, files, changes=FileEraser.changes):
        for change in changes(sweep, files):
            if uploads:
                upload()
            yield change

    upload(), monkeypatch.setattr(FileEraser, "changes", interleaved)
    assert not erase.run(cloud.store, [HER])["left"]
    stored = aws.client("s3").get_object(**address)
    assert gzip.decompress(stored["Body"].read()).split() == b"".join(lines[1:]).split()
    assert stored.pop("ContentEncoding").startswith("gzip")
    assert (stored["Metadata"], stored["ServerSideEncryption"]) == ({"by": "app"}, "aws:kms")


@pytest.mark.parametrize("may_read", [True, False])
def test_a_server_keeps_them_from_firehose_or_else_the_next_run_removes_them(cloud, denied, may_read):
    erase.run(cloud.switch_on("firehose").store, [HER])
    denied |= set() if may_read else {"GetObject erased/"}
    spool = Spool(cloud.configure().store)
    spool.write("decisions", [hers("back"), decision("his", unit_id="bob")]), spool.ship()
    denied.clear()
    assert not spool.size and bool(traces_in_bucket(cloud)) != may_read
    assert cloud.rows(cloud.join()).keys() == {"his"} and traces_in_bucket(cloud) == []
