"""What outlives one verification: the child processes, the cache and the target."""

from __future__ import annotations

from collections.abc import Mapping

from pytest_qnn.files import user_cache_dir
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.select import open_target
from pytest_qnn.toolchain.cache import ProgramCache
from pytest_qnn.toolchain.fingerprint import builders_are_stock, fingerprint, layout, toolchain_fingerprint
from pytest_qnn.toolchain.loading import load_toolchain
from pytest_qnn.toolchain.lower import Compilation, Lowerer, Source


class Session:
    def __init__(self, settings: Settings, devices: Mapping[str, str] | None = None) -> None:
        load_toolchain(not settings.no_speedups)
        self.settings = settings
        self.target = open_target(settings, devices)
        self.lowerer = Lowerer(speedups=not settings.no_speedups)
        self.cache = ProgramCache(settings.cache_dir or user_cache_dir() / "programs", settings.cache_size * 2**20)

    def lower(self, source: Source, compilation: Compilation, settings: Settings) -> Program:
        """The program from the cache, or else newly lowered."""
        source.check()
        compilation.check()
        # The saver writes to the working directory, which a child that was kept may no longer share.
        reusable = builders_are_stock() and not compilation.options.get("saver")
        graph_key = source_key(source) if reusable else None
        key = None if settings.no_cache else program_key(graph_key, compilation, toolchain_fingerprint())
        if key and (program := self.cache.get(key)):
            return program
        program = self.lowerer.lower(source, compilation, graph_key, settings.timeout)
        if key:
            self.cache.put(key, program)
        return program

    def close(self) -> None:
        self.lowerer.close()
        self.target.close()


def source_key(source: Source) -> str | None:
    """Calibration and the quantizer count through what they left in the graph: its scales and its weights."""
    return fingerprint([source.module, layout(source.inputs), sorted(source.all_options.items())])


def program_key(graph_key: str | None, compilation: Compilation, toolchain: str) -> str | None:
    options = sorted(compilation.options.items())
    return graph_key and fingerprint([graph_key, compilation.soc.name, compilation.precision.name, options, toolchain])
