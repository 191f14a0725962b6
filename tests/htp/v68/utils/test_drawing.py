"""The backend's two ways of drawing a graph. A drawing is compared as a graph, in any order, with its golden."""

import random
import re

import pytest

from tests.htp.common import Residual, backend, image, quantized

pydot = pytest.importorskip("pydot", reason="could not import pydot: pip install pydot graphviz openpyxl")
pytestmark = pytest.mark.qnn_requires(program="dot", reason="apt install graphviz")


def facts(dot):
    """A line for each node, each of its attributes and each directed edge."""
    (graph,) = pydot.graph_from_dot_data(dot)
    lines = [f"edge {edge.get_source()} -> {edge.get_destination()}" for edge in graph.get_edges()]
    for node in graph.get_nodes():
        attributes = {name: " ".join(value.split()) for name, value in node.get_attributes().items()}
        label = attributes.pop("label")
        cells = re.findall(r'<TD BGCOLOR="(\w+)">(.*?)</TD>', label)
        parts = [f"{text} ({colour})" for colour, text in cells] or re.sub(r"\\[nl]", "", label).strip('"{}').split("|")
        lines.append(f"node {node.get_name()}: " + ", ".join(f"{k}={v}" for k, v in sorted(attributes.items())))
        lines += [f"node {node.get_name()}: {part}" for part in parts]
    return lines


def draw(pipeline, folder):
    """The FX graph as `draw_graph` writes it, and the QNN graph as `DrawGraph` does, of a verified program."""
    model, inputs = Residual().eval(), image()
    graph = quantized(pipeline, model, inputs)

    def recipe(specs):
        compiler, utils = backend("qnn_preprocess").QnnBackend, backend()
        build = compiler._build_op_wrappers

        def build_and_draw(*arguments):
            wrappers = build(*arguments)
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder)  # it leaves a spreadsheet in the working directory
                backend("debugger.utils").DrawGraph("qnn", str(folder), wrappers, dot_string=True)
            return wrappers

        compiler._build_op_wrappers = build_and_draw
        manager = utils.to_edge_transform_and_lower_to_qnn(graph, inputs, specs)
        for kind in utils.DrawFormat:
            utils.draw_graph("fx", folder, manager.exported_program().graph_module, kind)
        return manager

    pipeline.verify(pipeline.lower_with(recipe), model, inputs, quantized=graph)


@pytest.mark.parametrize("name", ["fx", "qnn"])
def test_draw_graph(qnn_pipeline, qnn_golden, tmp_path, name):
    draw(qnn_pipeline, tmp_path)
    assert sorted(path.name for path in tmp_path.glob(f"{name}.[ds]*")) == [f"{name}.dot", f"{name}.svg"]
    lines = facts((tmp_path / f"{name}.dot").read_text())
    qnn_golden(random.sample(lines, len(lines)))
    assert (tmp_path / f"{name}.svg").read_text().count('class="edge"') == sum("edge " in line for line in lines)
