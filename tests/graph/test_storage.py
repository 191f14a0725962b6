"""Tensors that wait on disk come back as they were."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_qnn.graph.storage import DiskBackedCalls, TensorFile
from pytest_qnn.graph.tensors import identical

DTYPES = [torch.float32, torch.float16, torch.int64, torch.bool, torch.uint8]


@given(st.lists(st.integers(1, 40), max_size=3), st.sampled_from(DTYPES), st.integers(0, 3000))
def test_a_tensor_of_any_form_comes_back(shape, dtype, budget):
    file = TensorFile(budget)
    tensors = [(torch.randn(shape) * 9).to(dtype).permute(list(range(len(shape)))[::-1]) for _ in range(3)]
    handles = [file.store((x, None, 7)) for x in tensors]
    for x, handle, row in zip(tensors, handles, file.mapped(handles), strict=True):
        assert file.load(handle)[1:] == row[1:] == (None, 7)
        assert identical([file.load(handle)[:1], row[:1]], [(x,), (x,)])


def test_later_calls_are_not_kept_in_memory_and_a_write_to_one_is_private():
    calls = DiskBackedCalls([torch.full((1 << 20,), float(number))] for number in range(8))
    assert calls[0][0] is calls[0][0] and calls[7][0] is not calls[7][0]
    calls.mapped()[7][0].zero_()
    assert [float(call[0][-1]) for call in calls[5:]] == [5, 6, 7]
