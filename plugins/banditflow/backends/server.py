"""Ask an experiment's server what it serves: at its address, or through its SageMaker endpoint."""

import httpx

from banditflow.config.experiment import Experiment
from banditflow.storage.session import Session

NO_USABLE_ANSWER = (httpx.HTTPError, ConnectionError, ValueError, KeyError, TypeError)


def server_of(experiment: Experiment) -> str | None:
    """Return the address of the experiment's server, or else the name of its endpoint."""
    endpoint = experiment.aws.endpoint
    return experiment.serving.url or (endpoint.name if endpoint else None)


def served_revision(session: Session, server: str, timeout: float) -> tuple[str, int]:
    """Return the experiment and the revision that a server has, or raise one of NO_USABLE_ANSWER.

    `server` is an address, for which `timeout` holds, or the name of an endpoint.
    """
    if "://" in server:
        answer = httpx.get(f"{server}/model", timeout=timeout).raise_for_status().json()
    else:
        from banditflow.backends.aws.endpoint import ask_model  # it loads botocore

        answer = ask_model(session, server)
    return answer["experiment"], int(answer["revision"])
