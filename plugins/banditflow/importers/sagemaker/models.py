"""Adopt a model.tar.gz of the SageMaker RL orchestrator as a model of this experiment."""

import re
import tarfile
import zlib
from datetime import datetime
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

from banditflow.config.learner import LegacyConfig
from banditflow.errors import ConfigError, DataError
from banditflow.jobs.train.spec import TrainResult, settings_digest
from banditflow.learners.base import Contexts
from banditflow.learners.policy import ModelPolicy
from banditflow.learners.sagemaker_vw import METADATA_FILE, MODEL_FILE, read_metadata
from banditflow.storage.digests import checksum, digest
from banditflow.storage.location import Location
from banditflow.store.ledger.records import ELSEWHERE, Learned, Model
from banditflow.store.store import Store
from banditflow.times import EPOCH, from_ms

MAX_MEMBERS = 1000
MAX_UNPACKED_BYTES = 2**30
# Arbitrary observations, on which a model is tried before it is adopted.
_PROBE_OBSERVATIONS = [
    [(-1) ** (row * place) * (1 + (row + place) % 3) / 2 for place in range(16)] for row in range(8)
]


class Archive(NamedTuple):
    """What an archive's metadata says of its model."""

    arms: int
    learner: LegacyConfig


def is_archive(location: Location) -> bool:
    """Return whether a file's name says that it is a model archive."""
    return location.name.lower().endswith((".tar.gz", ".tgz"))


def learned_until(name: str, otherwise: datetime) -> datetime:
    """Return the time in an old model's id, at which its training began, or `otherwise` if it has none."""
    stamps = re.findall(r"-model-id-(\d{10})\b", name)
    return from_ms(int(stamps[-1]) * 1000) if stamps else otherwise


def unpack(location: Location, folder: Path) -> Archive:
    """Copy the model and its metadata into `folder`. No path or link in the archive is followed."""
    try:
        with location.open() as file, tarfile.open(fileobj=file, mode="r|gz") as archive:
            size = 0
            for count, member in enumerate(archive, 1):
                size += member.size
                if size > MAX_UNPACKED_BYTES or count > MAX_MEMBERS:
                    raise DataError(f"it holds over 1 GiB or {MAX_MEMBERS} files.")
                name = PurePosixPath(member.name).name
                if name in (MODEL_FILE, METADATA_FILE) and member.isfile():
                    if (folder / name).exists():
                        raise DataError(f"it holds {name} twice.")
                    content = archive.extractfile(member)
                    assert content
                    (folder / name).write_bytes(content.read())
        for name in (MODEL_FILE, METADATA_FILE):
            if not (folder / name).exists() or not (folder / name).stat().st_size:
                raise DataError(f"it holds no file {name}.")
        return Archive(*read_metadata((folder / METADATA_FILE).read_text(encoding="utf-8")))
    except FileNotFoundError:
        raise DataError(f"{location} does not exist.") from None
    except (DataError, tarfile.TarError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise DataError(f"{location} is not a usable model archive: {error}") from None


def adopt(store: Store, location: Location, until: datetime) -> Model:
    """Record the model, as one that may have learned any decision before `until`."""
    experiment = store.experiment
    with TemporaryDirectory(prefix="banditflow-") as name:
        folder = Path(name)
        arms, learner = unpack(location, folder)
        actions = tuple(str(arm) for arm in range(1, arms + 1))
        if experiment.actions and set(experiment.action_names) != set(actions):
            raise ConfigError(f"{location} chooses among the actions 1 to {arms}. Set `actions: {arms}`.")
        learner = learner.model_copy(update={"floor": experiment.learner.floor})
        model_id = f"model-{digest([checksum(folder / MODEL_FILE), learner.model_dump()])}"
        probes = Contexts(
            _PROBE_OBSERVATIONS, [actions] * len(_PROBE_OBSERVATIONS), [None] * len(_PROBE_OBSERVATIONS)
        )
        try:
            ModelPolicy.adopt(learner, folder, probes)
        except DataError as error:
            raise DataError(f"{location} is not a usable model archive: {error}") from None
        if not store.outputs.find(model_id):
            store.outputs.publish(model_id, folder, TrainResult(rows=0, reward_range=(0, 0)))
    if recorded := store.ledger.whole_state().models.get(model_id):
        return recorded
    model = Model(
        id=model_id,
        learner=learner.type,
        settings_digest=settings_digest(
            learner,
            experiment.train,
            experiment.rewards.cap,
            keep_outliers=experiment.rewards.keeps_outliers,
            features=experiment.features.given,
        ),
        parent=None,
        learned=[Learned(dataset=ELSEWHERE, start=EPOCH, end=until, split=1)],
        as_of=store.ledger.state().length,
        rows=0,
        reward_range=(0, 0),
    )
    store.ledger.add(model)
    return model
