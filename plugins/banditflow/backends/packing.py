"""A job's inputs and output on their way to and from a machine that cannot write to the store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, RootModel, ValidationError

from banditflow.errors import ConfigError
from banditflow.jobs.evaluate import EvaluateSpec
from banditflow.jobs.spec import Spec, load_spec
from banditflow.jobs.train import NoRowsError, TrainSpec
from banditflow.store.outputs import folder_of
from banditflow.store.store import Files

_KINDS: dict[str, type[Spec]] = {kind.prefix: kind for kind in (TrainSpec, EvaluateSpec)}
_REPORT, _FILES = "report.json", "files"


class _Report(BaseModel):
    result: dict[str, Any] = {}
    no_rows: str | None = None  # an answer, not a failure of the job


def files_of(files: Files, outputs: Iterable[str]) -> list[str]:
    """Every path in the store that reading these outputs takes."""
    return [
        path
        for manifest in filter(None, map(files.outputs.find, outputs))
        for path in (f"{folder_of(manifest.id)}/manifest.json", *map(manifest.path, manifest.files))
    ]


def run(files: Files, spec_path: str, output: str, folder: Path) -> None:
    """Run a stored spec, and leave in `folder` what `publish` takes."""
    advice = f"This image's banditflow does not read {spec_path} as Airflow's wrote it. Rebuild the image."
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


def publish(files: Files, spec: Spec, folder: Path) -> None:
    report = _Report.model_validate_json((folder / _REPORT).read_bytes())
    if report.no_rows:
        raise NoRowsError(report.no_rows)
    files.outputs.publish(spec.id, folder / _FILES, RootModel[dict[str, Any]](report.result))
