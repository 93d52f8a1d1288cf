"""A model as one archive, which answers without its store."""

import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from banditflow.errors import ConfigError, DataError
from banditflow.learners.base import Contexts, Features
from banditflow.learners.policy import Policy
from banditflow.store.location import Location
from banditflow.store.records import FORMAT, Model, Record, require_known_format
from banditflow.store.store import Store

_ABOUT, _FILES = "about.json", "model"


class _About(Record):
    format: int = FORMAT
    experiment: str
    actions: tuple[int | str, ...] | None
    model: Model


def export(store: Store, model: Model, target: Location) -> list[str]:
    """Write the archive, once the model has passed its checks. Gives the names in it."""
    about = _About(experiment=store.experiment.name, actions=store.experiment.actions, model=model)
    with TemporaryDirectory(prefix="banditflow-") as name:
        folder = Path(name)
        store.outputs.fetch(model.id, folder / _FILES)
        Policy.load(folder / _FILES)
        (folder / _ABOUT).write_text(about.model_dump_json(indent=1), encoding="utf-8")
        with tarfile.open(packed := folder / "packed", "w:gz") as archive:
            for part in (_ABOUT, _FILES):
                archive.add(folder / part, part)
            names = [member.name for member in archive.getmembers() if member.isfile()]
        target.replace(packed.read_bytes())
    return names


class ExportedModel:
    """What `banditflow export` wrote. It logs nothing, and does not follow the experiment."""

    def __init__(self, archive: str | Path) -> None:
        with TemporaryDirectory(prefix="banditflow-") as folder:
            try:
                with tarfile.open(archive, "r:gz") as packed:
                    packed.extractall(folder, filter="data")
                about = _About.model_validate_json(Path(folder, _ABOUT).read_bytes())
            except (OSError, EOFError, ValueError, tarfile.TarError) as error:
                raise DataError(
                    f"{archive} is not a whole archive from `banditflow export`: {error}"
                ) from None
            require_known_format(about.format, archive)
            self._policy = Policy.load(Path(folder, _FILES))
        self.model_id, self._actions = about.model.id, about.actions

    def probabilities(
        self,
        observation: Features,
        actions: Sequence[int | str] | None = None,
        action_features: Mapping[str, Features] | None = None,
    ) -> dict[int | str, float]:
        """Of `actions`; by default, of those with features, or else the experiment's."""
        eligible = list(dict.fromkeys(actions or action_features or self._actions or ()))
        if not eligible:
            raise ConfigError(f"The experiment of {self.model_id} lists no actions. Give `actions`.")
        menu = tuple(map(str, eligible))
        described = [action_features.get(action, ()) for action in menu] if action_features else None
        [row] = self._policy.probabilities(Contexts([observation], [menu], [described]))
        return dict(zip(eligible, row.tolist(), strict=True))
