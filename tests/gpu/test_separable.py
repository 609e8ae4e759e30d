"""Resizing, average pooling, maxima without indices, and the linear gradients, against `ref`."""

import math

import numpy as np
import pytest
from hypothesis import assume, given

import migx
from tests.helpers.arrays import FLOAT_DTYPES, channels_last, make_random_array
from tests.helpers.assertions import assert_close, assert_pooling_matches_ref, assert_resize_matches_ref, run_reference
from tests.helpers.gpu import compile_kernels, run_on_gpu, run_operator, to_gpu
from tests.helpers.strategies.pooling import poolings
from tests.helpers.strategies.resize import resizes

MAX_ELEMENT_COUNT = 6000  # the interpreter runs one block at a time


def compute_small_shape(op, x):
    shape = op.compute_shape([migx.Shape.of(x)]).lens
    assume(max(math.prod(shape), x.size) < MAX_ELEMENT_COUNT)
    return shape


def assert_gradient_matches_ref(op, x):
    dy = make_random_array(compute_small_shape(op, x), x.dtype, 1)
    gradient_op = migx.op(f"{op.name}_grad", **op.reflect())
    expected = run_reference(gradient_op, dy, x)
    assert_close(run_on_gpu(gradient_op, dy, x), expected, 4 + np.abs(expected.astype("f8")).max(initial=0))


@given(resizes())
def test_resize_matches_ref(call):
    compute_small_shape(*call)
    assert_resize_matches_ref(*call, run_on_gpu)


@given(resizes(FLOAT_DTYPES))
def test_resize_gradient_matches_ref(call):
    assert_gradient_matches_ref(*call)


@given(poolings(["average", "max"]))
def test_pooling_matches_ref(call):
    op, x = call
    op = migx.op(op.name, **op.reflect() | {"with_indices": False, "storage_order": "row"})
    compute_small_shape(op, x)
    assert_pooling_matches_ref(op, x, run_on_gpu)


@given(poolings(["average"], FLOAT_DTYPES))
def test_average_pooling_gradient_matches_ref(call):
    assert_gradient_matches_ref(*call)


@pytest.mark.parametrize("channel_count", [3, 20, 130])
def test_channels_last_is_kept(channel_count):
    op = migx.op("resize", sizes=(7, 4), axes=(2, 3), mode="cubic")
    x = channels_last(make_random_array((2, channel_count, 5, 6)))
    assert_resize_matches_ref(op, x, run_on_gpu)
    assert run_operator(op, [to_gpu(x)]).stride(1) == 1


def test_kernels_compile():
    calls = (
        "[(migx.op('resize', scales=(1, 2, 2, 1), mode=mode), np.zeros((2, 5, 6, count), dtype)) for mode, count, dtype"
        " in [('linear', 1, 'f4'), ('cubic', 3, 'u1'), ('nearest', 20, 'f8'), ('linear', 64, 'f2')]]"
        " + [(migx.op('pooling', mode='max', lengths=(3,)), np.zeros((1, 2, 9), migx.dtypes.as_dtype('bfloat16')))]"
    )
    assert compile_kernels(calls) == {"reduce_axes"}
