"""Move a job's inputs to another machine, and its output back. Only the job's task publishes the output."""

import tarfile
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from banditflow.config.trials import Resources
from banditflow.errors import ConfigError, NoRowsError
from banditflow.jobs.evaluate.spec import EvaluateSpec
from banditflow.jobs.spec import Spec, load_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.storage.location import Location
from banditflow.store.catalogues import with_bases
from banditflow.store.ledger.format import MANIFEST
from banditflow.store.outputs import SCRATCH_FOLDER, folder_of
from banditflow.store.store import Store, StoreFiles

_SPECS_BY_PREFIX: dict[str, type[Spec]] = {kind.prefix: kind for kind in (TrainSpec, EvaluateSpec)}
_REPORT, _FILES = "report.json", "files"
_ARCHIVE = "output/model.tar.gz"  # as SageMaker names it
PERMANENT = "A retry would not help: "  # a job can only return text, so this prefix marks a BanditflowError


class _JobReport(BaseModel):
    result: dict[str, Any] = {}
    no_rows: str | None = None  # the message of a NoRowsError, which is not a failure of the job


def scratch(files: StoreFiles, job: str) -> Location:
    """Return the folder that holds one job's inputs and output until the output is published."""
    return files.root / SCRATCH_FOLDER / job


def input_paths(files: StoreFiles, outputs: Iterable[str]) -> list[str]:
    """List every path in the store that is needed to read these outputs."""
    manifests = list(filter(None, map(files.outputs.find, outputs)))
    versions = (version for manifest in manifests for version in manifest.result.get("catalogues", ()))
    catalogues = sorted(with_bases(files, versions))
    manifests += filter(None, map(files.outputs.find, catalogues))
    paths = []
    for manifest in manifests:
        paths += [f"{folder_of(manifest.id)}/{MANIFEST}", *map(manifest.path, manifest.files)]
    return paths


def run(files: StoreFiles, spec_path: str, output: str, folder: Path) -> None:
    """Run a stored spec, and leave its files and its report in `folder`."""
    advice = f"The banditflow here does not read {spec_path} as Airflow's wrote it. Give both one version."
    try:
        spec = load_spec(files, _SPECS_BY_PREFIX[output.partition("-")[0]], spec_path)
    except (KeyError, ValidationError) as error:
        raise ConfigError(f"{advice} {error}") from None
    if spec.id != output or spec.version != type(spec).model_fields["version"].default:
        raise ConfigError(advice)
    (folder / _FILES).mkdir(parents=True, exist_ok=True)
    try:
        report = _JobReport(result=spec.run(files, folder / _FILES).model_dump(mode="json"))
    except NoRowsError as error:
        report = _JobReport(no_rows=str(error))
    (folder / _REPORT).write_text(report.model_dump_json(), encoding="utf-8")


def run_and_deliver(files: StoreFiles, spec_path: str, output: str, job: str) -> None:
    """Run a spec on a machine that reaches the store, and upload the output as SageMaker would."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        output_folder, packed = Path(folder, "output"), Path(folder, "packed")
        run(files, spec_path, output, output_folder)
        with tarfile.open(packed, "w:gz") as archive:
            archive.add(output_folder, ".")
        (scratch(files, job) / _ARCHIVE).replace(packed)


class SpecWork:
    """A spec that another machine runs. Ray and SageMaker each add how to submit it."""

    def __init__(self, store: Store, spec: Spec) -> None:
        self._store, self._spec, self.output = store, spec, spec.id
        self._resources = spec.resources if isinstance(spec, TrainSpec) else Resources()

    def collect(self, name: str, handle: str) -> None:
        """Publish the archive that the job delivered, and delete the job's working files."""
        job_folder = scratch(self._store, name)
        with TemporaryDirectory(prefix="banditflow-") as folder:
            with (
                (job_folder / _ARCHIVE).open() as packed,
                tarfile.open(fileobj=packed, mode="r|gz") as archive,
            ):
                archive.extractall(folder, filter="data")
            report = _JobReport.model_validate_json(Path(folder, _REPORT).read_bytes())
            if report.no_rows:
                raise NoRowsError(report.no_rows)
            result = RootModel[dict[str, Any]](report.result)
            self._store.outputs.publish(self.output, Path(folder, _FILES), result)
        job_folder.remove_tree()
