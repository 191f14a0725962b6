"""A program that follows a released manual keeps working, so its examples still run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASED = "".join(path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*/examples.md")))


def blocks(text, language="python"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


# tests/project/test_docs.py runs these.
TODAY = {block for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for block in blocks(page.read_text("utf-8"))}
# The first example of that page fails on purpose, and the second is the line that mends it.
BROKEN, FIX = blocks(RELEASED.partition("## debugging.md")[2])[:2]


def test_the_examples_that_have_left_the_manual_pass(project, run_pytest):
    examples = [block for block in blocks(RELEASED) if block not in {*TODAY, BROKEN, FIX}]
    if not examples:
        pytest.skip("today's manual has them all")
    for number, source in enumerate(examples):
        script = f"def test_script(): exec({source!r})"
        project.makepyfile(**{f"test_{number}": source if "def test_" in source else script})
    project.makepyprojecttoml(blocks(RELEASED, "toml")[0])
    result = run_pytest("--soc=SM8750", "--qnn-update-golden")
    assert result.ret == 0
    assert result.parseoutcomes().get("passed", 0) + result.parseoutcomes().get("xfailed", 0) >= len(examples)


@pytest.mark.skipif({BROKEN, FIX} <= TODAY, reason="today's manual has it")
def test_the_debugging_example_fails_at_its_op_and_its_fix_passes(project, run_pytest):
    project.makepyfile(test_broken=BROKEN, test_mended=re.sub(r"F\.interpolate.*", FIX.strip(), BROKEN))
    result = run_pytest()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*OutputMismatch*", "*aten.upsample_nearest2d.vec*test_broken.py:14*"])
