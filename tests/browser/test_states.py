"""Every state of the Learning tab and the list, and the tab's buttons, on one Airflow with FAB's rights."""

import re
from types import SimpleNamespace

import pytest

from banditflow.demo import home
from banditflow.monitoring.summary import status
from banditflow.steps import deploy
from tests.browser import fab
from tests.browser.pages import LEAST_CONTRAST, chromium, screenshot
from tests.live.airflow import eventually
from tests.report import states
from tests.rig import provided

STATES = {  # for each, its word in the list, and what its page says in which section
    states.missing_store: ("Store missing", "#trouble", "missing_store/store is missing on this machine"),
    states.emptied_model: ("Alarm", "#trouble", "#2 is served, but its files cannot be loaded"),
    states.only_zeros: ("Alarm", "#live", "No model has gone live"),
    states.lost_rows: ("OK", "#actions .fault", "rows.parquet cannot be read"),
    states.damaged_manifest: ("OK", "#evaluations .fault", "manifest.json is damaged"),
    states.dead_feed: ("Alarm", "#earned", "1 window held back"),
    states.losing_to_the_holdout: ("OK", "#earned .bad", re.compile(r"^-\d+ reward$")),
    states.titled_items: ("OK", "#actions", "<b>Socks</b> (c)"),
    states.changed_features: ("Alarm", "#trouble", "The same kind of change shows in"),
}
RIGHTS = {
    "viewer": [("can_read", "DAGs")],
    "owner": [("can_read", "DAGs"), ("can_edit", "DAG:healthy"), ("can_create", "DAG Runs")],
}
FREEZE = {"logical_date": None, "conf": {"action": "freeze"}}


def approval(rig):
    rig.configure(deploy={"approval": True}).serve(states.FIRST + 1), rig.serve(states.FIRST + 2)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    provided("BANDITFLOW_FAB", "browser")
    project = tmp_path_factory.mktemp("states")
    rigs = {
        state.__name__: states.build(project / state.__name__, state)
        for state in (*STATES, states.healthy, approval)
    }
    dags = [f"{name} = continual_learning_dag({str(rig.config)!r})" for name, rig in rigs.items()]
    dags.append("continual_learning_dags('../files')")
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
    """Check that the page fits and can be read on a phone in the dark, and on a wide screen."""
    for width, scheme in ((390, "dark"), (1300, "light")):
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
        screenshot(page, f"{name}-{width}", whole=True)


def line_of(page, name):
    return page.locator("#experiments tr", has=page.get_by_role("link", name=name, exact=True))


@pytest.mark.parametrize("state", STATES)
def test_the_page_says_what_is_so(site, expect, state):
    (label, section, text), page = STATES[state], site.page
    page.goto(f"{site.url}/banditflow/dags/{state.__name__}")
    look(page, state.__name__)
    expect(page.locator("#trouble .big")).to_have_text("Yes" if label == "OK" else label)
    expect(page.locator(section)).to_contain_text(text)
    if state is states.titled_items:
        keys = page.locator("section:has(#shares) .keys > span").all_inner_texts()
        assert len({key.rpartition("(")[0] for key in keys}) == 3
        expect(page.locator("#trials")).to_contain_text("so the two figures differ")
    if state is states.changed_features:
        assert page.locator("#trouble").inner_text().count("is missing in") == 1


def test_a_broken_file_is_red_with_its_line_and_cause(site, expect):
    site.page.goto(f"{site.url}/banditflow/dags/open_bracket")
    look(site.page, "open_bracket")
    expect(site.page.locator("#trouble .alarm")).to_have_text("Broken file")
    expect(site.page.locator("#trouble .bad")).to_contain_text("open_bracket.yaml, line 2: the [")
    expect(site.page.locator("#trouble")).not_to_contain_text("API server")


def test_the_list_agrees_with_the_pages_and_with_status(site, expect):
    page, rig = site.page, site.rigs["approval"]
    eventually(lambda: rig.state.approvals, "the proposal")
    page.goto(f"{site.url}/banditflow/experiments")
    look(page, "list")
    expect(page.locator("#experiments tbody tr")).to_have_count(len(site.rigs) + 1)
    for state, (label, *_) in STATES.items():
        expect(line_of(page, state.__name__).locator("td").nth(1)).to_have_text(label)
        condition = status(site.rigs[state.__name__].store)["condition"]
        assert condition == ("waiting" if state is states.missing_store else label.lower())
    expect(line_of(page, "approval")).to_contain_text("Waiting for approval")
    expect(line_of(page, "losing_to_the_holdout")).to_contain_text(re.compile(r"-\d+ .* over the holdout"))
    expect(line_of(page, "lost_rows")).to_contain_text("a join cannot be read")


def test_a_proposal_links_to_its_question_and_then_says_who_answered(site, expect):
    page, rig = site.page, site.rigs["approval"]
    questions = "api/v2/dags/approval/dagRuns/~/hitlDetails?state=deferred"
    eventually(lambda: site.admin(questions).json()["hitl_details"], "the question")
    page.goto(f"{site.url}/banditflow/dags/approval")
    look(page, "waiting")
    expect(page.locator("#trouble")).not_to_contain_text("nothing to do")
    page.goto(f"{site.url}/dags/approval/plugin/learning")
    page.frame_locator("iframe").get_by_role("link", name="Required Actions").click()
    page.get_by_role("button", name="Reject").first.click()
    eventually(lambda: page.wait_for_timeout(100) or status(rig.store)["approvals"][0]["ended"], "the answer")
    page.goto(f"{site.url}/banditflow/dags/approval")
    look(page, "rejected")
    expect(page.locator("#proposal")).to_contain_text("Rejected by admin")


def test_an_open_page_updates_itself_and_says_when_it_cannot(site, expect):
    rig, context = site.rigs["damaged_manifest"], site.page.context.browser.new_context()
    context.add_cookies(site.page.context.cookies())
    context.clock.install()
    (page := context.new_page()).goto(f"{site.url}/banditflow/dags/damaged_manifest")
    page.get_by_text("What the live model was built from").click()
    deploy.set_frozen(rig.store, True, "A sale", "sale")
    page.clock.fast_forward(31_000)
    expect(page.locator("#live")).to_contain_text("Frozen")
    expect(page.locator("#lineage table")).to_be_visible()
    expect(page.locator(".chart.js-plotly-plot")).to_have_count(4)

    context.clear_cookies()
    page.clock.fast_forward(31_000)
    expect(page.locator("#outdated")).to_contain_text("signed out")
    look(page, "outdated")
    page.locator("#live a").first.click()
    expect(page.locator("#trouble")).to_contain_text("You are signed out.")
    look(page, "signed_out")
    assert page.get_by_role("link", name="Sign in").get_attribute("href") == "/"
    context.close()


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


def test_the_buttons_roll_back_and_freeze_after_a_confirmation(site, expect):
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
    for label, question, after in (("Roll back", "#2 to #1?", "Model #1"), ("Freeze", "#1?", "Frozen")):
        tab.locator("#live").get_by_role("button", name=label).click()
        expect(tab.get_by_role("dialog")).to_contain_text(question)
        tab.get_by_label("Reason").fill("Prices are wrong")
        tab.get_by_role("dialog").get_by_role("button", name=label).click()
        expect(tab.locator("#run")).to_contain_text(f"{label}: the run has ended")
        expect(tab.locator("#live")).to_contain_text(after)
    screenshot(page, "frozen")
    changes = [(change.cause, change.by.person, change.reason) for change in rig.state.deployments[-2:]]
    assert changes == [(cause, "owner", "Prices are wrong") for cause in ("rollback", "freeze")]
