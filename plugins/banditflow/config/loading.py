"""Find experiments' files, and read their YAML."""

import codecs
import math
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from banditflow.config.section import FileSettings
from banditflow.config.variables import Placeholders, VariableError
from banditflow.errors import ConfigError

_UNCLOSED_BRACKETS = {
    "while parsing a flow sequence": "the [ on this line is not closed, or its list lacks a comma",
    "while parsing a flow mapping": "the { on this line is not closed, or its keys lack a comma",
}
COMMIT_FOLDER = r"(rev-)?[0-9a-f]{40}([0-9a-f]{24})?"  # as git-sync names a checkout
YAML_SUFFIXES = (".yaml", ".yml")
_COMMENT = re.compile(r"(^|\s)#.*")
_JINJA = re.compile(r"\{\{ *[^{}\d ][^{}]*\}\}|\{%[-+]? *[a-z]+ [^%]*%\}")  # but not SQL's '{{1,2},{3,4}}'


class _StrictLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Fills in variables, and refuses a repeated key, of which PyYAML would silently keep the last."""

    def __init__(self, path: Path, placeholders: Placeholders) -> None:
        super().__init__(placeholders.text_with_tokens)
        self._path, self._placeholders = path, placeholders

    def construct_text(self, node: yaml.ScalarNode) -> object:
        try:
            return self._placeholders.fill(node.value, quoted=bool(node.style))
        except VariableError as error:
            raise ConfigError(f"{self._path}, line {node.start_mark.line + 1}: {error}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            name = str(self.construct_text(key) if isinstance(key, yaml.ScalarNode) else key.value)
            if name in seen:
                raise ConfigError(f"{self._path}, line {key.start_mark.line + 1}: {name!r} is given twice.")
            seen.add(name)
        return dict(super().construct_mapping(node, deep))


_StrictLoader.add_constructor("tag:yaml.org,2002:str", _StrictLoader.construct_text)


def read_yaml(path: Path) -> FileSettings:
    """Read an experiment's file and fill in its variables, without validating its keys."""
    text = _read_text(
        path,
        if_missing="Give the path of an experiment's YAML file.",
        if_jinja="Write ${NAME} for an environment variable, and :start and :end for a query's times.",
        max_mb=1,
    )
    placeholders = Placeholders(text)
    try:
        content = _StrictLoader(path, placeholders).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        if error.context_mark and error.context in _UNCLOSED_BRACKETS:  # `line` is then a later one
            opened = f"line {error.context_mark.line + 1}: {_UNCLOSED_BRACKETS[error.context]}"
            raise ConfigError(f"{path}, {opened}. Line {line}: {error.problem}.") from None
        advice = "Indent with spaces, and quote values that start with @ or *."
        raise ConfigError(f"{path}, line {line}: {error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}. Save it as YAML in UTF-8.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds no experiment. It needs at least the keys 'name' and 'store'.")
    return FileSettings(content, placeholders.as_written)


def read_sql(path: Path) -> str:
    """Read the file of a query."""
    return _read_text(
        path,
        if_missing="`sql` is relative to the experiment's file.",
        if_jinja="Write :start and :end for the query's times.",
    )


def _read_text(path: Path, *, if_missing: str, if_jinja: str, max_mb: float = math.inf) -> str:
    """Read a file that a user has written, or raise a ConfigError with the advice for its fault."""
    try:
        if path.stat().st_size > max_mb * 1e6:
            raise ConfigError(f"{path} is over {max_mb} MB, too large for an experiment file.")
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. {if_missing}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}. Save it in UTF-8.") from None
    for number, line in enumerate(text.split("\n"), 1):
        if template := _JINJA.search(_COMMENT.sub("", line)):
            raise ConfigError(
                f"{path}, line {number}: {template[0][:80]} is Jinja, which is not rendered here, since "
                f"servers and commands read this file too. {if_jinja}"
            )
    return text


def experiment_files(folder: Path, *, may_be_empty: bool = False) -> list[Path]:
    """List the YAML files in a folder."""
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Give the one that holds your experiments' YAML files.")
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    files = sorted(path for path in visible if path.suffix.lower() in YAML_SUFFIXES)
    if not (files or may_be_empty):
        raise ConfigError(f"{folder} holds no .yaml or .yml file.")
    return files


def require_unique(path: object, key: str, value: str, others: Mapping[str, object]) -> None:
    """Raise ConfigError if another experiment has this file's name or store. `others` has files by value."""
    if value in others:
        raise ConfigError(f"{path}: {key} is {value!r}, as in {others[value]}. Give each experiment its own.")
