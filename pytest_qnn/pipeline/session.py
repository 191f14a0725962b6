"""What outlives one verification: the child processes, the cache and the target."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.select import open_target
from pytest_qnn.toolchain.cache import ProgramCache
from pytest_qnn.toolchain.keys import builders_are_stock, program_key, source_key, toolchain_fingerprint
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput, Recipe
from pytest_qnn.toolchain.lowerer import Lowerer
from pytest_qnn.util.files import user_cache_dir


class Session:
    def __init__(self, settings: Settings, devices: Mapping[str, str] | None = None) -> None:
        load_toolchain(not settings.no_speedups)
        self.target = open_target(settings, devices)
        self.lowerer = Lowerer(speed_up=not settings.no_speedups)
        self.cache = ProgramCache(settings.cache_dir or user_cache_dir() / "programs", settings.cache_size * 2**20)

    def lower(self, source: LoweringInput | Recipe, compiler: CompilerConfig, settings: Settings) -> Program:
        """The program from the cache, or else newly lowered."""
        compiler.check()
        if not isinstance(source, LoweringInput):
            return self.lowerer.lower_with(source, compiler, settings.timeout)
        source.check()
        # The saver writes to the working directory, which a child that was kept may no longer share.
        reusable = builders_are_stock() and not compiler.options.get("saver")
        graph_key = source_key(source) if reusable else None
        key = None if settings.no_cache else program_key(graph_key, compiler, toolchain_fingerprint())
        if key and (program := self.cache.get(key)):
            return program
        program = self.lowerer.lower(source, compiler, graph_key, settings.timeout)
        if key:
            self.cache.put(key, program)
        return program

    def close(self) -> None:
        self.lowerer.close()
        self.target.close()
