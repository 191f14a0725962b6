"""Lowering through ExecuTorch's QNN backend, always in a child process."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_qnn.errors import InputError, LoweringError, QnnError
from pytest_qnn.names import choose
from pytest_qnn.precision import Precision
from pytest_qnn.records import Program
from pytest_qnn.socs import Soc, find_soc
from pytest_qnn.toolchain import lowered, nativelog, shortcuts
from pytest_qnn.toolchain.isolate import Child, ChildFailure
from pytest_qnn.toolchain.loading import quiet

Recipe = Callable[[Any], Any]
_PARTITIONER_OPTIONS = ("skip_node_id_set", "skip_node_op_set", "skip_mutable_buffer")


@dataclass(frozen=True)
class Compilation:
    """What the compiler is asked for: the part of a lowering that depends on the SoC."""

    soc: Soc
    precision: Precision
    options: Mapping[str, Any] = field(default_factory=dict)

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
        known = {name for function in _spec_functions() for name in inspect.signature(function).parameters}
        _check_names("compiler option", self.options, (known - {"soc_model", "backend_options"}) | {"more_socs"})


@dataclass(frozen=True)
class Source:
    """What is lowered: the part that is the same for every SoC. `module` and `inputs` may be dicts by method."""

    module: Any
    inputs: Any
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def all_options(self) -> dict[str, Any]:
        # A mutable buffer inside the delegate starts from uninitialised memory, whatever the module held.
        return {"skip_mutable_buffer": True, **self.options}

    def lower(self, specs: Any) -> Any:
        return _stock_lowering()(self.module, self.inputs, specs, **self.all_options)

    def check(self) -> None:
        known = set(inspect.signature(_stock_lowering()).parameters) - {"module", "inputs", "compiler_specs"}
        _check_names("lowering option", self.options, known)


class Lowerer:
    """Keeps the latest module's child alive, so that the next SoC finds its edge program ready."""

    def __init__(self, *, speedups: bool) -> None:
        self._speedups = speedups and shortcuts.available()
        self._kept: dict[str, Child] = {}

    def lower(self, source: Source, compilation: Compilation, graph_key: str | None, timeout: float) -> Program:
        """`graph_key` is the source's fingerprint: only equal graphs and weights share an edge program."""
        if not (self._speedups and graph_key):
            return self.lower_with(source.lower, compilation, timeout)
        if not compilation.options:
            with quiet():
                shortcuts.decode_ahead(compilation.specs())
        if graph_key not in self._kept or not self._kept[graph_key].alive:
            self.close()
            options = {name: value for name, value in source.all_options.items() if name in _PARTITIONER_OPTIONS}
            edge = shortcuts.SharedEdge(source.lower, options)

            def lower(wanted: Compilation) -> dict[str, Any]:
                with shortcuts.deferred_code():
                    return _finish(_compile(edge.lower, wanted))

            self._kept[graph_key] = self._fork(lower)
        return _ask(self._kept[graph_key], compilation, compilation, timeout)

    def lower_with(self, recipe: Recipe, compilation: Compilation, timeout: float) -> Program:
        """A user's recipe may print or pickle graphs, so their code is not deferred."""
        with contextlib.closing(self._fork(lambda _: _finish(_compile(recipe, compilation)))) as child:
            return _ask(child, None, compilation, timeout)

    def close(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def _fork(self, lower: Callable[[Any], Any]) -> Child:
        def speed_up() -> None:
            gc.set_threshold(200_000)
            shortcuts.patch_child()

        if self._speedups:
            _warm_up()
        return Child(lower, speed_up if self._speedups else None)


@functools.cache
def _plain_specs(soc: Soc, precision: Precision) -> Any:
    return Compilation(soc, precision)._make_specs()


def _compile(recipe: Recipe, compilation: Compilation) -> Any:
    if not (compilation.options.get("online_prepare") or compilation.options.get("more_socs")):
        return recipe(compilation.specs())
    # These pass through a forward.dlc in the working directory, which parallel workers would overwrite.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return recipe(compilation.specs())


def _ask(child: Child, request: Any, compilation: Compilation, timeout: float) -> Program:
    try:
        facts, log = child.call(request, timeout)
    except ChildFailure as failure:
        raise _error(failure) from None
    if set(facts) == {"pte"}:
        facts = vars(lowered.describe_pte(facts["pte"], compilation.soc, compilation.precision.name))
    return Program(**facts | {"soc": compilation.soc, "precision": compilation.precision.name, "log": log})


def _finish(manager: Any) -> dict[str, Any]:
    from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    if not isinstance(manager, EdgeProgramManager):
        if not isinstance(pte := getattr(manager, "buffer", manager), bytes):
            raise TypeError(f"a recipe must return a program manager or a .pte's bytes, not {type(manager).__name__}")
        return {"pte": pte}
    facts = lowered.describe_edge(manager)
    stateful = any(manager.exported_program(name).graph_signature.buffers_to_mutate for name in manager.methods)
    # By default the .pte leaves out the initial value of a mutable buffer.
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass([""])] if stateful else [])
    return facts | {"pte": bytes(manager.to_executorch(config).buffer)}


def _error(failure: ChildFailure) -> QnnError:
    if stranded := re.search(r"EdgeOpOverload: (\S+?)>.* was not decomposed or delegated", str(failure)):
        advice = "The backend keeps this op whole, so it has no CPU fallback and allow_cpu cannot help. Rewrite it."
        return lowered.not_delegated([stranded[1]], failure.log, advice)
    return LoweringError(f"lowering failed: {failure}{nativelog.explain(failure.log)}", log=failure.log)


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


@functools.cache
def _warm_up() -> None:
    """Do the first lowering's imports and table building here, or every child would do them again."""
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
    from executorch.backends.qualcomm.utils.utils import qnn_edge_config
    from executorch.exir import to_edge

    with quiet(), torch.random.fork_rng(devices=[]):
        model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.ReLU())
        program = torch.export.export(model, (torch.ones(1, 1, 2, 2),), strict=True)
        passes = get_qnn_pass_manager_cls()()
        program = passes.transform_for_export_pipeline(program)
        edge = to_edge(program, compile_config=qnn_edge_config())
        edge.transform(passes.get_to_edge_transform_passes(program))
        to_edge(program).to_executorch()
    gc.collect()
    gc.freeze()
