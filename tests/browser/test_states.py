"""Every state of the Learning tab and the list, and the tab's buttons, on one Airflow with FAB's rights."""

import re
from types import SimpleNamespace

import httpx
import pytest

from banditflow.demo import home
from banditflow.monitoring.summary import ExperimentSummary
from banditflow.steps import deploy
from tests.backends.aws.rig import CloudRig
from tests.browser import fab
from tests.browser.pages import LEAST_CONTRAST, chromium, screenshot
from tests.live.airflow import eventually
from tests.report import states
from tests.rig import Rig, provided

STATES = {  # for each, its word in the list, and what its page says in which section
    states.missing_store: ("Store missing", "#condition", "missing_store/store is missing on this machine"),
    states.emptied_model: ("Alarm", "#condition", "#2 is served, but its files cannot be loaded"),
    states.only_zeros: ("Alarm", "#live", "No model has gone live"),
    states.lost_rows: ("OK", "#actions .fault", "rows.parquet cannot be read"),
    states.damaged_manifest: ("OK", "#evaluations .fault", "manifest.json is damaged"),
    states.reward_with_parts: ("OK", "section:has(#reward) .legend", "without its parts"),
    states.dead_feed: ("Alarm", "#lift", "1 window held back"),
    states.losing_to_the_holdout: ("OK", "#lift .bad", re.compile(r"^-\d+ reward$")),
    states.titled_items: ("OK", "#actions", "<b>Socks</b> (c)"),
    states.changed_features: ("Alarm", "#condition", "The same kind of change shows in"),
}
RIGHTS = {
    "limited": [("can_read", "DAG:cloud")],
    "viewer": [("can_read", "DAGs")],
    "owner": [("can_read", "DAGs"), ("can_edit", "DAG:healthy"), ("can_create", "DAG Runs")],
}
PAIR = """
from airflow.sdk import DAG

with DAG("pair"):
    for name in ("left", "right"):
        continual_learning_group(f"../{name}/experiment.yaml", group_id=name)
"""
FREEZE = {"logical_date": None, "conf": {"action": "freeze"}}


def approval(rig):
    rig.configure(deploy={"approval": True}).serve(states.FIRST + 1), rig.serve(states.FIRST + 2)


@pytest.fixture(scope="module")
def project(tmp_path_factory, request):
    """A folder for an Airflow whose processes reach the fake AWS."""
    provided("BANDITFLOW_FAB", "browser")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("fake_server").url)
        yield tmp_path_factory.mktemp("states")


@pytest.fixture(scope="module")
def site(project, fake_server):
    rigs = {
        state.__name__: states.build(project / state.__name__, state)
        for state in (*STATES, states.healthy, states.canary, approval)
    }
    rigs["cloud"] = CloudRig(fake_server, project / "cloud", "cloud").switch_on("dynamodb")
    rigs["cloud"].cycle(0)
    dags = [f"{name} = continual_learning_dag({str(rig.config)!r})" for name, rig in rigs.items()]
    dags += ["continual_learning_dags('../files')", PAIR]
    for name in ("left", "right"):
        Rig(project / name, name=name, schedule=None).cycle(0, events=60)
    (project / "right/store/ledger/0000000002.json").unlink()
    home.write(project / "dags/all.py", "\n".join(["# Airflow DAGs", "from banditflow import *", *dags]))
    home.write(project / "files/open_bracket.yaml", "name: open_bracket\nactions: [a, b\nschedule: null\n")
    with fab.running(project, RIGHTS, len(dags)) as url, chromium() as page:
        admin = fab.signed_in(url, "admin")
        assert admin("api/v2/dags/approval/dagRuns", {"logical_date": None}).is_success
        fab.sign_in(page, url, "admin")
        errors = []
        page.on("pageerror", lambda error: "/banditflow/" in (error.stack or "") and errors.append(error))
        yield SimpleNamespace(url=url, page=page, rigs=rigs, admin=admin)
        assert not errors


@pytest.fixture
def expect(site):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


