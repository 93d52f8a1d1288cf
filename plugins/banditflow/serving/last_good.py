"""A local copy of what was last served, so that a restart does not need the store."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import RootModel

from banditflow.serving.spool import locked
from banditflow.store.location import Location
from banditflow.store.outputs import Outputs, folder_of
from banditflow.store.records import Serving


class LastGood:
    def __init__(self, folder: Path) -> None:
        self._folder, self._record = folder, Location.of(str(folder / "serving.json"))
        self.outputs = Outputs(Location.of(str(folder)))

    def recall(self) -> Serving | None:
        kept = self._record.read()
        return Serving.model_validate_json(kept) if kept else None

    def keep(self, serving: Serving, source: Outputs) -> None:
        if self.recall() == serving:
            return
        self._folder.mkdir(exist_ok=True)
        wanted = serving.models
        with locked(self._folder / "keeping.lock"):
            for model_id in wanted:
                if not self.outputs.find(model_id):
                    with TemporaryDirectory(prefix="banditflow-") as copy:
                        source.fetch(model_id, Path(copy))
                        self.outputs.publish(model_id, Path(copy), RootModel[dict[str, Any]]({}))
            self._record.replace(serving.model_dump_json().encode())
            for old in set(self._folder.glob("*/*")) - {self._folder / folder_of(each) for each in wanted}:
                shutil.rmtree(old)
