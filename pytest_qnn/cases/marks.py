"""The decorators that give a test its variants and say which are faulty or refused, and the `case` that runs one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_qnn.cases.values import Call, Case, Draw, build, given
from pytest_qnn.errors import NotDelegated, OutputMismatch, QnnError
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import SEEN_IN
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Result, Soc
from pytest_qnn.socs import htp_versions
from pytest_qnn.util.names import choose


def cases(**variants: Case | Draw) -> pytest.MarkDecorator:
    """Give the test's `case` fixture each variant in turn. All but `main` run only with --qnn-extended.

    Args:
        **variants: By name, what `given` returns, or the op's only argument.
    """
    return pytest.mark.qnn_cases({name: x if isinstance(x, Case) else given(x) for name, x in variants.items()})


def fault(variants: str, fault_id: str, **narrower: Any) -> pytest.MarkDecorator:
    """Expect a known fault, strictly.

    Args:
        variants: Their names, with spaces between.
        fault_id: As `pytest-qnn faults` lists it.
        **narrower: Keywords of `qnn_xfail` in place of the catalogue's, such as `precision` or `htp`.
    """
    return pytest.mark.qnn_fault(variants=variants.split(), **known(fault_id, **narrower))


def refusal(
    variants: str,
    match: str,
    *,
    raises: type[QnnError] = NotDelegated,
    precision: str | Sequence[str] = tuple(PRECISIONS),
    htp: str = ">=v68",
) -> pytest.MarkDecorator:
    """Expect the toolchain to turn variants down by design. Reports show them as refused, and not as working.

    Args:
        variants: Their names, with spaces between.
        match: A regular expression for the error's text.
        raises: The error's class.
        precision, htp: Where it is refused.
    """
    precisions = [precision] if isinstance(precision, str) else precision
    return pytest.mark.qnn_refusal(variants=variants.split(), match=match, raises=raises, precision=precisions, htp=htp)


def known(fault_id: str, **narrower: Any) -> dict[str, Any]:
    """The keywords of a strict qnn_xfail for this entry. A wrong output has been seen only on the emulator."""
    entry = CATALOGUE[choose("fault", fault_id, CATALOGUE, "`pytest-qnn faults` lists them")]
    mark: dict[str, Any] = {"raises": (*entry.errors, AssertionError)[0], "reason": f"{entry.id}: {entry.symptom}"}
    mark |= {"htp": entry.htp} | {name: f"==={SEEN_IN[name]}" for name in ("qnn", "executorch")}
    mark |= {} if entry.precisions == tuple(PRECISIONS) else {"precision": entry.precisions}
    mark |= narrower | ({"precision": (narrower["precision"],)} if isinstance(narrower.get("precision"), str) else {})
    return mark | ({"target": "emulator"} if getattr(mark["raises"], "stage", "") in ("run", "compare") else {})


def fault_id_of(keywords: Mapping[str, Any]) -> str:
    return str(keywords["reason"].partition(":")[0])


def refusal_of(item: Any, soc: Soc, precision: str) -> Mapping[str, Any] | None:
    variant = item.callspec.id.partition("-")[0]
    marks = (mark.kwargs for mark in item.iter_markers("qnn_refusal") if variant in mark.kwargs["variants"])
    return next((m for m in marks if soc.htp in htp_versions(m["htp"]) and precision in m["precision"]), None)


def expecting(refused: Mapping[str, Any] | None) -> Any:
    return pytest.raises(refused["raises"], match=refused["match"]) if refused else contextlib.nullcontext()


@dataclass(frozen=True)
class BoundCase:
    """One variant at one precision on one SoC. Only `verify`, `precision` and `soc` are public."""

    case: Case
    precision: str
    soc: str
    export_and_verify: Callable[..., Result]
    golden: Callable[[Any], None]
    refusal: Mapping[str, Any] | None
    faults: Sequence[str]  # the ids of those that are marked here
    workarounds: bool

    def verify(self, op: Callable[..., Any]) -> Result | None:
        """Verify `op` on the variant's arguments, and compare its lowering with the golden if the project keeps any.

        Args:
            op: A function, or a module's class.

        Returns:
            The result, or None if the variant was refused as expected.
        """
        __tracebackhide__ = True
        return self.verify_call(build(self.case, op))

    def verify_call(self, call: Call) -> Result | None:
        __tracebackhide__ = True
        options = {"check": self.case.checks.get(self.precision), **self.case.options}
        if self.workarounds:
            result = self.export_and_verify(*call, **options | {"workarounds": True})
            made = {CATALOGUE[fault.id].rewrite for fault in result.workarounds}
            assert made & {CATALOGUE[each].rewrite for each in self.faults}, result.notes
            return result
        with expecting(self.refusal):
            try:
                result = self.export_and_verify(*call, **options | ({"no_diagnosis": True} if self.refusal else {}))
            except OutputMismatch as error:
                if error.result:  # a wrong op still lowers to something worth watching, unless simulation failed it
                    self.golden(error.result)
                raise
            self.golden(result)
            return result
        return None