def look(page, name):
    """Check that the page fits and can be read on a phone, in the dark, and on a wide screen."""
    for view, width, scheme in (("narrow", 390, "light"), ("dark", 1300, "dark"), ("wide", 1300, "light")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.wait_for_function(
            "dark => document.documentElement.classList.contains('dark') === dark && "
            "[...document.querySelectorAll('html, section, dialog')]"
            ".every((node) => node.scrollWidth <= node.clientWidth)",
            arg=scheme == "dark",
            timeout=20_000,
        )
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        page.evaluate("scrollTo(0, 0)")  # or a banner would lie in the middle of the picture
        screenshot(page, f"{name}-{view}", whole=True)


def line_of(page, name):
    return page.locator("#experiments tr", has=page.get_by_role("link", name=name, exact=True))


@pytest.mark.parametrize("state", STATES)
def test_the_page_says_what_is_so(site, expect, state):
    (label, section, text), page = STATES[state], site.page
    page.goto(f"{site.url}/banditflow/dags/{state.__name__}")
    look(page, state.__name__)
    expect(page.locator("#condition .big")).to_have_text("Yes" if label == "OK" else label)
    expect(page.locator(section)).to_contain_text(text)
    if state in (states.lost_rows, states.damaged_manifest, states.losing_to_the_holdout):
        expect(page.locator("#condition .bad")).to_be_visible()
        expect(page.locator("#condition")).not_to_contain_text("nothing to do")
    if state is states.dead_feed:
        expect(page.locator("section:has(#reward) .legend")).to_contain_text("held back")
        expect(page.locator("[data-name=Seen]")).to_have_text("not known")
    if state is states.titled_items:
        keys = page.locator("section:has(#shares) .legend > span").all_inner_texts()
        assert len({key.rpartition("(")[0] for key in keys}) == 3
        expect(page.locator("#trials")).to_contain_text("so the two figures differ")
    if state is states.changed_features:
        assert page.locator("#condition").inner_text().count("is missing in") == 1


def test_a_broken_file_is_red_with_its_line_and_cause(site, expect):
    site.page.goto(f"{site.url}/banditflow/dags/open_bracket")
    look(site.page, "open_bracket")
    expect(site.page.locator("#condition .alarm")).to_have_text("Broken file")
    expect(site.page.locator("#condition .bad")).to_contain_text("open_bracket.yaml, line 2: the [")
    expect(site.page.locator("#condition")).not_to_contain_text("API server")


def test_the_list_agrees_with_the_pages_and_with_status(site, expect):
    page, rig = site.page, site.rigs["approval"]
    eventually(lambda: rig.state.approvals, "the proposal")
    page.goto(f"{site.url}/banditflow/experiments")
    look(page, "list")
    names = page.locator("#experiments a").all_inner_texts()
    assert sorted(names) == sorted([*site.rigs, "open_bracket", "left", "right"])
    assert names.index("right") < names.index("open_bracket") < names.index("left") < names.index("healthy")
    for state, (label, *_) in STATES.items():
        expect(line_of(page, state.__name__).locator("td").nth(1)).to_have_text(label)
        content = ExperimentSummary(site.rigs[state.__name__].store).as_json()
        assert content["condition"] == ("waiting" if state is states.missing_store else label.lower())
        assert bool(content["unreadable"]) == (state in (states.lost_rows, states.damaged_manifest))
        for error in content["unreadable"].values():
            expect(line_of(page, state.__name__).locator("span.bad")).to_contain_text(error)
    expect(line_of(page, "approval")).to_contain_text("Waiting for approval")
    expect(line_of(page, "losing_to_the_holdout")).to_contain_text(re.compile(r"-\d+ .* over the holdout"))
    expect(line_of(page, "lost_rows")).to_contain_text("not known")


def test_a_proposal_links_to_its_question_and_then_says_who_answered(site, expect):
    page, rig = site.page, site.rigs["approval"]
    questions = "api/v2/dags/approval/dagRuns/~/hitlDetails?state=deferred"
    eventually(lambda: site.admin(questions).json()["hitl_details"], "the question")
    page.goto(f"{site.url}/banditflow/dags/approval")
    look(page, "waiting")
    expect(page.locator("#condition")).not_to_contain_text("nothing to do")
    page.goto(f"{site.url}/dags/approval/plugin/learning")
    page.frame_locator("iframe").get_by_role("link", name="Required Actions").click()
    page.get_by_role("button", name="Reject").first.click()
    eventually(
        lambda: page.wait_for_timeout(100) or ExperimentSummary(rig.store).as_json()["approvals"][0]["ended"],
        "the answer",
    )
    page.goto(f"{site.url}/banditflow/dags/approval")
    look(page, "rejected")
    expect(page.locator("#proposal")).to_contain_text("admin rejected")


def test_an_open_page_updates_itself_and_says_when_it_cannot(site, expect):
    rig, context = site.rigs["damaged_manifest"], site.page.context.browser.new_context()
    context.add_cookies(site.page.context.cookies())
    context.clock.install()
    (page := context.new_page()).goto(f"{site.url}/banditflow/dags/damaged_manifest")
    page.get_by_text("What the live model was built from").click()
    deploy.set_frozen(rig.store, True, "A sale", "sale")
    page.clock.fast_forward(31_000)
    expect(page.locator("#live")).to_contain_text("Frozen")
    look(page, "frozen")
    expect(page.locator("#lineage table")).to_be_visible()
    expect(page.locator(".chart.js-plotly-plot")).to_have_count(4)

    context.clear_cookies()
    page.clock.fast_forward(31_000)
    expect(page.locator("#outdated")).to_contain_text("signed out")
    look(page, "outdated")
    page.locator("#live a").first.click()
    expect(page.locator("#condition")).to_contain_text("You are signed out.")
    look(page, "signed_out")
    assert page.get_by_role("link", name="Sign in").get_attribute("href") == "/"
    context.close()


def test_a_dag_with_two_experiments_lists_the_worse_first(site, expect):
    site.page.goto(f"{site.url}/banditflow/dags/pair")
    look(site.page, "two_experiments")
    site.page.goto(f"{site.url}/dags/pair/plugin/learning")
    tab = site.page.frame_locator("iframe")
    expect(tab.locator("#experiments a")).to_have_text(["right", "left"])
    tab.get_by_role("link", name="left").click()
    expect(tab.locator("h1")).to_have_text("left")


def test_a_canary_is_ended_once_its_paused_dag_goes_on(site, expect):
    page, rig = site.page, site.rigs["canary"]
    site.admin("api/v2/dags/canary", {"is_paused": True}, "PATCH").raise_for_status()
    page.goto(f"{site.url}/banditflow/dags/canary")
    look(page, "canary")
    page.get_by_role("button", name="End the canary").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("the canary #2.*DAG is paused", re.S))
    look(page, "paused")
    page.get_by_role("dialog").get_by_role("button", name="End the canary").click()
    expect(page.locator("#run")).to_contain_text("the run is queued")
    assert rig.state.serving.canary
    site.admin("api/v2/dags/canary", {"is_paused": False}, "PATCH").raise_for_status()
    expect(page.locator("#run")).to_contain_text("the run has ended")
    expect(page.locator("#live button")).to_have_text(["Roll back", "Freeze"])
    first, second = rig.state.numbers
    assert (rig.state.serving.shares, rig.state.rolled_back) == ({first: 1}, {second})


