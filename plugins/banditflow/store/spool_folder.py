"""Where this machine keeps a store's unshipped lines, its id and its last good model."""

import hashlib
import os
from pathlib import Path

from banditflow.store.store import Store

SPOOLS = "BANDITFLOW_SPOOLS"


def spool_folder(store: Store) -> Path:
    """By default it lies outside the store, so that it is there when the store is not."""
    experiment = store.experiment
    if experiment.serving.spool:
        return Path(experiment.serving.spool) / experiment.name
    spools = Path(os.environ.get(SPOOLS) or Path.home() / ".banditflow" / "spool")
    return spools / hashlib.sha256(experiment.store.encode()).hexdigest()[:16]


def spool_folders(store: Store) -> list[Path]:
    """Return each folder in which lines may wait. A local store may hold some that were spooled in it."""
    inside = Path(store.root.path, "spool")
    return [spool_folder(store), *([inside] if store.root.is_local and inside.is_dir() else [])]
