"""Files that are not plain ones, and files that are far too large."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qnn import InputError
from pytest_qnn.cli import main
from pytest_qnn.generate.journal import Finding, Journal
from pytest_qnn.util.files import read_document_as, write_atomically, write_document

STORED = Path(__file__).parents[1] / "release/version1"


def test_a_link_and_a_fifo_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_atomically(tmp_path / "link", "text")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_text()) == (True, "text")
    os.mkfifo(tmp_path / "fifo")
    with open(os.open(tmp_path / "fifo", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(tmp_path / "fifo", "text")
        assert ((tmp_path / "fifo").is_fifo(), reader.read()) == (True, "text")


def test_standard_output_is_written_to_even_if_it_is_a_file(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    with open(tmp_path / "log", "a") as log:
        command = [sys.executable, "-m", "pytest_qnn", "etdump", STORED / "etdump.etdp", "-o", "/dev/fd/1"]
        subprocess.run(command, stdout=log, check=True)
    assert (tmp_path / "log").read_text().startswith("earlier\n") and "executions" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("form", ["table", "json", "csv", "trace"])
def test_etdump_replaces_its_own_file_and_no_other(tmp_path, form):
    command = ["etdump", str(STORED / "etdump.etdp"), "--format", form, "-o", str(tmp_path / "out")]
    assert [main(command), main(command)] == [0, 0]
    (tmp_path / "out").write_text("mine")
    assert (main(command), (tmp_path / "out").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report {big} -o out", "larger than the limit of 268,435,456 bytes"),
        ("run {big} -i list", "is not an ExecuTorch program"),
        ("run {stored}/failure/model.pte -i {big}", "larger than the limit"),
        ("run {stored}/failure/model.pte -i list", "has 3221225472 bytes"),
    ],
)
def test_a_huge_wrong_file_is_refused_unread(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    with open("big", "wb") as file:
        file.truncate(3 << 30)
    Path("list").write_text("big big")
    assert main([word.format(big="big", stored=STORED) for word in command.split()]) == 2
    assert message in capsys.readouterr().err


@dataclasses.dataclass
class Sample:
    sizes: tuple[int, ...]
    note: str = ""


def test_a_document_is_read_into_a_dataclass_or_its_damage_is_named(tmp_path):
    path = tmp_path / "sample.json"
    write_document(path, "sample", 1, {"sizes": [1, 2]})
    assert read_document_as(Sample, path, "sample", 1) == Sample((1, 2))
    write_document(path, "sample", 1, {"sizes": [1, "2"]})
    with pytest.raises(InputError, match=r"sample\.json is damaged at sizes\.1: .*integer\. Redo it\.$"):
        read_document_as(Sample, path, "sample", 1, "Redo it.")


@pytest.mark.parametrize(("old", "new"), [('"passed"', '"fine"'), ('"fp16"', "16"), ('"search"', '"other"')])
def test_a_damaged_journal_is_refused_and_kept(tmp_path, old, new):
    Journal(tmp_path, {}).add([Finding("a", "fp16", "passed")])
    path = tmp_path / "journal.jsonl"
    damaged = path.read_text().replace(old, new)
    path.write_text(damaged)
    with pytest.raises(InputError, match=r"journal\.jsonl is damaged at"):
        Journal(tmp_path, {})
    assert path.read_text() == damaged


def test_a_journal_without_its_last_newline_keeps_its_last_case(tmp_path):
    Journal(tmp_path, {}).add([Finding("a", "fp16", "wrong")])
    path = tmp_path / "journal.jsonl"
    path.write_text(path.read_text().rstrip())
    assert Journal(tmp_path, {}).findings == [Finding("a", "fp16", "wrong")]
