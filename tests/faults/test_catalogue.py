"""Each entry against the suite's faulty cases, inside a small network. Nothing is lowered here."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from pytest_qnn import Inspection
from pytest_qnn.cli import main
from pytest_qnn.compat.internals import schema_of
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import ANY_OP, SEEN_IN
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.symptoms import IN_FLOAT
from pytest_qnn.graph import queries
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.kinds import plain_op
from pytest_qnn.reports.outcomes import FinishedTest, note_lines
from tests.faults.helpers import cases_of, context_of
from tests.htp.common import Counter

TESTS = Path(__file__).parents[1]


def in_a_network(module, *, starts_with_it):
    def floats(function, values):
        return pytree.tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, values)

    def network(*args, **kwargs):
        args = args if starts_with_it else floats(lambda x: x * 2 * 0.5, args)
        return floats(lambda x: x.sigmoid() + 1, module(*args, **kwargs))

    return network


def ids(context):
    return [match.entry.id for match in find_matches(context)]


def respell(node):
    """Count each dim from the other end, and use the op's twin in place if it has one that takes these operands."""
    for position, argument in enumerate(schema_of(node.target).arguments[: len(node.args)]):
        if argument.name == "dim" and isinstance(dim := node.args[position], int):
            rank = queries.values(node.all_input_nodes[0])[0].dim() or 1
            node.update_arg(position, dim - rank if dim >= 0 else dim + rank)
    twin = getattr(torch.ops.aten, f"{node.target.overloadpacket.__name__}_", None)
    forms = {(x.shape, x.dtype) for each in (node, *node.all_input_nodes[:1]) for x in queries.values(each)}
    if twin and len(forms) == 1 and isinstance(node.args[0], torch.fx.Node):
        twins = (getattr(twin, name) for name in twin.overloads())
        node.target = next((each for each in twins if plain_op(each) is node.target), node.target)


OF_ONE_SPELLING = ("roll-negative-dim", "narrow-negative-dim", "cond")
ONLY_ON_AN_INPUT = ("scatter-value-into-input", "input-only-for-its-shape", "input-rounded-the-other-way")


@pytest.mark.parametrize("entry", [each for each in CATALOGUE.values() if each.ops], ids=lambda each: each.id)
def test_an_entry_matches_its_cases_in_either_spelling(entry):
    for (module, args, kwargs), precisions, per_channel in cases_of(entry):
        # Between quantized ops, an op without a rule runs in fp16.
        is_hidden = (IN_FLOAT in entry.says and entry.may) or entry.id == "transposes-as-outputs"
        network = module if is_hidden else in_a_network(module, starts_with_it=entry.id in ONLY_ON_AN_INPUT)
        precision = precisions[0]
        soc = "v79" if entry.applies(precision, 79) else "v69"
        context = context_of(network, Signature(args, kwargs), soc, precision, per_channel)
        matched = [match.op.node for match in find_matches(context, [entry])]
        assert matched
        if entry.ops != ANY_OP and entry.id not in OF_ONE_SPELLING:
            for node in matched:
                respell(node)
            assert matched[0] in [match.op.node for match in find_matches(dataclasses.replace(context), [entry])]


def test_the_faults_of_options_match_only_those_options():
    signature, dims = Signature(torch.ones(2, 4)), ({0: torch.export.Dim("rows", max=2)},)
    assert ids(context_of(Counter(), signature, skip_mutable_buffer=False)) == ["state-in-the-delegate"]
    assert ids(context_of(torch.relu, signature, more_socs=["SM8650"])) == ["multi-soc-binary"]
    assert ids(context_of(torch.relu, signature, use_weight_sharing=True)) == ["weight-sharing"]
    assert ids(context_of(torch.relu, signature, calls=[(torch.ones(1, 4),)], dims=dims)) == [
        "dynamic-shape-below-bound"
    ]
    assert ids(context_of(torch.relu, signature, skip_mutable_buffer=False, dims=dims)) == []


def test_each_entry_has_a_test_and_either_a_rewrite_or_a_reason():
    marked = {name for path in TESTS.rglob("test_*.py") for name in re.findall(r'known\("([\w-]+)"', path.read_text())}
    for entry in CATALOGUE.values():
        assert entry.example if entry.ops else entry.id in marked, entry.id
        assert bool(entry.rewrite) != bool(entry.no_rewrite), entry.id


def test_no_entry_hides_another():
    sources = (TESTS.parent / "pytest_qnn/faults/entries").glob("*.py")
    assert sum(path.read_text().count("= Entry(") for path in sources) == len(CATALOGUE)


def test_a_bug_in_a_predicate_is_raised_and_names_its_entry(monkeypatch):
    broken = dataclasses.replace(CATALOGUE["isinf"], when=lambda op: op.shape()[9])
    monkeypatch.setitem(CATALOGUE, "isinf", broken)
    with pytest.raises(IndexError, match="match for isinf"):
        ids(context_of(torch.isinf, Signature(torch.ones(4))))


def test_data_that_the_graph_cannot_run_on_is_left_to_the_stage_that_needs_it():
    signature = Signature((torch.rand(4, 2), torch.arange(4)))
    outside = [(torch.rand(4, 2), torch.arange(4) + 9)]
    assert ids(context_of(lambda x, i: x[i].softmax(-1), signature, precision="16a8w", calibration=outside)) == []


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
    faults = tuple(match.fault for match in find_matches(context_of(blocks, signature, precision=precision)))
    told = str(Inspection(faults))
    assert (told.count("attention-boolean-mask"), told.count("aten.scaled_dot_product_attention")) == (1, 3)
    record = {"name": "test", "stage": None, "notes": [], "ops_checked": True, "workarounds": list(map(str, faults))}
    record |= {"workaround_ids": [fault.id for fault in faults], "simulated_calls": 0}
    passed = FinishedTest([{"subtest": False, "outcome": "passed", "records": [record]}])
    assert note_lines([passed], whole=False) == [f"rewritten: test: {faults[0]}, and 2 more ops"]


def test_a_division_by_a_number_does_not_hide_the_fault_of_another():
    signature = Signature((torch.randn(4, 8), torch.linspace(0, 1, 8)))
    matches = find_matches(context_of(lambda x, y: x / 2 / y, signature, precision="8a8w"))
    assert [match.op.node.name for match in matches if match.entry.id == "division-of-zeros"] == ["div_1"]


@pytest.mark.parametrize(
    ("module", "fault_ids"),
    [
        (lambda x: (x + 0).pow_(2), ["other-spelling"]),  # its overload has the name of that for a scalar base
        (lambda x: torch.arcsinh(x * 9), ["asinh-negative", "other-spelling"]),
        (lambda x: (x + 0).relu_().mul_(x), []),
        (lambda x: (x + 0).view(-1).add_(1), []),
        (lambda x: ((y := x + 0).view(-1)[:3].add_(1), y), ["slice-assignment"]),
    ],
    ids=["overload", "alias", "known_to_the_quantizer", "view_that_is_not_read_again", "view_that_is"],
)
def test_a_spelling_has_the_faults_of_its_plain_op_and_its_own(module, fault_ids):
    assert ids(context_of(module, Signature(torch.linspace(-2, 2, 32).view(4, 8)))) == fault_ids
