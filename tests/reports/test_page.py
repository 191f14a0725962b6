"""The merged page, in headless Chromium, offline."""

import shutil
from pathlib import Path

import pytest

from tests.reports.conftest import HOSTILE


@pytest.fixture
def open_page(report):
    api = pytest.importorskip("playwright.sync_api", reason="could not import playwright: pip install playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs the program chromium: apt install chromium")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, surprises = browser.new_context(offline=True).new_page(), []
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: surprises.append(dialog))
        page.on("request", lambda request: request.url.endswith("index.html") or surprises.append(request))

        def open_merged(*folders):
            assert report(*folders, "-o", "merged")[0] == 0
            page.goto(Path("merged/index.html").absolute().as_uri())
            return page

        yield open_merged
        browser.close()
    assert surprises == []


def ops(page):
    return page.locator("tbody th").all_inner_texts()


def test_filtering_and_clicking_through(jobs, open_page):
    page = open_page(*jobs)
    assert ops(page) == ["pad", "pow", "relu", "text"]
    assert page.locator("th[scope=colgroup]").count() == 6
    page.select_option("#soc", "SM8350")
    # Each outcome has a sign of its own, so colour is not needed.
    assert ["".join(row.locator("td").all_inner_texts()) for row in page.locator("tbody tr").all()] == [
        "·✗·",
        "·▲·",
        "\N{EN DASH}✓·",
        "···",
    ]

    page.select_option("#soc", "")
    page.select_option("#outcome", "failed")
    assert ops(page) == ["pad"]
    page.get_by_label("pad, 8a8w, SM8750").click()
    details = page.inner_text("#details")
    assert all(text in details for text in ("blame: backend", "target~float", "::test_pad[SM8750]' --qnn-soc=SM8750"))

    page.select_option("#outcome", "")
    page.fill("#search", "aten.relu")
    page.get_by_label("relu, fp16, SM8850").click()
    assert "on the emulator, not device latency" in page.inner_text("#details")
    assert page.locator(".chart .bar").count() >= 2

    page.fill("#search", "onerror")
    page.locator("tbody button").first.click()
    assert (page.inner_text("#details pre >> nth=0"), page.locator("img").count()) == (HOSTILE, 0)


def test_a_devices_results_and_the_emulators_never_share_a_grid(edited, open_page):
    page = open_page("v79", edited("phone", lambda some: [some[0] | {"target": "device", "device": "R5C"}]))
    assert (page.locator("#target option").all_inner_texts(), ops(page)) == (["device (1)", "emulator (5)"], ["pad"])
    page.select_option("#target", "emulator")
    assert "fail: 1" in page.inner_text("#legend") and len(ops(page)) == 4


def test_ten_thousand_results_are_drawn_a_page_at_a_time(edited, open_page):
    page = open_page(edited("many", lambda some: [row | {"op": f"op{n}"} for n in range(2000) for row in some]))
    assert len(ops(page)) == 250
    page.fill("#search", "test_pad")
    page.click("#more")
    assert len(ops(page)) == 500 and "fail: 2000" in page.inner_text("#legend")
