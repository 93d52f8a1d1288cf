"""The files that a trial keeps outside the ledger: its metrics, checkpoints, tracebacks and heartbeat."""

import re
import tarfile
import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.storage.digests import checksum
from banditflow.storage.location import Location
from banditflow.store.ledger.format import FORMAT, parse_stored, read_stored
from banditflow.times import Instant, from_ms, now, to_ms

HEARTBEAT_INTERVAL = timedelta(seconds=5)
HEARTBEAT_TIMEOUT = timedelta(seconds=30)  # without a heartbeat, after which a worker counts as gone
MODEL, PROGRESS = "model", "progress.json"
_CHECKPOINT = re.compile(r"(\d{6})-([0-9a-f]{16})\.tar")
# SageMaker's sync ignores files with the first ending, and marks an upload's progress with the other two.
_IGNORED, _UPLOADING, _UPLOADED = ".sagemaker-ignore", ".sagemaker-uploading", ".sagemaker-uploaded"
Metrics = dict[str, float | None]  # None stands for NaN and infinity


class TrialProgress(BaseModel):
    """A trial's metrics so far, and how it ended."""

    format: int = FORMAT
    history: list[Metrics] = []  # one for each iteration
    lower_is_better: list[str] = []
    stopped_because: str | None = None
    kept: int | None = None  # the iteration whose checkpoint became the model

    def summary(self) -> dict[str, dict[str, float | None]]:
        """Return the last, best and mean value of each metric."""
        summary = {}
        for name in dict.fromkeys(name for metrics in self.history for name in metrics):
            reported = [metrics[name] for metrics in self.history if name in metrics]
            values = [value for value in reported if value is not None]
            best = (min if name in self.lower_is_better else max)(values, default=None)
            summary[name] = {"last": reported[-1], "best": best, "mean": fmean(values) if values else None}
        return summary


class Incident(BaseModel):
    """One failure or interruption of a trial."""

    format: int = FORMAT
    at: Instant
    counted: bool  # whether it counts against max_failures
    traceback: str


class TrialFolder:
    """One trial's folder in the store."""

    def __init__(self, root: Location, trial_id: str) -> None:
        self._folder = root / "trials" / trial_id
        self.synced = self._folder / "checkpoints"  # SageMaker syncs this folder, from which a job resumes

    def progress(self) -> TrialProgress:
        """Read the metrics so far."""
        advice = "Delete it: checkpoints hold the same."
        return read_stored(TrialProgress, self.synced / PROGRESS, advice) or TrialProgress()

    def report(self, progress: TrialProgress) -> None:
        """Store the metrics so far."""
        self._write(PROGRESS, progress.model_dump_json().encode())

    def checkpoints(self) -> list[tuple[int, Location]]:
        """List the checkpoints with their iterations, the latest first."""
        files = [
            entry.location for entry in self.synced.entries() if _CHECKPOINT.fullmatch(entry.location.name)
        ]
        return [(int(file.name[:6]), file) for file in sorted(files, key=str, reverse=True)]

    def save(self, progress: TrialProgress, save_model: Callable[[Path], None]) -> None:
        """Write a checkpoint as one file, named by its checksum, since SageMaker may copy it at any time."""
        with TemporaryDirectory(prefix="banditflow-") as name:
            folder = Path(name)
            (folder / MODEL).mkdir()
            save_model(folder / MODEL)
            (folder / PROGRESS).write_text(progress.model_dump_json(), encoding="utf-8")
            archive_path = folder / "packed"
            with tarfile.open(archive_path, "w") as archive:
                for member in (MODEL, PROGRESS):
                    archive.add(folder / member, member)
            self._write(f"{len(progress.history):06d}-{checksum(archive_path)[:16]}.tar", archive_path)

    def _write(self, name: str, content: bytes | Path) -> None:
        (self.synced / name).replace(content, temporary_suffix=_IGNORED)

    @contextmanager
    def unpacked(self, checkpoint: Location) -> Iterator[tuple[Path, TrialProgress]]:
        """Verify a checkpoint, and yield its model's folder and its progress."""
        with TemporaryDirectory(prefix="banditflow-") as name:
            folder = Path(name)
            archive_path = folder / "packed"
            archive_path.write_bytes(checkpoint.read() or b"")
            if checksum(archive_path)[:16] not in checkpoint.name:
                raise DataError("it fails its checksum.")
            with tarfile.open(archive_path) as archive:
                archive.extractall(folder, filter="data")
            yield folder / MODEL, parse_stored(TrialProgress, (folder / PROGRESS).read_bytes(), checkpoint)

    def prune(self, before: int, keep: Collection[int]) -> None:
        """Delete the checkpoints before an iteration, except those in `keep`.

        Later ones belong to another run of this trial, which is further on. Under SageMaker's sync, those
        that are uploading stay too, and so does the newest that is uploaded.
        """
        checkpoints = self.checkpoints()
        newest_uploaded = next((file for _, file in checkpoints if _has_marker(file, _UPLOADED)), None)
        for iteration, file in checkpoints:
            unwanted = iteration < before and iteration not in keep and file != newest_uploaded
            if unwanted and not _is_uploading(file):
                file.remove()

    def incidents(self) -> list[Incident]:
        """Read the incidents, the oldest first."""
        files = sorted((entry.location for entry in (self._folder / "incidents").entries()), key=str)
        advice = "Delete it: it only holds a traceback."
        incidents = (read_stored(Incident, file, advice) for file in files if file.name.endswith(".json"))
        return list(filter(None, incidents))

    def add(self, incident: Incident) -> None:
        """Store an incident."""
        name = f"{to_ms(now()):015d}-{uuid.uuid4().hex[:6]}.json"
        (self._folder / "incidents" / name).create(incident.model_dump_json().encode())

    def has_worker(self) -> bool:
        """Return whether the heartbeat is recent."""
        beat = (self._folder / "heartbeat").read()
        return bool(beat and beat.isdigit() and now() - from_ms(int(beat)) < HEARTBEAT_TIMEOUT)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Write the heartbeat while the block runs. A thread does it, since one iteration may take hours."""
        file, ended = self._folder / "heartbeat", threading.Event()

        def beat() -> None:
            while not ended.is_set():
                with suppress(OSError):  # the next beat may get through
                    file.replace(b"%d" % to_ms(now()))
                ended.wait(HEARTBEAT_INTERVAL.total_seconds())

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            file.remove()


def _has_marker(file: Location, ending: str) -> bool:
    return file.is_local and Path(file.path + ending).exists()


def _is_uploading(file: Location) -> bool:
    return not _has_marker(file, _UPLOADED) and _has_marker(file, _UPLOADING)
