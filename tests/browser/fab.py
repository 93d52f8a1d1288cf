"""A live Airflow under the FAB auth manager, with people who have chosen rights."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx

from banditflow.demo import home
from banditflow.demo.stack import Stack
from tests.live.airflow import eventually
from tests.rig import provided

PASSWORD = "for this test"
_PAGES = [("can_read", resource) for resource in ("Website", "Plugins", "Task Instances", "DAG Runs")]
_PEOPLE = """
from airflow.providers.fab.auth_manager.cli_commands.utils import get_application_builder

with get_application_builder() as builder:
    manager = builder.sm
    manager.sync_roles()
    roles = {{"admin": manager.find_role("Admin")}}
    for name, rights in {rights!r}.items():
        roles[name] = manager.add_role(name)
        for action, resource in rights:
            manager.add_permission_to_role(roles[name], manager.create_permission(action, resource))
    for name, role in roles.items():
        assert manager.add_user(name, name, name, f"{{name}}@example.com", role, {password!r})
"""


@contextmanager
def running(project, rights, dags):
    """Give Airflow's address once it has so many `dags`. Besides those in `rights`, there is `admin`."""
    settings = {
        "AIRFLOW__CORE__AUTH_MANAGER": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        "AIRFLOW__FAB__AUTH_RATE_LIMITED": "False",
        "PYTHONPATH": f"{provided('BANDITFLOW_FAB', 'browser')}{os.pathsep}{os.environ['PYTHONPATH']}",
    }
    people = _PEOPLE.format(rights={name: _PAGES + more for name, more in rights.items()}, password=PASSWORD)
    with Stack(project, home.free_port(), settings) as stack:
        stack.start_airflow()
        subprocess.run([sys.executable, "-c", people], env=stack._environment, check=True)
        admin = signed_in(stack.url, "admin")
        eventually(lambda: admin("api/v2/dags").json()["total_entries"] == dags, "the DAGs")
        yield stack.url


def signed_in(url, name):
    """Give a function that gets a route as this person, or sends a body to it."""
    options = {"trust_env": False, "timeout": 120}
    login = httpx.post(f"{url}/auth/token", json={"username": name, "password": PASSWORD}, **options)
    headers = {"Authorization": f"Bearer {login.json()['access_token']}"}
    return lambda route, body=None, method="POST": httpx.request(
        method if body else "GET", f"{url}/{route}", json=body, headers=headers, **options
    )


def sign_in(page, url, name):
    page.context.clear_cookies()
    page.goto(f"{url}/auth/login/")
    page.locator("[name=username]").fill(name)
    page.locator("[name=password]").fill(PASSWORD)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Bandits").wait_for()
