"""The vocabulary of the op suite. `docs/adding-an-op.md` shows it in use."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import pytest
import torch
from torch.utils import _pytree as pytree

from pytest_qnn import InputError, LoweringError, NotDelegated, OutputMismatch, QnnError
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import SEEN_IN
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.socs import find_soc, htp_versions
from pytest_qnn.toolchain.quantize import QuantConfig


@dataclasses.dataclass(frozen=True)
class Draw:
    """A tensor that is made only when its test runs, under that test's seed."""

    make: Callable
    is_float: bool = True


def randn(*shape, scale=1.0, shift=0.0):
    return Draw(lambda: torch.randn(shape) * scale + shift)


def uniform(low, high, *shape):
    return Draw(lambda: torch.rand(shape) * (high - low) + low)


def _shuffled(values, shape):
    count = math.prod(shape)
    return values.repeat(count // len(values) + 1)[:count][torch.randperm(count)].view(shape)


def among(values, *shape):
    """These values, each about equally often. For ops with jumps, where rounding an input must not cross one."""
    return Draw(lambda: _shuffled(torch.tensor(values), shape), torch.tensor(values).is_floating_point())


def distinct(*shape):
    """Evenly spaced values in random order, so that 8 bits keep them apart and an argmax has one answer."""
    return Draw(lambda: _shuffled(torch.linspace(-2, 3, math.prod(shape)), shape))


def integers(low, high, *shape, dtype=torch.int32):
    return Draw(lambda: torch.randint(low, high, shape, dtype=dtype), is_float=False)


def indices(count, *shape):
    return integers(0, count, *shape, dtype=torch.int64)


def bools(*shape):
    return among([True, False], *shape)


def tensor(values):
    return Draw(lambda: torch.tensor(values), torch.tensor(values).is_floating_point())


aten = torch.ops.aten
X = randn(2, 3, 4, 5)
IMAGE = randn(1, 4, 8, 8)
VOLUME = randn(1, 2, 6, 6, 6)
QUANTIZED = ("8a8w", "16a8w")
# A refusal that several ops share.
NO_SUCH_TYPES = "Unsupported input/output datatypes"


@dataclasses.dataclass(frozen=True)
class Case:
    args: tuple
    kwargs: dict
    op: Callable | None = None
    options: dict = dataclasses.field(default_factory=dict)
    precisions: tuple = ()
    checks: dict = dataclasses.field(default_factory=dict)

    def of(self, op):
        """Run this instead of the test's op."""
        return dataclasses.replace(self, op=op)

    def using(self, **options):
        """Arguments for export_and_verify."""
        return dataclasses.replace(self, options=self.options | options)

    def checked(self, precision, check):
        """A looser check at one precision. It must carry its measured reason."""
        assert check.reason
        return dataclasses.replace(self, checks=self.checks | {precision: check})

    def at(self, *precisions):
        return dataclasses.replace(self, precisions=precisions)


def given(*args, **kwargs):
    """The op's arguments. For a module class, the keywords go to its constructor."""
    return Case(args, kwargs)


def ranks(draw=randn, *which):
    """Variants of a one-input op over odd sizes and ranks."""
    shapes = {1: (37,), 2: (5, 7), 3: (3, 1, 11), 5: (2, 1, 3, 5, 3)}
    return {f"rank{rank}": given(draw(*shapes[rank])) for rank in which or (1, 5)}


def weights(case, without=()):
    """Variants of a weighted op: every precision that all SoCs have, per channel and per tensor."""
    names = [name for name, p in PRECISIONS.items() if p.weight_bits and p.since_htp == 68 and name not in without]
    return {"per_channel": case.at(*names), "per_tensor": case.using(per_channel=False).at(*names)}


def cases(**variants):
    """One test per variant and precision. All but `main` run only with --qnn-extended."""
    return pytest.mark.cases({name: case if isinstance(case, Case) else given(case) for name, case in variants.items()})


def known(fault_id, **narrower):
    """The keywords of a strict qnn_xfail for this entry. A wrong output has been seen only on the emulator."""
    entry = CATALOGUE[fault_id]
    given = {"raises": (*entry.errors, AssertionError)[0], "reason": f"{entry.id}: {entry.symptom}", "htp": entry.htp}
    given |= {name: f"==={SEEN_IN[name]}" for name in ("qnn", "executorch")}
    given |= {} if entry.precisions == tuple(PRECISIONS) else {"precision": entry.precisions}
    given |= narrower | ({"precision": (narrower["precision"],)} if isinstance(narrower.get("precision"), str) else {})
    return given | ({"target": "emulator"} if getattr(given["raises"], "stage", "") in ("run", "compare") else {})


def fault(variants, fault_id, **narrower):
    """The named variants have this fault, wherever the catalogue says, or only at a `precision` or an `htp`."""
    return pytest.mark.fault(variants=variants.split(), **known(fault_id, **narrower))


def fault_id_of(keywords):
    return keywords["reason"].partition(":")[0]


def refusal(variants, match, *, raises=NotDelegated, precision=tuple(PRECISIONS), htp=">=v68"):
    """The named variants are turned down by design, with an error that says `match`."""
    return pytest.mark.refusal(variants=variants.split(), match=match, raises=raises, precision=precision, htp=htp)


def needs_v73(variants, precision="16a8w"):
    return refusal(variants, "expected >= 73", precision=precision, htp="<v73")


def needs_per_channel(test):
    """Weights per tensor are refused at 2 bits, and beside fp16 activations."""
    test = refusal("per_tensor", "does not support per-tensor", raises=LoweringError, precision="16a2w")(test)
    return refusal("per_tensor", NO_SUCH_TYPES, precision="fp16a8w")(test)


def refusal_of(item, soc, precision):
    variant = item.callspec.id.partition("-")[0]
    for mark in item.iter_markers("refusal"):
        given = mark.kwargs["precision"]
        precisions = [given] if isinstance(given, str) else given
        if (
            variant in mark.kwargs["variants"]
            and soc.htp in htp_versions(mark.kwargs["htp"])
            and precision in precisions
        ):
            return mark.kwargs
    return None


def expecting(refused):
    return pytest.raises(refused["raises"], match=refused["match"]) if refused else contextlib.nullcontext()


@dataclasses.dataclass
class BoundCase:
    """What the `case` fixture gives."""

    case: Case
    precision: str
    soc: str
    export_and_verify: Callable
    golden: Callable
    refusal: dict | None
    faults: list  # the ids of those that are marked here
    workarounds: bool

    def verify(self, op):
        """This also holds the catalogue to the truth: it matches what fails, and nothing that passes."""
        __tracebackhide__ = True
        call = build(self.case, op)
        options = self.case.options | {"check": self.case.checks.get(self.precision)}
        if self.workarounds:
            result = self.export_and_verify(*call, **options, workarounds=True)
            assert result.workarounds and not any("not rewritten" in note for note in result.notes)
            return
        try:
            with expecting(self.refusal):
                result = self.export_and_verify(*call, **options, **{"no_diagnosis": True} if self.refusal else {})
                self.golden(result)
                if result.target == "emulator" and not self.faults:  # a device may lack one; the strict mark tells
                    assert not [each.id for each in matches(call, self.case, self.precision, self.soc) if not each.may]
        except QnnError as error:
            if isinstance(error, OutputMismatch):  # a wrong op still lowers to something worth watching
                self.golden(error.result)
            if self.faults and not isinstance(error, InputError):
                named = {each.id for each in error.faults if error.culprit and each.op == error.culprit.op}
                assert named & set(self.faults), f"the error does not name {self.faults}: {error}"
            raise


def build(case, op):
    """The module, its inputs and its keywords."""
    op = case.op or op
    args, kwargs = pytree.tree_map_only(Draw, lambda draw: draw.make(), (case.args, case.kwargs))
    return (_with_varied_weights(op(**kwargs).eval()), args, {}) if isinstance(op, type) else (op, args, kwargs)


def matches(call, case, precision, soc):
    captured = Captured.unrun(call[0], Signature(*call[1:]))
    config = QuantConfig(find_soc(soc), PRECISIONS[precision], case.options.get("per_channel", True))
    return [match.entry for match in find_matches(Scene(captured, config))]


def _with_varied_weights(module):
    """A norm starts with weight 1 and bias 0, which would hide a backend that ignores them."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensor.data += torch.rand_like(tensor) - 0.5 if tensor.flatten()[0] else torch.randn_like(tensor) * 0.3
    return module
