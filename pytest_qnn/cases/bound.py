"""What the `case` fixture gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qnn.cases.marks import expecting
from pytest_qnn.cases.values import Call, Case, build
from pytest_qnn.errors import OutputMismatch
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.records import Result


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
