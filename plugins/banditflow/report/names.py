"""What the Learning page calls actions and models."""

from collections import Counter
from collections.abc import Collection, Mapping

from banditflow.store.catalogues import Catalogue, logged_menu_features
from banditflow.store.ledger.records import BASELINE
from banditflow.store.ledger.state import State
from banditflow.store.store import Store

TITLE_COLUMNS = ("title", "name")
SHORT_LENGTH = 40


def name_of(state: State, model_id: str | None) -> str:
    """Return what the pages call a model."""
    if model_id == BASELINE:
        return "the application's rule"
    return state.numbered(model_id) if model_id else "random actions"


def titles(store: Store, ids: Collection[str]) -> dict[str, str]:
    """Return the titles of these items, as far as the catalogue's stored version has any."""
    if not (store.experiment.catalogue and ids and (version := Catalogue(store).last_good())):
        return {}
    [items] = logged_menu_features(store, [version], [tuple(ids)])
    by_id = {}
    for item_id, features in zip(ids, items or (), strict=False):
        columns = {name.lower(): value for name, value in dict(features).items()}
        if title := next(filter(None, map(columns.get, TITLE_COLUMNS)), None):
            by_id[item_id] = str(title)
    return by_id


class ActionNames:
    """The names of some actions. No two actions have the same name, in full or in short."""

    def __init__(self, ids: Collection[str], titles_by_id: Mapping[str, str]) -> None:
        self._titles = titles_by_id
        self._uses = Counter(map(_shortened, {titles_by_id.get(action, action) for action in ids}))

    def full(self, action: str) -> str:
        """Return the action's id, after its title if it has one."""
        title = self._titles.get(action, action)
        return action if title == action else f"{title} ({action})"

    def short(self, action: str) -> str:
        """Return the name without its middle, unless only the middle tells it from another."""
        short = _shortened(title := self._titles.get(action, action))
        if self._uses[short] > 1:
            return self.full(action)
        return short if title == action else f"{short} ({action})"


def _shortened(name: str) -> str:
    half = SHORT_LENGTH // 2
    return name if len(name) <= SHORT_LENGTH else f"{name[:half]}…{name[-half:]}"
