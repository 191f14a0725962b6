"""Each rewrite, on inputs other than those that it was made from. Nothing is lowered here."""

import dataclasses
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import apply_workarounds
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.rewrite import replace_with
from pytest_qnn.faults.workarounds import holds_for, rewrite
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.interpreter import run_graph
from tests.faults.helpers import cases_of, context_of

LOWEST = torch.finfo().min
# Where floats are quantized, these may use a calibrated range. They are tried on other values within it.
USE_A_RANGE = {"attention-boolean-mask", "attention-causal", "mask-fill", "tanh-of-small-values"}
USE_A_RANGE |= {"cast-integer-to-float", "cat-of-integers-and-floats"}
# Where these are spelled out, float32 itself cancels or overflows on far wider values.
WIDEST = {"log-of-small-values": 3, "pow-scalar-base": 10}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def shuffled(x):
    return x.flatten()[torch.randperm(x.numel())].view(x.shape)


def other_calls(example, widest):
    """Other masks; and floats and integers that are shuffled, or with `widest` also negative and far wider."""

    def other(x, share, scale, top):
        if x.dtype == torch.bool:
            return torch.rand(x.shape) < share
        if scale is None:
            return shuffled(x)
        if x.is_floating_point():
            return shuffled(x) * scale
        return torch.randint(-top, top, x.shape).to(x.dtype)

    kinds = [(share, None, None) for share in (0, 0.2, 0.8, 1)]
    kinds += [(0.5, -1, 2), (0.5, widest, 300), (0.3, -widest, 2**20)] if widest else []
    return [tuple(other(x, *kind) for x in example) for kind in kinds]


def assert_same(rewritten, calls):
    """Wherever the module has a result. It has none for an index outside its table, or a logarithm of -1."""

    def is_valid(call):
        try:
            return bool(run_graph(rewritten.original, [call, call]))
        except (IndexError, RuntimeError):
            return False

    calls = list(filter(is_valid, calls))
    assert calls
    for got, want in zip(run_graph(rewritten.graph, calls), run_graph(rewritten.original, calls), strict=True):
        for one, other in zip(got, want, strict=True):
            defined = other.isfinite()
            scale = float(other[defined].abs().max()) if other.is_floating_point() and defined.any() else 0
            torch.testing.assert_close(one[defined], other[defined], atol=2e-4 * scale, rtol=0)


class FromState(nn.Module):
    """It gives the module the inputs of the call before."""

    def __init__(self, module, signature):
        super().__init__()
        self.module, self.unflatten = module, signature.unflatten
        for position, x in enumerate(signature.example):
            self.register_buffer(f"before{position}", x.clone())

    def forward(self, *tensors):
        state = [getattr(self, f"before{position}") for position in range(len(tensors))]
        args, kwargs = self.unflatten([x.clone() for x in state])
        for old, new in zip(state, tensors, strict=True):
            old.copy_(new)
        return self.module(*args, **kwargs)


@pytest.mark.parametrize("entry", [each for each in CATALOGUE.values() if each.rewrite], ids=lambda e: e.id)
def test_a_rewrite_is_exact_on_other_inputs_and_later_state(entry):
    for number, ((module, args, kwargs), precisions, per_channel) in enumerate(cases_of(entry)):
        signature = Signature(args, kwargs)
        for precision in {"fp16" in name: name for name in reversed(precisions)}.values():
            where = "v79" if entry.applies(precision, 79) else "v69", precision, per_channel
            rewritten = rewrite(context_of(module, signature, *where))
            assert rewritten.declined == ()
            assert entry.rewrite in {CATALOGUE[fault.id].rewrite for fault in rewritten.workarounds}
            has_a_range = entry.id in USE_A_RANGE and precision != "fp16"
            calls = other_calls(signature.example, None if has_a_range else WIDEST.get(entry.id, 30))
            assert_same(rewritten, calls)
        if number == 0 and len(signature.example) > 1:  # one of several operands could be taken for a constant
            assert_same(rewrite(context_of(FromState(module, signature), Signature(signature.example), *where)), calls)


def rewritten_for(module, *inputs, precision="16a8w", **options):
    return rewrite(context_of(module, Signature(inputs), precision=precision, **options))


def ids(rewritten):
    assert rewritten.declined == ()
    return {fault.id for fault in rewritten.workarounds}


def integers(top, dtype=torch.int32):
    ends = torch.tensor([top, -top, 0, 1, -1, top - 1])
    return shuffled(torch.cat([ends, torch.randint(-top, top, (58,))])).to(dtype)


DIVISIONS = [operator.mod, operator.floordiv, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]


