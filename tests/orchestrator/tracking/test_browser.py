"""What a user with a fresh browser sees from the printed link, and how many clicks it takes."""

import re
import shutil

import pytest
from commands import Command
from playwright.sync_api import expect, sync_playwright
from stored_sweep import export_models, stored_sweep

from metatrail.orchestrator.report.page import write_report
from metatrail.orchestrator.report.summary import summary_rows

CHROMIUM = shutil.which("chromium")
PATIENCE_MS = 120_000  # only a failing test on a busy machine comes near it

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = stored_sweep(tmp_path_factory.mktemp("out"), {"stream": ["nt", "osml"]}, 0, seeds=4)
    export_models(store)
    write_report(store)
    return store


@pytest.fixture(scope="module")
def link(store):
    with Command("ui", store.folder, "--port", 0) as ui:
        yield ui.wait_until(lambda: re.search(r"(http\S+)\n", ui.stdout), "it gave a link")[1]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1440, "height": 800}) as profile:
        profile.set_default_timeout(PATIENCE_MS)
        yield profile.new_page()


def first_row(page, part):
    return page.locator(f'.ag-{part}-cols-container .ag-row[row-index="0"]')


def new_tab(page, link):
    with page.expect_popup() as opened:
        link.click()
    return opened.value


def test_the_best_learner_shows_at_once_and_one_click_overlays_the_curves(page, link, store):
    page.goto(link)
    best = next(row for row in summary_rows(store) if row.learner == "osml")
    expect(first_row(page, "pinned-left").get_by_role("link")).to_have_text("osml")
    score = f"{best.mean:.2f} ± {best.ci95:.2f}% accuracy"
    for text in ["best, beyond noise", "stream", score, "31104", "stream (f00d)"]:
        expect(first_row(page, "center").get_by_text(text).first).to_be_in_viewport()

    page.locator("label:has(input[value=CHART])").click()
    chart = page.get_by_test_id("experiment-view-compare-runs-card").first
    expect(chart).to_contain_text("curve/stream")
    lines = chart.locator(".scatterlayer .js-line")
    expect(lines).to_have_count(4)  # each curve is drawn plain and smoothed, here by nothing
    assert len({line.get_attribute("d") for line in lines.all()}) == 2
    expect(chart).to_be_in_viewport()


def test_the_model_is_one_click_away_and_the_block_graph_two(page, link):
    page.goto(link)
    model = new_tab(page, first_row(page, "center").get_by_role("link", name="osml"))
    expect(model.get_by_text("model/accuracy/overall")).to_be_visible()
    model.close()

    first_row(page, "pinned-left").get_by_role("link").click()
    graph = new_tab(page, page.get_by_role("link", name="Block graph"))
    picture = graph.get_by_role("img", name="block_graph.svg")
    expect(picture).to_be_in_viewport()
    assert picture.evaluate("async image => (await image.decode(), image.naturalWidth)") > 500
    graph.close()

    # Only the mode for models has this tab, and the assistant's button shows while it is closed.
    expect(page.get_by_role("tab", name="Model metrics")).to_be_visible()
    expect(page.locator("button[data-assistant-ui]")).to_have_count(1)
    page.get_by_role("link", name="Runs").first.click()
    expect(first_row(page, "center")).to_contain_text("best, beyond noise")


def test_on_a_phone_the_learners_name_stays_in_view(page, store):
    page.set_viewport_size({"width": 360, "height": 2000})
    page.goto((store.folder / "report.html").as_uri())
    cells = page.locator("tbody tr").first.locator("td")
    cells.last.scroll_into_view_if_needed()
    assert page.locator(".scroll").first.evaluate("table => table.scrollLeft") > 100
    expect(cells.first).to_be_in_viewport(ratio=0.9)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
