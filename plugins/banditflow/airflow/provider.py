"""How Airflow discovers the package as a provider."""

from typing import Any


def provider_info() -> dict[str, Any]:
    """Return what Airflow's provider discovery asks for."""
    return {
        "package-name": "banditflow",
        "name": "banditflow",
        "description": "Keeps a contextual bandit learning in production.",
        "extra-links": ["banditflow.airflow.links.RemoteJobLink", "banditflow.airflow.links.ResultLink"],
    }
