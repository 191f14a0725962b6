"""The golden format."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qnn import InputError
from pytest_qnn.reports.goldens import Golden, canonical
from pytest_qnn.socs import HTP_VERSIONS

PATH = Path("golden.txt")
VERSION_1 = """# pytest-qnn golden 1
# recorded with: QNN 2.51.0
test_a[8a8w]
  v68,v79-v81: one
  v69-v75: other
"""
lines = st.lists(st.text(), min_size=1, max_size=3).map(canonical).filter(bool)
names = st.from_regex(r"test_\w{1,5}(\[[ -~]{0,8}\])?", fullmatch=True)


@given(st.dictionaries(names, st.dictionaries(st.sampled_from(HTP_VERSIONS), lines, min_size=1)))
def test_what_is_written_is_read_back(cases):
    golden = Golden(cases, ["QNN 2.51.0"])
    assert Golden.parse(golden.format(), PATH) == golden


@given(st.integers(0, len(VERSION_1)), st.integers(0, 10), st.text(max_size=5))
def test_any_edit_gives_a_golden_or_an_input_error(at, removed, added):
    with contextlib.suppress(InputError):
        golden = Golden.parse(VERSION_1[:at] + added + VERSION_1[at + removed :], PATH)
        assert all(set(versions) <= set(HTP_VERSIONS) for versions in golden.cases.values())


def test_version_1_stores_a_version_only_where_it_differs():
    golden = Golden.parse(VERSION_1, PATH)
    assert [line for _, (line,) in sorted(golden.cases["test_a[8a8w]"].items())] == [
        "one",
        *["other"] * 3,
        "one",
        "one",
    ]
    assert golden.format() == VERSION_1


@pytest.mark.parametrize(
    ("text", "message"),
    [(VERSION_1.replace("golden 1", "golden 2"), "Upgrade pytest-qnn"), (VERSION_1 + "=======\n", "line 6.*conflict")],
    ids=["newer", "conflict"],
)
def test_bad_files_say_what_to_do(text, message):
    with pytest.raises(InputError, match=message):
        Golden.parse(text, PATH)
