"""What outlives one verification: the child processes, the cache and the target."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping

from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.target import EmulatorTarget, open_target
from pytest_qnn.toolchain import size
from pytest_qnn.toolchain.cache import ProgramCache, builders_are_stock, program_key, source_key, toolchain_fingerprint
from pytest_qnn.toolchain.compile_pool import CompilePool, Lowering, Untimed
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.quantize import with_conversions


class Session:
    """What all the tests of a process share."""

    def __init__(
        self, settings: Settings, devices: Mapping[str, str] | None = None, untimed: Untimed = contextlib.nullcontext
    ) -> None:
        """Work that is done once for all tests is done inside `untimed`."""
        self._speed_up = not settings.no_speedups
        load_toolchain(self._speed_up)
        self.target = open_target(settings, devices)
        self.emulator = self.target if isinstance(self.target, EmulatorTarget) else EmulatorTarget(settings)
        if not settings.no_cache:
            toolchain_fingerprint()
        socs = filter(None, (devices or {}).values())
        self.pool = CompilePool(
            speed_up=not settings.no_speedups, several_socs=len({*settings.soc, *socs}) > 1, untimed=untimed
        )
        self.cache = ProgramCache.of(settings)

    def survey(self, source: LoweringInput, compiler: CompilerConfig, settings: Settings) -> Program:
        """Find where each op would run, without compiling."""
        with contextlib.closing(self.start_lowering(source, Request(compiler, survey=True), settings)) as lowering:
            return lowering.result()

    def start_lowering(
        self, source: LoweringInput | Recipe, request: Request, settings: Settings, deadline: float = math.inf
    ) -> Lowering:
        """Look in the cache, or else queue the work. It starts at once if a core and memory are free."""
        compiler = request.compiler
        compiler.check()
        graph_key = None
        modules: list[object] = []
        if isinstance(source, LoweringInput):
            for each in source.modules.values():
                size.refuse_too_many_weights(each)
            source = dataclasses.replace(source, module=with_conversions(source.module))
            modules += source.modules.values()
            source.check()
            # The saver writes to the working directory, which a child that was kept may no longer share.
            graph_key = source_key(source) if builders_are_stock() and not compiler.options.get("saver") else None
        key = None
        if not settings.no_cache:
            key = program_key(graph_key, compiler, toolchain_fingerprint(), speed_up=self._speed_up)
        timeout = settings.timeout or settings.seconds_allowed * max(1, sum(map(size.times_ordinary, modules)))
        lowering = Lowering(
            self.pool, source, request, graph_key, timeout, is_heavy=any(map(size.is_heavy, modules)), deadline=deadline
        )
        if key:
            lowering.outcome = self.cache.get(key)
            lowering.on_success = functools.partial(self.cache.put, key)
        if lowering.outcome is None:
            self.pool.submit(lowering)
        return lowering

    def close(self) -> None:
        self.pool.close()
        self.target.close()
        self.emulator.close()
