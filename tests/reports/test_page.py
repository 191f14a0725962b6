"""The merged page, in headless Chromium, offline."""

import shutil
from pathlib import Path

import pytest

from tests.reports.conftest import HOSTILE

MODELS = """
import pytest, torch, torch.nn.functional as F

@pytest.mark.parametrize("name", ["gelu"])
def test_case(export_and_verify, qnn_precision, name):
    export_and_verify(getattr(F, name), torch.randn(4, 8))

def test_linears(export_and_verify, qnn_precision):
    export_and_verify(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.randn(4, 8))

def test_decoder(export_and_verify, qnn_precision):
    export_and_verify(lambda x: F.interpolate(x.sigmoid(), (7, 7)).exp(), torch.randn(1, 2, 5, 5), no_diagnosis=True)
"""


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

        def open_merged(*folders, status=0):
            assert report(*folders, "-o", "merged")[0] == status
            page.goto(Path("merged/index.html").absolute().as_uri())
            return page

        yield open_merged
        browser.close()
    assert surprises == []


def ops(page):
    return page.locator("tbody th").all_inner_texts()


def signs(page):
    return ["".join(row.locator("td").all_inner_texts()) for row in page.locator("tbody tr").all()]


def test_filtering_and_clicking_through(jobs, open_page):
    page = open_page(*jobs)
    assert ops(page) == ["pad", "pow", "relu", "text"]
    assert page.locator("th[scope=colgroup]").count() == 6
    page.select_option("#soc", "SM8350")
    # Each outcome has a sign of its own, so colour is not needed.
    assert signs(page) == ["·✗·", "·▲·", "\N{EN DASH}✓·", "···"]
    page.select_option("#outcome", "passed")
    assert (ops(page), signs(page)) == (["relu"], ["/✓"])

    page.select_option("#soc", "")
    page.select_option("#outcome", "")
    page.fill("#search", "aten.relu")
    page.get_by_label("relu, fp16, SM8850").click()
    assert "on the emulator, not device latency" in page.inner_text("#details")
    assert page.locator(".chart .bar").count() >= 2

    page.fill("#search", "onerror")
    assert "The filters hide 1 of this cell's 1 results" in page.inner_text("#details")
    page.locator("tbody button").first.click()
    assert (page.inner_text("#details pre >> nth=0"), page.locator("img").count()) == (HOSTILE, 0)


def test_search_takes_socs_precisions_and_outcomes_together(jobs, open_page):
    page = open_page(*jobs)
    for words, found in {"V79 8a8w fail": ["pad"], "sm8350, known fault": ["pow"], "fp16 pass": ["relu"]}.items():
        page.fill("#search", words)
        assert ops(page) == found
    page.fill("#search", "v68 fp16 pass")
    assert "No result matches" in page.inner_text("#grid")


def test_a_link_a_reload_and_back_show_the_same_view(jobs, open_page):
    page = open_page(*jobs)
    page.select_option("#soc", "SM8750")
    page.get_by_label("relu, fp16").click()
    seen = page.inner_text("body")
    page.reload()
    assert page.inner_text("body") == seen
    page.click("#failures a >> nth=0")
    page.wait_for_selector("#details :text('Culprit')")
    page.go_back()
    page.wait_for_selector("#details :text('relu, fp16')")
    assert page.inner_text("body") == seen


def test_a_failure_leads_with_what_to_do(project, run_pytest, open_page):
    project.makepyfile(test_it=MODELS)
    run_pytest("--soc=v68,v79", "--qnn-precision=fp16", "--qnn-report=run")
    page = open_page("run")
    assert (ops(page), signs(page)) == (
        ["decoder", "gelu", "linears"],
        ["\N{EN DASH}✗", "\N{EN DASH}✓", "\N{EN DASH}✓"],
    )
    page.click("#failures a")
    page.wait_for_selector("#details .layers")
    order = ["Culprit: aten.upsample_nearest2d", "nearest-uneven", "Work-around", "Error by layer", "SQNR is", "Copy"]
    places = [page.inner_text("#details").index(text) for text in order]
    assert places == sorted(places)
    assert page.locator(".layers .wrong").first.inner_text().startswith("upsample_nearest2d")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("text=Copy")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith("pytest 'test_it.py::test_decoder[fp16-SM8750]'")


def test_changes_are_links_and_latency_sorts_against_the_earlier_run(edited, open_page):
    def faster(some):
        some[3]["profile"] |= {"p50_ms": 1e-3, "iqr_ms": 0}
        return some

    earlier = edited("earlier", faster)
    page = open_page(edited("later", steady), "--compare", earlier, status=1)
    page.click("#changes a")
    page.wait_for_selector("#details :text('relu, fp16')")
    page.click("#views >> text=Latency")
    page.wait_for_selector("#sort-change")
    assert (ops(page), "not device latency" in page.inner_text("#legend")) == (
        ["test_relu[fp16]", "test_relu[8a8w]"],
        True,
    )
    page.click("#sort-change")
    page.reload()
    assert ops(page) == ["test_relu[8a8w]", "test_relu[fp16]"]


def steady(some):
    some[3]["profile"]["iqr_ms"] = 0
    return some


def test_the_keyboard_reaches_a_cell_and_its_details_and_comes_back(jobs, open_page):
    page = open_page(*jobs)
    page.focus("#precision")
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.id") == "details"
    assert page.inner_text("#details h2") == "pow, 8a8w, SM8450, emulator"
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.title").startswith("pow, 8a8w, SM8450")


def test_at_a_phones_width_nothing_overflows_and_the_details_are_in_sight(jobs, open_page):
    page = open_page(*jobs)
    page.set_viewport_size({"width": 375, "height": 667})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.click("#failures a >> nth=0")
    assert 0 < page.locator("#details .box").first.bounding_box()["y"] < 200


def test_a_devices_results_and_the_emulators_never_share_a_grid(edited, open_page):
    page = open_page("v79", edited("phone", lambda some: [some[2] | {"target": "device", "device": "R5C"}]))
    assert page.locator("#target option").all_inner_texts() == ["device (1)", "emulator (5)"]
    assert "fail: 1" in page.inner_text("#legend") and len(ops(page)) == 4
    page.select_option("#target", "device")
    assert (ops(page), page.inner_text("#failures a")) == (["relu"], "test_pad (SM8750, 8a8w, emulator)")


def test_results_of_the_first_release_are_drawn(project, open_page):
    page = open_page(str(Path(__file__).parents[1] / "release/version1/results.json"))
    for button in page.locator("tbody button").all():
        button.click()
        assert page.locator("#details summary").count()
    assert ops(page)


def test_ten_thousand_results_are_drawn_a_page_at_a_time(edited, open_page):
    def many(some):
        return [
            row | {"single_op": f"aten.op{n}.default", "name": f"{row['name']}{n}"} for n in range(2000) for row in some
        ]

    page = open_page(edited("many", many))
    assert len(ops(page)) == 250
    page.fill("#search", "test_pad")
    page.click("#more")
    assert len(ops(page)) == 500 and "fail: 2000" in page.inner_text("#legend")
