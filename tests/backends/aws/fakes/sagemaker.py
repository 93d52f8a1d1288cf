"""Training jobs and endpoints that run our real entry points, in SageMaker's folders."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress

import httpx

from banditflow.demo.home import free_port
from tests.backends.aws.fakes.server import AwsError
from tests.backends.aws.fakes.sync import Sync

BROKEN_IMAGE = "broken:1"  # exits at once
WITH_LOCAL_DISKS = {
    *("g4dn", "g5", "g6", "g6e", "g7", "g7e", "r5d", "trn1", "trn1n", "trn2"),
    *("p3dn", "p4d", "p4de", "p5", "p5e", "p5en", "p6-b200", "p6-b300", "p6e-gb200"),
}


def run_here(image, argument, base, environment):
    """Start the container's entry point as a plain process. The image suite starts the image instead."""
    command = (
        ["-c", "raise SystemExit('no such program')"]
        if image == BROKEN_IMAGE
        else ["-m", "banditflow.cli.container"]
    )
    inherited = {name: value for name, value in os.environ.items() if "REGION" not in name}
    with (base / "log").open("wb") as log:
        return subprocess.Popen(
            [sys.executable, *command, argument],
            env=inherited | environment | {"SAGEMAKER_BASE_DIR": str(base)},
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: (
                os.sched_setaffinity(0, {max(os.sched_getaffinity(0))}) if argument == "serve" else None
            ),
        )


