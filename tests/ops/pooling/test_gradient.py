import dataclasses

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES, channels_last, make_random_array
from tests.helpers.assertions import (
    DEVICES,
    assert_adjoint,
    assert_close,
    assert_plan_valid,
    assert_pooling_matches_ref,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.pooling import LARGE_POOLINGS, model_poolings, poolings


@given(
    poolings(modes=["average", "max"], dtypes=FLOAT_DTYPES)
    | poolings(["average", "max"], FLOAT_DTYPES, has_long_windows=True),
    st.booleans(),
)
def test_gradient_matches_ref(isa, call, is_dy_channels_last):
    op, x = call
    assume(not op.with_indices)
    dy = make_random_array(op.compute_shape([migx.Shape.of(x)]).lens, x.dtype, 1)
    args = channels_last(dy) if is_dy_channels_last else dy, x
    gradient = migx.op(f"{op.name}_grad", **op.reflect())
    scale = np.abs(run_reference(gradient, np.abs(dy), x).astype("f8")).max(initial=1)
    assert_close(gradient.run(args), run_reference(gradient, *args), scale)
    assert_same_on_every_device(gradient, *args)
    assert_plan_valid(gradient, args, DEVICES[1])


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("mode", ["average", "max"])
@pytest.mark.parametrize(("shape", "attributes"), LARGE_POOLINGS)
def test_large_gradients(shape, attributes, mode, is_channels_last, isa):
    op, x = migx.op("pooling", mode=mode, **attributes), make_random_array(shape, "f8")
    x = channels_last(x) if is_channels_last else x
    y, gradient = op.run([x]), migx.op("pooling_grad", **op.reflect())
    dy = make_random_array(y.shape, "f8", 1)
    assert_adjoint(np.where(np.isfinite(y), y, 0), x, gradient.run([dy, x]), dy)
    assert_same_on_every_device(gradient, dy, x)


@given(poolings(["max"], FLOAT_DTYPES) | model_poolings(), st.booleans())
def test_gradient_from_indices_equals_recomputed_gradient(isa, call, are_operands_channels_last):
    op, x = call
    attributes = op.reflect() | {"mode": "max", "with_indices": True, "storage_order": "row"}
    indices = migx.op(op.name, **attributes).run([x])[1]
    dy = make_random_array(indices.shape, x.dtype, 1)
    gradient, recomputing_gradient = (
        migx.op(f"{op.name}_grad", **attributes | {"with_indices": with_indices}) for with_indices in (True, False)
    )
    args = (
        (channels_last(dy), x, channels_last(indices.astype("i4"))) if are_operands_channels_last else (dy, x, indices)
    )
    assert gradient.plan(args).kernel == "max_grad_indexed"
    expected = run_reference(recomputing_gradient, dy, x)
    np.testing.assert_array_equal(run_reference(gradient, *args).astype("f8"), expected.astype("f8"))
    assert_close(
        gradient.run(args),
        expected,
        np.abs(run_reference(recomputing_gradient, np.abs(dy), x).astype("f8")).max(initial=1),
    )
    assert_same_on_every_device(gradient, *args)
    assert_plan_valid(gradient, args, DEVICES[1])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_indices_must_be_within_their_plane(is_channels_last, dtype, isa):
    x, dy = (make_random_array((3, 70, side, side), dtype) for side in (40, 20))
    x, planes = channels_last(x) if is_channels_last else x, np.arange(210).reshape(3, 70, 1, 1) * 1600
    indices = planes + np.random.default_rng(0).integers(0, 1600, dy.shape)
    indices[1, ::3, 5] = -1
    expected = np.bincount(indices[indices >= 0], dy[indices >= 0], x.size).reshape(x.shape).astype(dtype)
    for device in DEVICES:
        with device:
            assert_close(migx.max_pool_grad(dy, x, 2, 2, indices=indices), expected, 4)
    for invalid_index in (-2, 1599, 3200, x.size, 2**63 - 1):
        indices[0, 1, 19, 19] = invalid_index
        with pytest.raises(migx.Error, match=f"indices: expected .* within the plane .* got {invalid_index}"):
            migx.max_pool_grad(dy, x, 2, 2, indices=indices)
    with pytest.raises(migx.Error, match="indices: expected"):
        migx.max_pool_grad(dy, x, 2, 2, indices=np.full(dy.shape, 2**64 - 1, "u8"))


def test_vertices_that_split_an_axis_have_separate_tables(isa):
    x, op = make_random_array((1, 2, 300, 30)), migx.op("pooling_grad", mode="max", lengths=(2, 17), stride=(2, 1))
    args = make_random_array((1, 2, 150, 14), seed=1), x
    assert op.plan(args).kernel.startswith("max_grad_recompute")
    expected = run_reference(op, *args)
    with migx.Device(tiles=8, tile_bytes=1 << 24, threads=2):
        for _ in range(20):
            assert_close(op.run(args), expected, 10)


@pytest.mark.parametrize("channel_count", [2, 3, 12, 21, 33])
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (5, 2), (7, 1), (12, 1)])
@pytest.mark.parametrize("corner", [0, np.nan])
def test_indices_and_gradients_of_a_few_channels_last(channel_count, kernel, stride, corner, isa):
    x = channels_last(make_random_array((1, channel_count, 17, 43)).round())
    x[0, 1, 3, 3] = corner
    op = migx.op("pooling", mode="max", lengths=(kernel, kernel), stride=(stride, stride), padding=(1, 1))
    assert_pooling_matches_ref(dataclasses.replace(op, with_indices=True), x)
    gradient, dy = migx.op("pooling_grad", **op.reflect()), make_random_array(op.run([x]).shape, seed=1)
    assert_close(gradient.run([dy, x]), run_reference(gradient, dy, x), kernel**2)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("position", [0, 7777, -1])
@pytest.mark.parametrize("index", [-2, 5000, 10**9])
def test_invalid_index_leaves_out_unchanged(index, position, is_channels_last):
    x = make_random_array((2, 40, 64, 64))
    x = channels_last(x) if is_channels_last else x
    y, indices = migx.max_pool(x, 2, 2, return_indices=True)
    out = np.empty_like(x)
    assert_same_bits(migx.max_pool_grad(y, x, 2, 2, indices=indices, out=out), migx.max_pool_grad(y, x, 2, 2))
    indices.flat[position], out[...] = index, 7
    with pytest.raises(migx.ArgumentError, match=f"got {index}"):
        migx.max_pool_grad(y, x, 2, 2, indices=indices, out=out)
    assert (out == 7).all()


def test_gradients_of_many_overlapping_windows_sum_accurately(isa):
    x, dy = np.zeros((1, 1, 19_999), np.float32), np.full((1, 1, 10_000), 0.1, np.float32)
    x[..., 9999] = 1
    for indices in (None, migx.max_pool(x, 10_000, return_indices=True)[1]):
        np.testing.assert_allclose(migx.max_pool_grad(dy, x, 10_000, indices=indices), 1000 * x, rtol=1e-5)