def test_a_person_sees_only_the_experiments_of_the_dags_that_they_may_read(site, expect):
    """The one experiment that this person may read is on S3 and DynamoDB."""
    limited, hidden = fab.signed_in(site.url, "limited"), site.rigs["healthy"].state.serving.live
    assert httpx.get(f"{site.url}/banditflow/experiments", trust_env=False).status_code == 401
    for route in ("healthy", f"healthy/{hidden}", "pair?show=1"):
        assert limited(f"banditflow/dags/{route}").status_code == 403
        assert site.admin(f"banditflow/dags/{route}").status_code == 200
    assert "No experiment of cloud has" in limited(f"banditflow/dags/cloud/{hidden}").text

    page, tab = site.page, site.page.frame_locator("iframe")
    fab.sign_in(page, site.url, "limited")
    page.get_by_role("link", name="Bandits").click()
    expect(tab.locator("#experiments a")).to_have_text(["cloud"])
    page.goto(f"{site.url}/dags/cloud/plugin/learning")
    expect(tab.locator("#live")).to_contain_text("Model #1")
    expect(tab.locator(".chart.js-plotly-plot")).to_have_count(4)


def test_only_those_who_may_trigger_a_dag_have_its_buttons_and_their_route(site):
    for person, dag in (("viewer", "healthy"), ("owner", "dead_feed"), ("owner", "healthy")):
        allowed = (person, dag) == ("owner", "healthy")
        call = fab.signed_in(site.url, person)
        shown = call(f"banditflow/dags/{dag}").raise_for_status().text
        assert ("data-change='" in shown) == allowed
        assert allowed or call(f"api/v2/dags/{dag}/dagRuns", FREEZE).status_code == 403
        assert call(f"banditflow/dags/{dag}", FREEZE).status_code == 405
        assert site.admin(f"api/v2/dags/{dag}/dagRuns").json()["total_entries"] == 0


def test_a_viewer_sees_no_button(site, expect):
    fab.sign_in(site.page, site.url, "viewer")
    site.page.goto(f"{site.url}/banditflow/dags/healthy")
    expect(site.page.locator("#live")).to_contain_text("Model #2")
    expect(site.page.get_by_role("button")).to_have_count(0)
    look(site.page, "viewer")


def test_the_buttons_roll_back_freeze_and_unfreeze_after_a_confirmation(site, expect):
    page, rig = site.page, site.rigs["healthy"]
    fab.sign_in(page, site.url, "owner")
    page.goto(f"{site.url}/banditflow/dags/healthy")
    page.get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("dialog")).to_contain_text("Roll back from #2 to #1?")
    look(page, "confirmation")
    page.get_by_role("button", name="Cancel").click()
    assert site.admin("api/v2/dags/healthy/dagRuns").json()["total_entries"] == 0

    page.goto(f"{site.url}/dags/healthy/plugin/learning")
    tab = page.frame_locator("iframe")
    for label, question, after in (
        ("Roll back", "#2 to #1?", "Model #1"),
        ("Freeze", "#1?", "Frozen"),
        ("Unfreeze", "#1?", "Roll backFreeze"),
    ):
        tab.locator("#live").get_by_role("button", name=label).click()
        expect(tab.get_by_role("dialog")).to_contain_text(question)
        expect(tab.get_by_role("dialog")).not_to_contain_text("paused")
        tab.get_by_label("Reason").fill("Prices are wrong")
        tab.get_by_role("dialog").get_by_role("button", name=label).click()
        expect(tab.locator("#run")).to_contain_text(f"{label}: the run has ended")
        expect(tab.locator("#live")).to_contain_text(after)
        screenshot(page, f"in_airflow-{label.lower().replace(' ', '_')}")
    assert not rig.state.serving.frozen
    changes = [(change.cause, change.by.person, change.reason) for change in rig.state.deployments[-3:]]
    assert changes == [(cause, "owner", "Prices are wrong") for cause in ("rollback", "freeze", "unfreeze")]
