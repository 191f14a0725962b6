"""The page of a real run of a user's models on two SoCs, compared with an earlier run, in headless Chromium."""

import csv
import html
import json
from pathlib import Path

import pytest

from pytest_qnn.util.names import byte_size
from tests.reports.conftest import LAPTOP, PHONE

TABS = {"Grid": "grid", "Accuracy and cost": "cost", "Latency": "latency", "Known faults": "faults"}
WINDOWS = pytest.mark.parametrize("window", [LAPTOP, PHONE], ids=["laptop", "phone"])


@pytest.fixture
def open_models(compared, open_page):
    return lambda **options: open_page(*compared, status=1, **options)


def stored(name, soc="SM8750"):
    rows = json.loads(Path("later/results.json").read_text())["results"]
    return next(row for row in rows if (row["name"], row["soc"]) == (f"test_it.py::{name}", soc))


def is_in_sight(locator):
    """Whether its middle is in the window, with nothing on top of it."""
    return locator.evaluate(
        """(node) => {
            const box = node.getClientRects()[0];
            return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
        }"""
    )


def show(page, tab):
    page.click(f"#views >> text={tab}")
    page.wait_for_selector(f"#views [aria-current]:text-is('{tab}')")


def open_result(page, selector):
    page.click(selector)
    page.wait_for_selector(f"{selector}[aria-current]", state="attached")
    return page.inner_text("#details")


def link(name, soc="SM8750"):
    return f"a[title='test_it.py::{name}'][href*='cell={soc}']"


def headings(page):
    return page.locator("tbody th").all_inner_texts()


def test_one_view_compares_a_models_precisions_and_socs(open_models):
    page = open_models(at="view=cost&search=classifier")
    titles = ["SQNR against float", "Task figure", "File", "DDR traffic", "Emulator time"]
    assert page.locator("thead th").all_inner_texts()[1:] == titles
    assert "not device latency" in page.inner_text("#legend")
    builds = [(precision, soc) for precision in ("8a8w", "16a8w") for soc in ("SSG2115P", "SM8750")]
    assert headings(page) == ["test_classifier", *(f"✓ {precision} on {soc}" for precision, soc in builds)]
    for (precision, soc), row in zip(builds, page.locator("tbody tr:has(td)").all(), strict=True):
        result = stored(f"test_classifier[{precision}]", soc)
        traffic = byte_size(result["cost"]["read_bytes"] + result["cost"]["write_bytes"])
        sqnr, size = f"{result['accuracy']['sqnr_db']:.1f} dB", byte_size(result["cost"]["size_bytes"])
        score, time = result["scores"]["Agreement(0.7)"], f"{result['profile']['p50_ms']:.3f} ms"
        assert row.locator("td").all_inner_texts() == [sqnr, f"{score}\nAgreement(0.7)", size, traffic, time]
        assert row.locator(".best").all_inner_texts() == ([size, traffic] if precision == "8a8w" else [sqnr])
    panel = open_result(page, f"#grid {link('test_classifier[16a8w]')}")
    assert all(text in panel for text in (f"one call: {traffic} (", f"Task figure: {score}", f"median {time}"))
    with open("merged/results.csv", newline="") as file:
        assert f"Agreement(0.7): {score}" in [row["scores"] for row in csv.DictReader(file)]


@WINDOWS
def test_a_tab_a_search_and_a_link_show_their_result(open_models, window):
    page = open_models(window=window)
    assert is_in_sight(page.locator("#changes a").first) and is_in_sight(page.locator("#views a").last)
    first_row = page.locator("tbody th").first
    page.fill("#search", "decoder")
    assert (headings(page), is_in_sight(first_row)) == (["decoder"], True)
    page.fill("#search", "")
    for tab in TABS:
        show(page, tab)
        assert is_in_sight(first_row)
        page.reload()
        assert is_in_sight(first_row)


def test_the_changes_lead_with_the_news_and_repeat_nothing(open_models):
    page = open_models()
    kinds = page.locator("#changes li b")
    assert kinds.all_inner_texts() == ["broke", "new and failing", "costlier", "less checked", "new"]
    assert all(map(is_in_sight, [*kinds.all(), page.locator("#failures li")]))
    assert "test_erf" in page.inner_text("#changes li:has-text('new and failing')")
    assert page.inner_text("#failures h2") == "5 failed, 2 of them in both runs"
    assert page.locator("#failures a").all_inner_texts() == ["test_pad (SM8750, 8a8w, emulator)", "SSG2115P"]
    growth = page.inner_text("#changes li:has-text('costlier') .quiet")
    assert growth.startswith("traffic ") and growth in open_result(page, f"#changes {link('test_gate', 'SSG2115P')}")


