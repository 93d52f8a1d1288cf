"""Hashes for naming and checking content, and for random draws that can be repeated."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DIGEST = "[0-9a-f]{16}"  # the pattern of what `digest` returns


def digest(content: Any) -> str:
    """Return a short, stable hash of anything that can be written as JSON."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def checksum(path: Path) -> str:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def uniforms(experiment: str, keys: Iterable[str]) -> list[float]:
    """Return a number for each key that is uniform on [0, 1), and always the same for that key."""
    sha256, from_bytes = hashlib.sha256, int.from_bytes
    return [from_bytes(sha256(f"{experiment}\n{key}".encode()).digest()[:6]) / 2**48 for key in keys]


def holdout_numbers(experiment: str, unit_ids: Iterable[object]) -> list[float]:
    """Return a uniform number for each unit. The holdout is the units whose number is below its share."""
    return uniforms(experiment, (f"\nholdout\n{unit_id}" for unit_id in unit_ids))
