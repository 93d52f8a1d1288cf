"""A local copy of what was last served, so that a restart does not need the store."""

import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import RootModel, ValidationError

from banditflow.learners.items import Items
from banditflow.serving.spool import locked
from banditflow.storage.location import Location
from banditflow.store.catalogues import as_parquet, from_parquet
from banditflow.store.ledger.records import Serving
from banditflow.store.outputs import Outputs, folder_of

log = logging.getLogger(__name__)


class LastGood:
    """The deployment, its models and the catalogue, copied into a folder of the spool."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._record = folder, Location.of(str(folder / "serving.json"))
        self.outputs = Outputs(Location.of(str(folder)))
        self._items, self._saved_version = folder / "catalogue.parquet", ""

    def load_items(self) -> Items | None:
        """Return the saved catalogue, if there is one."""
        return from_parquet(self._items) if self._items.exists() else None

    def save_items(self, items: Items) -> None:
        """Save the catalogue, unless this version is saved already."""
        if items.version != self._saved_version:
            Location.of(str(self._items)).replace(as_parquet(items))
            self._saved_version = items.version

    def load(self) -> Serving | None:
        """Return the saved deployment, if there is one. Its models are in `outputs`."""
        saved = self._record.read()
        try:
            return Serving.model_validate_json(saved) if saved else None
        except ValidationError:
            log.warning("%s is damaged. It is written anew once the store can be read.", self._record)
            return None

    def save(self, serving: Serving, source: Outputs) -> None:
        """Save a deployment with its models, and delete the models of earlier ones."""
        if self.load() == serving:
            return
        self.folder.mkdir(exist_ok=True)
        wanted = serving.models
        with locked(self.folder / "keeping.lock"):
            if (saved := self.load()) and saved.revision > serving.revision:  # another worker is ahead
                return
            for model_id in wanted:
                if not self.outputs.find(model_id):
                    with TemporaryDirectory(prefix="banditflow-") as copy:
                        source.fetch(model_id, Path(copy))
                        self.outputs.publish(model_id, Path(copy), RootModel[dict[str, Any]]({}))
            self._record.replace(serving.model_dump_json().encode())
            for old in set(self.folder.glob("*/*")) - {
                self.folder / folder_of(model_id) for model_id in wanted
            }:
                shutil.rmtree(old)