def test_search_finds_what_the_page_shows(open_models):
    page = open_models()
    searches = {
        "costlier": ["gate"],
        "less checked": ["linear"],
        "spills traffic": ["gate"],
        "convolution": ["classifier"],
        "test_it.py::test_classifier[16a8w-SSG2115P]": ["classifier"],
        "FAILED test_it.py::test_pad[SM8750] - pytest_qnn.errors.OutputMismatch: outpu...": ["pad"],
        "test_erf (SM8750, fp16, emulator)": ["erf"],
        "Failing stage: compare": ["decoder", "pad", "pow"],  # as a phrase, since "failing" would leave pow out
        "expected failure": ["pow"],
        "signal power": [],  # an explanation, which says nothing of any one result
    }
    for words, found in searches.items():
        page.fill("#search", words)
        assert (words, headings(page)) == (words, found)
        assert "::" not in words or page.locator("tbody button").count() == 1


def test_each_line_of_a_panel_finds_its_result(open_models):
    page = open_models(at="view=cost")
    for name in ("test_decoder", "test_tagger"):
        open_result(page, f"#grid {link(name)}")
        lines = page.locator("#details > details p:not(.term)").all_inner_texts()
        assert len(lines) > 8
        for line in lines:
            page.fill("#search", line)
            assert name in headings(page), line
        page.fill("#search", "")


def test_a_failure_has_the_same_line_everywhere(compared, open_models, report):
    page = open_models()
    names = ("test_decoder", "test_erf", "test_pad")
    lines = [page.inner_text(f"#attention li:has({link(name)}) .quiet") for name in names]
    decoder, erf, pad = (line.removeprefix("passed -> failed: ") for line in lines)
    assert erf.startswith("aten.erf.default at test_it.py:") and "did not reach HTP: aten" in erf
    assert decoder.startswith("culprit: aten.upsample_nearest2d") and decoder.endswith("known fault nearest-uneven")
    printed = report(*compared)[1]
    assert f"{decoder}\n" in printed and f"{erf}\n" in printed
    report("later", "-o", "alone")
    for folder in ("merged", "alone"):
        summary = html.unescape(Path(folder, "summary.md").read_text())
        assert [summary.count(f"{line} |") for line in (decoder, erf, pad)] == [2, 1, 2]  # once for each SoC
    page.goto(Path("alone/index.html").absolute().as_uri())
    assert page.locator("#failures .quiet").all_inner_texts() == [decoder, erf, pad]


def test_a_failure_leads_with_what_to_do(open_models):
    page = open_models()
    panel = open_result(page, f"#changes {link('test_decoder')}")
    order = ["Culprit: aten.upsample_nearest2d", "Known fault nearest", "Work-around", "Error by layer", "Copy"]
    places = [panel.index(text) for text in order]
    assert places == sorted(places)
    assert page.locator(".layers .wrong").first.inner_text().endswith("(upsample_nearest2d)")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("text=Copy")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("navigator.clipboard.readText()").startswith("pytest 'test_it.py::test_decoder[SM8750]'")


def test_a_known_fault_lists_its_tests_and_the_legend_agrees_with_the_filter(open_models):
    page = open_models(at="view=faults")
    row = page.locator("tr:has-text('nearest-uneven')")
    assert row.locator("td").all_inner_texts()[:3] == ["2", "0", "2"]
    assert [text.partition(" (")[0] for text in row.locator("li").all_inner_texts()] == [
        "✗ test_decoder",
        "✓ test_rewritten",
    ]
    show(page, "Grid")
    page.select_option("#fault", "any")
    assert headings(page) == ["decoder", "pad", "pow", "rewritten"]
    assert f"with a known fault: {page.locator('tbody button').count()}" in page.inner_text("#legend")
    page.select_option("#fault", "")
    for label in page.locator("#outcome option").all_inner_texts()[1:]:
        page.select_option("#outcome", label=label)
        assert f"{label}: {page.locator('tbody button').count()}" in page.inner_text("#legend")


