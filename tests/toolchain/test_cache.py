"""The cache of compiled programs: its key, and its files."""

import dataclasses
import multiprocessing
import os
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Program
from pytest_qnn.socs import SOCS
from pytest_qnn.toolchain.cache import ProgramCache, builders_are_stock, hash_tree, program_key, source_key
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput

aten = torch.ops.aten
numbers = st.floats(width=32, allow_nan=False)
INGREDIENTS = {
    "op": st.sampled_from([aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor]),
    "weight": st.lists(numbers, min_size=1, max_size=4),
    "scale": numbers,  # what calibration leaves in a graph
    "shape": st.lists(st.integers(1, 3), max_size=3),
    "dtype": st.sampled_from([torch.float32, torch.int32]),
    "soc": st.sampled_from(sorted(SOCS)),
    "precision": st.sampled_from(sorted(PRECISIONS)),
    "compiler": st.dictionaries(st.sampled_from(["debug", "use_dlbc"]), st.booleans()).map(sorted),
    "skipped": st.sets(st.text(max_size=3)).map(sorted),
    "toolchain": st.text(),
}
PROGRAM = Program(b"\n\0pte\n" * 50, SOCS["SM8750"], "8a8w", 1, ("aten.abs.default",), log="a\nlog")


def key_of(op, weight, scale, shape, dtype, soc, precision, compiler, skipped, toolchain):
    graph = torch.fx.Graph()
    scaled = graph.call_function(aten.mul.Scalar, (graph.placeholder("x"), scale))
    graph.output(graph.call_function(op, (scaled, graph.get_attr("weight"))))
    module = torch.fx.GraphModule({"weight": torch.tensor(weight)}, graph)
    source = LoweringInput(module, (torch.rand(shape).to(dtype),), {"skip_node_id_set": set(skipped)})
    compilation = CompilerConfig(SOCS[soc], PRECISIONS[precision], dict.fromkeys(compiler, True))
    return program_key(source_key(source), compilation, toolchain)


@given(st.fixed_dictionaries(INGREDIENTS), st.fixed_dictionaries(INGREDIENTS))
def test_the_key_changes_with_each_ingredient_and_with_nothing_else(one, other):
    key = key_of(**one)
    for name in INGREDIENTS:
        assert (key_of(**one | {name: other[name]}) == key) == (repr(other[name]) == repr(one[name])), name


def test_what_cannot_be_hashed_has_no_key():
    module = torch.fx.symbolic_trace(lambda x: x + 1)
    assert source_key(LoweringInput(module, ()))
    assert source_key(LoweringInput(torch.nn.ReLU(), ())) is None
    assert source_key(LoweringInput(module, (), {"passes_job": lambda: None})) is None


def test_an_edit_in_a_source_checkout_is_a_new_toolchain(tmp_path):
    for checkout in ("here", "there"):
        (tmp_path / checkout / "builders").mkdir(parents=True)
        (tmp_path / checkout / "builders/op_add.py").write_text("alpha = 1")
    before = hash_tree(tmp_path / "here")
    assert hash_tree(tmp_path / "there") == before
    (tmp_path / "here/builders/op_add.py").write_text("alpha = 2")
    assert hash_tree(tmp_path / "here") != before


@given(st.integers(0), st.integers(1, 255), st.booleans())
def test_a_damaged_entry_is_a_miss(tmp_path_factory, position, flip, cut):
    cache = ProgramCache(folder := tmp_path_factory.mktemp("cache"), 2**20)
    cache.put("key", PROGRAM)
    assert cache.get("key") == dataclasses.replace(PROGRAM, cached=True)
    (path,) = folder.iterdir()
    data = bytearray(path.read_bytes())
    data[position % len(data)] ^= flip
    path.write_bytes(data[: position % len(data)] if cut else data)
    assert cache.get("key") is None


def test_it_stays_within_its_size_and_keeps_what_was_used_last(tmp_path):
    cache = ProgramCache(tmp_path, 3000)
    (tmp_path / "notes.txt").write_text("not ours" * 1000)
    for number in range(20):
        cache.put(str(number), PROGRAM)
        for path in tmp_path.glob("*.qnn-program"):
            os.utime(path, (path.stat().st_mtime - 10,) * 2)
        assert cache.get("0")
    assert 2000 < sum(path.stat().st_size for path in tmp_path.glob("*.qnn-program")) <= 3000
    assert (bool(cache.get("19")), cache.get("1"), (tmp_path / "notes.txt").exists()) == (True, None, True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_parallel_writers_and_kills_never_show_half_an_entry(tmp_path):
    cache = ProgramCache(tmp_path, 2**30)
    programs = [dataclasses.replace(PROGRAM, pte=bytes([byte]) * 2**20) for byte in (1, 2)]
    cache.put("key", programs[0])

    def write(program):
        for _ in range(2000):
            cache.put("key", program)

    writers = [multiprocessing.get_context("fork").Process(target=write, args=[program]) for program in programs]
    for writer in writers:
        writer.start()
    seen = [cache.get("key") for _ in range(50)]
    for writer in writers:
        writer.kill()
        writer.join()
    assert all(found and found.pte in (programs[0].pte, programs[1].pte) for found in [*seen, cache.get("key")])


def test_a_program_that_was_sped_up_has_a_key_of_its_own():
    compiler = CompilerConfig.of(SOCS["SM8750"], PRECISIONS["fp16"], None, shared_buffer=False)
    assert program_key("graph", compiler, "") != program_key("graph", compiler, "", speed_up=False)


def test_a_patched_lowering_is_not_served_from_the_cache(toolchain, qnn_pipeline, monkeypatch):
    from executorch.backends.qualcomm._passes import FoldQDQ
    from executorch.backends.qualcomm.utils import utils

    def is_cached():
        return qnn_pipeline.export_and_verify(torch.relu, torch.linspace(-1, 1, 8)).program.cached

    stock = FoldQDQ.call
    is_cached()
    assert is_cached()
    with monkeypatch.context() as patch:
        patch.setattr(FoldQDQ, "call", lambda self, graph: stock(self, graph))
        assert not is_cached()
    with mock.patch.object(utils, "get_soc_to_chipset_map"):
        assert not builders_are_stock()
    assert builders_are_stock()
