"""The user's graph and one of its ops, as a predicate or a rewrite sees them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from pytest_qnn.compat.internals import pytree, schema_of
from pytest_qnn.faults.bounds import Analysis, Bounds
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.constants import constant_nodes
from pytest_qnn.graph.fingerprint import fingerprint
from pytest_qnn.graph.inputs import is_binary, mask_inputs
from pytest_qnn.graph.interpreter import GraphInterpreter, evaluate, state_of
from pytest_qnn.graph.kinds import plain_op, short_name
from pytest_qnn.graph.storage import picked
from pytest_qnn.graph.tensors import Tensors, dtype_name
from pytest_qnn.toolchain.quantize import QuantConfig, calibration_batches

_BATCHES_MEASURED = 32
_VALUES_MEASURED = 1 << 27  # a diagnosis of a graph with many results stops after this many, so that it is quick
_DIMS = ("dim", "dims", "dim0", "dim1", "dim2", "source", "destination")
_LAYOUT_SETTERS = ("conv", "batch_norm", "avg_pool", "max_pool", "adaptive_", "upsample_", "pixel_", "group_norm")


class Range(NamedTuple):
    """The lowest and the highest of some values. By default there are none."""

    low: float = math.inf
    high: float = -math.inf

    def including(self, value: Any) -> Range:
        for x in value if isinstance(value, list | tuple) else [value]:
            if isinstance(x, torch.Tensor) and x.numel() and not x.is_complex():
                low, high = (x.nan_to_num(0, math.inf, -math.inf) if x.is_floating_point() else x).aminmax()
                self = self.either(Range(float(low), float(high)))
        return self

    def either(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def span(self) -> float:
        """The width, with 0 included as in a quantized range."""
        return max(self.high, 0) - min(self.low, 0)


Measure = Callable[["OpView"], torch.Tensor]


class GraphFails(Exception):
    """The graph cannot run on a call or a batch. The stage that needs that run reports it."""


class Postponed(Exception):
    """A range has not been measured yet. Ask again after `measure_the_wanted`."""


def _fail(node: Node) -> None:
    raise GraphFails(node.name)


@dataclass
class Assumptions:
    """What rewrites have been told beyond what the graph proves."""

    masks: set[int] = field(default_factory=set)  # the positions of the inputs that hold only 0 and 1
    ranges: bool = False  # whether a calibrated range was used


@dataclass(frozen=True, eq=False)
class MatchContext:
    """A module, and how it is to be lowered. `options` are those of the compiler and of the lowering together.

    A diagnosis asks what the test's calls have met, so a range is that of the values seen. Work-arounds ask what any
    input can meet, and set `any_input`. A quantized float then has its calibrated range, and any other value has the
    range that the graph proves.
    """

    captured: Captured
    config: QuantConfig
    options: Mapping[str, Any] = field(default_factory=dict)
    one_call: Mapping[Node, Any] | None = None  # its values, in place of the first call's
    any_input: bool = False
    worst_call: int = 0  # of a failure
    # What was measured on the same calls and batches, by the graph's hash. A search's trials meet the same graphs.
    earlier_ranges: dict[object, list[Range]] = field(default_factory=dict, repr=False)
    assumed: Assumptions = field(default_factory=Assumptions, init=False)
    _measured: dict[object, dict[Node, Range]] = field(default_factory=dict, init=False)
    _wanted: dict[object, tuple[Measure, Node]] = field(default_factory=dict, init=False)
    _postponing: set[bool] = field(default_factory=set, init=False)  # a flag that can change

    @functools.cached_property
    def values(self) -> Mapping[Node, Any]:
        return self.one_call or evaluate(self.captured.graph, self._calls[:1], rescue=_fail)[0]

    def value_of(self, node: Node) -> Any:
        """A node's value in one call. That of a stored constant takes no run of the graph."""
        if node.op == "get_attr" and not self.one_call and node in self.constants:
            value = queries.attribute(self.captured.graph, node)
            return value.detach() if isinstance(value, torch.Tensor) else value
        return self.values[node]

    @functools.cached_property
    def varying(self) -> set[Node]:
        """The nodes that depend on an input, on state or on chance."""
        return set(self.captured.graph.graph.nodes) - constant_nodes(self.captured.graph, static=False)

    @functools.cached_property
    def constants(self) -> set[Node]:
        return constant_nodes(self.captured.graph, static=self.captured.dims is None)

    @functools.cached_property
    def bounds(self) -> Analysis:
        return Analysis(self.captured.graph, self.constants, self.value_of, ())

    @functools.cached_property
    def bounds_with_masks(self) -> Analysis:
        """The bounds if each mask among the inputs holds only 0 and 1, as it does in every call and batch."""
        captured = self.captured
        masks = [at for at in mask_inputs(captured.model, captured.signature) if self._is_always_binary(at)]
        return Analysis(captured.graph, self.constants, self.value_of, masks) if masks else self.bounds

    def _is_always_binary(self, position: int) -> bool:
        """Whether an input that is not boolean holds only 0 and 1 in all calls, and in batches that can be read."""
        if self._calls[0][position].dtype == torch.bool or isinstance(self.config.calibration, Iterator):
            return False
        return all(is_binary(call[position]) for call in itertools.chain(self._calls, self._batches()))

    def measured(self, measure: Measure, node: Node) -> Range:
        """The range of a measure of the node. One pass serves all the ops of its kind, or for a result, all ops."""
        key = measure.__code__, None if measure is OpView.result else node.target
        if key not in self._measured:
            self._wanted[key] = measure, node
            if self._postponing:
                raise Postponed
            self.measure_the_wanted()
        return self._measured[key][node]

    @contextlib.contextmanager
    def postponing(self) -> Iterator[None]:
        """Make `measured` raise `Postponed` instead of running the graph, so that one pass can serve many measures."""
        self._postponing.add(True)
        try:
            yield
        finally:
            self._postponing.clear()

    def measure_the_wanted(self) -> None:
        """Take all measures that were asked for, in one pass. With `any_input`, only data that calibrates counts."""
        is_quantized = bool(self.config.precision.activation_bits)
        wanted = dict(self._wanted)
        self._wanted.clear()
        found: dict[tuple[object, object], tuple[Measure, dict[Node, Range]]] = {}
        for key, (measure, node) in wanted.items():
            nodes = self._nodes_for(measure, node)
            precisions = () if measure is OpView.result else tuple(self.config.precision_at(x).name for x in nodes)
            memo: object = self._fingerprint or self, key, precisions, is_quantized, self.any_input
            if memo in self.earlier_ranges:
                self._measured[key] = dict(zip(nodes, self.earlier_ranges[memo], strict=True))
            else:
                found[key, memo] = measure, dict.fromkeys(nodes, Range())
        batches, calls = self._data_to_measure()
        if is_quantized:
            self._widen(found.values(), batches, None if self.any_input else _BATCHES_MEASURED)
        unseen = [each for each in found.values() if not self.any_input or set(each[1].values()) == {Range()}]
        self._widen(unseen, calls, None)
        for (key, memo), (_, ranges) in found.items():
            self._measured[key] = ranges
            self.earlier_ranges[memo] = list(ranges.values())

    def _data_to_measure(self) -> tuple[Iterable[Tensors], Iterable[Tensors]]:
        """The batches and the calls. To diagnose a large graph, they are the first few, and the worst call."""
        graph = self.captured.graph
        values = sum(math.prod(size or 1 for size in _shape(op)) for op in queries.varying_ops(graph))
        most = max(1, _VALUES_MEASURED // max(1, values))
        if self.any_input or most >= _BATCHES_MEASURED or state_of(graph):
            return self._batches(), self._calls
        numbers = {*range(most), self.worst_call}.intersection(range(len(self._calls)))
        return itertools.islice(self._batches(), most), picked(self._calls, sorted(numbers))

    def _nodes_for(self, measure: Measure, node: Node) -> list[Node]:
        if measure is not OpView.result:
            return list(node.graph.find_nodes(op=node.op, target=node.target))
        return [
            each for each in node.graph.nodes if each.op != "output" and (each.op != "get_attr" or each in self.varying)
        ]

    @functools.cached_property
    def _calls(self) -> Sequence[Tensors]:
        return self.captured.calls or [self.captured.signature.example]

    def _batches(self) -> Iterable[Tensors]:
        calibration = self.config.calibration
        return () if calibration is None else calibration_batches(self.captured, calibration)

    def _widen(
        self, wanted: Collection[tuple[Measure, dict[Node, Range]]], calls: Iterable[Tensors], most: int | None
    ) -> None:
        """Widen each range by these calls. A measure other than the result is taken in only the first `most`."""
        results = next((ranges for measure, ranges in wanted if measure is OpView.result), {})
        others = [each for each in wanted if each[1] is not results]

        def note_a_result(position: int, node: Node, value: Any) -> Any:
            if node in results:
                results[node] = results[node].including(value)
            return value

        def note_a_call(values: dict[Node, Any]) -> None:
            context = dataclasses.replace(self, one_call=values)
            for measure, ranges in others:
                for op in (OpView(context, node) for node in ranges):
                    if all(0 not in shape for shape in op.shapes):
                        ranges[op.node] = ranges[op.node].including(measure(op))

        calls = iter(calls)
        if others:
            evaluate(self.captured.graph, itertools.islice(calls, most), note_a_result, rescue=_fail, after=note_a_call)
        if results:  # that needs no value to be kept
            GraphInterpreter(self.captured.graph).run(calls, note_a_result, rescue=_fail)

    @functools.cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint(self.captured.graph)


@dataclass(frozen=True)
class OpView:
    """One op, in its plain form: an alias or an op in place is the op that it stands for, and no dim is negative.

    Its arguments go by their names in the schema, with `self` as "input". The default is the first.
    """

    context: MatchContext
    node: Node

    def __getitem__(self, name: str) -> Any:
        """The argument or its default; None if the op has no such argument."""
        return self.arguments.get(name)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return self.bound(*map_arg((self.node.args, self.node.kwargs), _size_or_node))

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call of this op by name, with their defaults."""
        schema = schema_of(self.node.target)
        given = {each.name: each.default_value for each in schema.arguments} if schema else {}
        given |= dict(zip(given, args, strict=False)) | dict(kwargs)
        given = {"input" if name == "self" else name: x for name, x in given.items()}
        return given | self._from_the_front(given)

    def _from_the_front(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The dims among the arguments, and a position along one, counted from the front."""
        if not self.node.all_input_nodes or self.name == "tile":  # its "dims" are repeats
            return {}
        counts_in_the_result = self.name in ("cat", "stack", "unsqueeze")
        shape = _shape(self.node if counts_in_the_result else self.node.all_input_nodes[0]) or (1,)

        def counted(x: Any, size: int | None) -> Any:
            if isinstance(x, list | tuple):
                return [counted(each, size) for each in x]
            return x + size if isinstance(x, int) and x < 0 and size else x

        found = {name: counted(given[name], len(shape)) for name in _DIMS if name in given}
        if self.name in ("select", "select_scatter"):
            found["index"] = counted(given["index"], shape[found["dim"]])
        return found

    @property
    def has_a_negative_dim(self) -> bool:
        """As the user wrote it. It is for the faults of that spelling."""
        written = [x for name, x in queries.arguments(self.node).items() if name in _DIMS]
        return any(isinstance(dim, int) and dim < 0 for dim in pytree.tree_leaves(written))

    @property
    def target(self) -> Any:
        """The ATen op, for a rewrite to call."""
        return plain_op(self.node.target)

    @property
    def is_plain(self) -> bool:
        """Whether the user wrote neither an alias nor an op in place."""
        return self.target is self.node.target

    @property
    def name(self) -> str:
        """The op's short name: "add" for aten.add.Tensor."""
        return short_name(self.node.target) if self.node.op == "call_function" else ""

    @property
    def overload(self) -> str:
        return queries.op_name(self.target).rpartition(".")[2]

    @property
    def config(self) -> QuantConfig:
        return self.context.config

    @property
    def is_quantized(self) -> bool:
        """Whether the op's floats are quantized, and so have a calibrated range."""
        return self.config.precision_at(self.node).activation_bits is not None

    @property
    def is_input(self) -> bool:
        return self.node.op == "placeholder"

    @property
    def before(self) -> list[OpView]:
        return [OpView(self.context, node) for node in self.node.all_input_nodes]

    @property
    def after(self) -> list[OpView]:
        return [OpView(self.context, node) for node in self.node.users if queries.is_op(node) or node.op == "output"]

    @property
    def shape_out(self) -> tuple[int, ...]:
        return _shape(self.node)

    @property
    def kinds(self) -> tuple[str, str]:
        """Whether the first argument, and the result, are "float", "int" or "bool"."""
        names = (self.dtype(next(iter(self.arguments))), self.dtype())
        first, second = ("float" if "float" in name else "int" if "int" in name else name for name in names)
        return first, second

    @property
    def channels_last(self) -> bool:
        """Whether HTP holds the result channels last, as it does from a convolution on, through elementwise ops."""
        if self.name.startswith(_LAYOUT_SETTERS):
            return True
        return self.is_pointwise and any(each.channels_last for each in self.before[:1])

    @property
    def is_pointwise(self) -> bool:
        return torch.Tag.pointwise in getattr(self.target, "tags", ()) or self.name in ("where", "masked_fill")

    @property
    def only_moves(self) -> bool:
        return queries.is_reshape(self.node) or queries.is_view(self.node)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the result and of each operand."""
        return [_shape(node) for node in (self.node, *self.node.all_input_nodes)]

    @property
    def writes_state(self) -> bool:
        return getattr(queries.writes_to(self.node), "op", "") == "get_attr"

    @property
    def writes_to_a_slice(self) -> bool:
        target = queries.writes_to(self.node)
        return target is not None and queries.is_view(target)

    @property
    def write_is_seen_elsewhere(self) -> bool:
        """Whether it writes to state, or to a tensor that a later op reads other than through this op's result."""
        node = self.node
        if not queries.writes_to(node):
            return False
        root = queries.root(node)
        earlier = [each for each in node.graph.nodes if each < node and queries.root(each) is root]
        return root.op == "get_attr" or any(user > node for each in earlier for user in each.users)

    def shape(self, name: str | None = None) -> tuple[int, ...]:
        return _shape(self._argument(name))

    def dtype(self, name: str | None = None) -> str:
        """The type of an argument, or without a name, of the result. It is empty for all but tensors."""
        node = self[name] if name else self.node
        return dtype_name(found[0]) if isinstance(node, Node) and (found := queries.values(node)) else ""

    def each(self, name: str) -> list[int]:
        """A pooling's or a convolution's argument, with a number for each spatial dim."""
        given = self[name] or (self["kernel_size"] if name == "stride" else 0)
        numbers = [given] if isinstance(given, int) else list(given)
        dims = int(self.name[-2])
        return numbers * dims if len(numbers) == 1 else numbers

    def along_channels(self, values: torch.Tensor) -> torch.Tensor:
        """Shape a value for each channel so that it broadcasts against the result."""
        return values.view(-1, *[1] * (len(self.shape_out) - 2))

    def is_last(self, dim: int) -> bool:
        return dim >= len(self.shape()) - 1

    def varies(self, name: str | None = None) -> bool:
        return isinstance(node := self._argument(name), Node) and node in self.context.varying

    def is_discrete(self, name: str) -> bool:
        return "int" in self.dtype(name) or self.dtype(name) == "bool"

    def is_computed(self, name: str) -> bool:
        return isinstance(node := self[name], Node) and node.op == "call_function"

    def is_shared(self, name: str) -> bool:
        """Whether another op has the same parameter."""
        if not isinstance(node := self[name], Node) or node.op != "get_attr":
            return False
        graph = self.context.captured.graph
        tensor = queries.attribute(graph, node)
        twins = [each for each in graph.graph.find_nodes(op="get_attr") if queries.attribute(graph, each) is tensor]
        return sum(len(twin.users) for twin in twins) > 1

    def uses_result(self, index: int) -> list[OpView]:
        """The ops that use one of this op's several results."""
        picks = [user for user in self.node.users if user.target is operator.getitem and user.args[1] == index]
        return [use for pick in picks for use in OpView(self.context, pick).after]

    def range(self, name: str | None = None) -> Range:
        """The range of an argument. `MatchContext` says which values count."""
        nodes = [each for each in pytree.tree_leaves(self._argument(name)) if isinstance(each, Node)]
        return functools.reduce(Range.either, map(self.range_of, nodes), Range())

    @property
    def range_out(self) -> Range:
        return self.range_of(self.node)

    def range_of(self, node: Node) -> Range:
        """The range of an operand or of the result, as this op has it."""
        context = self.context
        if node not in context.varying:
            return Range().including(context.value_of(node))
        if not context.any_input or (self.is_quantized and queries.yields_float(node)):
            return self.calibrated(node)
        return Range(*context.bounds.of(node, self.node)[:2])

    def calibrated(self, node: Node) -> Range:
        """The range of an operand that is a quantized float, or that this op makes one of."""
        self.context.assumed.ranges = True
        return self.context.measured(OpView.result, node)

    def bounds(self, argument: str | Node) -> Bounds:
        """What the graph proves of an argument, for a rewrite to rely on. It may take a mask for 0 or 1."""
        value = self[argument] if isinstance(argument, str) else argument
        proven = self.context.bounds.of(value, self.node)
        if proven.is_zero_or(1):
            return proven
        with_masks = self.context.bounds_with_masks.of(value, self.node)
        if with_masks[:3] == proven[:3]:
            return proven
        self.context.assumed.masks |= with_masks.masks
        return with_masks

    def measured(self, measure: Measure) -> Range:
        """The range of what `measure` makes of this op's `value`s. For any input at fp16, it has no limit."""
        if self.context.any_input and not self.is_quantized:
            return Range(-math.inf, math.inf)
        self.context.assumed.ranges = True
        return self.context.measured(measure, self.node)

    def value(self, name: str | None = None) -> Any:
        """The argument in one call: for a constant, or in a `Measure`."""
        return map_arg(self._argument(name), self.context.value_of)

    def result(self) -> Any:
        return self.context.value_of(self.node)

    def _argument(self, name: str | None) -> Any:
        return self[name] if name else next(iter(self.arguments.values()), None)


def _size_or_node(node: Node) -> Any:
    """Return a dynamic size as it is in the example, and any other node as it is."""
    value = node.meta.get("val")
    return value.node.hint if isinstance(value, torch.SymInt) and value.node.hint is not None else node


def _shape(node: object) -> tuple[int, ...]:
    """Return the shape of a node's result. A dynamic size counts as it is in the example."""
    found = queries.values(node) if isinstance(node, Node) else []
    return tuple(size if isinstance(size, int) else size.node.hint for size in found[0].shape) if found else ()
