"""Each known fault's example fails as its entry says, and passes with the entry's rewrite."""

import pytest
import torch

from pytest_qnn import QnnError
from pytest_qnn.cases.marks import known
from pytest_qnn.cases.values import build_example
from pytest_qnn.faults.catalogue import CATALOGUE
from tests.htp.siblings import SIBLINGS

pytestmark = [pytest.mark.qnn_extended, pytest.mark.filterwarnings("ignore:stft with", "ignore:A window was not")]
# What the compiling process holds in memory decides whether these show, so no strict mark can expect them.
UNSTEADY = ("integer-product",)


# By name: an entry, a precision, and the entry's own example or one of its siblings.
EXAMPLES = {each.id: (each, each.shown_on[1], each.example) for each in CATALOGUE.values() if each.example}
EXAMPLES |= {f"{fault_id}-{name}": (CATALOGUE[fault_id], *rest) for name, (fault_id, *rest) in SIBLINGS.items()}


def parameters(name, *marks):
    entry, precision, example = EXAMPLES[name]
    version = f"v{entry.shown_on[0].htp}"
    on_its_version = pytest.mark.qnn_requires(htp=version, reason="the example was measured on that version")
    return pytest.param(entry, example, precision, id=f"{name}-{precision}", marks=[on_its_version, *marks])


def expected(entry):
    return pytest.mark.qnn_xfail(**known(entry.id, raises=entry.errors, target="emulator"))


@pytest.mark.parametrize(
    ("entry", "example", "qnn_precision"),
    [parameters(name, expected(entry)) for name, (entry, *_) in EXAMPLES.items() if entry.id not in UNSTEADY],
)
def test_the_example_fails_and_names_its_fault(export_and_verify, entry, example, qnn_precision):
    try:
        export_and_verify(*build_example(example))
    except QnnError as error:
        assert entry.id in [fault.id for fault in error.faults], str(error)
        raise


@pytest.mark.parametrize(
    ("entry", "example", "qnn_precision"), [parameters(name) for name, (entry, *_) in EXAMPLES.items() if entry.rewrite]
)
def test_the_example_passes_with_workarounds(export_and_verify, entry, example, qnn_precision):
    result = export_and_verify(*build_example(example), workarounds=True)
    assert entry.rewrite in [CATALOGUE[fault.id].rewrite for fault in result.workarounds], result.notes


@pytest.mark.parametrize("qnn_precision", ["8a8w"])
@pytest.mark.parametrize(
    "shape", [pytest.param((1, 16, 512), marks=pytest.mark.qnn_xfail(**known("large-8-bit-output"))), (-1,)], ids=str
)
def test_a_large_8_bit_output_has_the_levels_of_the_quantized_module(qnn_pipeline, qnn_precision, shape):
    """One step passes the verdict, so the levels are counted here. Flat, 2% of them are too high, and otherwise 25%."""
    torch.manual_seed(0)
    norm, x = torch.nn.LayerNorm(512), torch.randn(1, 16, 512)
    module = norm if len(shape) > 1 else lambda x: norm(x).reshape(shape)
    quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(module, x), [x])
    (want,), (got,) = quantized(x), qnn_pipeline.run(qnn_pipeline.lower(quantized, x), x).outputs[0]
    step = want.unique().diff().min()
    assert (got - want > step / 2).float().mean() < 0.1
