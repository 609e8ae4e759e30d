import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import channels_last, make_random_array, make_random_boxes, make_views
from tests.helpers.assertions import (
    DEVICES,
    assert_close,
    assert_plan_valid,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.roi import ROI_MODES, make_roi_call, roi_calls


@given(roi_calls())
def test_matches_ref(isa, call):
    op, *args = call.forward
    assert_close(op.run(args), run_reference(op, *args))


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("mode", ROI_MODES)
@pytest.mark.parametrize(
    ("shape", "count", "bins", "ratio"),
    [
        ((2, 20, 60, 50), 40, (7, 7), 2),  # boxes that share rows
        ((1, 17, 150, 900), 5, (3, 4), 2),  # distant boxes, with explicit column indices
        ((1, 3, 90, 120), 3, (40, 50), 0),  # crops
        ((1, 70, 40, 40), 1, (20, 20), 0),  # one box split over all tiles
    ],
)
def test_plan_is_valid_and_result_is_device_independent(shape, count, bins, ratio, mode, is_channels_last, isa):
    op, *args = make_roi_call(
        shape, count, bins, 5, channels_last_flags=(is_channels_last,) * 2, mode=mode, sampling_ratio=ratio
    ).forward
    assert_same_on_every_device(op, *args)
    for device in DEVICES[1:]:
        assert_plan_valid(op, args, device, row_operand="output")


@pytest.mark.parametrize("channel_count", [2, 18])
def test_vertex_needs_only_its_input_box_and_origin(channel_count, isa):
    op, *args = make_roi_call((2, channel_count, 80, 90), 9, (5, 6), 3).forward
    plan, (arrays, launch) = op.plan(args, DEVICES[1]), op.get_or_create_launch(args, DEVICES[1])
    kernel_plan, actual = launch.get_plan_for_values(arrays), np.empty((9, channel_count, 5, 6), np.float32)
    for index, vertex in enumerate(plan.vertices):
        memory = np.empty(vertex.scratch_bytes + 64, np.uint8)
        tensors = [args[0][vertex.input_box].copy(), *args[1:], actual]
        origins = [[part.start for part in vertex.input_box], (), (), ()]
        launch.run_vertex(kernel_plan, index, tensors, origins, memory[-memory.ctypes.data % 64 :])
    assert_same_bits(actual, op.run(args))


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_streaming_stores_give_the_same_result(is_channels_last, monkeypatch):
    op, *args = make_roi_call(
        (1, 37 + 11 * is_channels_last, 30, 30),
        20,
        (7, 7),
        channels_last_flags=(is_channels_last,) * 2,
        sampling_ratio=2,
    ).forward
    expected = op.run(args)
    migx.empty_cache()
    monkeypatch.setattr("migx.ops.roi.base.get_cache_bytes", lambda level: 0)
    assert_same_bits(op.run(args), expected)
    migx.empty_cache()


@pytest.mark.parametrize("mode", ROI_MODES)
@pytest.mark.parametrize("channel_count", [1, 16])
def test_nan_propagates_only_within_its_support(channel_count, mode, isa):
    call = make_roi_call((1, channel_count, 20, 24), 12, (4, 5), 1, mode=mode, sampling_ratio=2)
    call.x[:, :, 7, 9] = call.x[:, :, 0, 0] = call.x[:, :, 19, 23] = np.nan
    op, *args = call.forward
    expected = run_reference(op, *args)
    assert 0 < np.isnan(expected).sum() < expected.size
    assert_close(op.run(args), expected)


@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("mode", ["max", "max_interpolated"])
def test_zero_weight_times_infinity_is_not_nan(mode, value, isa):
    op = migx.op("roialign", mode=mode, sampling_ratio=2, output_height=2, output_width=2)
    args = [np.full((1, 3, 4, 4), value, "f4"), np.array([[0, 0, 2, 2], [-9, 1, 3, 3]], "f4"), np.array([0, 0])]
    np.testing.assert_array_equal(op.run(args), run_reference(op, *args))
    assert not np.isnan(op.run(args)).any()


@pytest.mark.parametrize("channel_count", [1, 16])
def test_pixel_aligned_box_is_a_crop(channel_count, isa):
    x = make_random_array((1, channel_count, 9, 9))
    x[..., 1, :] = x[..., 6] = np.nan
    x[..., 3, 3] = np.inf
    actual = migx.roi_align(x, [[2, 2, 6, 5]], [0], (3, 4), 1.0, aligned=True)
    assert_same_bits(actual, x[..., 2:5, 2:6].copy())


@pytest.mark.parametrize("mode", ROI_MODES)
@pytest.mark.parametrize("channel_count", [1, 16])
@pytest.mark.parametrize("side", [1e3, 1e9, 1e30])
@pytest.mark.parametrize("box_dtype", ["float32", "float64"])
def test_huge_boxes(box_dtype, side, channel_count, mode):
    x = make_random_array((1, channel_count, 6, 7))
    rois = np.array([[0, 0, side, side], [-side, -side, side, side], [-side, 1, 3, 4]], box_dtype)
    op = migx.op("roialign", mode=mode, output_height=2, output_width=3)
    assert_close(op.run([x, rois, np.zeros(3, int)]), run_reference(op, x, rois, np.zeros(3, int)))


@pytest.mark.parametrize("mode", ROI_MODES)
@pytest.mark.parametrize("side", [1e16, 1e20, 1e30])
def test_huge_box_with_only_its_last_sample_inside_the_map(side, mode):
    args = 1 + np.abs(make_random_array((1, 3, 2, 9))), np.array([[1.6, -side, 20.5, 12.5]]), np.zeros(1, int)
    op = migx.op("roialign", mode=mode, output_height=1, output_width=1, sampling_ratio=0)
    assert_close(op.run(args), run_reference(op, *args))


@pytest.mark.parametrize("shape", [(1, 1, 30000, 2), (1, 1, 2, 30000), (1, 16, 30000, 2), (1, 16, 2, 30000)])
def test_long_sums_stay_accurate(shape, isa):
    x = np.full(shape, 0.7, np.float32)
    actual = migx.roi_align(x, [[0, 0, shape[3], shape[2]]], [0], 1, 1.0, aligned=True)
    assert_close(actual, np.full((1, shape[1], 1, 1), 0.7, np.float32), 0.7)


@pytest.mark.parametrize("channel_count", [3, 18])
def test_result_is_independent_of_memory_layout(channel_count):
    x, (rois, index) = make_random_array((2, channel_count, 11, 13)), make_random_boxes(7, (11, 13), 2)
    expected = migx.roi_align(x, rois, index, (3, 4), 1.0)
    for view in make_views(x).values():
        assert_same_bits(migx.roi_align(view, rois, index, (3, 4), 1.0), expected)
    for boxes in [*make_views(rois).values(), rois.tolist()]:
        assert_same_bits(migx.roi_align(x, boxes, index, [3, 4], 1), expected)
    for indices in [index.tolist(), *(index.astype(name) for name in ["u1", "i1", "u2", ">i2", "u4", "i4", "u8"])]:
        assert_same_bits(migx.roi_align(x, rois, indices, np.array([3, 4]), np.float32(1)), expected)
    assert_same_bits(
        migx.roi_align(np.broadcast_to(x[:1, :1, :1], x.shape), rois, index, 2, 1.0),
        migx.roi_align(np.broadcast_to(x[:1, :1, :1], x.shape).copy(), rois, index, 2, 1.0),
    )


def test_channels_last_input_gives_channels_last_output():
    actual = migx.roi_align(channels_last(make_random_array((1, 8, 9, 9))), *make_random_boxes(3, (9, 9)), 2, 1.0)
    assert actual.transpose(0, 2, 3, 1).flags.c_contiguous


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 3, 5, 5), 0), ((0, 3, 5, 5), 0), ((1, 0, 5, 5), 2), ((1, 9, 0, 5), 2)]
)
def test_empty_inputs(shape, count):
    actual = migx.roi_align(np.ones(shape, np.float32), [[0, 0, 1, 1]] * count, [0] * count, 2, 1.0)
    np.testing.assert_array_equal(actual, np.zeros((count, shape[1], 2, 2), np.float32), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rois": np.zeros((2, 5), "f4")}, r"input 1 \(rois\): expected shape \(R, 4\), got \(2, 5\)"),
        ({"t": np.zeros((3, 5, 5), "f4")}, r"expected shape \(N, C, H, W\)"),
        ({"t": np.zeros((1, 3, 5, 5), "i4")}, "expected type float32 or .*, got int32"),
        ({"t": "photo.png"}, "t: expected an array of numbers"),
        ({"batch_index": [0]}, r"batch_indices\): expected shape \(R,\) with R = 2, got \(1,\)"),
        ({"batch_index": [0.0, 0.5]}, "batch_indices.*got float64"),
        ({"batch_index": [0, 1]}, r"row 1: expected an index in \[0, 1\), got 1"),
        ({"batch_index": [-1, 0]}, "row 0: .* got -1"),
        ({"rois": [[0, 0, 1, 1], [0, np.nan, 1, 1]]}, "rois, row 1: .*finite"),
        ({"rois": [[-3e38, 0, 3e38, 1], [0, 0, 1, 1]]}, "rois, row 0: .*finite"),
        ({"rois": [[0, 0, 1, 1], [0, 1]]}, "rois: cannot read"),
        ({"output_size": 0}, "output_size: expected at least 1, got 0"),
        ({"output_size": (1, 2, 3)}, "output_size: expected one value for each of 2 axes"),
        ({"output_size": 2.0}, "output_size: expected an integer"),
        ({"output_size": 10**6}, "would need .* bytes"),
        ({"spatial_scale": float("nan")}, "spatial_scale: expected a positive, finite number"),
        ({"sampling_ratio": 1025}, "sampling_ratio: expected at most 1024"),
        ({"mode": "mean"}, "mode: expected one of 'avg', 'max', 'max_interpolated', got 'mean'"),
        ({"aligned": "yes"}, "aligned: expected True or False"),
    ],
)
def test_invalid_argument_error_names_the_argument(change, message):
    valid_arguments = {
        "t": make_random_array((1, 3, 5, 5)),
        "rois": np.ones((2, 4), "f4"),
        "batch_index": np.zeros(2, int),
    }
    valid_arguments |= {"output_size": 2, "spatial_scale": 1.0}
    migx.roi_align(**valid_arguments)  # a cached launch must not bypass validation
    with pytest.raises(migx.Error, match=message):
        migx.roi_align(**valid_arguments | change)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("ratio", [1, 2])
def test_samples_far_apart_on_a_few_channels(isa, dtype, layout, ratio):
    x, index = layout(make_random_array((1, 3, 90, 700), dtype)), np.zeros(4, int)
    rois = np.array([[3.3, 2.1, 690.7, 80.2], [1, 1, 641, 81], [-300, 5, 600, 70], [650.5, 4, 20.2, 85]], dtype)
    op = migx.op("roialign", output_height=5, output_width=4, sampling_ratio=ratio)
    assert op.plan([x, rois, index]).kernel == "planar"
    assert_close(op.run([x, rois, index]), run_reference(op, x, rois, index))
    assert_plan_valid(op, [x, rois, index], DEVICES[-1], "output")


@pytest.mark.parametrize("shape", [(1, 1, 4, 2_000_000), (1, 3, 2_000_000, 4)])
def test_bin_of_millions_of_elements_stays_accurate(shape, isa):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(migx.roi_align(x, [[0, 0, shape[3] - 1, shape[2] - 1]], [0], 1, 1.0), 0.1, rtol=1e-5)
