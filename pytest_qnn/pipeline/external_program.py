"""A program that the user gives to be run: reading it, finding its precision, and accepting it for this SoC."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qnn.errors import InputError, OutputMismatch
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.pipeline import options as types
from pytest_qnn.pipeline.saved import Saved, read_record
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.precision import find_precision
from pytest_qnn.records import Program
from pytest_qnn.toolchain import program_info
from pytest_qnn.toolchain.program_info import check_delegated
from pytest_qnn.toolchain.pte import read_method, read_pte


@dataclass(frozen=True)
class ExternalProgram:
    program: Program | bytes
    saved: Saved | None = None

    @classmethod
    def of(cls, program: types.Runnable) -> ExternalProgram:
        if isinstance(program, Program):
            return cls(program)
        if isinstance(program, str | os.PathLike):
            path = Path(program)
            pte = read_pte(path)
            return cls(pte, read_record(path, pte))
        if not isinstance(buffer := getattr(program, "buffer", program), bytes):
            raise InputError(f"cannot run a {type(program).__name__}. Pass a Program, or call to_executorch() first.")
        return cls(buffer)

    def precision(self, asked: str | None, method: str, *, quantized: bool) -> str | None:
        """The precision to judge it at, or None to take the test's."""
        if self.saved:
            verified = self.saved.precision_of(method)
            if asked and find_precision(asked).name != verified:
                raise InputError(f"The program was verified at {verified}, not {asked}. Leave out precision.")
            return verified
        if asked:
            return asked
        if isinstance(self.program, Program):
            return self.program.precision
        # A .pte does not name its precision, and an fp16 one must not be judged by a quantized one's floor.
        return "fp16" if not quantized and read_method(self.program, method).fp16 else None

    @contextlib.contextmanager
    def recalling_its_check(self, method: str, check: object) -> Iterator[None]:
        """A file that passed only by its task check fails without it, so say which that was."""
        __tracebackhide__ = True
        try:
            yield
        except OutputMismatch as error:
            if self.saved and not check and (own := self.saved.of(method).check):
                error.message += f"\nThe file passed its test with check={own}, which this call lacks. Pass it again."
            raise

    def adopt(self, stages: Stages, allow_cpu: types.Ops = ()) -> Program:
        """CPU ops that were accepted when it was lowered or saved stay accepted. Another SoC's program is refused."""
        if isinstance(program := self.program, Program):
            program_info.describe_pte(program.pte, stages.soc, stages.precision.name)
            stages.attempt.lowered(program, program.cached)
            return program
        program = program_info.describe_pte(program, stages.soc, stages.precision.name)
        if self.saved:
            traffic: Any = self.saved.traffic
            program = dataclasses.replace(
                program, htp_nodes=self.saved.htp_nodes, traffic=traffic, masks=self.saved.all_masks
            )
        stages.attempt.lowered(program, None)
        check_delegated(program, Allowed.of(allow_cpu, self.saved.cpu_ops if self.saved else ()))
        return program
