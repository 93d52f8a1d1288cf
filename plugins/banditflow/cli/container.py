"""The entry point on other machines: SageMaker's `train` and `serve`, and `job` for Ray."""

import json
import logging
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.backends import transfer
from banditflow.errors import BanditflowError, ConfigError
from banditflow.formatting import escape_controls, log_to_terminal
from banditflow.store.checkpoints import TrialFolder
from banditflow.store.outputs import folder_of
from banditflow.store.store import StoreFiles


def train(base: Path) -> None:
    """Run a spec as a SageMaker training job, whose files lie under `base`."""
    try:
        hyperparameters = json.loads((base / "input/config/hyperparameters.json").read_bytes())
        print(f"Making {hyperparameters['output']}.", flush=True)
        with TemporaryDirectory(prefix="banditflow-") as store:
            _link_channels(base / "input/data", hyperparameters["spec"], Path(store))
            _link_checkpoints(base / "checkpoints", StoreFiles(store), hyperparameters["output"])
            transfer.run(
                StoreFiles(store), hyperparameters["spec"], hyperparameters["output"], base / "model"
            )
    except Exception as error:
        prefix = transfer.PERMANENT if isinstance(error, BanditflowError) else f"{type(error).__name__}: "
        (base / "output").mkdir(parents=True, exist_ok=True)
        (base / "output/failure").write_text(f"{prefix}{error}", encoding="utf-8")
        raise


def serve() -> None:
    """Serve the experiment that the environment names, as a SageMaker endpoint."""
    from banditflow.backends.aws.endpoint import EXPERIMENT_VARIABLE
    from banditflow.serving import process
    from banditflow.storage.location import Location

    address = os.environ.get(EXPERIMENT_VARIABLE)
    content = address and Location.of(address).read()
    if not content:
        raise ConfigError(f"{EXPERIMENT_VARIABLE} is {address!r}: give the address of an experiment's file.")
    with TemporaryDirectory(prefix="banditflow-") as folder:
        config = Path(folder, "experiment.yaml")
        config.write_bytes(content)
        host = os.environ.get("BANDITFLOW_HOST", "127.0.0.1")
        port = os.environ.get("SAGEMAKER_BIND_TO_PORT", 8080)
        # SageMaker checks each caller with IAM, and cannot send a token.
        process.serve([config], host, int(port), workers=len(os.sched_getaffinity(0)), guarded=True)


def _link_channels(channels: Path, spec_path: str, store: Path) -> None:
    """Link the channels' files into the shape of the store that they came from."""
    shutil.copytree(channels / "store", store, copy_function=os.symlink, dirs_exist_ok=True)
    if (channels / "parent").is_dir():
        parent = json.loads((store / spec_path).read_bytes())["parent"]
        shutil.copytree(channels / "parent", store / folder_of(parent), copy_function=os.symlink)


def _link_checkpoints(synced: Path, files: StoreFiles, output: str) -> None:
    """Link the trial's checkpoints to the folder that SageMaker syncs to S3, and restores for each job."""
    link = Path(TrialFolder(files.root, output).synced.path)
    link.parent.mkdir(parents=True)
    synced.mkdir(exist_ok=True)
    link.symlink_to(synced)


def main() -> None:
    """Run what the arguments name."""
    log_to_terminal("%(levelname)s:     %(message)s")
    logging.getLogger().setLevel(logging.INFO)
    try:
        match sys.argv[1:]:
            case ["train"]:
                train(Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml")))
            case ["serve"]:
                serve()
            case ["job", store, spec_path, output, name]:
                transfer.run_and_deliver(StoreFiles(store), spec_path, output, name)
            case arguments:
                raise ConfigError(f"The arguments are {arguments}: give train or serve.")
    except BanditflowError as error:
        sys.exit(escape_controls(f"{transfer.PERMANENT}{error}"))


if __name__ == "__main__":
    main()
