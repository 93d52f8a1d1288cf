"""Digest the source of a user's learner, so that a model's id covers its code."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cache
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path

from banditflow.config.learner import AnyLearner, CustomLearnerConfig
from banditflow.errors import ConfigError
from banditflow.learners.base import Learner
from banditflow.learners.loading import learner_class


def source_digests(settings: AnyLearner) -> dict[str, str]:
    """Return a digest for each module of a user's learner, by name. A built-in learner has none."""
    if not isinstance(settings, CustomLearnerConfig):
        return {}
    return dict(_digests(settings.type.partition(":")[0], learner_class(settings)))


def require_source(settings: AnyLearner, planned: Mapping[str, str]) -> None:
    """Fail unless this machine has the code that a training was planned with."""
    if not planned:
        return
    here = source_digests(settings)
    # A module that was in the user's folder where the plan was made may be an installed one here.
    changed = [name for name in planned if planned[name] != (here.get(name) or _digest(_locate(name)))]
    if changed:
        raise ConfigError(
            f"The learner {settings.type} has other code here than its training was planned with, in "
            f"{', '.join(changed)}. Give Airflow's workers and any remote job the same code. If you have "
            "just changed it, train again: in Airflow, clear the run's first training task."
        )


@cache
def _digests(module: str, learner: type[Learner]) -> dict[str, str]:
    """Return digests of the modules of the class and its bases, and of the user's modules that they import.

    Cached by class, since a process goes on running the code that it imported when a file changes.
    """
    learners = [base.__module__ for base in learner.__mro__ if issubclass(base, Learner)]
    packages = {name.partition(".")[0] for name in (module, *learners)}
    waiting, seen, digests = [module, *(base.__module__ for base in learner.__mro__)], {""}, {}
    while waiting:
        name = waiting.pop()
        package = name.partition(".")[0]
        if name in seen or package == "banditflow":
            continue
        seen.add(name)
        spec = _locate(name)
        if spec and (package in packages or not _is_installed(spec)):
            waiting += [name.rpartition(".")[0], *_imports(spec)]
            if digest := _digest(spec):
                digests[name] = digest
    return dict(sorted(digests.items()))


def _locate(name: str) -> ModuleSpec | None:
    """Find a module without importing it or its package."""
    parent = name.rpartition(".")[0]
    if loaded := sys.modules.get(name):
        return getattr(loaded, "__spec__", None)
    if not parent:
        return find_spec(name)
    package = _locate(parent)
    folders = list(package.submodule_search_locations or ()) if package else []
    try:
        return PathFinder.find_spec(name, folders) if folders else None
    except KeyError:  # a folder without __init__.py, whose spec needs its package to be imported
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(Path(folder, name.rpartition(".")[2])) for folder in folders]
        return spec


def _is_installed(spec: ModuleSpec) -> bool:
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    path = Path(spec.origin or "").resolve()
    return (
        not spec.has_location
        or "site-packages" in path.parts
        or any(path.is_relative_to(Path(library).resolve()) for library in libraries)
    )


def _content(spec: ModuleSpec | None) -> bytes | None:
    """Read a module's file through its loader, which also reads from a zip file."""
    read = getattr(spec.loader, "get_data", None) if spec and spec.has_location else None
    return read(spec.origin) if spec and read else None


def _digest(spec: ModuleSpec | None) -> str | None:
    content = _content(spec)
    return None if content is None else sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _imports(spec: ModuleSpec) -> Iterator[str]:
    """Yield the names in all of a module's import statements. Some of them are not modules."""
    if not (spec.origin or "").endswith(".py") or not (content := _content(spec)):
        return
    try:
        tree = ast.parse(decode_source(content))
    except (SyntaxError, ValueError):  # it fails if it is ever imported
        return
    depth = spec.parent.count(".") + 1 if spec.parent else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            module = resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