@pytest.mark.parametrize("divide", DIVISIONS)
@pytest.mark.parametrize("divisor", [16, -7, "an input"])
def test_a_division_that_was_tested_on_small_integers_is_exact_in_all_of_int32(divide, divisor):
    module = divide if divisor == "an input" else lambda a, _: divide(a, divisor)
    rewritten = rewritten_for(module, torch.arange(64).int() % 8, torch.ones(64).int(), precision="fp16")
    assert ids(rewritten) & {"integer-remainder", "floor-divide-by-a-number", "floor-divide-large-integers"}
    calls = [(integers(a), integers(b)) for a in (20, 2**31 - 2) for b in (9, 2**31 - 2)]
    assert_same(rewritten, [(a, b + (b == 0)) for a, b in calls])


@pytest.mark.parametrize(
    "multiply",
    [operator.mul, lambda a, b: a * (b % 5 - 2), lambda a, b: a * -6 + b * 0],
    ids=["any", "bounded", "numbers"],
)
def test_a_product_that_was_tested_on_0_and_1_is_exact_for_others(multiply):
    rewritten = rewritten_for(multiply, *torch.randint(2, (2, 64)))
    assert "integer-product" in ids(rewritten) and rewritten.masks == ()
    assert_same(rewritten, [(integers(a, torch.int64), integers(b, torch.int64)) for a, b in [(9, 2**24), (2**24, 9)]])


@pytest.mark.parametrize(
    ("module", "fault_id"),
    [(lambda x, i: i.bool(), "cast-float-to-bool"), (lambda x, i: x[i], "index-negative")],
    ids=["cast", "index"],
)
def test_integers_that_were_never_negative_in_the_test_can_be(module, fault_id):
    rewritten = rewritten_for(module, torch.randn(8, 4), torch.arange(8))
    assert ids(rewritten) == {fault_id}
    assert_same(rewritten, [(torch.randn(8, 4), torch.arange(-8, 8, 2))])


def test_what_the_graph_proves_needs_no_rewrite():
    def module(x, i):
        return x[x.argmax(0)], x[i.clamp(0, 7)], (1 - (x > 0).int()).bool()

    assert ids(rewritten_for(module, torch.randn(8, 4), torch.arange(8))) == set()


def test_at_fp16_a_fault_of_some_values_is_avoided_whatever_the_test_had():
    rewritten = rewritten_for(torch.asinh, torch.rand(8), precision="fp16")
    assert ids(rewritten) == {"asinh-negative"}


def test_an_index_is_within_its_table():
    table = torch.randn(200, 4)
    rewritten = rewritten_for(lambda i: (F.embedding(i, table), i.float() * 2, i // 16), torch.arange(8).int() % 2)
    assert ids(rewritten) == {"cast-integer-to-float"}
    assert_same(rewritten, [(torch.randint(200, (8,)).int(),)])


def test_an_integer_that_is_changed_in_place_loses_its_bounds():
    def module(a, b):
        flags = (a > 0).long()
        flags[:4] += b[:4]
        return flags * b

    assert_same(rewritten_for(module, *torch.zeros(2, 8).long(), precision="fp16"), [tuple(torch.randint(99, (2, 8)))])


def positions(attention_mask):
    return attention_mask.cumsum(1) * attention_mask


def test_a_mask_is_relied_on_only_if_every_call_and_batch_has_one():
    mask, other = torch.ones(1, 8).long(), torch.full((1, 8), 3)
    relying = rewritten_for(positions, mask)
    assert relying.masks == (0,) and holds_for(relying, [(mask * 0,)]) and not holds_for(relying, [(other,)])
    for options in (
        {"calls": [(other,)]},
        {"calibration": [(other,)]},
        {"calibration": [(other,)], "precision": "fp16"},
    ):
        rewritten = rewritten_for(positions, mask, **options)
        assert rewritten.masks == ()
        assert_same(rewritten, [(other * 5,)])


def attend(x, mask):
    return F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None], mask)


def less_its_maximum(x):
    return (x - x.max(-1, keepdim=True).values).softmax(-1)


