"""The parsers of what users type: each gives a value or a clear InputError, never anything else."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qnn import InputError
from pytest_qnn.plugin.options import read_settings
from pytest_qnn.settings import FIELDS, resolve
from pytest_qnn.socs import HTP_VERSIONS, SOCS, htp_versions
from pytest_qnn.toolchain.loading import load_toolchain
from tests.helpers import needs_qnn

ROOT = Path("/project")


@given(st.sampled_from(sorted(FIELDS)), st.text() | st.sampled_from(["nan", "inf", "-1", "1e999", "~nobody/x", "²"]))
def test_any_text_is_a_value_or_an_input_error(name, text):
    try:
        settings = resolve(({name: text}, ROOT))
    except InputError as error:
        assert "--qnn-" in str(error)
    else:
        sent = json.loads(json.dumps(settings.to_plain(ROOT), allow_nan=False))
        assert vars(resolve((sent, ROOT))) == vars(settings)


@given(st.lists(st.sampled_from(sorted(SOCS)), min_size=1), st.sampled_from([",", ", ", " "]), st.randoms())
def test_soc_lists_in_any_letter_case(names, separator, random):
    typed = "".join(random.choice([letter.lower(), letter]) for letter in separator.join(names))
    assert resolve(({"soc": typed}, ROOT)).soc == tuple(dict.fromkeys(names))


@given(st.sampled_from(HTP_VERSIONS), st.sampled_from(HTP_VERSIONS))
def test_htp_ranges_and_lists(low, high):
    assert htp_versions(f">=v{low}, <V{high}") == {version for version in HTP_VERSIONS if low <= version < high}
    assert htp_versions(f"v{low},{high}") == {low, high}


@given(st.text(alphabet="v<>=!, 6789135"))
def test_any_htp_text_gives_known_versions(text):
    with contextlib.suppress(InputError):
        assert htp_versions(text) <= set(HTP_VERSIONS)


def test_paths_follow_the_project_to_another_machine():
    sent = resolve(({"golden_dir": "expected", "build_dir": "/opt/build"}, ROOT)).to_plain(ROOT)
    there = resolve((sent, Path("/elsewhere")))
    assert (there.golden_dir, there.build_dir) == (Path("/elsewhere/expected"), Path("/opt/build"))


@pytest.mark.parametrize("raw", [{"device": ""}, {"compile_only": True, "profile": True}, {"shared_buffer": True}])
def test_settings_that_would_fall_back_silently_are_refused(raw):
    with pytest.raises(InputError):
        resolve((raw, ROOT))


@needs_qnn
def test_the_soc_table_is_the_backends():
    load_toolchain(True)
    from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table

    theirs = {
        soc.name: (soc.value, i.htp_info.htp_arch, i.htp_info.vtcm_size_in_mb) for soc, i in _soc_info_table.items()
    }
    assert {name: (soc.qnn_id, soc.htp, soc.vtcm_mb) for name, soc in SOCS.items()} == theirs


@pytest.mark.parametrize(
    "line",
    ["save_programs = shipped  # what we ship", "report = out ; for CI", "device = R5C #lab", "timeout = 60 # seconds"],
)
def test_a_comment_after_an_ini_value_is_refused(pytester, line):
    pytester.makeini(f"[pytest]\nqnn_{line}")
    with pytest.raises(InputError, match=f"qnn_{line.split()[0]} .* Move the comment to a line of its own"):
        read_settings(pytester.parseconfig("-p", "no:xdist", "-p", "no:html"))


def test_a_hash_in_a_toml_string_is_no_comment(pytester):
    pytester.makepyprojecttoml('[tool.pytest.ini_options]\nqnn_golden_dir = "build #2"  # a comment')
    settings, _ = read_settings(pytester.parseconfig("-p", "no:xdist", "-p", "no:html"))
    assert settings.golden_dir.name == "build #2"
