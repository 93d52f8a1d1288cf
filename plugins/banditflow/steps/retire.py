"""End an experiment: stop its deploys, remove what banditflow has made for it, and list what stays."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from botocore.exceptions import BotoCoreError, ClientError

from banditflow.errors import BanditflowError, ConfigError, RetiredError
from banditflow.retention import delete_aws
from banditflow.retention.delete_store import Resource, has_unnamed_database, store_resources
from banditflow.steps import deploy
from banditflow.store.assignments.assignments import FOLDER as STICKY_FOLDER
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.state import State
from banditflow.store.machine import KnownStore, spool_folder
from banditflow.store.store import DELETED, Store


@dataclass
class Retirement:
    """What was removed, or would be; what stays; and why something could not be removed yet."""

    dry_run: bool
    removed: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)

    def remove_or_keep(self, resources: Iterable[Resource]) -> None:
        """Remove or keep each resource. Stop at a fault, since a later try finds the rest by what is left."""
        try:
            for resource in resources:
                if resource.remove and not self.dry_run:
                    resource.remove()
                (self.removed if resource.remove else self.kept).append(resource.name)
        except (BanditflowError, OSError, BotoCoreError, ClientError) as error:
            self.unfinished.append(f"{str(error).removesuffix('.')}.")


def run(
    store: Store,
    *,
    delete_store: bool = False,
    dry_run: bool = False,
    reason: str = "",
    by: Actor | None = None,
) -> Retirement:
    """Retire the experiment. A repeat removes only what is left."""
    try:
        # This raises on another experiment's store, and on one that is not mounted.
        state, is_deleted = KnownStore(store).checked_state(remember=False), False
    except RetiredError:
        state, is_deleted = State(), True
    if not state.length:
        _require_used(store)
    if not (dry_run or is_deleted):
        deploy.retire(store, reason, f"command/{uuid.uuid4().hex}", by=by)  # first, or a run would rebuild
        state = store.ledger.state()
    result = Retirement(dry_run)
    result.remove_or_keep(delete_aws.running_jobs(store, state))
    result.remove_or_keep(delete_aws.endpoint_resources(store))
    result.remove_or_keep(delete_aws.glue_tables(store))
    if delete_store and has_unnamed_database(store):
        result.unfinished.append(
            "The sticky actions are in a database that the file no longer names. Put `sticky` back as it "
            f"was; or delete the actions yourself, and then the folder {store.root / STICKY_FOLDER}."
        )
    if delete_store and not result.unfinished:  # an endpoint that is left still needs its store
        if not dry_run:
            (store.root / DELETED).create(store.experiment.name.encode())
        result.remove_or_keep(store_resources(store))
    else:
        result.kept.append(f"the store {store.root}" if not is_deleted else str(store.root / DELETED))
        if (sticky := store.experiment.sticky) and sticky.postgres and not is_deleted:
            result.kept.append(f"the sticky actions in the database of the connection {sticky.postgres}")
        elif has_unnamed_database(store):
            result.kept.append("the sticky actions in a database that the file no longer names")
    result.remove_or_keep(delete_aws.user_made_resources(store))
    result.kept += _outside_the_store(store, state)
    return result


def _require_used(store: Store) -> None:
    """Refuse a store that has no file and no endpoint, since the file may name the wrong one."""
    endpoints = Retirement(dry_run=True)
    endpoints.remove_or_keep(delete_aws.endpoint_resources(store))
    if not (any(store.root.walk()) or endpoints.removed or endpoints.unfinished):
        raise ConfigError(
            f"There is nothing to retire: the store {store.root} is empty or missing. Check `store`, and any "
            "variable in it. If the experiment has never run, just remove its file."
        )


def _outside_the_store(store: Store, state: State) -> Iterator[str]:
    experiment, logs = store.experiment, store.logs
    for name in dict.fromkeys((*logs.decisions, *logs.rewards)):
        if not logs.owns(name):
            yield f"the logs in {store.locate(name)}"
    if experiment.catalogue:
        yield f"the catalogue {experiment.catalogue.file}"
    if (experiment.ray or experiment.aws.athena) and any(
        job.outcome == "running" for job in state.jobs.values()
    ):
        yield "any Ray job or Athena query under way, until it ends or its task is marked failed"
    if spool_folder(store).is_dir():
        yield f"this machine's spool {spool_folder(store)}"
    yield "any server that you started, which answers until you stop it"
    yield "the experiment's file, and its DAG, which skips its work"
