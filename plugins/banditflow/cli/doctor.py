"""The command under "Clouds"."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from banditflow.cli.common import ConfigPath, Json, answer, open_store, table
from banditflow.cli.validate import content_checks
from banditflow.errors import ConfigError

if TYPE_CHECKING:
    from banditflow.store.store import Store


def doctor(config: ConfigPath, as_json: Json = False) -> None:
    """Check each resource that the experiment names, with your own credentials."""
    from banditflow.backends.aws.doctor import ResourceCheck, examine

    store = open_store(config)
    findings = list(examine(store))
    checks = [*content_checks(store.experiment, store.session)]
    if (sticky := store.experiment.sticky) and sticky.is_remote:
        checks.append(("sticky", lambda: _check_assignments(store)))
    for setting, check in checks:
        try:
            findings.append(ResourceCheck(setting, True, check()))
        except Exception as error:  # noqa: BLE001 - any error of any cloud's library is a finding
            findings.append(ResourceCheck(setting, False, str(error)))
    faulty = [finding.setting for finding in findings if not finding.ok]
    rows = [(finding.setting, "ok" if finding.ok else "FAULT", finding.detail) for finding in findings]
    content = {"ok": not faulty, "checks": list(map(asdict, findings))}
    answer(as_json, content, table(("Setting", "", "Finding"), rows))
    if faulty:
        raise ConfigError(f"{config}: mend {', '.join(faulty)}.")


def _check_assignments(store: "Store") -> str:
    from banditflow.store.assignments.assignments import Assignments

    with Assignments(store) as assignments:
        assignments.require_marker()
        assignments.unlogged()  # on DynamoDB, this reads the index
        return f"The units' actions are kept in {assignments}."
