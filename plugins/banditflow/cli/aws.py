"""Commands for AWS and the other clouds."""

from dataclasses import asdict

from banditflow.cli.common import ConfigPath, Json, answer, open_store, table
from banditflow.errors import ConfigError


def doctor(config: ConfigPath, as_json: Json = False) -> None:
    """Check each resource that the experiment names, with your own credentials."""
    from banditflow.backends.aws.doctor import examine

    findings = list(examine(open_store(config)))
    faulty = [finding.setting for finding in findings if not finding.ok]
    rows = [(each.setting, "ok" if each.ok else "FAULT", each.detail) for each in findings]
    content = {"ok": not faulty, "checks": list(map(asdict, findings))}
    answer(as_json, content, table(("Setting", "", "Finding"), rows))
    if faulty:
        raise ConfigError(f"{config}: mend {', '.join(faulty)}.")
