"""What the Learning page calls actions."""

from collections import Counter
from collections.abc import Mapping

SHORT_LENGTH = 40


class ActionNames:
    """The names of some actions, from their titles. No two have the same name, in full or in short."""

    def __init__(self, titles: Mapping[str, str]) -> None:
        self._titles = titles
        self._uses = Counter(map(_shortened, set(titles.values())))

    def full(self, action: str) -> str:
        """Return the action's id, after its title if it has one."""
        title = self._titles[action]
        return action if title == action else f"{title} ({action})"

    def short(self, action: str) -> str:
        """Return the name without its middle, unless only the middle tells it from another."""
        short = _shortened(title := self._titles[action])
        if self._uses[short] > 1:
            return self.full(action)
        return short if title == action else f"{short} ({action})"


def _shortened(name: str) -> str:
    half = SHORT_LENGTH // 2
    return name if len(name) <= SHORT_LENGTH else f"{name[:half]}…{name[-half:]}"
