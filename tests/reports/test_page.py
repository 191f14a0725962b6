"""The merged page, in headless Chromium, offline."""

import shlex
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
    for words, found in {"8550 failing": ["pad"], "emulator passing": ["relu"], "pow-scalar-base": ["pow"]}.items():
        page.fill("#search", words)
        assert ops(page) == found
    for words, found in {
        "V79 8a8w fail": ["pad"],
        "sm8350, known fault": ["pad", "pow"],
        "fp16 pass": ["relu"],
    }.items():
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
    assert page.locator(".layers .wrong").first.inner_text() == "test_it.py:11 (upsample_nearest2d)"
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


def many(some):
    return [
        row | {"single_op": f"aten.op{n}.default", "name": f"{row['name']}{n}"} for n in range(2000) for row in some
    ]


def test_ten_thousand_results_show_progress_and_are_drawn_a_page_at_a_time(edited, open_page, report):
    assert "qnn: 5,000 results read" in report(edited("many", many), "-o", "first")[1]
    page = open_page("many")
    sizes = [Path(name).stat().st_size for name in ("many/results.json", "merged/index.html")]
    assert sizes[1] < sizes[0] / 10 and page.evaluate("data.results.some((result) => result.message)") is False
    assert len(ops(page)) == 250
    page.fill("#search", "SQNR against")  # only the messages have that
    page.wait_for_selector("#searching", state="hidden")
    page.click("#more")
    assert len(ops(page)) == 500 and "fail: 2000" in page.inner_text("#legend")

    page.get_by_label(f"{ops(page)[400]}, 8a8w").click()
    page.reload()
    page.wait_for_selector("#details :text('Culprit')")
    assert page.locator("[aria-pressed]").evaluate("(cell) => cell.getBoundingClientRect().bottom < innerHeight")


def test_an_address_keeps_the_test_that_is_open_and_the_panel_starts_at_its_top(edited, open_page):
    page = open_page(
        edited("several", lambda some: [some[0] | {"name": f"a.py::test_{n}"} for n in range(3)] + some[1:])
    )
    page.set_viewport_size({"width": 1100, "height": 500})
    cell = page.get_by_label("pad, 8a8w")
    cell.scroll_into_view_if_needed()
    before = cell.bounding_box()
    cell.click()
    assert cell.bounding_box() == before
    page.click("summary:has-text('test_2')")
    page.reload()
    assert page.locator("#details > details[open] > summary").all_inner_texts() == ["✗ test_2"]
    page.locator("#details").evaluate("(panel) => (panel.scrollTop = 200)")
    page.get_by_label("pow, 8a8w").click()
    assert page.locator("#details").evaluate("(panel) => panel.scrollTop") == 0


def test_results_are_listed_by_known_fault(jobs, open_page):
    page = open_page(*jobs)
    page.click("#views >> text=Known faults")
    page.wait_for_selector("text=Worked around")
    failed, expected = (row.locator("th, td").all_inner_texts()[:3] for row in page.locator("tbody tr").all())
    assert (failed[1:], expected) == (["6", "0"], ["pow-scalar-base", "0", "6"])
    page.click(f"a:text-is('{failed[0]}')")
    page.wait_for_selector("table.matrix")
    assert (ops(page), page.input_value("#fault")) == (["pad"], failed[0])


def test_the_legend_counts_the_grids_cells(edited, open_page):
    page = open_page(edited("twice", lambda some: [*some, some[0] | {"name": "a.py::test_other", "outcome": "passed"}]))
    for outcome in ("", "passed"):
        page.select_option("#outcome", outcome)
        for entry in page.locator("#legend > span:has(.mark)").all():
            sign = entry.locator(".mark").get_attribute("class").replace(" ", ".")
            assert int(entry.inner_text().rpartition(" ")[2]) == page.locator(f"#grid .{sign}").count()


def test_on_a_phone_names_are_whole_and_focus_stays_in_the_panel(edited, open_page):
    long = {"single_op": "", "op": "a_model_with_a_very_long_name_that_needs_two_lines"}
    page = open_page(edited("long", lambda some: [some[0] | long]))
    page.set_viewport_size({"width": 375, "height": 667})
    cut = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth + 1).length"
    page.click("tbody button")
    assert page.locator("tbody th, tbody th div, .chart > span").evaluate_all(cut) == 0
    for key in ("Shift+Tab", *["Tab"] * 8):
        page.keyboard.press(key)
        assert page.evaluate("document.activeElement.closest('#details') !== null")

    page.set_viewport_size({"width": 1200, "height": 667})
    page.fill("#search", "pad")
    page.keyboard.press("Escape")
    assert page.locator("#details").is_hidden() and page.input_value("#search") == "pad"


def test_a_refusal_leads_with_its_reason_and_its_command_runs_from_the_root(
    project, run_pytest, open_page, monkeypatch
):
    source = (
        "import torch\ndef test_it(export_and_verify): export_and_verify(torch.erf, torch.randn(8), precision='fp16')"
    )
    project.makepyfile(**{"tests/test_it": source, "elsewhere/empty": ""})
    project.makeini("[pytest]")
    with monkeypatch.context() as moved:
        moved.chdir("elsewhere")
        run_pytest("../tests", "--qnn-report=../run", "--qnn-artifacts-dir=../kept")
    page = open_page("run")
    assert "tests/test_it.py:2 did not reach HTP: aten.erf.default: " in page.inner_text("#failures")
    page.click("#failures a")
    page.wait_for_selector("#details .box")
    assert page.inner_text("#details .box >> nth=0").startswith("Did not reach HTP: aten.erf")
    assert "QNN's reason" in page.inner_text("#details .box >> nth=0")
    assert page.inner_text(".advice").endswith("with which the test passes.")
    command = page.inner_text(".command")
    assert ".." not in command and "--qnn-artifacts-dir=kept" in command
    run_pytest(*shlex.split(command)[1:]).assert_outcomes(failed=1)


def test_a_device_run_shows_its_slowest_ops_and_its_cost(rig, project, run_pytest, open_page):
    project.makepyfile(
        """
        import torch
        def test_net(export_and_verify):
            model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 3), torch.nn.Tanh(), torch.nn.Conv2d(8, 64, 5))
            export_and_verify(model, torch.randn(1, 8, 32, 32))
        """
    )
    serial = rig.add().serial
    run_pytest("--device", serial, "--profile", "--qnn-iterations=2", "--qnn-report=run").assert_outcomes(passed=1)
    page = open_page("run")
    page.click("#views >> text=Cost")
    page.wait_for_selector("text=SM8750 (8 MB of VTCM)")
    page.click("tbody a")
    page.wait_for_selector("#details .time")
    assert f"on {serial}, thermal light" in (text := page.inner_text("#details")) and "DDR traffic in one call" in text
    names, _, counts = (page.locator(f".time > span:nth-child(3n+{n})").all_inner_texts() for n in (1, 2, 3))
    counts = [int(count.replace(",", "")) for count in counts]
    assert "2 (convolution)" in names and "layout" not in " ".join(names) and counts == sorted(counts, reverse=True)


def test_a_spill_is_said_in_words(edited, open_page):
    page = open_page(edited("spills", lambda some: [some[2] | {"cost": some[2]["cost"] | {"spill_bytes": 6_300_000}}]))
    page.click("#views >> text=Cost")
    page.click("td:has-text('spills 6.3 MB') a")
    page.wait_for_selector("text=it does not fit in the 8 MB of VTCM, so each call spills 6.3 MB to DDR")
