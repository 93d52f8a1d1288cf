"""Training and evaluation as SageMaker training jobs."""

import json
import re
from datetime import timedelta
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from banditflow.backends import transfer
from banditflow.backends.aws.common import AwsService, encryption, network, suppress_absent, tags
from banditflow.backends.service import Status, UnavailableError
from banditflow.config.aws import MAX_JOB_TIME, TrainingJob
from banditflow.jobs.spec import Spec, save_spec
from banditflow.storage.session import as_config_error, error_code, is_transient
from banditflow.store.checkpoints import TrialFolder
from banditflow.store.outputs import SCRATCH_FOLDER, folder_of
from banditflow.store.store import Store

START_UP_ALLOWANCE = timedelta(minutes=30)  # for SageMaker to find an instance and pull the image
# Instance types with local disks refuse a volume key: a d after the generation, and accelerators.
_LOCAL_DISKS = re.compile(r"ml\.([a-z]+\d+[a-z]*d|[gp][5-9]|trn|dl|i\d)")


class TrainingJobs(AwsService):
    """The Service for SageMaker's training jobs. A handle is a job's name."""

    kind = "SageMaker training job"
    api = "sagemaker"

    def cancel(self, handle: str) -> None:
        with suppress_absent("ValidationException"):  # which means that it has ended
            self.client.stop_training_job(TrainingJobName=handle)

    def last_lines(self, handle: str) -> list[str]:
        return self._log_tail(
            "/aws/sagemaker/TrainingJobs", logStreamNamePrefix=f"{handle}/", descending=True
        )

    def link(self, handle: str) -> str:
        return self._console(f"jobs/{handle}")

    def _status(self, handle: str) -> Status:
        job = self.client.describe_training_job(TrainingJobName=handle)
        state, phase = job["TrainingJobStatus"], job.get("SecondaryStatus", "")
        if state == "Completed":
            return Status("succeeded")
        if state in ("InProgress", "Stopping"):
            return Status("running", phase)
        reason = job.get("FailureReason") or f"it ended as {state} ({phase})"
        return Status(
            "failed", reason, permanent=transfer.PERMANENT in reason, preempted=phase == "MaxWaitTimeExceeded"
        )


class TrainingWork(transfer.SpecWork):
    """The Work of running one spec as a SageMaker training job."""

    def __init__(self, store: Store, spec: Spec, settings: TrainingJob) -> None:
        super().__init__(store, spec)
        self._settings, self.service = settings, TrainingJobs(store)
        self.poll = store.experiment.aws.poll
        # A spot job may spend as long again waiting for an instance.
        self._max_wait = min(settings.timeout * (2 if settings.spot else 1), MAX_JOB_TIME)
        self.timeout = self._max_wait + START_UP_ALLOWANCE

    def submit(self, name: str) -> str:
        request = self._request(name)
        with as_config_error(f"SageMaker refuses the job {name}", "ValidationException"):
            try:
                self.service.client.create_training_job(**request)
            except (BotoCoreError, ClientError) as error:
                if is_transient(error) or error_code(error) == "ResourceLimitExceeded":
                    raise UnavailableError(f"SageMaker takes no job just now: {error}") from None
                if error_code(error) != "ResourceInUse":  # which means that an earlier try submitted it
                    raise
        return name

    def _request(self, name: str) -> dict[str, Any]:
        experiment, settings = self._store.experiment, self._settings
        spec_path = save_spec(self._store, self._spec)
        instance_type = self._resources.instance_type or settings.instance_type
        stopping = {"MaxRuntimeInSeconds": int(settings.timeout.total_seconds())}
        if settings.spot:
            stopping["MaxWaitTimeInSeconds"] = int(self._max_wait.total_seconds())
        has_local_disks = _LOCAL_DISKS.match(instance_type)
        return {
            "TrainingJobName": name,
            "AlgorithmSpecification": {"TrainingImage": experiment.aws.image, "TrainingInputMode": "File"},
            "RoleArn": experiment.aws.role,
            "HyperParameters": {"spec": spec_path, "output": self.output},
            "InputDataConfig": self._channels(name, spec_path),
            # SageMaker adds the job's name to the path.
            "OutputDataConfig": {
                "S3OutputPath": str(self._store.root / SCRATCH_FOLDER),
                **encryption(experiment.aws, "KmsKeyId"),
            },
            "ResourceConfig": {
                "InstanceType": instance_type,
                "InstanceCount": 1,
                "VolumeSizeInGB": settings.volume_gb,
                **({} if has_local_disks else encryption(experiment.aws, "VolumeKmsKeyId")),
            },
            "StoppingCondition": stopping,
            "EnableManagedSpotTraining": settings.spot,
            "EnableNetworkIsolation": True,  # all that the job needs comes through its channels
            "Tags": tags(experiment),
            **network(experiment.aws),
            **self._checkpoints(),
        }

    def _checkpoints(self) -> dict[str, Any]:
        """Give all jobs of a trial one prefix for checkpoints, so that each finds what the last one left."""
        if not getattr(self._spec, "trial", None):
            return {}
        return {"CheckpointConfig": {"S3Uri": f"{TrialFolder(self._store.root, self.output).synced}/"}}

    def _channels(self, name: str, spec_path: str) -> list[dict[str, Any]]:
        root, parent = self._store.root, getattr(self._spec, "parent", None)
        inputs = [output for output in self._spec.inputs if output != parent]
        manifest = transfer.scratch(self._store, name) / "inputs.manifest"
        paths = [spec_path, *transfer.input_paths(self._store, inputs)]
        manifest.replace(json.dumps([{"prefix": f"{root}/"}, *paths]).encode())
        channels = [_channel("store", "ManifestFile", str(manifest))]
        if parent:
            channels.append(_channel("parent", "S3Prefix", f"{root / folder_of(parent)}/"))
        return channels


def _channel(name: str, kind: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": kind, "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}
