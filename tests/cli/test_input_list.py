"""Quoting in an input list."""

from pathlib import Path

import pytest
import torch

from pytest_qnn import InputError
from pytest_qnn.cli.run_files import read_input_list
from pytest_qnn.toolchain.pte import read_method

FAILURE = Path(__file__).parents[1] / "release/version1/failure"


def read(folder, line):
    (folder / "list.txt").write_text(line)
    return read_input_list(folder / "list.txt", read_method((FAILURE / "model.pte").read_bytes(), "forward"), ())


@pytest.mark.parametrize(
    ("name", "typed"), [("ann's.pt", '"ann\'s.pt"'), ("take#2.pt", "take#2.pt"), ("my data/x.pt", '"my data"\\x.pt')]
)
def test_a_name_may_hold_any_character(tmp_path, name, typed):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    torch.save(torch.ones(3), tmp_path / name)
    assert [tensor.tolist() for tensor in read(tmp_path, f"{typed} {typed}")[0]] == [[1, 1, 1]] * 2


def test_an_open_quote_is_named_with_its_line(tmp_path):
    with pytest.raises(InputError, match="line 2: a quotation mark is not closed"):
        read(tmp_path, "# Ann's inputs\nann's.pt b.pt")
