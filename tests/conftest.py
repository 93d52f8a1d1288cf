import gc
import logging
import os
import shutil
import sys
import tempfile
import time
import uuid
from functools import cache
from pathlib import Path

import moto.core.loaders
import pytest
from botocore.loaders import JSONFileLoader, Loader
from hypothesis import HealthCheck, settings

from banditflow.demo.home import airflow_environment
from banditflow.store.machine import MachineMemory
from tests.receiver import receiving
from tests.rig import Rig, provided

# No test may reach a real account, whatever the machine has set up.
os.environ.pop("AWS_PROFILE", None)
os.environ.pop("BANDITFLOW_DATABASE", None)
for _name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_", "AIRFLOW_CONN_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    NO_GCE_CHECK="true",
)
# Airflow reads its settings when it is first imported, so each test process gets a project before that.
PROJECT = Path(tempfile.mkdtemp(prefix="banditflow-tests-"))
_private = airflow_environment(PROJECT)
os.environ.clear()
os.environ.update(_private, XDG_CACHE_HOME=str(PROJECT / "cache"), BANDITFLOW_SPOOLS=str(PROJECT / "spools"))
# Other processes must find the learners in tests/ and include/.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Each session would parse the same megabytes of AWS's service models again.
# moto keeps the real loader, since botocore rewrites S3's model in place.
Loader.FILE_LOADER_CLASS = type(
    "Remembering", (JSONFileLoader,), {"load_file": staticmethod(cache(JSONFileLoader().load_file))}
)
moto.core.loaders.Loader.FILE_LOADER_CLASS = JSONFileLoader
gc.set_threshold(50_000, 20, 100)  # a full collection walks all of Airflow and moto


def pytest_unconfigure():
    shutil.rmtree(PROJECT)


@pytest.fixture(autouse=True)
def _variables_in_files(request, monkeypatch):
    """A task that a test calls by hand has no Airflow to keep its Variables."""
    if (task_try := sys.modules.get("banditflow.airflow.task_try")) and "parse" not in request.fixturenames:
        monkeypatch.setattr(task_try, "VariableMemory", MachineMemory)


@pytest.fixture(autouse=True)
def _log_level_restored():
    """Some commands set the level for the rest of their process, which here is the tests'."""
    level = (logger := logging.getLogger("banditflow")).level
    yield
    logger.setLevel(level)


@pytest.fixture(scope="session")
def airflow_database():
    from airflow.utils.db import initdb

    initdb()


@pytest.fixture
def parse(airflow_database, tmp_path, monkeypatch):
    """Write a DAG file into this process's Airflow, and give the DagBag that Airflow makes of it."""
    from airflow.dag_processing.dagbag import DagBag
    from airflow.sdk import DAG

    file = PROJECT / "dags" / f"{tmp_path.name}.py"

    def sleep(seconds, sleep=time.sleep):
        """`dag.test` rests for a second after each task that is skipped, with nothing to wait for."""
        sleep(0.01 if sys._getframe(1).f_code is DAG.test.__code__ else seconds)

    monkeypatch.setattr(time, "sleep", sleep)

    def parse(source):
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"# An Airflow DAG\nfrom banditflow import *\n{source}")
        return DagBag(file)

    yield parse
    file.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def up(tmp_path_factory):
    from tests.live.up import started

    with started(tmp_path_factory.mktemp("up")) as up:
        yield up


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def receiver(monkeypatch):
    """What the connection `chat` leads to."""
    with receiving() as receiver:
        monkeypatch.setenv("AIRFLOW_CONN_CHAT", receiver.url)
        yield receiver


@pytest.fixture
def reference():
    """Other people's files and results, which are not part of this project."""
    folder = os.environ.get("BANDITFLOW_REFERENCE")
    if not folder:
        pytest.skip("BANDITFLOW_REFERENCE is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def fake_server():
    from tests.backends.aws.fakes.server import FakeAws

    server = FakeAws()
    yield server
    server.close()


@pytest.fixture
def aws(fake_server, tmp_path, monkeypatch):
    """AWS, with a SageMaker, an Athena and a Firehose that have no past."""
    from tests.backends.aws.fakes.athena import Athena
    from tests.backends.aws.fakes.duck import run_on_duckdb
    from tests.backends.aws.fakes.firehose import Firehose
    from tests.backends.aws.fakes.logs import Logs
    from tests.backends.aws.fakes.sagemaker import SageMaker

    monkeypatch.setenv("AWS_ENDPOINT_URL", fake_server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that an injected error reaches our code
    monkeypatch.setenv("HOME", str(tmp_path))
    aws = fake_server
    aws.sagemaker, aws.athena, aws.firehose = (
        SageMaker(aws, tmp_path),
        Athena(aws, run_on_duckdb),
        Firehose(aws),
    )
    aws.reset(sagemaker=aws.sagemaker, athena=aws.athena, firehose=aws.firehose, logs=Logs())
    yield aws
    aws.sagemaker.close(), aws.athena.close()
    assert not aws.bugs, aws.bugs[0]


@pytest.fixture
def cloud(aws, tmp_path):
    from tests.backends.aws.rig import CloudRig

    return CloudRig(aws, tmp_path, f"test-{uuid.uuid4().hex[:8]}")


@pytest.fixture(scope="session")
def postgres_server():
    from tests.postgres import postgres, programs

    if "BANDITFLOW_POSTGRES" in os.environ:
        yield os.environ["BANDITFLOW_POSTGRES"]
        return
    if not programs():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's package postgresql")
    with postgres() as url:
        yield url


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    from tests.live.airflow import new_database

    return new_database(postgres_server)


@pytest.fixture(scope="session")
def trino_engine(tmp_path_factory):
    from tests.backends.aws.fakes.trino import trino

    with trino(provided("BANDITFLOW_TRINO", "trino"), tmp_path_factory.mktemp("trino")) as engine:
        yield engine


@pytest.fixture(params=["sqlglot", "trino"])
def engine(request, cloud):
    if request.param == "trino":
        cloud.aws.athena.engine = request.getfixturevalue("trino_engine")
    return cloud.switch_on("athena")


@pytest.fixture(scope="session")
def emulators():
    from tests.storage.emulators import azurite, google

    with azurite(provided("BANDITFLOW_AZURITE", "clouds")) as azure, google() as gcs:
        yield azure, gcs


@pytest.fixture
def bucket(emulators, tmp_path, monkeypatch):
    """Makes an experiment in a new bucket of `gs` or `az`."""
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", emulators[0])
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulators[1].url)
    monkeypatch.setenv("HOME", str(tmp_path))

    def bucket(scheme):
        name = f"test-{uuid.uuid4().hex[:8]}"
        rig = Rig(tmp_path, name=name, store=f"{scheme}://{name}/store")
        rig.store.root.fs.mkdir(name)
        return rig

    return bucket


@pytest.fixture(params=["folder", "s3", "gs", "az"])
def anywhere(request, tmp_path):
    """An experiment in each kind of store."""
    if request.param in ("gs", "az"):
        return request.getfixturevalue("bucket")(request.param)
    if request.param == "folder":
        return Rig(tmp_path)
    cloud = request.getfixturevalue("cloud")
    return cloud.switch_on("dynamodb") if request.param == "dynamodb" else cloud
