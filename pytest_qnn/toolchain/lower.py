"""Lowering through ExecuTorch's QNN backend: what is asked for, and the steps that a child process takes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_qnn.compat.internals import integer_io_passes
from pytest_qnn.errors import InputError
from pytest_qnn.precision import Precision
from pytest_qnn.records import Soc
from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain import program_info
from pytest_qnn.toolchain.quantized_io import Boundary, tagging_passes
from pytest_qnn.util.names import choose

Recipe = Callable[[Any], Any]
_PARTITIONER_OPTIONS = ("skip_node_id_set", "skip_node_op_set", "skip_mutable_buffer")


@dataclass(frozen=True)
class CompilerConfig:
    """What the compiler is asked for: the part of a lowering that depends on the SoC."""

    soc: Soc
    precision: Precision
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, soc: Soc, precision: Precision, options: Mapping[str, Any] | None, *, shared_buffer: bool
    ) -> CompilerConfig:
        return cls(soc, precision, {**({"shared_buffer": True} if shared_buffer else {}), **(options or {})})

    def specs(self) -> Any:
        return self._make_specs() if self.options else list(_plain_specs(self.soc, self.precision))

    def _make_specs(self) -> Any:
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset

        for_htp, for_qnn = _spec_functions()
        htp_names = inspect.signature(for_htp).parameters
        options = {"use_fp16": self.precision.activation_bits is None, **self.options}
        socs = dict.fromkeys([self.soc, *map(find_soc, options.pop("more_socs", ()))])
        htp = [for_htp(**{name: options[name] for name in options if name in htp_names}) for _ in socs]
        rest = {name: options[name] for name in options if name not in htp_names}
        return for_qnn([QcomChipset[soc.name] for soc in socs], htp, **rest)

    def check(self) -> None:
        if not self.options:
            return
        known = {name for function in _spec_functions() for name in inspect.signature(function).parameters}
        _check_names("compiler option", self.options, (known - {"soc_model", "backend_options"}) | {"more_socs"})


@dataclass(frozen=True)
class LoweringInput:
    """What is lowered: the part that is the same for every SoC. `module` and `inputs` may be dicts by method."""

    module: Any
    inputs: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    boundaries: Mapping[str, Boundary] = field(default_factory=dict)  # by method: what crosses as integers

    @property
    def modules(self) -> Mapping[str, Any]:
        return self.module if isinstance(self.module, Mapping) else {"forward": self.module}

    @property
    def quantized_io(self) -> dict[str, Boundary]:
        return {method: boundary for method, boundary in self.boundaries.items() if any(boundary)}

    @property
    def all_options(self) -> dict[str, Any]:
        # A mutable buffer inside the delegate starts from uninitialised memory, whatever the module held.
        return {"skip_mutable_buffer": True, **self.options}

    @property
    def partitioner_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.all_options.items() if name in _PARTITIONER_OPTIONS}

    def lower(self, specs: Any) -> Any:
        options = self.all_options
        if tagged := self.quantized_io:
            options["passes_job"] = {
                method: tagging_passes(tagged[method], graph) if method in tagged else None
                for method, graph in self.modules.items()
            }
        return _stock_lowering()(self.module, self.inputs, specs, **options)

    def check(self) -> None:
        if self.quantized_io and "passes_job" in self.options:
            raise InputError("quantized_io sets the lowering option passes_job itself. Drop one of the two.")
        if not self.options:
            return
        known = set(inspect.signature(_stock_lowering()).parameters) - {"module", "inputs", "compiler_specs"}
        _check_names("lowering option", self.options, known)


@functools.cache
def _plain_specs(soc: Soc, precision: Precision) -> Any:
    return CompilerConfig(soc, precision)._make_specs()


def compile_program(recipe: Recipe, compiler: CompilerConfig) -> dict[str, Any]:
    """The `.pte`, and the facts about it that a Program carries. Call it only in a child process."""
    if not (compiler.options.get("online_prepare") or compiler.options.get("more_socs")):
        return _finish(recipe(compiler.specs()), compiler)
    # These pass through a forward.dlc in the working directory, which parallel workers would overwrite.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        manager = recipe(compiler.specs())
    return _finish(manager, compiler)


def _finish(manager: Any, compiler: CompilerConfig) -> dict[str, Any]:
    from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
    from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if not isinstance(manager, EdgeProgramManager):
        pte = getattr(manager, "buffer", manager)
        if not isinstance(pte, bytes):
            raise TypeError(f"a recipe must return a program manager or a .pte's bytes, not {type(manager).__name__}")
        return {"pte": pte}
    facts = program_info.describe_edge(manager)
    stateful = any(manager.exported_program(name).graph_signature.buffers_to_mutate for name in manager.methods)
    # By default the .pte leaves out the initial value of a mutable buffer.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])] if stateful else [])
    graphs = (manager.exported_program(name).graph for name in manager.methods)
    if any(QCOM_QUANTIZED_IO in node.meta for graph in graphs for node in graph.nodes):
        *_, retyping = integer_io_passes()
        config.passes.append(retyping())  # or the runtime would take those tensors for floats
    if compiler.options.get("shared_buffer"):  # or the runtime would copy the shared tensors into memory of its own
        config.memory_planning_pass = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    return facts | {"pte": bytes(manager.to_executorch(config).buffer)}


def _check_names(kind: str, options: Mapping[str, Any], known: set[str]) -> None:
    for name in options:
        if choose(kind, name, sorted(known)) != name:
            raise InputError(f"write the {kind} {name!r} in lower case.")


def _spec_functions() -> tuple[Callable[..., Any], Callable[..., Any]]:
    from executorch.backends.qualcomm.utils import utils

    return utils.generate_htp_compiler_spec, utils.generate_qnn_executorch_compiler_spec


def _stock_lowering() -> Callable[..., Any]:
    from executorch.backends.qualcomm.utils import utils

    return utils.to_edge_transform_and_lower_to_qnn  # type: ignore[no-any-return]