class SageMaker:
    def __init__(self, aws, folder):
        self._aws, self._folder, self._lock = aws, folder, threading.Lock()
        self._job_role = aws.acting_as("JobRole")
        self.jobs, self.models, self.configs, self.endpoints = {}, {}, {}, {}
        self.launch, self.deletes_slowly = run_here, False
        self.proceed = threading.Event()  # clear it, and work stays in progress
        self.proceed.set()
        self._interrupted, self._autoscaled = set(), set()
        self._servers, self._threads, self._closing = {}, [], False

    def close(self):
        self._closing = True
        for thread in self._threads:
            thread.join()
        for name in list(self._servers):
            self._stop_server(name)

    def create_training_job(self, **request):
        name, limits = request["TrainingJobName"], request["StoppingCondition"]
        spot, wait = request.get("EnableManagedSpotTraining"), limits.get("MaxWaitTimeInSeconds")
        if bool(spot) != bool(wait) or (wait and wait < limits["MaxRuntimeInSeconds"]):
            raise AwsError("ValidationException", "Invalid MaxWaitTimeInSeconds")
        machine = request["ResourceConfig"]
        if "VolumeKmsKeyId" in machine and machine["InstanceType"].split(".")[1] in WITH_LOCAL_DISKS:
            raise AwsError("ValidationException", "VolumeKmsKeyId is not supported with instance storage")
        with self._lock:
            if name in self.jobs:
                raise AwsError(
                    "ResourceInUse", "Training job names must be unique within an AWS account and region"
                )
            self.jobs[name] = request | {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Starting"}
        self._start(self._train, self.jobs[name])

    def describe_training_job(self, TrainingJobName):
        if TrainingJobName not in self.jobs:
            raise AwsError("ValidationException", "Requested resource not found.")
        return dict(self.jobs[TrainingJobName])

    def stop_training_job(self, TrainingJobName):
        state = self.describe_training_job(TrainingJobName)["TrainingJobStatus"]
        if state != "InProgress":
            raise AwsError(
                "ValidationException",
                f"The request was rejected because the training job is in status {state}.",
            )
        self.end(TrainingJobName, "Stopped", "Stopped")

    def end(self, name, state, phase, **more):
        self.jobs[name].update(TrainingJobStatus=state, SecondaryStatus=phase, **more)

    def interrupt(self, name):
        """Take a spot job's instance away. It starts again on an empty one."""
        assert self.jobs[name]["EnableManagedSpotTraining"]
        self._interrupted.add(name)

    def _train(self, job):
        name = job["TrainingJobName"]
        if not self._may_proceed(lambda: job["TrainingJobStatus"] == "InProgress"):
            return None
        base = self._folder / name
        for folder in ("input/config", "model", "output", "checkpoints"):
            (base / folder).mkdir(parents=True)
        (base / "input/config/hyperparameters.json").write_text(json.dumps(job["HyperParameters"]))
        job["SecondaryStatus"] = "Downloading"
        try:
            for channel in job["InputDataConfig"]:
                self._download(
                    channel["DataSource"]["S3DataSource"], base / "input/data" / channel["ChannelName"]
                )
        except self._job_role.client("s3").exceptions.ClientError:
            return self.end(name, "Failed", "Failed", FailureReason="ClientError: Data download failed")
        synced = job.get("CheckpointConfig", {}).get("S3Uri")
        if synced:
            self._download({"S3DataType": "S3Prefix", "S3Uri": synced}, base / "checkpoints")
        sync = Sync(self._job_role, base / "checkpoints", synced)
        job["SecondaryStatus"] = "Training"
        isolated = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
        process = self.launch(job["AlgorithmSpecification"]["TrainingImage"], "train", base, isolated)
        code = None
        while code is None:
            if name in self._interrupted or job["TrainingJobStatus"] != "InProgress" or self._closing:
                process.kill()
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(0.1)
            if synced and not sync.run():
                process.kill()
                self.end(name, "Failed", "Failed", FailureReason="InternalServerError")
        if name in self._interrupted:
            self._interrupted.remove(name)
            job["SecondaryStatus"] = "Interrupted"
            shutil.rmtree(base)
            return self._train(job)
        self._keep_log("/aws/sagemaker/TrainingJobs", f"{name}/algo-1-1", base)
        if job["TrainingJobStatus"] != "InProgress":
            return None
        if code:
            failure = base / "output/failure"
            reason = failure.read_text()[:1024] if failure.exists() else ""
            return self.end(
                name, "Failed", "Failed", FailureReason=f"AlgorithmError: {reason}, exit code: {code}"
            )
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for path in (base / "model").iterdir():
                archive.add(path, path.name)
        self._job_role.write(
            f"{job['OutputDataConfig']['S3OutputPath']}/{name}/output/model.tar.gz", packed.getvalue()
        )
        return self.end(name, "Completed", "Completed")

    def _download(self, source, folder):
        if source["S3DataType"] == "ManifestFile":
            head, *keys = json.loads(self._job_role.read(source["S3Uri"]))
            prefix = head["prefix"]
        else:
            prefix = source["S3Uri"]
            keys = [url.removeprefix(prefix) for url in self._job_role.under(prefix)]
        for key in keys:
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(self._job_role.read(prefix + key))

    def create_model(self, **request):
        self._add(self.models, "model", request["ModelName"], request)

    def describe_model(self, ModelName):
        return self._find(self.models, "model", ModelName)

    def create_endpoint_config(self, **request):
        self.describe_model(request["ProductionVariants"][0]["ModelName"])
        self._add(self.configs, "endpoint configuration", request["EndpointConfigName"], request)

    def describe_endpoint_config(self, EndpointConfigName):
        return self._find(self.configs, "endpoint configuration", EndpointConfigName)

    def create_endpoint(self, **request):
        self.describe_endpoint_config(request["EndpointConfigName"])
        self._add(
            self.endpoints, "endpoint", request["EndpointName"], request | {"EndpointStatus": "Creating"}
        )
        self._start(self._deploy, request["EndpointName"], request["EndpointConfigName"])

    def describe_endpoint(self, EndpointName):
        return dict(self._find(self.endpoints, "endpoint", EndpointName))

    def update_endpoint(
        self, EndpointName, EndpointConfigName, DeploymentConfig=None, RetainAllVariantProperties=False
    ):
        endpoint = self._find(self.endpoints, "endpoint", EndpointName)
        [new] = self.describe_endpoint_config(EndpointConfigName)["ProductionVariants"]
        [old] = self.configs[endpoint["EndpointConfigName"]]["ProductionVariants"]
        if RetainAllVariantProperties and old["VariantName"] != new["VariantName"]:
            raise AwsError("ValidationException", "Variants must be the same to retain their properties")
        if EndpointName in self._autoscaled and old["InstanceType"] != new["InstanceType"]:
            raise AwsError("ValidationException", "The variant must be deregistered as a scalable target")
        if endpoint["EndpointStatus"] != "InService":
            kind = "failed" if endpoint["EndpointStatus"] == "Failed" else "in-progress"
            raise AwsError("ValidationException", f'Cannot update {kind} endpoint "{EndpointName}".')
        if endpoint["EndpointConfigName"] == EndpointConfigName:
            raise AwsError(
                "ValidationException", "Cannot update endpoint with the currently in use configuration"
            )
        endpoint["EndpointStatus"] = "Updating"
        self._start(self._deploy, EndpointName, EndpointConfigName, RetainAllVariantProperties)

    def delete_endpoint(self, EndpointName):
        if self.describe_endpoint(EndpointName)["EndpointStatus"] not in ("InService", "Failed"):
            raise AwsError("ValidationException", f'Cannot update in-progress endpoint "{EndpointName}".')
        self._stop_server(EndpointName)
        if self.deletes_slowly:
            self.endpoints[EndpointName]["EndpointStatus"] = "Deleting"
        else:
            del self.endpoints[EndpointName]

    def delete_endpoint_config(self, EndpointConfigName):
        self.describe_endpoint_config(EndpointConfigName)
        # SageMaker would allow it, and the endpoint could then be neither scaled nor updated.
        living = [
            endpoint for endpoint in self.endpoints.values() if endpoint["EndpointStatus"] != "Deleting"
        ]
        assert EndpointConfigName not in [endpoint["EndpointConfigName"] for endpoint in living]
        del self.configs[EndpointConfigName]

    def delete_model(self, ModelName):
        self.describe_model(ModelName)
        del self.models[ModelName]

    def list_endpoints(self, **request):
        return _page("Endpoint", self.endpoints, **request)

    def list_endpoint_configs(self, **request):
        return _page("EndpointConfig", self.configs, **request)

    def list_models(self, **request):
        return _page("Model", self.models, **request)

    def invoke(self, name, body):
        if name not in self._servers:
            raise AwsError("ValidationError", f"Endpoint {name} of account 123456789012 not found.")
        answer = httpx.post(
            f"{self._servers[name][1]}/invocations", content=body, trust_env=False, timeout=60
        )
        if not answer.is_success:
            raise AwsError("ModelError", answer.text, 424)
        return answer.content

    def replace_instance(self, name):
        """As after a scale-out or a failed health check: a new server with an empty disk."""
        self._deploy(name, self.endpoints[name]["EndpointConfigName"], retain=True)

    def autoscale(self, name, instances):
        self._autoscaled.add(name)
        self.endpoints[name]["ProductionVariants"][0]["DesiredInstanceCount"] = instances

    def _deploy(self, name, config, retain=False):
        if not self._may_proceed(lambda: True):
            return
        endpoint, port = self.endpoints[name], free_port()
        [variant] = self.configs[config]["ProductionVariants"]
        container = self.models[variant["ModelName"]]["PrimaryContainer"]
        base, url = self._folder / f"{config}-{port}", f"http://127.0.0.1:{port}"
        base.mkdir(parents=True)
        variables = {
            "SAGEMAKER_BIND_TO_PORT": str(port),
            "AWS_ENDPOINT_URL": self._aws.url,
            "HOME": str(base),
        }
        variables |= {
            "AWS_ACCESS_KEY_ID": "ServerRole",
            "BANDITFLOW_SPOOLS": "",
        }  # the spool lies in that home
        process = self.launch(container["Image"], "serve", base, container["Environment"] | variables)
        while process.poll() is None and not _pings(url):
            time.sleep(0.1)
        self._keep_log(f"/aws/sagemaker/Endpoints/{name}", f"AllTraffic/i-{port}", base)
        if process.poll() is None:
            self._stop_server(name)
            self._servers[name] = process, url
            if not retain:
                size = {"DesiredInstanceCount": variant["InitialInstanceCount"]}
                endpoint["ProductionVariants"] = [{"VariantName": variant["VariantName"], **size}]
            endpoint.update(EndpointStatus="InService", EndpointConfigName=config)
        elif endpoint["EndpointStatus"] == "Creating":
            endpoint.update(
                EndpointStatus="Failed",
                FailureReason="The primary container did not pass the ping health check.",
            )
        else:
            endpoint["EndpointStatus"] = "RollingBack"
            time.sleep(0.3)
            endpoint["EndpointStatus"] = "InService"  # with the old config, and no reason given

    def _stop_server(self, name):
        if name in self._servers:
            process, _ = self._servers.pop(name)
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(30)

    def _keep_log(self, group, stream, base):
        lines = list(filter(None, (base / "log").read_text().splitlines()))
        self._aws.services["logs"].groups.setdefault(group, {})[stream] = lines

    def _may_proceed(self, still_wanted):
        while not self._closing and still_wanted():
            if self.proceed.wait(0.05):
                return still_wanted()
        return False

    def _start(self, work, *arguments):
        self._threads.append(threading.Thread(target=work, args=arguments))
        self._threads[-1].start()

    def _add(self, things, kind, name, thing):
        with self._lock:
            if name in things:
                raise AwsError("ValidationException", f'Cannot create already existing {kind} "{name}".')
            things[name] = thing

    def _find(self, things, kind, name):
        if name not in things:
            raise AwsError("ValidationException", f'Could not find {kind} "{name}".')
        return things[name]


def _page(kind, things, NameContains="", NextToken=""):
    """One name to a page, so that a caller must follow the tokens."""
    names = sorted(name for name in things if NameContains in name and name > NextToken)
    page = {f"{kind}s": [{f"{kind}Name": name} for name in names[:1]]}
    return page | ({"NextToken": names[0]} if names[1:] else {})


def _pings(url):
    try:
        return httpx.get(f"{url}/ping", trust_env=False, timeout=2).is_success
    except httpx.TransportError:
        return False
