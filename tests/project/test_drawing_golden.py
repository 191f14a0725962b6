"""The golden of the suite's drawing test notices a change."""

import pytest

pytestmark = pytest.mark.qnn_requires(program="dot", reason="apt install graphviz")


def test_reversing_one_edge_fails(run_pytest, monkeypatch, pytestconfig):
    graphviz = pytest.importorskip("graphviz", reason="could not import graphviz: pip install graphviz")
    add_edge, one = graphviz.Digraph.edge, ("aten_convolution_default@0", "aten_add_tensor@0")
    monkeypatch.setattr(
        graphviz.Digraph, "edge", lambda dot, *ends: add_edge(dot, *(ends[::-1] if ends == one else ends))
    )
    suite = pytestconfig.rootpath / "tests/htp/v68/utils/test_drawing.py"
    result = run_pytest(f"{suite}::test_draw_graph[qnn-SM8750]", "-p", "no:cacheprovider", "--qnn-artifacts-dir=.")
    result.assert_outcomes(failed=1)
    changed = [line for line in result.outlines if line.startswith(("-edge", "+edge", "-node", "+node"))]
    assert changed == ['+edge "{1}" -> "{0}"'.format(*one), '-edge "{}" -> "{}"'.format(*one)]
