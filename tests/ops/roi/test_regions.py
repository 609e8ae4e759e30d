"""RoiPool, rotated and position-sensitive RoiAlign, their gradients, and pasting masks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import (
    DTYPES,
    FLOAT_DTYPES,
    as_tuple,
    channels_last,
    make_random_array,
    make_random_boxes,
    make_views,
)
from tests.helpers.assertions import (
    DEVICES,
    assert_adjoint,
    assert_close,
    assert_plan_valid,
    assert_rounded,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.programs import assert_program_matches_ref, build_program

NAMES = ["roi_pool", "ps_roi_align", "roi_align_rotated"]
seeds = st.integers(0, 2**32)


def make_boxes(name, count, shape, seed=0, scale=1.0, dtype="float32"):
    rois, batch_indices = make_random_boxes(count, shape[2:], shape[0], seed, scale, dtype)
    if name == "roi_align_rotated":
        angles = np.random.default_rng(seed).uniform(-400, 400, count)
        rois = np.column_stack([(rois[:, :2] + rois[:, 2:]) / 2, rois[:, 2:] - rois[:, :2], angles]).astype(dtype)
    return rois, batch_indices


def make_call(name, seed):
    """Return the attributes, then x, rois and batch_indices."""
    rng = np.random.default_rng(seed)
    bins = [(1, 1), (3, 1), (1, 4), (3, 2), (3, 3), (9, 8)][rng.integers(6 - (name == "ps_roi_align"))]
    channel_count = rng.choice([1, 3, 8, 13, 37, 70]) * (bins[0] * bins[1] if name == "ps_roi_align" else 1)
    x = make_random_array(
        (rng.integers(1, 4), channel_count, *rng.choice([1, 2, 9, 23, 60], 2)),
        FLOAT_DTYPES[rng.choice([0, 0, 1, 2, 3])],
        seed,
    )
    attributes = {"output_height": bins[0], "output_width": bins[1], "spatial_scale": rng.choice([1, 0.3])}
    if name == "roi_pool":
        x = np.where(rng.random(x.shape) < 0.01, np.nan, np.round(x * 2) + 0.25).astype(x.dtype)
        attributes |= {"with_indices": rng.random() < 0.5, "ignores_nan": x.itemsize > 2 and rng.random() < 0.5}
    else:
        attributes["sampling_ratio"] = rng.integers(4)
    if name == "roi_align_rotated":
        attributes |= {"aligned": rng.random() < 0.5, "clockwise": rng.random() < 0.5}
    rois, batch_indices = make_boxes(
        name, rng.integers(12), x.shape, seed, attributes["spatial_scale"], rng.choice(["f4", "f8"])
    )
    if name != "roi_pool":
        rois += rng.random(rois.shape) / 100  # so that no sample lies on the jump at a pixel beyond the edge
    return attributes, channels_last(x) if rng.random() < 0.4 else x, rois, batch_indices


@pytest.mark.parametrize("name", NAMES)
@given(seed=seeds)
def test_results_and_gradients_match_ref_on_every_device(name, isa, seed):
    attributes, x, *boxes = make_call(name, seed)
    op, gradient_op = migx.op(name, **attributes), migx.op(f"{name}_grad", **attributes)
    y, *indices = as_tuple(op.run([x, *boxes]))
    dy = make_random_array(y.shape, x.dtype, seed + 1)
    gradient_args = channels_last(dy) if seed % 2 else dy, *boxes, x, *indices
    for operator, args, row_operand in (op, (x, *boxes), "output"), (gradient_op, gradient_args, "input"):
        for actual, expected in zip(
            as_tuple(operator.run(args)), as_tuple(run_reference(operator, *args)), strict=True
        ):
            assert_close(actual, expected, 30)
        assert_same_on_every_device(operator, *args)
        if len(boxes[0]) and x.dtype.kind == "f":
            assert_plan_valid(operator, args, DEVICES[1], row_operand)


@pytest.mark.parametrize("name", ["roi_pool", "roi_align_rotated"])
@pytest.mark.parametrize("channel_count", [15, 37])
def test_tiles_share_a_packed_map_where_boxes_overlap(name, channel_count, isa):
    x = make_random_array((2, channel_count, 40, 50))
    rois, batch_indices = make_boxes(name, 150, x.shape)
    options = {} if name == "roi_pool" else {"sampling_ratio": 4}
    op, device = migx.op(name, output_height=3, output_width=2, **options), migx.Device(tiles=16)
    args = x, rois + 0.003, batch_indices
    assert op.plan(args, device).kernel.endswith("after packing")
    with device:
        assert_close(op.run(args), run_reference(op, *args), 30)
    assert_same_on_every_device(op, *args)
    assert_plan_valid(op, args, device, "output")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bins", [(1, 1), (2, 1)])
@pytest.mark.parametrize("width", [50, 700])
def test_plans_of_many_boxes_stay_within_their_scratch(name, bins, width):
    x = make_random_array((1, 32, 40, width))
    rois, batch_indices = make_boxes(name, 150, x.shape)
    options = {} if name == "roi_pool" else {"sampling_ratio": 4}
    op, args = migx.op(name, output_height=bins[0], output_width=bins[1], **options), (x, rois + 0.003, batch_indices)
    assert_plan_valid(op, args, migx.Device(tiles=16), "output")
    assert_close(op.run(args), run_reference(op, *args), 30)


@pytest.mark.parametrize(("bins", "sampling_ratio"), [((2, 19), 1), ((1, 2), 70)])
def test_position_sensitive_bins_and_samples_span_several_batches(bins, sampling_ratio, isa):
    x = make_random_array((2, 6 * bins[0] * bins[1], 12, 15))
    rois, batch_indices = make_boxes("ps_roi_align", 7, x.shape)
    attributes = {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": sampling_ratio}
    boxes, dy = (rois + 0.003, batch_indices), make_random_array((7, 6, *bins))
    for name, args in ("ps_roi_align", (x, *boxes)), ("ps_roi_align_grad", (dy, *boxes, x)):
        op = migx.op(name, **attributes)
        assert_close(op.run(args), run_reference(op, *args), 30)
        assert_same_on_every_device(op, *args)


@pytest.mark.parametrize("name", NAMES)
def test_functions_are_adjoint_and_take_views(name):
    x = make_random_array((2, 12, 17, 20), "f8")
    boxes, forward = make_boxes(name, 9, x.shape), getattr(migx, name)
    y = forward(x, *boxes, (2, 3), 0.5)
    dy = make_random_array(y.shape, "f8", 1)
    dx = getattr(migx, f"{name}_grad")(dy, *boxes, x, 0.5)
    assert_adjoint(y, x, dx, dy)
    for x_view, dy_view, rois_view in zip(
        *(make_views(item).values() for item in (x, dy)), make_views(boxes[0]).values(), strict=True
    ):
        assert_same_bits(forward(x_view, rois_view, boxes[1].tolist(), (2, 3), 0.5), y)
        assert_same_bits(getattr(migx, f"{name}_grad")(dy_view, *boxes, x_view, 0.5), dx)
    assert forward(x, [], [], (2, 3), 0.5).shape == (0, *y.shape[1:])
    program = build_program(
        lambda x, rois: forward(x, rois, boxes[1], (2, 3), 0.5), x=("N", 12, None, None), rois=boxes[0].shape
    )
    assert_program_matches_ref(program, {"x": x.astype("f4"), "rois": boxes[0]})


def test_rotation_is_counter_clockwise_about_the_center():
    x = make_random_array((1, 3, 30, 40))
    upright = migx.roi_align(x, [[9.5, 4.25, 21.5, 12.25]], [0], (4, 6), 1.0, aligned=True)
    assert_close(migx.roi_align_rotated(x, [[15.5, 8.25, 12, 8, 0]], [0], (4, 6), 1.0), upright)
    turned = migx.roi_align_rotated(x, [[15.5, 8.25, 8, 12, 90]], [0], (6, 4), 1.0)
    assert_close(turned, np.rot90(upright, -1, (2, 3)))
    assert_same_bits(migx.roi_align_rotated(x, [[15.5, 8.25, 8, 12, -90]], [0], (6, 4), 1.0, clockwise=True), turned)


@pytest.mark.parametrize("name", ["roi_align", "roi_align_rotated"])
@pytest.mark.parametrize("channel_count", [1, 3, 4, 20])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_crops_of_uint8_frames_are_rounded(name, channel_count, is_channels_last, isa):
    x = make_random_array((2, channel_count, 60, 90), "u1")
    x, boxes = channels_last(x) if is_channels_last else x, make_boxes(name, 12, x.shape)
    for size, ratio in ((20, 33), 0), (7, 2), (2, 1):
        actual, exact = (getattr(migx, name)(t, *boxes, size, 1.0, ratio) for t in (x, x.astype(float)))
        assert_rounded(actual, exact, np.uint8)


@pytest.mark.parametrize(
    ("name", "rois", "batch_index", "message"),
    [
        ("roi_pool", [0, 0, np.nan, 1], 0, "rois, row 0: expected finite values"),
        ("roi_pool", [0, 0, 1, 1], 1, r"batch_indices, row 0: expected an index in \[0, 1\), got 1"),
        ("roi_align_rotated", [0, 0, 1, 1], 0, r"rois\): expected shape \(R, 5\)"),
        ("roi_align_rotated", [0, 0, 1e6, 1e6, 0], 0, "expected at most 268435456 samples"),
        ("ps_roi_align", [0, 0, 1, 1], 0, "a multiple of the 4 bins"),
    ],
)
def test_errors_name_the_cause(name, rois, batch_index, message):
    with pytest.raises(migx.Error, match=message):
        getattr(migx, name)(np.zeros((1, 6, 5, 5), "f4"), [rois], [batch_index], 2, 1.0)


@given(seeds)
def test_pasted_masks_match_ref(isa, seed):
    rng = np.random.default_rng(seed)
    size, count = rng.choice([1, 9, 40, 130], 2), rng.integers(1, 7)
    masks = make_random_array((count, *rng.choice([1, 2, 9, 28], 2)), DTYPES[rng.choice([0, 0, 1, 2, 4])], seed)
    boxes, _ = make_random_boxes(count, size, seed=seed)
    op = migx.op("paste_masks", height=size[0], width=size[1])
    exact, actual = run_reference(op, masks.astype(float), boxes), op.run([masks, boxes])
    if masks.dtype.kind == "u":
        assert_rounded(actual, exact, masks.dtype)
    else:
        assert_close(actual, run_reference(op, masks, boxes), 4)
    assert_plan_valid(op, [masks, boxes], DEVICES[2])
    is_above = migx.paste_masks(masks, boxes, size, threshold=0.25)
    assert is_above.dtype == bool
    assert (is_above == (exact > 0.25))[np.abs(exact - 0.25) > 1e-3].all()


def test_a_box_covers_the_pixels_whose_centers_it_contains():
    assert migx.paste_masks([[[2.0, 6.0]]], [[0.5, 0, 4.5, 1]], (2, 6)).tolist() == [[[2, 2, 4, 6, 0, 0], [0] * 6]]
    with pytest.raises(migx.ArgumentError, match="boxes, row 0: expected finite values"):
        migx.paste_masks([[[2.0]]], [[0, 0, np.inf, 1]], 4)
