"""A store's folder, and the places that are named from it."""

from banditflow.storage.location import Location
from banditflow.storage.session import Session


class Root:
    def __init__(self, url: str, session: Session | None = None) -> None:
        self._url, self.session = url, session or Session()
        self.root = Location.of(url, self.session)
        self.cache = self.root / "cache"

    def name_of(self, url: str) -> str:
        """A place as it is recorded: relative if it lies in the store, so that the store can be moved."""
        return url.removeprefix(f"{self._url}/")

    def locate(self, name: str) -> Location:
        return Location.of(name, self.session) if name.startswith("/") or "://" in name else self.root / name
