"""Whether a pytest run has compared with its baseline everything that it was asked to."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_qnn.profiling.baseline import Entries, group_of
from pytest_qnn.reports.outcomes import Settled

_SAVE = "Save the baseline again, with --qnn-save-baseline=FILE in place of --qnn-baseline=FILE."


def gaps(tests: list[Settled], entries: Entries) -> Iterator[str]:
    """Each reason why the gate cannot be green. A program that has grown fails its own test instead."""
    records = [record for test in tests for record in test.records]
    held = [record for record in records if record["compared"] is not None]
    compared = [record for record in held if record["compared"]]
    if not held and any(test.outcome == "failed" for test in tests):  # the run is red, and its failures say why
        return
    if not held:
        yield "no test was profiled or lowered, so nothing was compared with the baseline. Check which tests ran."
    elif not compared:
        yield (
            f"nothing was compared with the baseline. {_SAVE} Write the '=', or pytest may take the file for a test "
            "path and rename every test."
        )
    else:
        if missed := sum(not record["compared"] and not record["stage"] for record in held):
            yield f"{missed} of {len(held)} programs could not be compared with the baseline. {_SAVE}"
        skipping = {soc for _, soc in skipped(tests, entries)}
        for soc in sorted(skipping - {record["soc"] for record in compared}):
            yield f"nothing was compared on {soc}, since the tests that its baseline has were skipped. -rs says why."


def skipped(tests: list[Settled], entries: Entries) -> list[tuple[str, str]]:
    """The name and the SoC of each test that the baseline has, and that was skipped."""
    found = {(test.main["test"], test.records[0]["soc"]) for test in tests if test.outcome == "skipped"}
    return [
        (name, soc)
        for name, soc in sorted(found)
        if any(name in names for group, names in entries.items() if group.startswith(group_of(soc, "")))
    ]
