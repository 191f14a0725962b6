"""What outlives one verification: the child processes, the cache and the target."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping

from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.emulator import Emulator
from pytest_qnn.targets.select import open_target
from pytest_qnn.toolchain import size
from pytest_qnn.toolchain.cache import ProgramCache
from pytest_qnn.toolchain.float_layers import with_conversions
from pytest_qnn.toolchain.keys import builders_are_stock, program_key, source_key, toolchain_fingerprint
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.lowerer import Lowerer, Untimed
from pytest_qnn.toolchain.worker import Request
from pytest_qnn.util.files import user_cache_dir


class Session:
    def __init__(
        self, settings: Settings, devices: Mapping[str, str] | None = None, untimed: Untimed = contextlib.nullcontext
    ) -> None:
        """Work that is done once for all tests is done inside `untimed`."""
        self._speed_up = not settings.no_speedups
        load_toolchain(self._speed_up)
        self.emulator = Emulator()
        self.target = open_target(settings, devices) if settings.device else self.emulator
        if not settings.no_cache:
            toolchain_fingerprint()
        socs = (devices or {}).values()
        self.lowerer = Lowerer(
            speed_up=not settings.no_speedups, several_socs=len({*settings.soc, *socs}) > 1, untimed=untimed
        )
        self.cache = ProgramCache(settings.cache_dir or user_cache_dir() / "programs", settings.cache_size * 2**20)

    def lower(
        self,
        source: LoweringInput | Recipe,
        compiler: CompilerConfig,
        settings: Settings,
        allow_cpu: Allowed | None = None,
    ) -> Program:
        """The program from the cache, or else newly lowered. If `allow_cpu` rules it out, it may lack its `.pte`."""
        with self.lowering(source, Request(compiler, allow_cpu), settings) as finish:
            return finish()

    def survey(self, source: LoweringInput, compiler: CompilerConfig, settings: Settings) -> Program:
        """Where each op would run, without compiling."""
        with self.lowering(source, Request(compiler, survey=True), settings) as finish:
            return finish()

    @contextlib.contextmanager
    def lowering(
        self, source: LoweringInput | Recipe, request: Request, settings: Settings
    ) -> Iterator[Callable[[], Program]]:
        """Yields a function that gives the program. If a core and memory are free, the work starts at once."""
        compiler = request.compiler
        compiler.check()
        graph_key = module = None
        if isinstance(source, LoweringInput):
            for each in source.module.values() if isinstance(source.module, Mapping) else [source.module]:
                size.refuse_too_many_weights(each)
            module = with_conversions(source.module)
            source = dataclasses.replace(source, module=module)
            source.check()
            # The saver writes to the working directory, which a child that was kept may no longer share.
            graph_key = source_key(source) if builders_are_stock() and not compiler.options.get("saver") else None
        key = None
        if not (settings.no_cache or request.prune):
            key = program_key(graph_key, compiler, toolchain_fingerprint(), speed_up=self._speed_up)
        cached = self.cache.get(key) if key else None
        at_once = _has_a_free_core() and not (cached or size.is_heavy(module))
        started = [self.lowerer.start(source, request, graph_key)] if at_once else []

        def finish() -> Program:
            if cached:
                return cached
            size.make_room_for(module)
            lowering = started.pop() if started else self.lowerer.start(source, request, graph_key)
            program = lowering.finish(settings.timeout or settings.seconds_allowed * size.times_ordinary(module))
            if key and program.pte:
                self.cache.put(key, program)
            return program

        try:
            yield finish
        finally:
            for abandoned in started:
                abandoned.child.close()

    def close(self) -> None:
        self.lowerer.close()
        self.target.close()
        self.emulator.close()


def _has_a_free_core() -> bool:
    return len(os.sched_getaffinity(0)) >= 2 * int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
