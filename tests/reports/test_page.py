"""The merged page, in headless Chromium, offline."""

import html
import re
import shlex
from pathlib import Path

import pytest

from tests.reports.conftest import HOSTILE, PHONE, PROFILED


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


def test_a_result_that_captured_nothing_shares_the_row_of_its_other_precisions(edited, open_page):
    def renamed(some):
        quantized, fp16 = (row | {"op": "case"} for row in some[2:4])
        return [quantized, fp16 | {"outcome": "unsupported", "single_op": None, "ops": []}]

    page = open_page(edited("renamed", renamed))
    assert (ops(page), signs(page)) == (["relu"], ["\N{EN DASH}✓"])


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
    page.set_viewport_size(PHONE)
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
    page.set_viewport_size(PHONE)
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
    assert page.inner_text(".advice").splitlines()[1].endswith("with which the test passes.")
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
    page.click("#views >> text=Accuracy and cost")
    page.wait_for_selector("th:text-is('Latency')")
    assert f" ms\n{serial}" in page.inner_text("tbody")
    page.click("tbody a")
    page.wait_for_selector("#details .time")
    assert f"on {serial}, thermal light" in (text := page.inner_text("#details")) and "DDR traffic in one call" in text
    names, _, counts = (page.locator(f".time > span:nth-child(3n+{n})").all_inner_texts() for n in (1, 2, 3))
    counts = [int(count.replace(",", "")) for count in counts]
    assert "2 (convolution)" in names and "layout" not in " ".join(names) and counts == sorted(counts, reverse=True)


def test_a_boards_results_say_what_ran_and_timed_them_and_a_remote_emulator_is_no_device(
    boards, project, run_pytest, open_page
):
    project.makepyfile("import torch\ndef test_it(export_and_verify): export_and_verify(torch.relu, torch.randn(3, 4))")
    machine = boards.add()
    run_pytest("--device", machine.serial, *PROFILED, "--qnn-report=remote").assert_outcomes(passed=1)
    machine.pose_as("676")  # it now passes for a QCS9100 board, and still runs on the emulator
    run_pytest("--device", machine.serial, *PROFILED, "--qnn-report=board").assert_outcomes(passed=1)
    page = open_page("remote", "board", at="view=cost")
    assert page.locator("#target option").all_inner_texts() == ["device (1)", "emulator (1)"]
    for target, column, ran_on, timed in [
        ("device", "Latency", "on ssh:board0", "on ssh:board0, thermal unknown"),
        ("emulator", "Emulator time", "on the emulator of ssh:board0", "on the emulator, not device latency"),
    ]:
        page.select_option("#target", target)
        assert page.inner_text("thead th >> nth=-1") == column
        assert page.inner_text("tbody td >> nth=-1").endswith("timed by QNN's own profile")
        page.click("tbody a")
        page.wait_for_selector(f"#details h2:has-text('{target}')")
        panel = page.inner_text("#details")
        assert f"({timed}; timed by QNN's own profile)" in panel and ("Device:" in panel) == (target == "device")
        for text in (panel, page.inner_text("header"), html.unescape(Path("merged/summary.md").read_text())):
            assert re.search(f"ONNX Runtime .* {ran_on}, without ExecuTorch's runtime", text)
    page.click("#views >> text=Latency")
    page.wait_for_selector('td:text-is("on the emulator, not device latency; timed by QNN\'s own profile")')


@pytest.mark.parametrize(("clock", "best"), [("the ETDump", ["1.000 ms\nR5C"]), ("QNN's own profile", [])])
def test_the_fastest_build_is_named_only_among_times_of_one_clock(edited, open_page, clock, best):
    def timed(row, **profile):
        return row | {"target": "device", "device": "R5C", "profile": row["profile"] | profile}

    page = open_page(
        edited("timed", lambda some: [timed(some[2], p50_ms=1), timed(some[3], p50_ms=2, timed_by=clock)]),
        at="view=cost",
    )
    assert page.locator("td.best:last-child").all_inner_texts() == best


def test_a_figure_that_lies_halfway_is_rounded_as_in_the_messages(edited, open_page):
    def with_figures(size_bytes, p50_ms):
        return lambda some: [
            some[2] | {"cost": {"size_bytes": size_bytes}, "profile": some[2]["profile"] | {"p50_ms": p50_ms}}
        ]

    later, earlier = edited("later", with_figures(2250, 1.23449)), edited("earlier", with_figures(1000, 1.0625))
    page = open_page(later, "--compare", earlier, "--max-slowdown=size:5%", status=1, at="view=latency")
    assert page.locator("tbody td").all_inner_texts()[:2] == ["1.234", f"{1.0625:.3f}"]
    page.click("tbody a")
    page.wait_for_selector("#details .change")
    assert all(text in page.inner_text("#details") for text in ("-> 2.2 kB", "File: 2.2 kB", "median 1.234 ms"))


def test_a_search_whose_results_are_on_another_target_leads_there(edited, open_page):
    page = open_page("v79", edited("phone", lambda some: [some[2] | {"target": "device", "device": "R5C"}]))
    page.fill("#search", "R5C")
    page.click("text=Show 1 result on")
    page.wait_for_selector("tbody th")
    assert (ops(page), page.input_value("#target")) == (["relu"], "device")


def test_many_changes_of_one_kind_hide_no_other_kind(edited, open_page):
    def copies(count, some):
        return [some[2] | {"name": f"a.py::test_{n}", "test": f"a.py::test_{n}"} for n in range(count)]

    def later(some):
        *broken, unchecked = copies(20, some)
        return [*(row | {"outcome": "failed"} for row in broken), unchecked | {"ops_checked": False}]

    page = open_page(edited("later", later), "--compare", edited("earlier", lambda some: copies(21, some)), status=1)
    assert page.locator("#changes li b").all_inner_texts() == ["broke", "broke", "less checked", "no longer run"]
    page.click("#changes button:visible")
    assert page.locator("#changes li").count() == 21


def test_a_run_that_was_cut_short_says_so_and_claims_no_more(project, run_pytest, open_page):
    project.makepyfile("def test_first(qnn_soc): pass\ndef test_second(qnn_soc): raise KeyboardInterrupt")
    run_pytest("--qnn-report=cut")
    page = open_page("cut")
    for folder in ("merged", "cut"):  # the job's own page too
        page.goto(Path(folder, "index.html").absolute().as_uri())
        assert page.get_by_role("alert").inner_text().startswith("Incomplete run")
        assert (page.inner_text("#failures"), ops(page)) == ("Nothing failed in the tests that ended", ["first"])
