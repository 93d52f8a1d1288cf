"""A model as one archive, which answers without its store."""

import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field

from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError
from banditflow.features.arrays import Features
from banditflow.learners.policy import ModelPolicy
from banditflow.serving.requests import DecisionRequest, validated
from banditflow.serving.resolved_request import resolve_request
from banditflow.storage.location import Location
from banditflow.store.catalogue_files import ITEMS_FILE, as_parquet, read_file
from banditflow.store.catalogues import items_in_use
from banditflow.store.ledger.format import FORMAT, Record, parse_stored
from banditflow.store.ledger.records import Model
from banditflow.store.store import Store
from banditflow.values import as_action_features, as_names, as_observation

_ABOUT, _FILES, _CATALOGUE = "about.json", "model", "catalogue"


class _About(Record):
    format: int = FORMAT
    experiment: str
    actions: tuple[int | str, ...] | None
    model: Model
    max_share: dict[str, float] = Field(default_factory=dict)


def export(store: Store, model: Model, target: Location) -> list[str]:
    """Write a model's archive, and return the names of the files in it."""
    about = _About(
        experiment=store.experiment.name,
        actions=store.experiment.actions,
        model=model,
        max_share=store.experiment.max_share,
    )
    with TemporaryDirectory(prefix="banditflow-") as name:
        folder = Path(name)
        store.outputs.fetch(model.id, folder / _FILES)
        ModelPolicy.withhold_rows(folder / _FILES)
        (folder / _ABOUT).write_text(about.model_dump_json(indent=1), encoding="utf-8")
        parts = [_ABOUT, _FILES]
        if items := items_in_use(store):
            (folder / _CATALOGUE).mkdir()
            (folder / _CATALOGUE / ITEMS_FILE).write_bytes(as_parquet(items))
            parts.append(_CATALOGUE)
        with tarfile.open(packed := folder / "packed", "w:gz") as archive:
            for part in parts:
                archive.add(folder / part, part)
            names = [member.name for member in archive.getmembers() if member.isfile()]
        target.replace(packed.read_bytes())
    return names


class ExportedModel:
    """A model that `banditflow export` wrote. It logs nothing, and does not follow the experiment.

    :param archive: The .tar.gz file.
    """

    def __init__(self, archive: str | Path) -> None:
        with TemporaryDirectory(prefix="banditflow-") as folder:
            try:
                with tarfile.open(archive, "r:gz") as packed:
                    packed.extractall(folder, filter="data")
                about = parse_stored(_About, Path(folder, _ABOUT).read_bytes(), archive)
            except (OSError, EOFError, ValueError, tarfile.TarError) as error:
                raise DataError(
                    f"{archive} is not a whole archive from `banditflow export`: {error}"
                ) from None
            self._policy = ModelPolicy.load(Path(folder, _FILES)).limited_to(about.max_share)
            items = Path(folder, _CATALOGUE, ITEMS_FILE)
            self._items = read_file(items) if items.exists() else None
        self.model_id = about.model.id
        self._experiment = Experiment.model_construct(name=about.experiment, store="", actions=about.actions)

    def probabilities(
        self,
        observation: Features,
        actions: Sequence[int | str] | None = None,
        action_features: Sequence[Features] | Mapping[Any, Features] | None = None,
    ) -> dict[int | str, float]:
        """Return the probability with which the model takes each action.

        :param observation: Features, as /decide takes them.
        :param actions: The eligible ones. By default those with features, or the experiment's, or all items.
            Of over 1,000 items, only a shortlist is returned. An item that fails `catalogue.where` gets 0.
        :param action_features: Features of each action, in their order or by name.
        """
        if actions is None and isinstance(action_features, Mapping) and not self._items:
            actions = list(action_features)  # so that whole numbers come back as such
        body = {
            "observation": as_observation(observation),
            "actions": as_names(actions) or None,
            "action_features": as_action_features(action_features),
        }
        request = validated(DecisionRequest, body)
        resolved = resolve_request(request, self._experiment, self._items)
        listed: Sequence[int | str] = request.actions or self._experiment.actions or ()
        if items := self._items:
            if unknown := [action for action in listed if str(action) not in items.rows]:
                raise ConfigError(f"{unknown[0]!r} is not in the catalogue that was exported. Export again.")
            if not (listed or resolved.to_shortlist):
                listed = items.ids
        probabilities = dict.fromkeys(listed, 0.0)
        if not resolved.is_empty:
            contexts = resolved.contexts_for(self._policy)
            [row] = self._policy.probabilities(contexts).tolist()
            probabilities |= zip(resolved.menu or contexts.actions[0], row, strict=True)
        return probabilities
