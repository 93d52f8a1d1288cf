"""Airflow's pages in Chromium, used as a person uses them."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

# Of all text that is shown, the lowest ratio of its luminance to its background's, as WCAG defines it.
LEAST_CONTRAST = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => parts(colour).slice(0, 3).map((c) => c / 255)
    .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, n) => sum + c * [0.2126, 0.7152, 0.0722][n], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return parts(colour)[3] === 0 ? behind(node.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("header *, section *:not([aria-hidden])")].filter(
    (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim()));
  return Math.min(...texts.map((node) => {
    const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
    const ratio = light(ink) / light(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1700, "height": 1300}, timezone_id="UTC")
        page.set_default_timeout(120_000)
        yield page


def screenshot(page, name, *, whole=False):
    if folder := os.environ.get("BANDITFLOW_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder) / f"{name}.png", full_page=whole)


def pick_time(page, dialog, moment):
    """Fill in the dialog's first empty field for a time."""
    dialog.get_by_text("Select date and time").locator("visible=true").first.click()
    page.locator("[placeholder='YYYY/MM/DD']:visible").fill(f"{moment:%Y/%m/%d}")
    page.locator("[placeholder='HH:mm']:visible").fill(f"{moment:%H:%M}")
    dialog.get_by_role("heading").first.click()
    page.locator("[placeholder='HH:mm']:visible").wait_for(state="hidden")


def backfill(page, dag_url, first, last, *, go_as_far_as=None, override=True):
    """Reprocess the windows that start from `first` to `last`. Gives Airflow's answer to the dialog."""
    page.goto(dag_url)
    page.get_by_role("button", name="Trigger").first.click()
    dialog = page.get_by_role("dialog").first
    dialog.get_by_text("Backfill", exact=True).click()
    for moment in (first, last):
        pick_time(page, dialog, moment)
    dialog.get_by_text("All Runs").click()
    dialog.locator("[name=max_active_runs]").fill("4")
    if override:
        dialog.get_by_text("Override parameters on existing runs", exact=True).click()
    if go_as_far_as:
        dialog.get_by_role("combobox", name="Go as far as").click()
        page.get_by_role("option", name=go_as_far_as, exact=True).click()
    screenshot(page, "backfill")
    with page.expect_response(lambda response: response.url.endswith("/api/v2/backfills")) as answer:
        dialog.get_by_role("button", name="Run Backfill").click()
    return answer.value
