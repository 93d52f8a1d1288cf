"""A job's inputs and output on their way to and from another machine. Only its task publishes."""

import tarfile
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from banditflow.errors import ConfigError, NoRowsError
from banditflow.jobs.evaluate.spec import EvaluateSpec
from banditflow.jobs.spec import Spec, load_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.storage.location import Location
from banditflow.store.outputs import folder_of
from banditflow.store.store import StoreFiles

_KINDS: dict[str, type[Spec]] = {kind.prefix: kind for kind in (TrainSpec, EvaluateSpec)}
_REPORT, _FILES = "report.json", "files"
_ARCHIVE = "output/model.tar.gz"  # as SageMaker names it
PERMANENT = "A retry would not help: "  # how a job marks a fault of the data or the settings


class _Report(BaseModel):
    result: dict[str, Any] = {}
    no_rows: str | None = None  # an answer, not a failure of the job


def scratch(files: StoreFiles, job: str) -> Location:
    """Where one job's inputs and outputs lie until they are published."""
    return files.root / "scratch" / job


def files_of(files: StoreFiles, outputs: Iterable[str]) -> list[str]:
    """Every path in the store that reading these outputs takes."""
    found = list(filter(None, map(files.outputs.find, outputs)))
    catalogues = sorted({version for each in found for version in each.result.get("catalogues", ())})
    return [
        path
        for manifest in (*found, *filter(None, map(files.outputs.find, catalogues)))
        for path in (f"{folder_of(manifest.id)}/manifest.json", *map(manifest.path, manifest.files))
    ]


def run(files: StoreFiles, spec_path: str, output: str, folder: Path) -> None:
    """Run a stored spec, and leave in `folder` what `collect` takes."""
    advice = f"The banditflow here does not read {spec_path} as Airflow's wrote it. Give both one version."
    try:
        spec = load_spec(files, _KINDS[output.partition("-")[0]], spec_path)
    except (KeyError, ValidationError) as error:
        raise ConfigError(f"{advice} {error}") from None
    if spec.id != output or spec.version != type(spec).model_fields["version"].default:
        raise ConfigError(advice)
    (folder / _FILES).mkdir(parents=True, exist_ok=True)
    try:
        report = _Report(result=spec.run(files, folder / _FILES).model_dump(mode="json"))
    except NoRowsError as nothing:
        report = _Report(no_rows=str(nothing))
    (folder / _REPORT).write_text(report.model_dump_json(), encoding="utf-8")


def run_and_deliver(files: StoreFiles, spec_path: str, output: str, job: str) -> None:
    """For a machine that reaches the store: do what SageMaker does around `run`."""
    with TemporaryDirectory(prefix="banditflow-") as folder:
        run(files, spec_path, output, made := Path(folder, "made"))
        with tarfile.open(packed := Path(folder, "packed"), "w:gz") as archive:
            archive.add(made, ".")
        (scratch(files, job) / _ARCHIVE).upload(packed)


def collect(files: StoreFiles, spec: Spec, job: str) -> None:
    place = scratch(files, job)
    with (
        TemporaryDirectory(prefix="banditflow-") as folder,
        (place / _ARCHIVE).open() as packed,
        tarfile.open(fileobj=packed, mode="r|gz") as archive,
    ):
        archive.extractall(folder, filter="data")
        _publish(files, spec, Path(folder))
    place.fs.rm(place.path, recursive=True)


def _publish(files: StoreFiles, spec: Spec, folder: Path) -> None:
    report = _Report.model_validate_json((folder / _REPORT).read_bytes())
    if report.no_rows:
        raise NoRowsError(report.no_rows)
    files.outputs.publish(spec.id, folder / _FILES, RootModel[dict[str, Any]](report.result))
