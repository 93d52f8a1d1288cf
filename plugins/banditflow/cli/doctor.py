"""The command `doctor`: the checks of `validate`, and those that need the store and credentials."""

import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, get_args

from banditflow.cli.common import ConfigPath, Json, open_store, print_result, table
from banditflow.cli.validate import content_checks
from banditflow.config.logs import Query
from banditflow.errors import ConfigError
from banditflow.formatting import pluralize
from banditflow.schema import Role

if TYPE_CHECKING:
    from banditflow.store.store import Store

RACING_WRITERS = 16


class CheckResult(NamedTuple):
    """The result of checking the resource that one setting names."""

    setting: str
    ok: bool
    detail: str


def doctor(config: ConfigPath, as_json: Json = False) -> None:
    """Check each resource that the experiment names, with your own credentials."""
    results = list(run_checks(open_store(config)))
    faulty = [result.setting for result in results if not result.ok]
    rows = [(result.setting, "ok" if result.ok else "FAULT", result.detail) for result in results]
    content = {"ok": not faulty, "checks": [result._asdict() for result in results]}
    print_result(as_json, content, table(("Setting", "", "Finding"), rows))
    if faulty:
        raise ConfigError(f"{config}: fix {', '.join(faulty)}.")


def run_checks(store: "Store") -> Iterator[CheckResult]:
    """Check each resource in turn, and go on after a fault."""
    from banditflow.backends.aws.doctor import aws_checks

    checks: list[tuple[str, Callable[[], str]]] = [
        ("store", partial(_check_store, store)),
        ("ledger", lambda: f"It has {store.ledger.state().length:,} entries."),
        *aws_checks(store),
        *content_checks(store.experiment, store.session),
    ]
    if (sticky := store.experiment.sticky) and sticky.is_remote:
        checks.append(("sticky", partial(_check_assignments, store)))
    for role in get_args(Role):
        for query in store.logs.queries(role).values():
            checks.append((f"logs.{role}", partial(_check_query_runs, store, role, query)))
    for setting, check in checks:
        try:
            yield CheckResult(setting, True, check())
        except Exception as error:  # noqa: BLE001 - any error of any cloud's library is a finding
            yield CheckResult(setting, False, str(error))


def _check_store(store: "Store") -> str:
    """Check that only one of many writers can create a file, since the ledger depends on that."""
    from banditflow.backends.transfer import scratch
    from banditflow.storage.versions import protection

    probe = scratch(store, f"doctor-{uuid.uuid4().hex}")
    probe.read()  # raises if the store cannot be read
    barrier = threading.Barrier(RACING_WRITERS)

    def race(writer: int) -> bool:
        barrier.wait()
        return probe.create(b"%d" % writer)

    with ThreadPoolExecutor(RACING_WRITERS) as pool:
        winners = [b"%d" % writer for writer, won in enumerate(pool.map(race, range(RACING_WRITERS))) if won]
    content, protection_notes = probe.read(), protection(probe).describe()
    probe.remove()
    if winners != [content]:
        raise ConfigError(
            f"{store.root} let {len(winners)} of {RACING_WRITERS} writers create one file. "
            "Use a store with conditional writes."
        )
    erasure_hint = ["See what that means for `erase` in docs/erasure.md."] if protection_notes else []
    verdict = f"{store.root} can be read and written, and one of {RACING_WRITERS} racing writers won."
    return " ".join([verdict, *protection_notes, *erasure_hint])


def _check_query_runs(store: "Store", role: Role, query: Query) -> str:
    """Run a log query for the last day, which tests its connection, and its columns if there is a row."""
    from banditflow.store.log_format import log_format_of
    from banditflow.store.query_logs import QUERY_MARGIN, run_query

    bounds = {"start": store.clock() - QUERY_MARGIN, "end": store.clock() + QUERY_MARGIN}
    log_format = log_format_of(store, store.ledger.state())
    with run_query(store, role, query, bounds, log_format) as (row_count, lines):
        next(lines, None)  # which raises if a column is missing
    columns = "with the columns that a join needs" if row_count else "so its columns are not checked"
    return f"The query on {query.connection} gives {pluralize(row_count, 'row')} for the last day, {columns}."


def _check_assignments(store: "Store") -> str:
    from banditflow.store.assignments.assignments import Assignments

    with Assignments(store) as assignments:
        assignments.require_marker()
        assignments.unlogged()  # on DynamoDB, this reads the index
        return f"The units' actions are kept in {assignments}."
