"""Which files in the folder of saved programs a test may touch, and that none is lost."""

import shutil
from pathlib import Path

import pytest

from pytest_qnn import SetupError
from pytest_qnn.reports.saved_files import Candidate, SavedPrograms, digest_of

TEST = "test_it.py::test_model"
RELEASES = Path(__file__).parents[1] / "release"


@pytest.fixture
def start(tmp_path):
    """Start a run in a project."""
    return lambda project=".": SavedPrograms(tmp_path / "out", tmp_path / "superseded", tmp_path / project)


@pytest.fixture
def programs(tmp_path):
    return lambda folder="out": sorted(path.read_bytes() for path in (tmp_path / folder).glob("*.pte"))


def candidate(pte, name=TEST, lacking=""):
    record = {"sha256": digest_of(pte), "name": name, "soc": "SM8750", "precision": "8a8w"}
    return Candidate(pte, record, [name], lacking, failed=False)


def save(run, pte, test=TEST):
    return run.after_a_pass(test, "SM8750", [candidate(pte, test)])


def test_superseded_keeps_each_program_that_has_passed(start, programs, tmp_path):
    for pte in (b"1", b"2", b"2", b"3"):
        save(start(), pte)
    assert not start().after_a_failure(TEST, "SM8650").lines
    assert len(start().after_a_failure(TEST, "SM8750").lines) == 1
    assert programs("superseded") == [b"1", b"2", b"3"] and len(list(tmp_path.glob("superseded/*.json"))) == 3
    assert not list(tmp_path.glob("out/*"))


def test_another_projects_file_and_a_users_copy_stay(start, programs, tmp_path):
    path = Path(save(start("a"), b"a").saved[TEST])
    for file in (path, path.with_suffix(".json")):
        shutil.copy(file, file.with_stem(f"{file.stem}-release"))
    for pte in (b"b", b"c"):
        save(start("b"), pte)
    assert programs() == [b"a", b"a", b"c"] and start("a").tests() == {path: TEST}
    start("a").after_a_failure(TEST, "SM8750")
    assert programs() == [b"a", b"c"] and not path.exists()


def test_a_project_that_moves_with_its_folder_still_replaces_its_files(tmp_path, programs):
    save(SavedPrograms(tmp_path / "a/out", tmp_path / "superseded", tmp_path / "a"), b"1")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    save(SavedPrograms(moved / "out", tmp_path / "superseded", moved), b"2")
    assert programs("b/out") == [b"2"]


def test_the_file_of_a_run_that_overlaps_stays(start, programs):
    save(start(), b"old")
    failing, passing, alike = start(), start(), start()
    saved = save(start(), b"new").saved
    assert not failing.after_a_failure(TEST, "SM8750").lines
    assert save(alike, b"new").saved == saved
    update = save(passing, b"late")
    assert not update.saved and "another run has saved" in update.lines[0]
    assert (programs(), programs("superseded")) == ([b"new"], [b"late", b"old"])


def test_a_pass_replaces_only_what_it_has_a_program_for(start, programs):
    second = f"{TEST} #2"
    start().after_a_pass(TEST, "SM8750", [candidate(b"1"), candidate(b"2", second)])
    update = start().after_a_pass(TEST, "SM8750", [candidate(b"3"), candidate(b"4", second, "Pass more.")])
    assert programs() == [b"2", b"3"]
    assert [line.partition(":")[0] for line in update.lines] == ["not saved", "moved", "kept"]
    save(start(), b"5")
    assert programs() == [b"5"]


def test_a_folder_that_cannot_be_written_changes_nothing(start, tmp_path):
    save(start(), b"1")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (tmp_path / "superseded").touch()
    with pytest.raises(SetupError, match="superseded"):
        save(start(), b"2")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_damaged_record_is_replaced_without_loss(start, programs):
    record = Path(save(start(), b"1").saved[TEST]).with_suffix(".json")
    record.write_text(record.read_text()[:60])
    save(start(), b"2")
    assert (programs(), programs("superseded")) == ([b"2"], [b"1"])


def test_a_file_is_named_after_its_test_whatever_its_parameters_hold(start):
    test = "a[1]/test_it.py::TestAll::test_pass[a::b]"
    assert Path(save(start(), b"1", test).saved[test]).name.startswith("test_pass-a-b-SM8750-8a8w-")


@pytest.mark.parametrize("released", ["57ea096/saved.pte", "6ce3d47/verified/test_saved-SM8750-16a8w-0a1d6d60.pte"])
def test_an_earlier_releases_file_is_replaced_by_its_own_test_without_loss(start, programs, tmp_path, released):
    source = RELEASES / released
    (tmp_path / "out").mkdir()
    for suffix in (".pte", ".json"):
        for stem in ("test_saved-SM8750-16a8w-0a1d6d60", "test_saved-SM8750-16a8w-copy"):
            shutil.copy(source.with_suffix(suffix), tmp_path / "out" / f"{stem}{suffix}")
    save(start(), b"new", "test_sample.py::test_saved")
    assert programs() == sorted([b"new", source.read_bytes()]) and programs("superseded") == [source.read_bytes()]
    (record,) = tmp_path.glob("superseded/*.json")
    assert record.read_bytes() == source.with_suffix(".json").read_bytes()