def test_at_a_phones_width_no_figure_needs_scrolling_sideways(open_models):
    page = open_models(window=PHONE)
    overflow = "(scroller) => scroller.scrollWidth - scroller.clientWidth"
    for tab, first_titles in (("Accuracy and cost", "SQNR"), ("Latency", "Median"), ("Known faults", "Failed")):
        show(page, tab)
        assert page.locator("#scroller").evaluate(overflow) == page.locator("html").evaluate(overflow) == 0
        title = page.locator("tbody td").first.evaluate("(cell) => getComputedStyle(cell, '::before').content")
        assert title.startswith(f'"{first_titles}')
    assert is_in_sight(page.locator("td.prose").first)


def test_scrolling_keeps_a_heading_over_its_column_and_ends_with_the_tab(open_models):
    page = open_models(at="view=cost", window={"width": 780, "height": 500})
    scroller = page.locator("#scroller")
    offset = "(scroller) => [scroller.scrollLeft, scroller.scrollTop]"
    scroller.evaluate("(scroller) => scroller.scrollTo(40, 40)")
    assert scroller.evaluate(offset) == [40, 40]
    heading, name = (page.locator(selector).first.bounding_box() for selector in ("thead th", "tr:has(td) th"))
    assert (heading["x"], heading["width"]) == (name["x"], name["width"])
    show(page, "Latency")
    assert scroller.evaluate(offset) == [0, 0]


@pytest.mark.parametrize("view", TABS.values())
def test_opening_a_failure_keeps_the_filters_and_marks_its_row(open_models, view):
    page = open_models(at=f"view={view}")
    page.select_option("#soc", "SSG2115P")
    before = headings(page)
    assert "Culprit: aten.pad" in open_result(page, f"#failures {link('test_pad')}")  # which the filter hides
    assert (page.input_value("#soc"), headings(page)) == ("SSG2115P", before)
    assert is_in_sight(page.locator("#failures .current a").first) and not page.locator("#grid .current").count()

    row = page.locator("tbody tr:has(.result, button)").last
    look = "(row) => getComputedStyle(row.cells[0]).backgroundColor"
    unmarked = row.evaluate(look)
    row.locator(".result, button").first.click()
    page.wait_for_selector("#grid .current")
    page.mouse.move(0, 0)
    assert row.evaluate(look) != unmarked and not page.locator("#failures .current").count()


@pytest.mark.parametrize(("field", "value"), [("fault", "gelu-tail"), ("soc", "SM8350"), ("precision", "16a4w")])
def test_a_link_to_what_the_run_lacks_says_so(open_models, field, value):
    page = open_models(at=f"{field}={value}")
    assert page.inner_text("#grid").startswith("No result of this run has the") and value in page.inner_text("#grid")
    assert page.input_value(f"#{field}") == value
    page.click("text=Clear the filters")
    page.wait_for_selector("tbody th:has-text('decoder')")


def test_an_expected_failure_is_no_failure_and_names_its_fault(open_models):
    page = open_models(at="view=faults")
    assert "2 expected failure" in page.inner_text("#totals") and "test_pow" not in page.inner_text("#attention")
    assert page.locator("tr:has-text('pow-scalar-base') td").all_inner_texts()[:3] == ["0", "2", "0"]
    assert "Known fault pow-scalar-base" in open_result(page, f"#grid {link('test_pow')}")


def test_a_fault_that_was_only_worked_around_has_its_symptom(open_models):
    page = open_models(at="view=faults&search=test_rewritten")
    assert "picks other source pixels" in page.inner_text("td.prose")
    assert "Rewritten: nearest-uneven (aten.upsample_nearest2d" in open_result(page, f"#grid {link('test_rewritten')}")


def test_a_spill_comes_first_and_is_said_in_words(open_models):
    page = open_models(at="view=cost")
    spill = byte_size(stored("test_gate", "SSG2115P")["cost"]["spill_bytes"])
    assert headings(page)[0] == "test_gate"
    assert page.locator("#grid .slower").all_inner_texts() == [f"spills {spill} out of VTCM"]
    panel = open_result(page, f"#grid {link('test_gate', 'SSG2115P')}")
    assert f"it does not fit in the 2 MB of VTCM, so each call spills {spill} to DDR" in panel


def test_simulated_calls_stand_beside_the_accuracy(open_models):
    page = open_models(at="view=cost&search=tagger")
    assert page.locator("tbody td").first.inner_text().endswith(" dB\n4 of 6 calls simulated")
    assert "2 of 6 calls ran on the target" in open_result(page, f"#grid {link('test_tagger')}")
    assert "2 of 6 calls ran on the target" in Path("merged/summary.md").read_text()
