"""Properties of all the point-sampling operators and their gradients."""

import json

import numpy as np
import pytest
from hypothesis import given, settings

import migx
from tests.helpers.arrays import as_tuple, make_random_array, make_views
from tests.helpers.assertions import (
    DEVICES,
    assert_close,
    assert_rounded,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.sampling import (
    forward_calls,
    gradient_calls,
    insert_extreme_values,
    make_coordinates,
    make_gradient_call,
)

calls = forward_calls | gradient_calls
many_examples = settings(max_examples=3 * settings.default.max_examples)


def assert_matches_ref(op, *args):
    if args[0].dtype.kind in "iu":
        assert_rounded(op.run(args), run_reference(op, args[0].astype("f8"), *args[1:]), args[0].dtype)
        return
    for actual, expected in zip(as_tuple(op.run(args)), as_tuple(run_reference(op, *args)), strict=True):
        magnitudes = np.abs(expected.astype("f8"))
        assert_close(actual, expected, 4 + magnitudes[np.isfinite(magnitudes)].max(initial=0))


@many_examples
@given(calls)
def test_matches_ref(isa, call):
    assert_matches_ref(*call)


@many_examples
@given(calls)
def test_result_is_device_independent(call):
    op, *args = call
    assert_same_on_every_device(op, *args)
    assert migx.Operation.from_json(json.dumps(op.to_json(), allow_nan=False)) == op


def get_coordinate_index(op):
    return {"grid_sample_grad": 2, "deformable_attention_grad": 2, "deform_columns_grad": 3}.get(op.name, 1)


@many_examples
@given(calls)
def test_extreme_coordinates_affect_only_their_points(isa, call):
    """The sanitizer run also checks that they read only the input."""
    op, *args = call
    index = get_coordinate_index(op)
    expected, original = op.run(args), args[index]
    args[index] = insert_extreme_values(original)
    assert_same_on_every_device(op, *args)
    if op.name == "grid_sample":
        is_unchanged = np.broadcast_to((args[index] == original).all(-1)[:, None], expected.shape)
        assert_same_bits(op.run(args)[is_unchanged], expected[is_unchanged])


@many_examples
@given(calls)
def test_nan_reaches_only_its_support(isa, call):
    op, *args = call
    if args[0].dtype.kind not in "iu" and getattr(op, "mode", "") != "cubic":  # folded cubic taps may cancel
        args[0] = args[0].copy("K")
        args[0].flat[:: max(7, args[0].size // 3)] = np.nan
        assert_matches_ref(op, *args)


def make_large_calls():
    grid_op, x = migx.op("grid_sample", padding_mode="border"), make_random_array((1, 3, 70, 90))
    volume, grid = make_random_array((1, 1, 20, 21, 22)), make_coordinates((1, 150, 170, 2), "f4", 0, -1.25, 1.25)
    attention = migx.op("deformable_attention", level_sizes=[(20, 31), (9, 8)])
    locations = make_coordinates((1, 700, 3, 2, 4, 2), "f4", 0, -0.25, 1.25)
    columns = migx.op("deform_columns", origin=(-1, -1))
    offset = make_coordinates((1, 18, 30, 41), "f4", 0, -2, 2)
    return {
        "planar": (grid_op, x, grid),
        "sorted": (grid_op, x.astype("f2"), np.sort(grid, 1)),
        "channels-last": (grid_op, np.moveaxis(make_random_array((1, 70, 90, 20)), -1, 1), grid),
        "volume": (migx.op("grid_sample"), volume, make_coordinates((1, 30, 30, 30, 3), "f4", 0, -1.25, 1.25)),
        "encoder": (attention, make_random_array((1, 692, 3, 32)), locations, make_random_array(locations.shape[:-1])),
        "columns": (columns, make_random_array((1, 48, 30, 41)), offset, make_random_array((1, 9, 30, 41))),
    }


@pytest.mark.parametrize("name", make_large_calls())
@pytest.mark.parametrize("is_gradient", [False, True])
def test_large_calls_split_into_vertices_with_disjoint_boxes(name, is_gradient, isa):
    call = make_large_calls()[name]
    op, *args = make_gradient_call(*call) if is_gradient else call
    assert_matches_ref(op, *args)
    assert_same_on_every_device(op, *args)
    for device in migx.Device(tiles=2), migx.Device(tiles=12):
        plan, write_counts = op.plan(args, device), np.zeros(as_tuple(op.run(args))[0].shape, int)
        for vertex in plan.vertices:
            write_counts[vertex.output_box] += 1
        assert (write_counts == 1).all()
        assert plan.tiles_used >= device.tiles // 2 + 1
    expected_kernel = {"encoder": "points_packed", "channels-last": "points", "columns": "points"}
    assert plan.kernel == expected_kernel.get(name, "points_planar")


@pytest.mark.parametrize("name", ["planar", "encoder", "columns"])
def test_every_view_gives_the_values_of_its_copy(name):
    op, *args = make_gradient_call(*make_large_calls()[name])
    with DEVICES[0]:
        expected = op.run(args)
    for index, array in enumerate(args):
        for view in make_views(array).values():
            for actual, result in zip(op.run([*args[:index], view, *args[index + 1 :]]), expected, strict=True):
                assert_close(actual, result, np.abs(result).max())


@pytest.mark.parametrize(("pixel", "expected"), [(np.nan, np.nan), (np.inf, np.nan), (1e30, 0)])
def test_cubic_slopes_that_cancel_on_one_pixel_propagate_its_nan(pixel, expected, isa):
    x = np.ones((1, 1, 5, 5), "f4")
    x[0, 0, 2, 1] = pixel  # reflected to both sides of the point
    gradient = migx.grid_sample_grad(x[..., :1, :1], x, np.float32([[[[-1, 0]]]]), "cubic", "reflection", True)[1]
    np.testing.assert_array_equal(gradient.ravel(), [expected, 0])
