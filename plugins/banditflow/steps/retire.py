"""End an experiment: stop its deploys, remove what banditflow has made for it, and list what stays."""

import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from botocore.exceptions import BotoCoreError, ClientError

from banditflow.backends.aws import retirement
from banditflow.backends.aws.retirement import Resource
from banditflow.errors import BanditflowError, RetiredError
from banditflow.retention.delete_store import store_resources
from banditflow.steps import deploy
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

    def settle(self, resources: Iterable[Resource]) -> None:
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
    if not (dry_run or is_deleted):
        deploy.retire(store, reason, f"command/{uuid.uuid4().hex}", by=by)  # first, or a run would rebuild
        state = store.ledger.state()
    result = Retirement(dry_run)
    result.settle(retirement.running_jobs(store, state))
    result.settle(retirement.endpoint_resources(store))
    result.settle(retirement.glue_tables(store))
    if delete_store and not result.unfinished:  # an endpoint that is left still needs its store
        if not dry_run:
            (store.root / DELETED).create(store.experiment.name.encode())
        result.settle(store_resources(store))
    else:
        result.kept.append(f"the store {store.root}" if not is_deleted else str(store.root / DELETED))
        if (sticky := store.experiment.sticky) and sticky.postgres and not is_deleted:
            result.kept.append(f"the sticky actions in the database of the connection {sticky.postgres}")
    result.settle(retirement.users_resources(store))
    result.kept += _outside_the_store(store, state)
    return result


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
