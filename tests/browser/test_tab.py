"""The Learning tab and the trigger form, in Chromium on a live Airflow with a login."""

import json
import os

import httpx
import pytest

from banditflow.demo import home
from banditflow.demo.stack import Stack
from tests.browser.pages import chromium, screenshot
from tests.live.airflow import eventually
from tests.rig import Rig

pytestmark = pytest.mark.skipif(
    not os.environ.get("BANDITFLOW_BROWSER"), reason="run by .ci/suites/browser.sh"
)
NASTY = "<script>window.hacked = true</script>"


def pay(seen, action):
    return int(action == ("a" if seen[0] > 0 else NASTY))


def test_a_run_from_the_form_shows_on_the_tab(tmp_path):
    from playwright.sync_api import expect

    rig = Rig(tmp_path / "include" / "experiments", name="offers", schedule=None, actions=["a", "b", NASTY])
    for hour in range(4):
        rig.cycle(hour, pay=pay)
    rig.serve(4, pay=pay)
    home.write(tmp_path / "dags" / "continual_learning.py", home.DAG_FILE)
    home.write(tmp_path / "dags" / "other.py", "from airflow.sdk import DAG\nother = DAG('other')\n")
    home.write(tmp_path / "passwords.json", json.dumps({"admin": "for this test"}))
    login = {
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(tmp_path / "passwords.json"),
    }
    with Stack(tmp_path, home.free_port(), login) as stack, chromium() as page:
        stack.start_airflow()
        for route in ("dags/offers", "plotly.js"):
            assert httpx.get(f"{stack.url}/banditflow/{route}", trust_env=False).status_code == 401

        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(stack.url)
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill("for this test")
        page.get_by_role("button", name="Sign in").click()
        for dag in ("offers", "other"):
            eventually(lambda dag=dag: page.request.get(f"{stack.url}/api/v2/dags/{dag}").ok, dag)

        page.goto(f"{stack.url}/dags/offers")
        page.get_by_role("button", name="Trigger").first.click()
        expect(page.get_by_text("What to do")).to_be_visible()
        screenshot(page, "form")
        page.get_by_role("dialog").get_by_role("button", name="Trigger").last.click()
        runs = f"{stack.url}/api/v2/dags/offers/dagRuns?state=success"
        eventually(lambda: page.request.get(runs).json()["dag_runs"], "the run")

        page.goto(f"{stack.url}/dags/offers")
        page.get_by_role("link", name="Learning").click()
        tab = page.frame_locator("iframe")
        expect(tab.locator("#lift")).to_contain_text("against choosing uniformly")
        expect(tab.locator("#live")).to_contain_text(f"Model #{rig.state.numbers[rig.state.serving.live]}")
        expect(tab.locator(".chart.js-plotly-plot")).to_have_count(4)
        expect(tab.locator("#reward .scatterlayer .trace").first.locator(".point")).to_have_count(5)
        expect(tab.locator("section:has(#shares) .legend")).to_contain_text(NASTY)
        assert not any(frame.evaluate("window.hacked") for frame in page.frames)
        screenshot(page, "light")
        page.emulate_media(color_scheme="dark")
        expect(tab.locator("html")).to_have_class("dark")
        screenshot(page, "dark")

        page.get_by_role("link", name="Bandits").click()
        expect(tab.locator("#experiments tbody tr")).to_have_count(1)
        screenshot(page, "list")
        tab.get_by_role("link", name="offers").click()
        expect(tab.locator("#live")).to_contain_text("Model #")

        page.goto(f"{stack.url}/dags/other/plugin/learning")
        expect(tab.locator("body")).to_contain_text("no banditflow tasks")
        assert [url for url in requested if not url.startswith((stack.url, "data:", "blob:"))] == []
