"""Files and folders behave alike in every kind of store."""

import gzip
import json
import time

import pytest

from banditflow.airflow.connections import open_store, portable_settings
from banditflow.cli.doctor import run_checks
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError
from banditflow.logs import lines
from banditflow.tables.folders import parts_of
from tests.rig import Rig, banditflow, decision

other_clouds = pytest.mark.parametrize("scheme", ["gs", "az"])


def test_files_are_written_listed_read_and_removed(anywhere, tmp_path):
    logs, name = anywhere.store.root / "logs", "dt=1 é+%20.csv"
    assert (logs.entries(), logs.names_after(""), (logs / name).read()) == ([], [], None)
    (anywhere.store.root / "logs-2/neighbour.csv").replace(b"x")
    (tmp_path / "made").write_bytes(b"0123456789")
    (logs / "day/deep.csv").replace(tmp_path / "made")
    (logs / name).replace(b"one")

    folder, file = sorted(logs.entries(), key=lambda entry: entry.location.name)
    assert (folder.location, folder.is_folder) == (logs / "day", True)
    assert (file.location, file.is_folder, file.size) == (logs / name, False, 3)
    assert abs(file.modified - time.time()) < 600
    assert anywhere.store.locate(str(file.location)).read() == b"one"
    assert logs.names_after("day0") == [name]
    assert [part.location.name for part in parts_of(logs).files] == ["deep.csv", name]
    with (logs / "day/deep.csv").open() as opened:
        assert (opened.seek(4), opened.read(2)) == (4, b"45")

    time.sleep(0.02)  # a disk's clock moves in steps
    (logs / name).replace(b"two")
    [itself] = (logs / name).entries()
    assert (itself.location, itself.version == file.version) == (logs / name, False)
    (logs / name).remove(), (logs / name).remove()
    assert not (logs / name).exists()


@other_clouds
def test_a_missing_bucket_is_not_an_empty_one(bucket, scheme):
    store = bucket(scheme).configure(store=f"{scheme}://absent/store").store
    for look in (lambda: store.ledger.state(), store.root.entries, lambda: store.root.names_after("")):
        with pytest.raises(ConfigError, match=f"{scheme}://absent/store.*no such bucket"):
            look()


@other_clouds
def test_the_doctor_races_writers_in_the_bucket(bucket, scheme):
    rig = bucket(scheme)
    assert "one of 16 racing writers won" in banditflow("doctor", rig.config)["checks"][0]["detail"]
    assert (rig.store.root / "scratch").entries() == []


def test_the_doctor_finds_a_bucket_that_ignores_preconditions(bucket, emulators, monkeypatch):
    monkeypatch.setattr(emulators[1], "honours_preconditions", False)
    finding = next(run_checks(bucket("gs").store))
    assert (finding.ok, "let 16 of 16 writers" in finding.detail) == (False, True)


def connect(monkeypatch, **fields):
    monkeypatch.setenv("AIRFLOW_CONN_OWN", json.dumps(fields))


def test_azure_is_reached_through_a_connection_also_by_a_trigger(bucket, emulators, monkeypatch):
    rig = bucket("az").configure(azure={"connection": "own"})
    connect(monkeypatch, conn_type="wasb", login="other", password="key")
    with pytest.raises(ConfigError, match="would win over"):
        open_store(rig.store.experiment)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    connect(monkeypatch, conn_type="wasb", extra={"connection_string": emulators[0], "sas_token": None})
    store = open_store(Experiment.model_validate(portable_settings(rig.store.experiment)))
    assert (store.root / "file").create(b"x")
    assert (
        "AZURE_STORAGE_CONNECTION_STRING"
        in banditflow("status", rig.config, check=False, process=True).stderr
    )


def test_a_wrong_azure_key_ends_in_a_message_without_it(bucket, emulators, monkeypatch):
    rig = bucket("az")
    for wrong in (emulators[0].replace("AccountKey=Zm9y", "AccountKey=c2Vj"), "c2Vj"):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", wrong)
        error = banditflow("status", rig.config, check=False, process=True).stderr
        assert error.startswith(("Error: az://", "Error: Azure"))
        assert "c2Vj" not in error


def test_google_is_reached_with_a_connections_key(bucket, emulators, monkeypatch):
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
    )
    key = {"type": "service_account", "client_email": "tests@example.invalid", "private_key": pem.decode()}
    key["token_uri"] = f"{emulators[1].url}/token"
    rig = bucket("gs").configure(gcp={"connection": "own"})
    connect(monkeypatch, conn_type="google_cloud_platform", extra={"keyfile_dict": json.dumps(key)})
    assert (open_store(rig.store.experiment).root / "file").create(b"x")
    assert emulators[1].last_login == "Bearer granted"


@pytest.mark.parametrize("place", ["az://box@account/x", "az://box/x?sv=1&sig=abc", "gs://", "ftp://host/x"])
def test_an_address_with_credentials_or_of_another_kind_is_refused(tmp_path, place):
    with pytest.raises(ConfigError, match="s3://, gs:// or az://"):
        Rig(tmp_path, store=place)


@other_clouds
@pytest.mark.parametrize("is_large", [False, True])
def test_objects_with_a_content_encoding_are_read_whole(bucket, emulators, monkeypatch, scheme, is_large):
    def upload(name, text):
        (file := rig.store.root / name).replace(packed := gzip.compress(text.encode()))
        if scheme == "gs":
            emulators[1].get_file_obj(*file.path.split("/", 1))["contentEncoding"] = "gzip"
        else:
            from azure.storage.blob import ContentSettings

            file.fs.pipe_file(file.path, packed, content_settings=ContentSettings(content_encoding="gzip"))

    if is_large:
        monkeypatch.setattr(lines, "SMALL_BYTES", 0)
    rig = bucket(scheme)
    upload("decisions/day.json", "".join(json.dumps(decision(n)) + "\n" for n in range(3000)))
    upload("rewards/day.csv", "event_id,reward\n" + "".join(f"{n},2\n" for n in range(1, 3000)))
    upload("rewards/short.json", '{"event_id":0,"reward":7}')
    joined = rig.join().join
    assert (joined.rows, joined.reward_sum) == (3000, 2 * 2999 + 7)
