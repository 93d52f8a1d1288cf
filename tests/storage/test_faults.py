"""Each cloud's library has exceptions of its own. A Location raises OSError for all of them."""

from datetime import timedelta

import pytest

from banditflow.storage.location import BucketError, Location
from banditflow.storage.session import Session
from banditflow.store import checkpoints
from tests.live.airflow import eventually
from tests.rig import provided
from tests.warehouses.fakes.common import serving

OPERATIONS = [
    Location.read,
    Location.open,
    Location.entries,
    lambda place: place.names_after("a"),
    lambda place: place.create(b""),
    lambda place: place.replace(b""),
    Location.remove,
]


@pytest.fixture
def without_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_s3_without_credentials(without_keys):
    place = Location.of("s3://bucket/store/file")
    for operation in OPERATIONS:
        with pytest.raises(BucketError, match="s3://bucket/store/file: NoCredentialsError"):
            operation(place)


def test_s3_that_goes_away_while_a_file_is_read(monkeypatch):
    with serving(lambda request, body: (200, b"content", ("ETag", "1"))) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        place = Location.of("s3://bucket/file")
        place.fs.retries = 1
        file = place.open()
    with pytest.raises(BucketError, match="EndpointConnectionError"):
        file.readline()


def test_a_heartbeat_outlasts_a_fault_of_s3(without_keys, monkeypatch):
    root, tries = Location.of("s3://bucket/store"), []
    pipe_file = root.fs.pipe_file
    monkeypatch.setattr(root.fs, "pipe_file", lambda *arguments: tries.append(1) or pipe_file(*arguments))
    monkeypatch.setattr(root.fs, "rm_file", lambda path: None)
    monkeypatch.setattr(checkpoints, "HEARTBEAT_INTERVAL", timedelta(milliseconds=10))
    with checkpoints.TrialFolder(root, "model-1").heartbeat():
        eventually(lambda: len(tries) > 1, "a second beat", 20)


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_refusal_by_google_or_azure(scheme, monkeypatch):
    provided("BANDITFLOW_AZURITE", "clouds")  # which installs the libraries
    with serving(lambda request, body: (423, {"error": {"code": 423, "message": "Locked"}})) as port:
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        account = f"AccountName=test;AccountKey=a2V5;BlobEndpoint={url}/test"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
        place = Location.of(f"{scheme}://bucket/store/file")
        for operation in OPERATIONS:
            with pytest.raises(OSError):
                operation(place)


def test_google_without_credentials(monkeypatch, tmp_path):
    provided("BANDITFLOW_AZURITE", "clouds")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))  # its only try
    monkeypatch.setattr(Session, "_credentials", lambda *_: {"token": "google_default"})
    with pytest.raises(BucketError, match="gs://bucket/store: DefaultCredentialsError"):
        Location.of("gs://bucket/store")
