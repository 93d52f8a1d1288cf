"""What the Learning page says, read in Chromium from the file that `banditflow report` writes."""

import os
import re

import pytest

from banditflow.monitoring.lift.measure import measure_lift
from banditflow.report.page import render
from banditflow.serving.decider import Decider
from banditflow.serving.requests import DecisionRequest
from banditflow.steps import deploy, evaluate, train
from banditflow.steps.options import TrainOptions
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.state import KEPT_RECORDS
from tests.browser.pages import LEAST_CONTRAST, chromium, screenshot
from tests.learners.own import scripted
from tests.rig import Rig, by_sign, hours, learn, reward, run_cycle
from tests.serving.servers import in_thread

pytestmark = pytest.mark.skipif(
    not os.environ.get("BANDITFLOW_BROWSER"), reason="run by .ci/suites/browser.sh"
)
PERSON, ADA = "ada on the command line", Actor(kind="command", person="ada")
AWKWARD = ['the "best" one', "Tom's & <b>Jerry's</b>", "long" * 40 + "1", "long" * 40 + "2"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page


@pytest.fixture
def show(browser, request):
    """Opens an experiment's report, made as an hour ends."""
    faults = []

    def failed(error):
        faults.append(error)

    def show(rig, hour, width=1300, scheme="light"):
        rig.clock.time = hours(hour).end
        (file := rig.folder / "report.html").write_text(render(rig.store), encoding="utf-8")
        browser.set_viewport_size({"width": width, "height": 900})
        browser.emulate_media(color_scheme=scheme)
        browser.goto(file.as_uri())
        screenshot(browser, request.node.name, whole=True)
        return browser

    browser.on("pageerror", failed)
    yield show
    browser.remove_listener("pageerror", failed)
    assert not faults


def text_in(page, selector):
    return " ".join(page.locator(selector).first.inner_text().split())


def rows(page, section):
    return [
        [" ".join(cell.split()) for cell in row.split("\t")]
        for row in page.locator(f"{section} tbody tr:visible").all_inner_texts()
    ]


def cycle(rig, hour, **traffic):
    rig.clock.time = hours(hour + 1).start + (hours(0).end - hours(0).start) / 4
    return rig.cycle(hour, **traffic)


def with_a_canary(rig):
    """The first model knows next to nothing, and the second is judged on too few rows."""
    rig.configure(gate={"refits": "prove"})
    cycle(rig, 0, events=60, pay=lambda *_: 0.5), cycle(rig, 1, events=30)
    return f"#{rig.state.numbers[rig.state.serving.canary.model_id]}"


def test_a_promoted_canary_is_in_the_table_as_on_the_card(rig, show):
    number = with_a_canary(rig)
    rig.clock.time = hours(3).end
    rig.serve(2, events=1000), rig.join(hours(2))
    deploy.apply(rig.store, evaluate.run(rig.store), "test")
    page = show(rig, 3)
    assert text_in(page, "#live .big") == f"Model {number}"
    newest, *older = rows(page, "#evaluations")
    assert newest[1] == f"{number} went live after its canary"
    assert f"it earned {newest[2].split()[0]} against" in text_in(page, "#live")
    assert f"{number} canary on 10%" in [row[1] for row in older]
    page.get_by_text("Why", exact=True).first.click()
    assert not re.search("model-[0-9a-f]{16}", text_in(page, "body"))


def test_a_proposal_that_was_not_applied_is_not_called_live(rig, show):
    rig.serve(0), rig.join(), train.run(rig.store, TrainOptions()), evaluate.run(rig.store)
    page = show(rig, 1)
    assert text_in(page, "#live .big") == "The uniform policy"
    assert rows(page, "#evaluations")[0][1] == "#1 passed, not deployed"
    assert text_in(page, "#lift .big") == "Too early to say"


def test_the_rule_has_its_name_and_seen_leaves_out_the_holdout(rig, show):
    rig.configure(baseline={"explore": 0.6, "holdout": 0.3})
    (rig.folder / "store").mkdir()
    assert text_in(show(rig, 0), "#live .big") == "The baseline rule"

    rig.clock.time = hours(0).start
    (decider := Decider(rig.store)).refresh()
    lines = decider.decide(
        [
            DecisionRequest(observation=[n % 2 - 0.5], event_id=n, unit_id=n, baseline_action="a")
            for n in range(1500)
        ]
    )
    paid = {line["event_id"]: by_sign(line["observation"], line["action"]) for line in lines}
    rig.log("decisions", lines), rig.log("rewards", [reward(*payment, 1) for payment in paid.items()])
    rig.clock.time = hours(1).end
    learn(rig.store, hours(0))
    others = [paid[line["event_id"]] for line in lines if not line.get("holdout")]
    page, mean = show(rig, 1), sum(others) / len(others)
    assert rows(page, "#live_models")[-1][1:] == ["the baseline rule", "", f"{mean:.3g}", f"{len(others):,}"]
    assert "against the baseline rule" in text_in(page, "#live")
    assert text_in(page, "#lift .big") == f"{measure_lift(rig.store).total.value:+.3g} reward"
    assert "uniform policy" not in text_in(page, "body")


def test_a_rise_in_reward_is_no_headline_and_figures_are_plain(rig, show):
    rig.configure(gate=False)
    for hour, pay in enumerate([25_540, *[35_540] * 10, 9_000_000, 25_540]):
        rig.clock.time = hours(hour + 1).end
        rig.serve(hour, events=50, pay=lambda *_, pay=pay: pay), rig.join(hours(hour))
    deploy.exclude(rig.store, hours(11), "a bug in prices")
    page = show(rig, 13)
    assert text_in(page, "#lift .big") == "Too early to say"
    assert "1 window excluded" in text_in(page, "#lift")
    assert text_in(page, "#made") == "Made at 2025-03-01 14:00 UTC"
    assert not re.search(r"\de[+-]\d|\d[kM]\b|\b1 (window|decision)s", page.locator("body").inner_text())


def test_a_canary_goes_on_being_counted_after_its_stages_are_taken_away(rig, show):
    with_a_canary(rig)
    page = show(rig.configure(gate={"canary": []}), 2)
    assert "Canary: #2 has 10% of traffic, in stage 1." in text_in(page, "#live")


def test_each_trial_says_why_it_stopped_and_there_is_a_winner(rig, show):
    rig.serve(0, events=600), rig.join()
    learners = {
        "short": scripted(rig.folder / "short", epochs=2),
        "long": scripted(rig.folder / "long"),
        "broken": scripted(rig.folder / "broken", script={"1": "raise"}),
    }
    candidates = [{"name": name, "learner": learner} for name, learner in learners.items()]
    winner, _ = run_cycle(rig.configure(trials={"candidates": candidates, "stop": {"iterations": 4}}).store)
    page = show(rig, 1)
    assert [row[-1] for row in rows(page, "#trials")] == [
        "It stopped because the learner was done.",
        "It stopped because it reached iteration 4.",
        "It failed: ArithmeticError: the weights diverged",
    ]
    # The next cycle trains only a newcomer, which fails: its winner is a trial of the cycle before.
    candidates[2] = {"name": "new", "learner": scripted(rig.folder / "new", script={"1": "raise"})}
    for again in (False, True):
        if again:
            run_cycle(rig.configure(trials={"candidates": candidates, "stop": {"iterations": 4}}).store)
            page = show(rig, 1)
        number = f"#{rig.state.numbers[winner.id]}"
        assert f"Winner: {number}." in text_in(page, "#trials")
        assert [row[1] for row in rows(page, "#trials") if row[0].endswith(" winner")] == [number]


def test_a_freeze_and_the_live_model_keep_their_time_person_and_reason(rig, show):
    rig.cycle(0), rig.serve(1), rig.join(hours(1))
    rig.clock.time = hours(2).start
    deploy.force(rig.store, train.run(rig.store, TrainOptions()).id, "The launch is today.", "launch", by=ADA)
    for number in range(KEPT_RECORDS + 2):
        deploy.set_frozen(rig.store, number % 2 == 0, "", f"test/{number}")
    rig.clock.time = hours(3).start
    deploy.set_frozen(rig.store, True, "Black <b>Friday</b>", "sale", by=ADA)
    page = show(rig, 3)
    assert f"Since 2025-03-01 02:00 UTC: forced by {PERSON}. The launch is today." in text_in(page, "#live")
    assert f"Frozen at 2025-03-01 03:00 UTC by {PERSON}: Black <b>Friday</b>" in text_in(page, "#live")
    assert rows(page, "#changes")[0] == ["2025-03-01 03:00 UTC", "freeze", PERSON, "Black <b>Friday</b>"]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Sixty actions, of which those with awkward names pay; and something in every section."""

    def pay(seen, action):
        return int(action in AWKWARD[seen[0] > 0 :: 2])

    rig = Rig(tmp_path_factory.mktemp("crowded"), actions=[*AWKWARD, *(f"offer {n}" for n in range(56))])
    cycle(rig, 0, events=2000, pay=pay), cycle(rig.configure(trials=True), 1, events=1000, pay=pay)
    deploy.set_frozen(rig.store, True, "A sale", "sale", by=ADA)
    return rig


def test_every_action_can_be_read(crowded, show):
    page = show(crowded, 2)
    assert len(rows(page, "#actions")) == 8
    page.get_by_text("Show 52 more actions").click()
    assert sorted(row[0] for row in rows(page, "#actions")) == sorted(crowded.store.experiment.actions)
    assert AWKWARD[0] in text_in(page, "section:has(#shares) .legend")
    page.evaluate("Plotly.Fx.hover('shares', [0, 1, 2, 3].map((n) => ({curveNumber: n, pointNumber: 1})))")
    assert set(AWKWARD[:2]) <= set(page.locator("#shares .hovertext .name").all_text_contents())


@pytest.mark.parametrize(("width", "scheme"), [(390, "light"), (390, "dark"), (800, "light"), (1300, "dark")])
def test_it_fits_the_screen_and_stands_out_from_it(crowded, show, width, scheme):
    page = show(crowded, 2, width, scheme)
    page.evaluate("document.querySelectorAll('details').forEach((node) => node.open = true)")
    wider = "(all) => all.filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.innerText)"
    assert page.locator("html, section").evaluate_all(wider) == []
    plots = [plot.bounding_box() for plot in page.locator(".chart .nsewdrag[data-subplot=xy]").all()]
    assert len(plots) == 4
    assert all(plot["width"] > 270 and plot["height"] > 150 for plot in plots), plots
    assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_the_example_of_a_reward_on_the_servers_docs_page_is_accepted(rig, browser):
    with in_thread(rig.store) as http:
        browser.goto(str(http.base_url.join("/docs")))
        browser.locator("[data-path='/reward']").click()
        browser.get_by_role("button", name="Try it out").click()
        with browser.expect_response("**/reward") as answer:
            browser.get_by_role("button", name="Execute").click()
        assert answer.value.status == 200
