"""Find experiments' files, and read their YAML."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from banditflow.errors import ConfigError

MAX_FILE_BYTES = 1_000_000


class _RepeatedKeyError(Exception):
    pass


class _StrictLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _RepeatedKeyError(f"line {key.start_mark.line + 1}: {key.value!r} is given twice.")
            seen.add(str(key.value))
        return dict(super().construct_mapping(node, deep))


def read_yaml(path: Path) -> dict[str, Any]:
    """Read an experiment's file without validating its keys."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MB, too large for an experiment file.")
        content = yaml.load(path.read_bytes(), _StrictLoader)
    except _RepeatedKeyError as error:
        raise ConfigError(f"{path}, {error}") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Give the path of an experiment's YAML file.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Indent with spaces, and quote values that start with @ or *."
        raise ConfigError(f"{path}, line {line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}. Save it as YAML in UTF-8.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no experiment. It needs at least the keys 'name' and 'store'.")
    return content


def experiment_files(folder: Path) -> list[Path]:
    """List the YAML files in a folder."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the one that holds your experiments' YAML files.")
    files = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in files if path.suffix.lower() in (".yaml", ".yml"))
