"""Who sees which experiment under the FAB auth manager, with one of them on S3 and DynamoDB."""

from types import SimpleNamespace

import httpx
import pytest

from banditflow.demo import home
from tests.browser import fab
from tests.browser.pages import chromium, screenshot
from tests.rig import Rig, provided

PAIR = """
from airflow.sdk import DAG
from banditflow import continual_learning_group

with DAG("pair"):
    for name in ("left", "right"):
        continual_learning_group(f"../{name}/experiment.yaml", group_id=name)
"""


@pytest.fixture
def site(request, tmp_path):
    provided("BANDITFLOW_FAB", "browser")
    cloud = request.getfixturevalue("cloud")
    cloud.switch_on("dynamodb").cycle(0)
    private = Rig(tmp_path / "private", name="private", schedule=None)
    private.cycle(0)
    for name in ("left", "right"):
        Rig(tmp_path / name, name=name, schedule=None).cycle(0)
    (tmp_path / "right/store/ledger/0000000002.json").unlink()
    dags = (
        f"{name} = continual_learning_dag({str(rig.config)!r}, dag_id={name!r})"
        for name, rig in (("cloud", cloud), ("private", private))
    )
    home.write(
        tmp_path / "dags/all.py", "\n".join([PAIR, "from banditflow import continual_learning_dag", *dags])
    )
    with fab.running(tmp_path, {"limited": [("can_read", "DAG:cloud")]}, dags=3) as url:
        yield SimpleNamespace(url=url, admin=fab.signed_in(url, "admin"), cloud=cloud, private=private)


def test_each_person_sees_the_experiments_of_the_dags_that_they_may_read(site):
    from playwright.sync_api import expect

    limited, hidden = fab.signed_in(site.url, "limited"), site.private.state.serving.live
    assert httpx.get(f"{site.url}/banditflow/experiments", trust_env=False).status_code == 401
    for route in ("private", f"private/{hidden}", "pair?show=1"):
        assert limited(f"banditflow/dags/{route}").status_code == 403
        assert site.admin(f"banditflow/dags/{route}").status_code == 200
    assert "No experiment of cloud has" in limited(f"banditflow/dags/cloud/{hidden}").text

    for person, seen in (
        ("limited", [site.cloud.name]),
        ("admin", ["right", "left", "private", site.cloud.name]),
    ):
        with chromium() as page:
            fab.sign_in(page, site.url, person)
            page.get_by_role("link", name="Bandits").click()
            tab = page.frame_locator("iframe")
            expect(tab.locator("#experiments a")).to_have_text(seen)
            screenshot(page, f"list-{person}")
            page.goto(f"{site.url}/dags/cloud/plugin/learning")
            expect(tab.locator("#live")).to_contain_text("Model #1")
            expect(tab.locator(".chart.js-plotly-plot")).to_have_count(4)
            if person == "admin":
                page.goto(f"{site.url}/dags/pair/plugin/learning")
                expect(tab.locator("#experiments a")).to_have_text(["right", "left"])
                screenshot(page, "pair")
                tab.get_by_role("link", name="left").click()
                expect(tab.locator("h1")).to_have_text("left")
