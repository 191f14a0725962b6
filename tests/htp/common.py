"""The models and helpers that the utils and feature tests share."""

import json

import torch
from torch import nn

ADD = "aten.add.Tensor"


class Residual(nn.Module):
    """Its nodes are conv2d, add, conv2d_1, add_1 and sigmoid. Skipping one add differs from skipping the op."""

    def __init__(self, channels=4):
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        x = self.first(x) + x
        return (self.second(x) + x).sigmoid()


class CatConstant(nn.Module):
    def __init__(self, channels=2):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return torch.cat([self.conv(x), torch.full(x.shape, 0.5)], 1)


class Counter(nn.Module):
    """Its output depends on a buffer that starts at 5 and that each call changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((2, 4), 5.0))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


def image(channels=4, size=8):
    return (torch.randn(1, channels, size, size),)


def quantized(pipeline, module, inputs, **options):
    return pipeline.quantize(pipeline.prepare(module, inputs, **options), [inputs])


def backend(name="utils.utils"):
    """One of the backend's modules. They can be imported only once a fixture has found the SDK."""
    return __import__(f"executorch.backends.qualcomm.{name}", fromlist=["_"])


def read_program(pte):
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(pte).program


def delegates(pte):
    """Each partition's options and compiled bytes, as ExecuTorch itself reads them from the file."""
    program = read_program(pte)
    decode = backend("serialization.qc_schema_serialize").flatbuffer_to_option
    return [
        (decode(delegate.compile_specs[0].value), program.backend_delegate_data[delegate.processed.index].data)
        for plan in program.execution_plan
        for delegate in plan.delegates
    ]


def htp_options(pte):
    return [options.backend_options.htp_options for options, _ in delegates(pte)]


def lower_and_note(pipeline, folder, recipe, **options):
    """Lower with a recipe that returns a program manager and a note, which comes back from its process as JSON."""

    def noting(specs):
        manager, note = recipe(specs)
        (folder / "note.json").write_text(json.dumps(note))
        return manager

    return pipeline.lower_with(noting, **options), json.loads((folder / "note.json").read_text())


def layout(manager):
    """What runs where, in order: each partition as "8a: op op" or "fp16: op op", and each CPU op by its name."""
    module, steps = manager.exported_program().graph_module, []
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        if name == "executorch_call_delegate":
            inside = getattr(module, node.args[0].target).original_module.graph.nodes
            ops = [op for op in inside if getattr(op.target, "__name__", "").startswith("aten.")]
            ops = [op for op in ops if "_to_copy" not in op.target.__name__]  # how a bias is stored
            kinds = sorted({"8a" if "quant_attrs" in op.meta else "fp16" for op in ops})
            steps.append(f"{'+'.join(kinds)}: {' '.join(op.target.__name__.split('.')[1] for op in ops)}")
        elif name.startswith("aten."):
            steps.append(name.split(".")[1])
    return steps


def skip_annotation(pipeline, folder, soc, model, inputs, **how):
    """The program that `skip_annotation` gives, and its layout."""

    def recipe(specs):
        from executorch.exir import to_edge

        quantizer = backend("quantizer.quantizer").QnnQuantizer(
            soc_model=backend("serialization.qc_schema").QcomChipset[soc]
        )
        module, _ = backend().skip_annotation(model, quantizer, specs, inputs, lambda graph: graph(*inputs), **how)
        manager = to_edge(torch.export.export(module, inputs), compile_config=backend().qnn_edge_config())
        return manager, layout(manager)

    return lower_and_note(pipeline, folder, recipe, allow_cpu=ADD)
