"""What tasks read and write: as Assets for Airflow, and as datasets with addresses for OpenLineage.

An Asset has a name and no URI. With one, parsing a DAG would import boto3, and a user's own Asset for the
same location would be in conflict with it, which fails the tasks of both.
"""

from collections.abc import Iterable
from typing import Any, Literal

from airflow.sdk import Asset

from banditflow.config.experiment import Experiment
from banditflow.logs.locations import QUERIES

AssetKind = Literal["decisions", "rewards", "joins", "models", "serving"]


def asset_of(experiment: str, kind: AssetKind) -> Asset:
    """Return the Asset of an experiment's logs, joins or models, or of what is served."""
    name = f"banditflow/{experiment}" if kind == "serving" else f"banditflow/{experiment}/{kind}"
    return Asset(name, group="model" if kind in ("models", "serving") else "dataset")


def openlineage_of(
    task: Any, experiment: Experiment, read: Iterable[AssetKind], written: Iterable[AssetKind]
) -> Any:
    """Return a task's datasets, together with those of the inlets and outlets that its user gave."""
    from airflow.providers.common.compat.openlineage.facet import Dataset
    from airflow.providers.openlineage.extractors import (  # type: ignore[import-not-found,import-untyped,unused-ignore]
        ExtractorManager,
        OperatorLineage,
    )

    inputs = [location for kind in read for location in _locations(experiment, kind)]
    outputs = [_locations(experiment, kind)[0] for kind in written]  # logs go to their first location
    lineage = OperatorLineage(
        inputs=[Dataset(*_namespace_and_name(location)) for location in dict.fromkeys(inputs)],
        outputs=[Dataset(*_namespace_and_name(location)) for location in outputs],
    )
    ExtractorManager().extract_inlets_and_outlets(lineage, task)
    return lineage


def _locations(experiment: Experiment, kind: AssetKind) -> list[str]:
    if kind not in ("decisions", "rewards"):
        return [f"{experiment.store}/{'ledger' if kind == 'serving' else kind}"]
    query_rows = [f"{experiment.store}/{QUERIES}"] if experiment.logs.queries(kind) else []
    return (experiment.logs.locations(kind) or [f"{experiment.store}/{kind}"]) + query_rows


def _namespace_and_name(location: str) -> tuple[str, str]:
    """Name a location as OpenLineage's conventions do, so that it is the dataset that other jobs name."""
    if "://" not in location:
        return "file", location
    scheme, _, path = location.partition("://")
    bucket, _, key = path.partition("/")
    return f"{scheme}://{bucket}", key or "/"
