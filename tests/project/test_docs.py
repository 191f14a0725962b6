"""The manual's examples run, and what it says about settings and files is so."""

import re
from pathlib import Path

import pytest

from pytest_qnn.accuracy import floors
from pytest_qnn.settings import FIELDS, PER_TEST, flag_of

ROOT = Path(__file__).parents[2]
PATHS = sorted(path for pattern in ("*.md", "docs/*.md", "benchmarks/*.md") for path in ROOT.glob(pattern))
PAGES = {path: path.read_text(encoding="utf-8") for path in PATHS}
DEBUGGING = ROOT / "docs/debugging.md"


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def test_the_python_examples_pass(project, run_pytest):
    examples = [block for path, text in PAGES.items() for block in blocks(text, "python")[2 * (path == DEBUGGING) :]]
    for number, source in enumerate(examples):
        script = f"def test_script(): exec({source!r})"
        project.makepyfile(**{f"test_{number}": source if "def test_" in source else script})
    project.makepyprojecttoml(blocks(PAGES[ROOT / "docs/configuration.md"], "toml")[0])
    result = run_pytest("--soc=SM8750", "--qnn-update-golden")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= len(examples) > 8


def test_the_debugging_example_fails_as_shown_and_its_fix_passes(project, run_pytest):
    (broken, fix), shown = blocks(PAGES[DEBUGGING], "python")[:2], blocks(PAGES[DEBUGGING], "text")[0]
    project.makepyfile(test_decoder=broken)
    printed = run_pytest().stdout.str()
    assert all(
        line in printed for line in shown.splitlines() if line.startswith(("culprit:", "known fault:", "rerun:"))
    )
    assert "\nculprit:" in shown
    project.makepyfile(test_decoder=re.sub(r"F\.interpolate.*", fix.strip(), broken))
    run_pytest().assert_outcomes(passed=1)


def test_every_floor_is_listed_with_its_measurement():
    rows = [f"| {each.limit:g} {each.unit} | {each.applies_to} | {each.measured} |" for each in floors.TABLE]
    assert "\n".join(["|---|---|---|", *rows, ""]) + "\n" in PAGES[ROOT / "docs/accuracy.md"]


def test_every_exception_of_the_verdict_is_listed_and_names_a_real_fault():
    from pytest_qnn.accuracy.instrument import UNREADABLE
    from pytest_qnn.accuracy.tolerated import TOLERATED
    from pytest_qnn.faults.catalogue import CATALOGUE

    tolerated = [f"| {r.ops} | {r.precisions} | {r.may_return} | {r.measured} | {r.fault} |" for r in TOLERATED]
    unreadable = [f"| {r.ops} | {r.precisions} | {r.measured} | {r.fault} |" for r in UNREADABLE]
    for rows in (tolerated, unreadable):
        assert "\n".join(["---|", *rows, "", ""]) in PAGES[ROOT / "docs/accuracy.md"]
    assert {row.fault for row in (*TOLERATED, *UNREADABLE)} <= {"", *CATALOGUE}


def test_every_setting_is_listed_with_its_default():
    rows = re.findall(
        r"(?m)^\| `(--qnn-[a-z-]+).*?` \| `(\w+)` \| (.*?) \| (\w*) \|", PAGES[ROOT / "docs/configuration.md"]
    )
    assert [(flag, key, bool(per_test)) for flag, key, _, per_test in rows] == [
        (flag_of(name), f"qnn_{name}", name in PER_TEST) for name in FIELDS
    ]
    for (_, _, shown, _), field in zip(rows, FIELDS.values(), strict=True):
        if field.default not in (None, False, ()):
            assert field.metadata["parse"](shown) == field.default


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_flags_and_links_exist(path):
    assert set(re.findall(r"--qnn-[a-z-]*[a-z]", PAGES[path])) <= set(map(flag_of, FIELDS))
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[path]):
        target = (path.parent / file).resolve() if file else path
        headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, ""))
        assert target.exists()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