CAUSAL = torch.ones(8, 8).tril().bool()
MASKED = {
    "filled": lambda x, mask: x.masked_fill(mask == 0, -1e9).softmax(-1),
    "filled_with_inf": lambda x, mask: x.masked_fill(mask == 0, -torch.inf).softmax(-1),
    "filled_and_scaled": lambda x, mask: (x.masked_fill(mask == 0, -1e9) / 8).softmax(-1),
    "multiplied": lambda x, mask: (x + (1.0 - mask) * LOWEST).softmax(-1),
    "subtracted": lambda x, mask: (x - (1.0 - mask) * 1e3).softmax(-1),
    "negated": lambda x, mask: (x + (mask - 1.0) * 1e30).softmax(-1),
    "two_alike": lambda x, mask: (torch.where(CAUSAL, x, -1e12) + (1.0 - mask) * -1e12).softmax(-1),
    "two_that_keep_the_scores": lambda x, mask: (x + torch.where(CAUSAL, 0, -1e3) + (1.0 - mask) * -1e3).softmax(-1),
    "inf_and_finite": lambda x, mask: x.masked_fill(~CAUSAL, -torch.inf).masked_fill(mask == 0, -1e9).softmax(-1),
    "floored": lambda x, mask: torch.max(
        x + (1.0 - mask) * LOWEST + torch.where(CAUSAL, 0, LOWEST), torch.tensor(LOWEST)
    ).softmax(-1),
    "shifted": lambda x, mask: less_its_maximum(x + (1.0 - mask) * LOWEST),
    "attention": lambda x, mask: attend(x, torch.where(CAUSAL & (mask != 0), x * 0.5, LOWEST)),
    "attention_with_a_bias": lambda x, mask: attend(x, x + (1.0 - mask) * LOWEST),
    "attention_with_inf": lambda x, mask: attend(x, torch.where(CAUSAL & (mask != 0), 0, -torch.inf)),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_mild_fill_is_exact_for_any_mask(name):
    """The mask of the test hides the largest scores, and no row whole."""
    x, mask = torch.randn(8, 8), (torch.arange(8) < 6).float()[None]
    if "attention" not in name:
        x[:, 7] += 60
    rewritten = rewritten_for(MASKED[name], x, mask)
    assert "mask-fill" in ids(rewritten)
    masks = [mask, mask * 0, mask.flip(1), mask * 0 + 1, *(torch.rand(4, 1, 8) < 0.5).float()]
    assert_same(rewritten, [(x.flip(0), each) for each in masks])


@pytest.mark.parametrize(
    ("module", "why"),
    [
        (lambda x, gate: (x + (1.0 - gate) * -1e4).softmax(-1), "other than 0 and 1"),
        (lambda x, gate: ((y := x.masked_fill(gate == 0, -1e9)).softmax(-1), y), "also go to the outputs"),
    ],
    ids=["no_mask", "returned"],
)
def test_a_fill_that_can_show_is_left_as_it_is(module, why):
    rewritten = rewritten_for(module, torch.randn(8, 8), torch.ones(1, 8))
    assert rewritten.workarounds == () and why in rewritten.declined[0]


def test_a_fill_goes_by_the_calibration_and_is_finite_only_where_that_sets_a_range():
    x, wide = torch.rand(8, 8), torch.randn(8, 8) * 9
    in_fp16 = rewritten_for(attend, x, CAUSAL, precision="fp16")
    calibrated = rewritten_for(attend, x, CAUSAL, calibration=[(x, CAUSAL)] * 40 + [(wide, CAUSAL)])
    for rewritten in (in_fp16, calibrated):
        assert ids(rewritten)
        assert_same(rewritten, [(wide, CAUSAL), (wide, ~CAUSAL)])
    assert holds_for(in_fp16, [(wide, CAUSAL)]) and not holds_for(rewritten_for(attend, x, CAUSAL), [(wide, CAUSAL)])


def test_a_rewrite_that_changes_the_result_is_not_made(monkeypatch):
    wrong = replace_with(lambda op, input, **_: F.avg_pool2d(input, 2))
    monkeypatch.setitem(
        CATALOGUE, "pool-without-stride", dataclasses.replace(CATALOGUE["pool-without-stride"], rewrite=wrong)
    )
    model, x = lambda x: F.max_pool2d(x, 2), torch.randn(1, 2, 4, 4)
    with pytest.warns(UserWarning, match="was not rewritten: on these inputs the rewrite differs"):
        assert torch.equal(apply_workarounds(model, x, soc="SM8750", precision="fp16")(x)[0], model(x))


def test_a_write_in_place_is_not_lost():
    def module(a, b):
        total = a + 0
        row = total.view(-1)
        total.mul_(b)
        return row

    rewritten = rewritten_for(module, *torch.ones(2, 2, 4).long())
    assert "writes in place" in rewritten.declined[0]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        self.step += 1
        return x + self.step.view(1) % 3


def test_a_counter_goes_on_counting():
    rewritten = rewritten_for(Counting(), torch.arange(4), precision="fp16")
    assert "integer-remainder" in ids(rewritten)
    assert_same(rewritten, [(torch.arange(4),)] * 40)


def test_ops_that_only_resemble_a_norm_are_left_as_they_are():
    def module(x, y):
        return torch.ones(4) * (x * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

    x = torch.randn(12, 2, 4)
    assert "only resemble" in rewritten_for(module, x, x.clone(), precision="fp16").declined[0]


class PaddedByABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stride = nn.Buffer(torch.tensor(4))

    def forward(self, x):
        return F.pad(x, (0, (self.stride - x.shape[-1] % self.stride).item())).relu()


def test_a_size_that_comes_from_a_buffer_becomes_a_number():
    graph = apply_workarounds(PaddedByABuffer(), torch.randn(2, 5), soc="SM8750", precision="16a8w")
    (pad,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.pad.default)
    assert list(pad.args[1]) == [0, 3]
