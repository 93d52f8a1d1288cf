"""Immutable outputs. Each attempt writes to its own folder, and one manifest says which one counts."""

import hashlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel

from banditflow.errors import DataError
from banditflow.storage.caches import memoized
from banditflow.storage.digests import DIGEST, checksum
from banditflow.storage.location import RESTORE, ListedFile, Location
from banditflow.storage.parquet import MissingFileError
from banditflow.storage.rewriting import BusyFileError, require_unchanged, rewrite
from banditflow.store.erased import Erased
from banditflow.store.erased_outputs import content_without_erased
from banditflow.store.ledger.format import FORMAT, MANIFEST, read_stored

OUTPUT_ID = f"[a-z]+-{DIGEST}"  # a pattern: the output's kind, and the digest of its inputs
SCRATCH_FOLDER = "scratch"  # holds the files of remote jobs until their outputs are published


def folder_of(output_id: str) -> str:
    """Return an output's folder, relative to the store: join-1a2b is in joins/join-1a2b."""
    kind = output_id.partition("-")[0]
    plural = "batches" if kind == "batch" else f"{kind}s"
    return f"{plural}/{output_id}"


def manifest_first(files: Iterable[ListedFile]) -> list[ListedFile]:
    """Sort an output's files in the order in which to change or delete them."""
    return sorted(files, key=lambda entry: entry.location.name != MANIFEST)


class Manifest(BaseModel):
    """The record that publishes an output: the attempt that counts, its files and the step's result."""

    format: int = FORMAT
    id: str
    attempt: str
    files: dict[str, str]  # from name to SHA-256, which is empty for a file that a service wrote in place
    result: dict[str, Any]

    def path(self, name: str) -> str:
        """Return the path of one of the output's files, relative to the store."""
        return f"{folder_of(self.id)}/{self.attempt}/{name}"


class Outputs:
    """Publishes and finds the outputs under one root."""

    def __init__(self, root: Location) -> None:
        self._root = root

    def find(self, output_id: str) -> Manifest | None:
        """Return an output's manifest, or None if it has not been published."""
        return read_stored(Manifest, self._manifest(output_id))

    def get(self, output_id: str) -> Manifest:
        """Return an output's manifest, or raise DataError."""
        if manifest := self.find(output_id):
            return manifest
        raise DataError(f"{output_id} is not in the store: {self._manifest(output_id)} is missing.")

    def publish(
        self, output_id: str, folder: Path, result: BaseModel, attempt: str = "", in_place: Sequence[str] = ()
    ) -> Manifest:
        """Store a folder as this output. Return the manifest that won, which may be another attempt's.

        The files `in_place` lie in the attempt's folder already.
        """
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        manifest = Manifest(
            id=output_id,
            attempt=attempt or uuid.uuid4().hex[:12],
            files={name: checksum(path) for name, path in files.items()} | dict.fromkeys(in_place, ""),
            result=result.model_dump(mode="json"),
        )
        for name, path in files.items():
            (self._root / manifest.path(name)).replace(path)
        self.create(manifest)
        if output_id.startswith("import-"):  # for a join, its runner does this
            self.remove_erased(output_id)
        return self.get(output_id)

    def create(self, manifest: Manifest) -> None:
        """Publish files that lie in their attempt's folder, unless another attempt has been published."""
        self._manifest(manifest.id).create(manifest.model_dump_json(indent=1).encode())

    def fetch(self, output_id: str, folder: Path) -> None:
        """Copy an output's files, and fail unless each is exactly as published."""
        manifest = self.get(output_id)
        for name, expected_checksum in manifest.files.items():
            source, target = self._root / manifest.path(name), folder / name
            if not target.resolve().is_relative_to(folder.resolve()):
                raise DataError(f"The manifest of {output_id} names a file outside its folder: {name!r}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                source.download(target)
            except FileNotFoundError:
                raise DataError(f"{source} is missing. {RESTORE}") from None
            if expected_checksum and checksum(target) != expected_checksum:
                raise DataError(f"{source} fails its checksum. {RESTORE}")

    @contextmanager
    def fetched(self, output_id: str) -> Iterator[Path]:
        """Yield a temporary folder into which an output has been fetched."""
        with TemporaryDirectory(prefix="banditflow-") as folder:
            self.fetch(output_id, Path(folder))
            yield Path(folder)

    def verify(self, output_id: str) -> None:
        """Fail as `fetch` does. The files are read again only if their listing has changed."""

        def check() -> None:
            with self.fetched(output_id):
                pass

        files = (self._root / folder_of(output_id)).walk()
        memoized(tuple((str(file.location), file.size, file.version) for file in files), check)

    def rewrite(self, output_id: str, listed: ListedFile, content: bytes) -> None:
        """Change one of an output's files, for an erasure.

        The manifest goes first, so that a rewrite which was cut off is done again.
        """
        require_unchanged(listed)
        self._update_checksum(output_id, listed.location, content)
        rewrite(listed, content)

    def remove_erased(self, output_id: str) -> None:
        """Take erased units out of an output that may have been published after an erasure had passed."""
        if not (erased := Erased(self._root)):
            return
        attempt = self._root / folder_of(output_id) / self.get(output_id).attempt
        for listed in (*self._manifest(output_id).entries(), *attempt.walk()):
            with suppress(BusyFileError, FileNotFoundError, MissingFileError):  # an erasure got there first
                file = listed.location
                if (content := content_without_erased(output_id, file, erased)) is not None:
                    self.rewrite(output_id, listed, content)
                else:  # an erasure may have changed it before there was a manifest
                    self._update_checksum(output_id, file, file.read_existing())

    def _update_checksum(self, output_id: str, file: Location, content: bytes) -> None:
        """Put the checksum of a file's content in its manifest, if the manifest has one for that file."""
        manifest = self.find(output_id)
        new_checksum = hashlib.sha256(content).hexdigest()
        if not manifest or file != self._root / manifest.path(file.name):
            return
        if manifest.files.get(file.name) not in (None, "", new_checksum):
            manifest.files[file.name] = new_checksum
            [listed] = self._manifest(output_id).entries()
            rewrite(listed, manifest.model_dump_json(indent=1).encode())

    def _manifest(self, output_id: str) -> Location:
        return self._root / folder_of(output_id) / MANIFEST
