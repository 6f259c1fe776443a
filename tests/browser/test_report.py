"""The report's page in Chromium, opened from a file as a user would."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import Page

from quantcal_api.spec import KvSearch
from quantcal_worker.report.calibration import read_figures
from quantcal_worker.report.page import render
from tests.support import calibrations, reports
from tests.support.calibrations import model_statistics, write_calibration
from tests.support.reports import MARKUP


def dense(folder):
    stored = write_calibration(folder, model_statistics(30, 3), search=KvSearch())
    return reports.passed(read_figures(stored, KvSearch()))


def failed(folder):
    stored = write_calibration(folder, model_statistics(4, 2, routed=16, tokens=400))
    return reports.failed(read_figures(stored, None), model="s3://models/" + "long" * 40)


def hy3(folder):
    figures = read_figures(calibrations.write_hy3(folder), KvSearch())
    return reports.with_search_and_tasks(reports.with_serving_and_draft(reports.passed(figures)))


def markup(folder):
    seen = [
        *model_statistics(2, 1, extra_module=MARKUP),
        calibrations.cache(f"{MARKUP}.0.self_attn.attn.k_cache", [[1, 3]]),
    ]
    stored = write_calibration(folder, seen, search=KvSearch())
    return reports.with_markup(reports.failed(read_figures(stored, KvSearch())))


@dataclass
class Visit:
    file: Path
    page: Page
    complaints: list[str]
    requests: list[str]


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    visits = {}

    def visit(make_report):
        if make_report not in visits:
            folder = tmp_path_factory.mktemp(make_report.__name__)
            seen = visits[make_report] = Visit(folder / "report.html", browser.new_page(), [], [])
            seen.file.write_text(render(make_report(folder / "calibration")), encoding="utf-8")
            seen.page.on("console", lambda message: seen.complaints.append(message.text))
            seen.page.on("pageerror", lambda error: seen.complaints.append(error.message))
            seen.page.on("request", lambda request: seen.requests.append(request.url))
            seen.page.goto(seen.file.as_uri())
        return visits[make_report]

    return visit


every_report = pytest.mark.parametrize("report", [dense, failed, hy3, markup])


@every_report
def test_the_page_is_one_small_file_that_loads_with_no_complaint(visit, report):
    seen = visit(report)

    assert seen.complaints == []
    assert seen.requests == [seen.file.as_uri()]
    assert seen.file.stat().st_size < 5_000_000
    assert seen.page.locator("script, img, iframe, [onerror]").count() == 0


@every_report
@pytest.mark.parametrize("width", [340, 740, 1280])
def test_nothing_overflows_the_window_or_its_card(visit, report, width):
    page = visit(report).page
    page.set_viewport_size({"width": width, "height": 800})

    overflowing = page.locator("html, section, .card:not(.scrolls), pre").evaluate_all(
        "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.innerText.slice(0, 40))"
    )
    assert overflowing == []


def test_markup_in_names_stays_text(visit):
    page = visit(markup).page

    assert page.title() == f"Failed: {MARKUP}"
    assert page.text_content("h1") == page.text_content("#serve") == MARKUP
    assert page.text_content("#tasks tbody b") == page.text_content("#schemes code") == MARKUP
    assert page.get_by_label(f"Largest magnitude by layer: {MARKUP}").count() == 1
    assert page.text_content("#losses rect title") == f"{MARKUP}: 100%"
    assert f"{MARKUP}.0.self_attn.attn.k_cache" in page.locator("#kv title").all_text_contents()


def test_at_hy3_size_every_expert_has_a_cell_with_a_tooltip(visit):
    tips = visit(hy3).page.locator("#experts path > title")

    assert tips.count() == (79 + 1) * 192
    assert tips.last.text_content().startswith("MTP layer 80, expert 191: ")


def test_the_map_has_a_cell_for_each_module_and_the_chart_a_mark_for_each_round(visit):
    page = visit(hy3).page

    assert page.locator("#schemes rect").count() == 80 * 4
    assert page.locator("#search circle > title").all_text_contents() == [
        "Round 1: 163.0 GiB, KL 0.0620",
        "Round 2: 167.0 GiB, KL 0.0450",
    ]
    earlier, chosen = (each.bounding_box() for each in page.locator("#search circle").all())
    limit = page.locator("#search .limit").bounding_box()
    assert earlier["x"] < chosen["x"]
    assert earlier["y"] < limit["y"] < chosen["y"] + chosen["height"] / 2


def test_at_hy3_size_the_page_stays_small_when_every_expert_is_starved(tmp_path):
    stored = write_calibration(tmp_path, model_statistics(80, 1, routed=192, tokens=8))
    figures = read_figures(stored, None)

    assert figures.starved.unrouted + figures.starved.scarce == 80 * 192
    assert len(render(reports.passed(figures)).encode()) < 5_000_000


def test_the_page_follows_the_readers_colour_scheme(visit):
    page, backgrounds = visit(dense).page, set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))

    assert len(backgrounds) == 2
