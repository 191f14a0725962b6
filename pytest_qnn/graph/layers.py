"""`layer_precision`: which precision each of the user's layers is to have."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from pytest_qnn.errors import InputError, UnsupportedPrecision
from pytest_qnn.graph import queries
from pytest_qnn.precision import Precision, find_precision
from pytest_qnn.records import Soc


def is_within(path: str, layer: str) -> bool:
    return f"{path}.".startswith(f"{layer}.")


@dataclass(frozen=True)
class LayerPrecisions:
    by_path: tuple[tuple[str, Precision], ...] = ()  # the longest path first, since the nearest one wins

    @classmethod
    def of(cls, given: Mapping[str, str] | None, base: Precision, soc: Soc) -> LayerPrecisions:
        if not isinstance(given, Mapping | None):
            raise InputError('layer_precision must map layer paths to precisions: {"encoder.layer.0": "16a8w"}.')
        found = {str(path): find_precision(name) for path, name in (given or {}).items()}
        for path, precision in found.items():
            if reason := precision.missing_on(soc):
                raise UnsupportedPrecision(f"layer_precision for {path}: {reason}")
            if precision != base and (base.activation_bits is None or precision.name == "fp16a8w"):
                raise InputError(
                    f"layer_precision cannot give {precision.name} to {path} in a module at {base.name}. Give the "
                    "module a precision with integer activations, such as 16a8w, and its layers another such or fp16."
                )
        return cls(tuple(sorted(found.items(), key=lambda item: -len(item[0]))))

    def __bool__(self) -> bool:
        return bool(self.by_path)

    @property
    def names(self) -> dict[str, str]:
        return {path: precision.name for path, precision in sorted(self.by_path)}

    def at(self, node: Node) -> Precision | None:
        """None if the node has the module's own precision."""
        path = queries.module_path(node) if self.by_path else ""
        return next((precision for layer, precision in self.by_path if is_within(path, layer)), None)

    def refuse_unknown_paths(self, graph: GraphModule) -> None:
        leaves = {queries.module_path(node) for node in graph.graph.nodes if queries.is_op(node)}
        known = sorted(
            {".".join(path.split(".")[:end]) for path in leaves - {""} for end in range(1, path.count(".") + 2)}
        )
        for path in (path for path, _ in self.by_path if path not in known):
            ends_alike = [each for each in known if each.endswith(f".{path}")]
            near = ends_alike[:5] or difflib.get_close_matches(path, known, 5) or known[:5]
            hint = f"Near ones: {', '.join(near)}" if near else "It has no layers: pass an nn.Module, not a function"
            raise InputError(f"layer_precision names {path!r}, which is no layer that the module runs. {hint}.")
