"""Max pooling with indices and its gradient, against `ref`."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES, channels_last, make_random_array
from tests.helpers.assertions import assert_close, assert_pooling_matches_ref, assert_same_bits, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.gpu import compile_kernels, download, run_on_gpu, run_operator, to_gpu, torch
from tests.helpers.strategies.pooling import poolings

MAX_ELEMENT_COUNT = 2000  # the interpreter runs one block at a time
fewer_examples = settings(max_examples=settings().max_examples // 2)


def add_indices(op, x, storage_order="row"):
    op = migx.op(op.name, **op.reflect() | {"with_indices": True, "storage_order": storage_order})
    assume(max(math.prod(op.compute_shape([migx.Shape.of(x)])[0].lens), x.size) < MAX_ELEMENT_COUNT)
    return op


@fewer_examples
@given(poolings(["max"]), st.sampled_from(["row", "column"]))
def test_maxima_and_indices_match_ref(call, storage_order):
    assert_pooling_matches_ref(add_indices(*call, storage_order), call[1], run_on_gpu)


@fewer_examples
@given(poolings(["max"], FLOAT_DTYPES), st.sampled_from([None, "i4", "i8"]))
def test_gradient_matches_ref(call, index_dtype):
    op, x = add_indices(*call), call[1]
    indices = op.run([x])[1]
    gradient_op = migx.op(f"{op.name}_grad", **op.reflect() | {"with_indices": bool(index_dtype)})
    args = make_random_array(indices.shape, x.dtype, 1), x, *([indices.astype(index_dtype)] if index_dtype else [])
    expected = run_reference(gradient_op, *args)
    assert_close(run_on_gpu(gradient_op, *args), expected, np.abs(expected.astype("f8")).max(initial=1))


@pytest.mark.parametrize("width", [3, 40])  # read by one thread, and by several
def test_ties_nans_and_empty_windows(width):
    x = np.full((1, 4, 2, width), -np.inf, "f4")
    x[0, 1, 0, -1], x[0, 1, 1, 0] = -0.0, 0.0
    x[0, 2, 0, 0], x[0, 2, 0, -1], x[0, 2, 1, 1] = np.inf, np.nan, np.nan
    x[0, 3, 1, 1:] = 1
    window = {"lengths": (2, width), "stride": (2, 1), "padding": (2, 0, 0, 0), "out_pads": (0, 0, 0, 1)}
    op = migx.op("pooling", mode="max", with_indices=True, **window)
    assert_same_bits(run_on_gpu(op, x), run_reference(op, x))


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "u8", "?"])
@pytest.mark.parametrize("width", [3, 20])
def test_integers_are_compared_exactly(dtype, width):
    x = np.random.default_rng(0).integers(-3, 3, (1, 2, 21)).astype(dtype)
    op = migx.op("pooling", mode="max", lengths=(width,), padding=(width, 0), stride=(width,), with_indices=True)
    assert_same_bits(run_on_gpu(op, x), op.run([x]))


@pytest.mark.parametrize("shape", [(0, 2, 4), (1, 2, 0)])
def test_empty_inputs(shape):
    op, x = migx.op("pooling", mode="max", lengths=(2,), padding=(1,), with_indices=True), np.zeros(shape, "f4")
    y, indices = run_on_gpu(op, x)
    assert_same_bits((y, indices), op.run([x]))
    assert migx.max_pool_grad(to_gpu(y), to_gpu(x), 2, padding=1).shape == shape


def test_channels_last_is_kept():
    op = migx.op("pooling", mode="max", lengths=(2, 2), with_indices=True)
    x = channels_last(make_random_array((1, 130, 3, 4)))
    assert_pooling_matches_ref(op, x, run_on_gpu)
    assert [result.stride(1) for result in run_operator(op, [to_gpu(x)])] == [1, 1]


def test_large_planes_use_64_bit_tables(monkeypatch):
    monkeypatch.setattr("migx.gpu.max_pooling.MAX_INT32_PIXELS", 0)
    x, dy = make_random_array((1, 2, 3, 4, 5)), make_random_array((1, 2, 2, 3, 4))
    assert_close(download(migx.max_pool_grad(to_gpu(dy), to_gpu(x), 2)), migx.max_pool_grad(dy, x, 2))


def test_indices_outside_their_window_add_nothing():
    dy, x, indices = np.ones((1, 1, 5), "f4"), np.zeros((1, 1, 10), "f4"), np.array([[[1, -2, 2**32 + 4, 0, 10]]])
    dx = migx.max_pool_grad(to_gpu(dy), to_gpu(x), 2, 2, indices=to_gpu(indices))
    assert dx.flatten().tolist() == [0, 1] + [0] * 8


def test_four_spatial_axes_are_rejected():
    with pytest.raises(migx.ProgramError, match="more than 3 spatial axes"):
        migx.max_pool(to_gpu(np.zeros((1, 1, 2, 2, 2, 2), "f4")), 2, return_indices=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_indices_and_gradients_match_pytorch(memory_format, monkeypatch):
    migx_torch, torch_pooling = import_optional("migx.torch"), import_optional("migx.torch.pooling")
    monkeypatch.setattr("migx.torch.operators.execution.is_gpu_tensor", torch.is_tensor)
    monkeypatch.setattr("migx.torch.operators.execution.get_cache_entry", None)  # the CPU's path would call it
    x = to_gpu(make_random_array((2, 3, 6, 7))).contiguous(memory_format=memory_format).requires_grad_()
    y, indices = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    [dx] = torch.autograd.grad(y, x, y)
    for result in migx_torch.max_pool(x, 3, 2, 1), migx_torch.max_pool(x, 3, 2, 1, return_indices=True)[0]:
        torch.testing.assert_close((result, *torch.autograd.grad(result, x, y)), (y, dx), check_stride=True)
    # These operators have plane-relative indices.
    op, gradient_op = torch_pooling._create_max_pool_with_indices, torch_pooling._create_max_pool_grad
    torch.testing.assert_close(run_operator(op(2, 3, 2, 1), [x]), (y, indices))
    torch.testing.assert_close(run_operator(gradient_op(2, 3, 2, 1), [y, x, indices]), dx)


def test_kernels_compile():
    calls = (
        "[(migx.op('pooling', mode='max', lengths=(16,), with_indices=True, storage_order='column'),"
        " np.zeros((1, 2, 20), 'u1')),"
        " (migx.op('pooling_grad', mode='max', lengths=(3, 3, 3), padding=(1, 1, 1)),"
        " *[runtime.torch.zeros(1, 4, 4, 4, 32).bfloat16().permute(0, 4, 1, 2, 3)] * 2)]"
    )
    assert compile_kernels(calls) == {"find_maxima", "gather_max_gradient"}
