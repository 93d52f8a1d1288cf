import os
import uuid
from pathlib import Path

import pytest

from tests.aws.fakes.athena import Athena
from tests.aws.fakes.duck import run_on_duckdb
from tests.aws.fakes.firehose import Firehose
from tests.aws.fakes.sagemaker import SageMaker
from tests.aws.fakes.server import FakeAws
from tests.aws.rig import CloudRig


@pytest.fixture(scope="session")
def fake_server():
    server = FakeAws()
    yield server
    server.close()


@pytest.fixture
def aws(fake_server, tmp_path, monkeypatch):
    """AWS, with a SageMaker, an Athena and a Firehose that have no past."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", fake_server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that an injected error reaches our code
    monkeypatch.setenv("HOME", str(tmp_path))  # for the server's spool
    aws = fake_server
    aws.sagemaker, aws.athena, aws.firehose = (
        SageMaker(aws, tmp_path),
        Athena(aws, run_on_duckdb),
        Firehose(aws),
    )
    aws.reset(sagemaker=aws.sagemaker, athena=aws.athena, firehose=aws.firehose)
    yield aws
    aws.sagemaker.close(), aws.athena.close()
    assert not aws.bugs, aws.bugs[0]


@pytest.fixture
def cloud(aws, tmp_path):
    return CloudRig(aws, tmp_path, f"test-{uuid.uuid4().hex[:8]}")


def provided(variable, suite):
    """A path that a CI suite sets up."""
    if variable not in os.environ:
        pytest.skip(f"needs .ci/suites/{suite}.sh")
    return Path(os.environ[variable])
