"""The command under "Clouds"."""

from dataclasses import asdict

from banditflow.cli.common import ConfigPath, Json, answer, open_store, table
from banditflow.errors import ConfigError


def doctor(config: ConfigPath, as_json: Json = False) -> None:
    """Check each resource that the experiment names, with your own credentials."""
    from banditflow.backends.aws.doctor import examine

    findings = list(examine(open_store(config)))
    faulty = [finding.setting for finding in findings if not finding.ok]
    rows = [(finding.setting, "ok" if finding.ok else "FAULT", finding.detail) for finding in findings]
    content = {"ok": not faulty, "checks": list(map(asdict, findings))}
    answer(as_json, content, table(("Setting", "", "Finding"), rows))
    if faulty:
        raise ConfigError(f"{config}: mend {', '.join(faulty)}.")
