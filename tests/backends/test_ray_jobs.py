"""What is sent to Ray. test_ray.py has a real cluster."""

import json

import httpx
import pytest

from banditflow.backends.ray import RayWork
from banditflow.backends.runner import Runner
from banditflow.errors import ConfigError
from banditflow.steps import train
from banditflow.steps.options import TrainOptions


@pytest.mark.parametrize(
    "runtime_env",
    [{"working_dir": "."}, {"working_dir": "/srv/code"}, {"py_modules": ["s3://b/a.zip", "lib"]}],
)
def test_a_path_that_only_rays_client_could_upload_is_refused(rig, runtime_env):
    with pytest.raises(ConfigError, match=f"ray.runtime_env: {next(iter(runtime_env))}"):
        rig.configure(ray={"runtime_env": runtime_env})


def test_a_job_asks_for_memory_and_is_told_the_region(rig):
    runtime_env, sent = {"working_dir": "s3://b/code.zip", "env_vars": {"A": "1"}}, []
    rig.serve(0, events=20), rig.join()
    rig.configure(ray={"runtime_env": runtime_env}, aws={"region": "eu-west-1"}, train={"memory_mb": 300})

    def answer(request):
        sent.append(request)
        return httpx.Response(404 if request.method == "GET" else 200, json={})

    class Submitting(Runner):
        def run(self, spec):
            RayWork(rig.store, spec, rig.store.experiment.ray).submit("job")
            raise InterruptedError

    rig.store.session.ray = lambda _: httpx.Client(
        base_url="http://127.0.0.1:9", transport=httpx.MockTransport(answer)
    )
    with pytest.raises(InterruptedError):
        train.run(rig.store, TrainOptions(), Submitting(rig.store))
    job = json.loads(sent[-1].content)
    assert job["entrypoint_memory"] == 300 * 2**20
    assert job["runtime_env"] == runtime_env | {"env_vars": {"A": "1", "AWS_DEFAULT_REGION": "eu-west-1"}}
