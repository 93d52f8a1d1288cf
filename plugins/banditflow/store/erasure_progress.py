"""How far the store has been searched for erased units, and which files may still hold some."""

from typing import Literal

from pydantic import BaseModel

from banditflow.storage.caches import read_cache
from banditflow.storage.location import Location
from banditflow.store.erased import FOLDER

# Why a file may still hold an erased unit
SkipReason = Literal["unreadable", "busy", "denied", "old_version", "unlisted_versions", "link"]
_PROGRESS_FILE = "progress"
_PROBLEM_AND_ADVICE: dict[SkipReason, tuple[str, str]] = {
    "unreadable": ("These files could not be searched", "Mend or delete them"),
    "busy": ("These files are still being written", "Have their writer close them"),
    "denied": ("These files may not be changed", "Erase as their owner, or give this role the right"),
    "old_version": (
        "These old versions in the bucket could not be searched or deleted",
        "Delete them, or let this role read and delete versions",
    ),
    "unlisted_versions": (
        "The bucket's old versions may not be listed under",
        "Let this role list, read and delete versions",
    ),
    "link": ("These are links, which are not followed", "Erase the units where they lead"),
}


class ErasureProgress(BaseModel):
    """How far the store has been searched, and what is left to do. Times are epoch seconds."""

    version: str = ""  # the `Erased.version` for which every file has been searched once
    swept: float = 0  # the files that came into recent folders before this have been searched
    listed: float = 0  # the files that came into any folder before this have been searched
    left: dict[str, SkipReason] = {}  # by name in the store. Each run tries them again.
    waiting: list[str] = []  # files that were begun since the erasure, and are still being written
    soft_deleted_until: float = 0  # when the bucket drops its copies of what the last erasure changed

    @classmethod
    def load(cls, root: Location) -> "ErasureProgress":
        """Read the progress. If its file is missing or damaged, nothing counts as searched."""
        return read_cache(root / FOLDER / _PROGRESS_FILE, cls.model_validate_json) or cls()

    def save(self, root: Location) -> None:
        """Store the progress."""
        (root / FOLDER / _PROGRESS_FILE).replace(self.model_dump_json().encode())


def describe_left(left: dict[str, SkipReason]) -> str:
    """Return a sentence for each reason, with a few of its files and what to do."""
    sentences = []
    for reason, (problem, advice) in _PROBLEM_AND_ADVICE.items():
        if names := [name for name, its_reason in left.items() if its_reason == reason]:
            more = f"; and {len(names) - 5:,} more" if len(names) > 5 else ""
            sentences.append(f"{problem}: {'; '.join(names[:5])}{more}. {advice}.")
    return " ".join(sentences)
