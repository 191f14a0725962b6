"""Each kind of op is spoiled in several ways, in a graph that dilutes the error, and the verdict must catch it.

A spoiled copy of the graph stands in for the target, so nothing is compiled.
"""

import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import Op, varied
from pytest_qnn.accuracy.instrument import plan
from pytest_qnn.accuracy.ops import Intermediates, check_ops, with_pairs_told_apart
from pytest_qnn.accuracy.verdict import Run, judge
from pytest_qnn.graph import queries
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.interpreter import evaluate
from pytest_qnn.graph.kinds import short_name
from pytest_qnn.pipeline.references import capture_task, expectation_of
from pytest_qnn.pipeline.task import Task
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.settings import Settings
from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain.quantize import quantize

SHAPE = (1, 16, 12, 12)
MASK = torch.ones(12, 12).triu(1).bool()
INDEX = torch.tensor([3, 0, 7, 7, 1, 11, 4, 2, 9, 5])


def conv():
    return nn.Conv2d(16, 16, 3, padding=1)


# By kind: the name of the op to spoil, and a layer that has it.
KINDS = {
    "add": ("add", lambda: Op(lambda x: torch.add(x, x.flip(1), alpha=1))),
    "amax": ("amax", lambda: Op(lambda x: x.amax(-1, keepdim=True))),
    "avg_pool": ("avg_pool2d", lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "batch_norm": ("batch_norm", lambda: nn.Sequential(nn.Tanh(), varied(nn.BatchNorm2d(16)))),
    "bilinear": ("upsample_bilinear2d", lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
    "cat": ("cat", lambda: Op(lambda x: torch.cat([x, x.flip(2)], 2))),
    "clamp": ("clamp", lambda: Op(lambda x: (x * 2).clamp(-0.5, 0.8))),
    "conv": ("conv2d", conv),
    "conv_gelu": ("conv2d", lambda: nn.Sequential(conv(), nn.GELU())),
    "conv_leaky_relu": ("conv2d", lambda: nn.Sequential(conv(), nn.LeakyReLU(0.1))),
    "conv_relu": ("conv2d", lambda: nn.Sequential(conv(), nn.ReLU())),
    "conv_transpose": ("conv_transpose2d", lambda: nn.ConvTranspose2d(16, 16, 2, 2)),
    "cumsum": ("cumsum", lambda: Op(lambda x: x.cumsum(1))),
    "div": ("div", lambda: Op(lambda x: x / (x.flip(1).sigmoid() + 1))),
    "exp": ("exp", lambda: Op(torch.exp)),
    "gelu": ("gelu", lambda: Op(lambda x: F.gelu(x * 3))),
    "gelu_fused": ("gelu", lambda: nn.Sequential(nn.Linear(12, 12), nn.GELU())),
    "group_norm": ("group_norm", lambda: varied(nn.GroupNorm(4, 16))),
    "index_select": ("index_select", lambda: Op(lambda x: x.index_select(2, INDEX))),
    "layer_norm": ("layer_norm", lambda: varied(nn.LayerNorm(12))),
    "leaky_relu": ("leaky_relu", lambda: Op(lambda x: F.leaky_relu(x * 2, 0.2))),
    "linear": ("linear", lambda: nn.Linear(12, 20)),
    "linear_sigmoid": ("linear", lambda: nn.Sequential(nn.Linear(12, 20), nn.Sigmoid())),
    "masked_fill": ("masked_fill", lambda: Op(lambda x: x.masked_fill(MASK, -3.0).softmax(-1))),
    "matmul": ("matmul", lambda: Op(lambda x: x @ x.flip(1))),
    "max_pool": ("max_pool2d", lambda: nn.MaxPool2d(3, 1, 1)),
    "mean": ("mean", lambda: Op(lambda x: x.mean(-1, keepdim=True) * x)),
    "mul": ("mul", lambda: Op(lambda x: x * x.flip(3))),
    "nearest": ("upsample_nearest2d", lambda: nn.Upsample(scale_factor=2)),
    "pad": ("pad", lambda: nn.ReflectionPad2d(2)),
    "permute": ("permute", lambda: Op(lambda x: x.permute(0, 1, 3, 2) * 2)),
    "slice": ("slice", lambda: Op(lambda x: x[:, :, 2:])),
    "softmax": ("softmax", lambda: Op(lambda x: (x * 4).softmax(-1))),
    "softmax_long": ("softmax", lambda: Op(lambda x: (x * 4).flatten(2).softmax(-1).view(SHAPE))),
    "sqrt": ("sqrt", lambda: Op(lambda x: (x.abs() + 0.1).sqrt())),
    "tanh": ("tanh", lambda: Op(lambda x: (x * 2).tanh())),
}


class Diluting(nn.Module):
    def __init__(self, suspect):
        super().__init__()
        self.stem, self.suspect, self.head = nn.Conv2d(4, 16, 1), suspect, nn.Linear(16, 6)

    def forward(self, image):
        x = self.stem(image)
        return self.head(x.mean((2, 3)) + 1 + 0.05 * self.suspect(x).mean((2, 3)))


def rms(x):
    return float(x.square().mean().sqrt())


def in_one(dim, change):
    def spoil(x):
        x = x.clone()
        x.select(dim, x.shape[dim] // 2).copy_(change(x).select(dim, x.shape[dim] // 2))
        return x

    return spoil


def spoilers(size):
    """`size` is the error's share of the result."""
    gain, offset = (lambda x: x * (1 + size)), (lambda x: x + size * rms(x))
    return {
        "gain": gain,
        "offset": offset,
        "shift": lambda x: x.roll(1, 2 if x.dim() == 4 else -1),
        "channel zeroed": in_one(1, torch.zeros_like),
        "channel offset": in_one(1, lambda x: x + 2.5 * size * rms(x)),
        "row gain": in_one(-2, lambda x: x * (1 + 4 * size)),
        "row shifted": in_one(-2, lambda x: x.roll(1, -1)),
    }


def without_an_argument(graph, node):
    """A copy of the graph in which the op's last optional argument has its default, if it has one."""
    optional = [each for each in node.target._schema.arguments[: len(node.args)] if each.has_default_value()]
    changed = [each for each in optional if queries.arguments(node)[each.name] != each.default_value]
    if not changed or changed[-1].name in ("padding", "stride", "keepdim", "start", "end", "dim"):  # they set shapes
        return None
    graph = copy_graph(graph)
    twin = next(each for each in graph.graph.nodes if each.name == node.name)
    twin.update_arg(
        [each.name for each in node.target._schema.arguments].index(changed[-1].name), changed[-1].default_value
    )
    return graph


def run(graph, calls, victim, spoil, fp16):
    """Each node's value by name. At fp16, each result is rounded as on HTP."""

    def replace(_, node, value):
        value = spoil(value) if node.name == victim else value
        rounds = fp16 and isinstance(value, torch.Tensor) and value.is_floating_point()
        noted[node.name] = value = value.half().float() if rounds else value
        return value

    noted = {}
    evaluate(graph, calls, replace, keep=())
    return noted


def verdict_on(expectation, values):
    trace = expectation.trace
    outputs = [tuple(values[node.name] for node in queries.outputs(trace.graph))]

    def read(unfused=()):
        return Intermediates(
            [0], [{each.tensor.node: values[each.tensor.node.name] for each in plan(trace, unfused)}], outputs, unfused
        )

    report = check_ops(trace, read())
    if report.doubtful_ops:
        report = with_pairs_told_apart(report, check_ops(trace, read(report.doubtful_ops)))
    return judge(expectation, Run(outputs, report))


def is_above_the_noise(got, want, step, bits, loosest_db):
    """What right ops show on HTP, stated here apart from the floors: 2 or 64 steps, and 35 or 50 dB."""
    error = (got - want)[got != want]
    if not error.numel() or float(error.abs().max()) <= {8: 2.01, 16: 64.01, None: 0}[bits] * (step or 0):
        return False
    noise = rms(want) * 10 ** (-loosest_db / 20)
    slices = [
        (got - want).square().mean([d for d in range(want.dim()) if d != dim]).max().sqrt()
        for dim in (1, want.dim() - 2)
    ]
    own = rms(want[got != want]) * 10 ** (-loosest_db / 20)
    return rms(got - want) > noise or max(slices) > 2 * max(noise, 1.5 * own)


@pytest.mark.parametrize(
    "precision", ["8a8w", *(pytest.param(each, marks=pytest.mark.slow) for each in ("fp16", "16a8w"))]
)
@pytest.mark.parametrize("kind", KINDS)
def test_every_mutant_above_the_noise_is_caught(toolchain, kind, precision, record_property):
    torch.manual_seed(zlib.crc32(kind.encode()))
    name, layer = KINDS[kind]
    bits = PRECISIONS[precision].activation_bits
    arguments = {"module": Diluting(layer()).eval(), "inputs": torch.randn(1, 4, 12, 12)}
    task = Task.parse(find_soc("SM8750"), PRECISIONS[precision], Settings(), **arguments)
    expectation = expectation_of(task, quantize(capture_task(task), task.config))
    trace = expectation.trace
    tensor = next(
        t for t in trace.tensors if short_name(t.op.target) == name and queries.module_path(t.op).startswith("suspect")
    )
    victim = queries.producer(tensor.node)
    group = next(each for each in plan(trace) if tensor.op in each.ops)
    read = group.tensor.node

    healthy = run(trace.graph, task.calls, None, None, bits is None)
    assert verdict_on(expectation, healthy).passed
    # Right ops of these kinds are noisier on HTP.
    db = {("cumsum", 8): 29, ("softmax", 8): 31, ("softmax", 16): 45}.get((kind, bits), 35 if bits == 8 else 50)
    sizes = (0.025, 0.06) if bits == 8 else (0.005, 0.012)
    mutants = {
        f"{how} {size}": run(trace.graph, task.calls, victim.name, spoil, bits is None)
        for size in sizes
        for how, spoil in spoilers(size).items()
        if size == sizes[0] or "gain" in how or "offset" in how
    }
    if dropped := without_an_argument(trace.graph, victim):
        mutants["dropped argument"] = run(dropped, task.calls, None, None, bits is None)
    above = {
        how: values
        for how, values in mutants.items()
        if is_above_the_noise(values[read.name], healthy[read.name], queries.step_of(read), bits, db)
    }
    verdicts = {how: verdict_on(expectation, values) for how, values in above.items()}
    missed = [how for how, each in verdicts.items() if each.blame != "backend" or each.causes[0].op not in group.ops]
    record_property("mutants", (len(mutants), len(above)))
    assert not missed and len(above) >= 3
