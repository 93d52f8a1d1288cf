import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.rig import Rig

# No test may reach a real account, whatever the machine has set up.
os.environ.pop("AWS_PROFILE", None)
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def reference():
    """Other people's files and results, which are not part of this project."""
    folder = os.environ.get("BANDITFLOW_REFERENCE")
    if not folder:
        pytest.skip("BANDITFLOW_REFERENCE is not set")
    return Path(folder)
