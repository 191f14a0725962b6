"""What each layer and each tensor costs the outputs if it alone is quantized."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from pytest_qnn.accuracy.difference import Difference, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.simulation import UNROUNDED, Rounded, Simulation
from pytest_qnn.accuracy.variation import variation_of
from pytest_qnn.graph.layers import is_within
from pytest_qnn.graph.storage import column, lazy_map, paired
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized

_MOST_LAYERS = 64  # each takes a pass over the graph; a model with more is ranked by its blocks
_CALLS_RANKED = 2
_ALIKE_DB = 3


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The outputs' SQNR in simulation, with only a part of the quantization applied."""

    activations: float | None  # None: the weights are not known in float
    weights: float | None
    clipping: float | None
    unrounded: float  # with none of it
    layers: Sequence[tuple[str, float]] = ()  # the costliest first


class SensitivityAnalysis:
    """Measures in simulation how far each rounding takes the outputs from float."""

    def __init__(
        self,
        quantized: Quantized,
        expectation: Expectation,
        check_the_time: Callable[[], None],
        *,
        centred: bool = False,
    ) -> None:
        """With `centred`, each figure is that of what varies in the outputs."""
        self._centred = centred
        assert expectation.trace
        self.quantized = quantized
        self.simulation = Simulation(quantized)
        self.expectation = expectation
        self._check_the_time = check_the_time
        self._in_float = dict.fromkeys(self.simulation.tensors)
        first = [call for call in expectation.user_calls[:_CALLS_RANKED] if call != expectation.trace.call]
        others = [] if expectation.trace.has_state else first[: _CALLS_RANKED - 1]
        self._calls = [*expectation.trace.calls, *(expectation.calls[call] for call in others)]

    def costs(self) -> Costs:
        """Measure each kind of error by itself, over all calls."""
        expectation = self.expectation
        calls = expectation.calls

        def reached(bits: dict[Rounded, int | None], *, clip: bool = True) -> float:
            self._check_the_time()
            return self._worst_db(self.simulation.run(calls, bits, clip=clip), expectation.floats)

        weights = dict.fromkeys(each for each in self.simulation.tensors if each.is_weight)
        activations = [each for each in self.simulation.tensors if not each.is_weight]
        known = self.simulation.knows_the_weights
        return Costs(
            activations=reached(weights, clip=False) if known and activations else None,
            weights=reached(dict.fromkeys(activations)) if weights or not known else None,
            clipping=reached(weights | dict.fromkeys(activations, UNROUNDED)) if known and activations else None,
            unrounded=reached(self._in_float),
            layers=[(layer, db) for layer, db in self.ranking if layer],
        )

    @functools.cached_property
    def ranking(self) -> list[tuple[str, float]]:
        """Each layer with the outputs' SQNR if it alone is quantized, worst first. The name "" is the module itself."""
        return sorted(((layer, self.alone(its)) for layer, its in self._by_layer.items()), key=lambda item: item[1])

    def costliest_tensor(self) -> tuple[Rounded, float]:
        """In the costliest layer. Of two that cost alike, the later is likely to repeat the earlier one's rounding."""
        layer, db = self.ranking[0]
        tensors = self._by_layer[layer]
        while len(tensors) > 1:
            earlier, later = ((half, self.alone(half)) for half in _halves(tensors))
            tensors, db = earlier if earlier[1] <= later[1] + _ALIKE_DB else later
        return tensors[0], db

    def alone(self, tensors: Collection[Rounded]) -> float:
        """The outputs' SQNR if only these tensors are quantized."""
        self._check_the_time()
        others = dict.fromkeys(self._in_float.keys() - tensors)
        return self._worst_db(self.simulation.run(self._calls, others), self._best)

    def layer_of(self, path: str) -> str:
        """The name under which it is ranked."""
        return max((layer for layer in self._by_layer if is_within(path, layer)), key=len, default="")

    def _worst_db(self, outputs: Sequence[Tensors], best: Sequence[Tensors]) -> float:
        """The SQNR of the worst float output, or of the worst of all if none is float."""
        floats = [index for index, want in enumerate(best[0]) if want.is_floating_point()]
        figures = []
        for index in floats or range(len(best[0])):
            want = column(best, index)
            pairs = paired(lazy_map(with_masks_restored, column(outputs, index), want), want)
            figures.append(variation_of(pairs).db if self._centred else Difference.pooled(pairs).sqnr_db)
        return min(figures)

    @functools.cached_property
    def _best(self) -> Sequence[Tensors]:
        return self.simulation.run(self._calls, self._in_float)

    @functools.cached_property
    def _by_layer(self) -> dict[str, list[Rounded]]:
        paths = {path for each in self.simulation.tensors for path in each.layers}
        depth = max((path.count(".") + 1 for path in paths), default=1)
        while depth > 1 and len({_cut(path, depth) for path in paths}) > _MOST_LAYERS:
            depth -= 1
        found: dict[str, list[Rounded]] = {}
        for each in self.simulation.tensors:
            for layer in sorted({_cut(path, depth) for path in each.layers} or {""}):
                found.setdefault(layer, []).append(each)
        return found


def _cut(path: str, depth: int) -> str:
    return ".".join(path.split(".")[:depth])


def _halves(tensors: list[Rounded]) -> list[list[Rounded]]:
    return [tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]]
