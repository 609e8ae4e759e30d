"""Tiling of pooling: vertices, scratch memory and balance."""

import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import (
    DEVICES,
    assert_plan_valid,
    assert_pooling_matches_ref,
    assert_same_bits,
    assert_same_on_every_device,
)
from tests.helpers.strategies.pooling import LARGE_POOLINGS, model_poolings, poolings


@given(poolings() | poolings(has_long_windows=True) | model_poolings())
def test_plan_is_valid_and_result_is_device_independent(call):
    op, x = call
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], DEVICES[1])


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("mode", [{}, {"mode": "max"}, {"mode": "max", "with_indices": True}], ids=str)
@pytest.mark.parametrize(("shape", "attributes"), LARGE_POOLINGS)
def test_large_plans(shape, attributes, mode, is_channels_last, isa):
    op, x = migx.op("pooling", **attributes, **mode), make_random_array(shape)
    x = channels_last(x) if is_channels_last else x
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], migx.Device(tiles=5, tile_bytes=32 << 10))


@pytest.mark.parametrize("kernel", [301, 1001, 2001, 2049])
@pytest.mark.parametrize("tile_bytes", [64 << 10, 624 << 10])
def test_long_window_on_a_long_signal_fits_its_tile(kernel, tile_bytes):
    shapes, device = [migx.Shape("float32", (1, 1, 10**6))], migx.Device(tiles=2, tile_bytes=tile_bytes)
    assert migx.op("pooling", lengths=[kernel]).plan(shapes, device).peak_scratch <= tile_bytes


def test_plan_from_shapes_is_balanced_and_fits_its_tiles():
    op = migx.op("pooling", lengths=(3, 3), stride=(2, 2))
    plan = op.plan([migx.Shape("float32", (1, 64, 400, 608))], migx.Device(tiles=64, tile_bytes=624 * 1024))
    assert (plan.tiles_used, plan.balance > 0.9, plan.peak_scratch <= 624 * 1024) == (64, True, True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "float64"])
@pytest.mark.parametrize("mode", ["average", "max", "lpnorm"])
@pytest.mark.parametrize(
    "x", [((1, 1, 300_001), 0), ((2, 1, 523, 509), 0), ((1, 3, 301, 299), 1), ((2, 40, 9, 28, 29), 1)]
)
def test_global_pooling_of_few_large_planes_is_split(isa, dtype, mode, x):
    x = channels_last(make_random_array(x[0], dtype)) if x[1] else make_random_array(x[0], dtype)
    op = migx.op("pooling", mode=mode, dyn_global=True)
    assert_pooling_matches_ref(op, x)
    assert_same_on_every_device(op, x)
    plan = op.plan([x], migx.Device(tiles=2))
    assert plan.kernel.startswith("global_split")
    assert plan.tiles_used == 2 and plan.balance > 0.9
    y = op.run([x])
    final_vertices = [vertex for vertex in plan.vertices if y[vertex.output_box].size]
    assert sum(y[vertex.output_box].size for vertex in final_vertices) == x.shape[0] * x.shape[1]
    assert sum(x[vertex.input_box].size for vertex in final_vertices) == x.size


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32", "bool"])
def test_maximum_of_a_large_plane_of_integers_is_exact(dtype):
    x = np.zeros((1, 2, 600, 600), dtype)
    x[0, 1, -1, -1] = True if dtype == "bool" else np.iinfo(dtype).max - 1
    assert_same_bits(migx.adaptive_max_pool(x, 1), x[:, :, -1:, -1:])


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("mode", ["average", "max", "lpnorm"])
def test_plan_of_split_global_pooling_is_valid(mode, is_channels_last):
    x = make_random_array((1, 3, 600, 500))
    op = migx.op("pooling", mode=mode, dyn_global=True)
    device = migx.Device(tiles=4)
    x = channels_last(x) if is_channels_last else x
    assert op.plan([x], device).kernel.startswith("global_split")
    assert any(vertex.output_box[0] == slice(0, 0) for vertex in op.plan([x], device).vertices)
    assert_plan_valid(op, [x], device)
