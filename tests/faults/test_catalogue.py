"""Each entry against the suite's faulty cases, inside a small network. Nothing is lowered here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from pytest_qnn import Inspection
from pytest_qnn.cases.values import build
from pytest_qnn.cli import main
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import IN_FLOAT, SEEN_IN
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.rewrites import GRAPH_REWRITES, REWRITES
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.reports.outcomes import FinishedTest, note_lines
from tests.faults.helpers import CASES, scene_of
from tests.htp.common import Counter

TESTS = Path(__file__).parents[1]


def in_a_network(module, *, starts_with_it):
    def floats(function, values):
        return pytree.tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, values)

    def network(*args, **kwargs):
        args = args if starts_with_it else floats(lambda x: x * 2 * 0.5, args)
        return floats(lambda x: x.sigmoid() + 1, module(*args, **kwargs))

    return network


def ids(scene):
    return [match.entry.id for match in find_matches(scene)]


ONLY_ON_AN_INPUT = ("scatter-value-into-input", "input-only-for-its-shape", "input-rounded-the-other-way")


@pytest.mark.parametrize("entry", [each for each in CATALOGUE.values() if each.ops], ids=lambda each: each.id)
def test_an_entry_matches_its_cases(entry):
    assert CASES[entry.id]
    for case, op, precisions in CASES[entry.id]:
        torch.manual_seed(0)
        module, args, kwargs = build(case, op)
        is_hidden = IN_FLOAT in entry.says and entry.may  # between quantized ops, it runs in fp16
        network = module if is_hidden else in_a_network(module, starts_with_it=entry.id in ONLY_ON_AN_INPUT)
        precision = precisions[0]
        soc = "v79" if entry.applies(precision, 79) else "v69"
        scene = scene_of(network, Signature(args, kwargs), soc, precision, case.options.get("per_channel", True))
        assert entry.id in ids(scene)


def test_the_faults_of_options_match_only_those_options():
    signature, dims = Signature(torch.ones(2, 4)), ({0: torch.export.Dim("rows", max=2)},)
    assert ids(scene_of(Counter(), signature, skip_mutable_buffer=False)) == ["state-in-the-delegate"]
    assert ids(scene_of(torch.relu, signature, more_socs=["SM8650"])) == ["multi-soc-binary"]
    assert ids(scene_of(torch.relu, signature, use_weight_sharing=True)) == ["weight-sharing"]
    assert ids(scene_of(torch.relu, signature, calls=[(torch.ones(1, 4),)], dims=dims)) == ["dynamic-shape-below-bound"]
    assert ids(scene_of(torch.relu, signature, skip_mutable_buffer=False, dims=dims)) == []


def test_each_entry_has_a_test_and_either_a_rewrite_or_a_reason():
    marked = {name for path in TESTS.rglob("test_*.py") for name in re.findall(r'known\("([\w-]+)"', path.read_text())}
    assert marked | set(CASES) == set(CATALOGUE)
    assert {*REWRITES, *GRAPH_REWRITES} == {entry.id for entry in CATALOGUE.values() if not entry.no_rewrite}


def test_on_another_toolchain_a_fault_is_only_seen():
    entry = CATALOGUE["isinf"]
    assert entry.fault(SEEN_IN).standing == "known fault"
    assert entry.fault(SEEN_IN | {"qnn": "2.50.0"}).standing == "seen in QNN 2.51.0 with ExecuTorch 1.6.0"


@pytest.mark.parametrize("word", ["F.max_pool2d", "aten.max_pool2d.default", "nn.MaxPool2d", "INDEXERROR"])
def test_the_command_finds_an_op_however_it_is_written(word, capsys):
    assert main(["faults", word]) == 0
    assert "F.max_pool2d(x, 2, stride=2)" in capsys.readouterr().out


def test_the_command_lists_all_without_torch():
    script = "import sys; from pytest_qnn.cli import main; main(['faults']); assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", script], check=True, text=True, capture_output=True).stdout
    assert all(f"\n{name} (" in f"\n{printed}" for name in CATALOGUE)


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_a_fault_that_each_block_meets_is_told_once(precision):
    def blocks(x, mask):
        for _ in range(3):
            x = nn.functional.scaled_dot_product_attention(x, x, x, mask)
        return x

    signature = Signature((torch.randn(1, 2, 4, 8), torch.arange(4).view(1, 1, 1, 4) < 3))
    faults = tuple(match.fault for match in find_matches(scene_of(blocks, signature, precision=precision)))
    told = str(Inspection(faults))
    assert (told.count("attention-boolean-mask"), told.count("aten.scaled_dot_product_attention")) == (1, 3)
    record = {"name": "test", "stage": None, "notes": [], "ops_checked": True, "workarounds": list(map(str, faults))}
    record["workaround_ids"] = [fault.id for fault in faults]
    passed = FinishedTest([{"subtest": False, "outcome": "passed", "records": [record]}])
    assert note_lines([passed], whole=False) == [f"rewritten: test: {faults[0]}, and 2 more ops"]


def test_a_division_by_a_number_does_not_hide_the_fault_of_another():
    signature = Signature((torch.randn(4, 8), torch.linspace(0, 1, 8)))
    matches = find_matches(scene_of(lambda x, y: x / 2 / y, signature, precision="8a8w"))
    assert [match.site.node.name for match in matches if match.entry.id == "division-of-zeros"] == ["div_1"]
