"""Where a server may listen, and whose pages may post to it."""

import os
from types import SimpleNamespace

import pytest

from banditflow.backends.aws.endpoint import EXPERIMENT_VARIABLE
from banditflow.cli import container
from banditflow.cli.commands import app
from banditflow.errors import ConfigError
from banditflow.serving import process
from tests.serving.servers import app_in_thread, in_thread, logged

BODY = b'{"observation": [2], "event_id": "page", "reward": 40}'
ROUTES = ("/decide", "/reward", "/invocations")


@pytest.fixture
def listening(monkeypatch):
    """Records where the server would listen. No socket is opened."""
    started = []
    monkeypatch.setattr(os, "environ", os.environ | {"BANDITFLOW_TOKEN": ""})
    monkeypatch.setattr(process, "_require_free", lambda *_: None)
    monkeypatch.setattr(process, "log_to_terminal", lambda *_: None)
    monkeypatch.setattr(process.gc, "freeze", lambda: None)
    monkeypatch.setattr(
        process.uvicorn, "run", lambda app, host, **_: started.append(SimpleNamespace(app=app, host=host))
    )
    return started


def serve(*arguments):
    app(["serve", *map(str, arguments)], standalone_mode=False)


@pytest.mark.parametrize("token", ["", "  "])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "localhost.example"])
def test_beyond_loopback_it_does_not_start_without_a_token(rig, listening, host, token):
    os.environ["BANDITFLOW_TOKEN"] = token
    for config in (rig.config, rig.folder):
        with pytest.raises(ConfigError, match=r"BANDITFLOW_TOKEN.*--guarded"):
            serve(config, "--host", host)
    assert not listening and not (rig.folder / "store").exists()


@pytest.mark.parametrize(
    ("host", "token", "options"),
    [("::1", "", []), ("localhost", "", []), ("0.0.0.0", "sesame", []), ("0.0.0.0", "", ["--guarded"])],
)
def test_it_starts_on_loopback_with_a_token_or_behind_a_guard(rig, listening, host, token, options):
    os.environ["BANDITFLOW_TOKEN"] = token
    serve(rig.config, "--host", host, *options)
    assert [server.host for server in listening] == [host]


def test_sagemakers_entry_point_starts_without_a_token(rig, listening, monkeypatch):
    rig.configure(store=str(rig.folder / "store"))
    os.environ.update({EXPERIMENT_VARIABLE: str(rig.config), "BANDITFLOW_HOST": "0.0.0.0"})
    container.serve()
    assert [server.host for server in listening] == ["0.0.0.0"]


def page(origin, host="localhost:8080", site=None, **more):
    return {"Origin": origin, "Host": host} | ({"Sec-Fetch-Site": site} if site else {}) | more


FROM_ELSEWHERE = [
    page("https://news.example", site="cross-site"),
    page("https://news.example"),
    page("http://localhost:3000", site="same-site"),
    page("http://localhost:3000"),
    page("https://blog.shop.example", "bandit.shop.example", "same-site"),
    page("null"),
    page("http://["),
]
FROM_THIS_MACHINE = [
    {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
    {"Host": "bandit.shop.example"},  # a program, through a proxy
    page("http://localhost:8080", site="same-origin"),
    page("http://[::1]:8080", "[::1]:8080"),
]
# The first is also what a page sends whose name was made to resolve to loopback.
UNDER_A_NAME = [
    page("http://bandit.shop.example:8080", "bandit.shop.example:8080"),
    page("https://bandit.shop.example", site="same-origin"),
    page("http://bandit.shop.example", **{"X-Forwarded-Host": "bandit.shop.example, inner"}),
]


@pytest.mark.parametrize("access", [{}, {"guarded": True}, {"token": "sesame"}], ids=str)
def test_a_browser_may_post_only_from_the_servers_own_pages(rig, access):
    admitted = FROM_THIS_MACHINE + (UNDER_A_NAME if access else [])
    with in_thread(rig.store, **access) as http:
        http.headers["Authorization"] = "Bearer sesame"
        for headers in FROM_ELSEWHERE + FROM_THIS_MACHINE + UNDER_A_NAME:
            routes = ROUTES[:2] if headers in admitted else ROUTES
            statuses = {http.post(route, content=BODY, headers=headers).status_code for route in routes}
            assert statuses == {200 if headers in admitted else 403}, headers
        preflight = page("https://news.example") | {"Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in http.options("/reward", headers=preflight).headers
    assert len(logged(rig, "rewards")) == len(logged(rig, "decisions")) == len(admitted)


@pytest.mark.parametrize(("options", "under_a_name"), [([], 403), (["--guarded"], 200)])
def test_the_same_holds_for_several_experiments(rig, listening, options, under_a_name):
    serve(rig.folder, *options)
    with app_in_thread(listening[0].app) as http:
        statuses = [
            http.post("/test/reward", content=BODY, headers=headers[0]).status_code
            for headers in (FROM_ELSEWHERE, FROM_THIS_MACHINE, UNDER_A_NAME)
        ]
    assert statuses == [403, 200, under_a_name]
