import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.ops.resize.fixed_point import MIN_FIXED_POINT_SIDE
from tests.helpers.arrays import SMALL_INTEGER_DTYPES, channels_last, make_random_array, make_views
from tests.helpers.assertions import (
    DEVICES,
    assert_adjoint,
    assert_close,
    assert_plan_valid,
    assert_resize_matches_ref,
    assert_rounded,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.resize import resizes


@given(resizes())
def test_matches_ref(isa, call):
    assert_resize_matches_ref(*call)


@given(resizes())
def test_plan_is_valid_and_result_is_device_independent(call):
    op, x = call
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], DEVICES[1])
    assert migx.Operation.from_json(json.dumps(op.to_json(), allow_nan=False)) == op


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("sizes", list(itertools.product((1, 3), (1, 3, 5), (15, 50), (19, 45))))
def test_fused_axes_among_others(sizes, mode, isa):
    x, addend = make_random_array((2, 3, 40, 40)), make_random_array(sizes, seed=1)
    op = migx.op("resize", sizes=sizes, mode=mode)
    expected = run_reference(op, x)
    assert_close(op.run([x]), expected, 4)
    assert_close(migx.op("resize_add", **op.reflect()).run([x, addend]), expected + addend, 4)


@given(st.data())
def test_wide_images_match_ref(isa, data):
    """Long rows exercise shared loads, periodic permute tables and byte shuffles."""
    dtype, mode = data.draw(st.sampled_from(["f4", "u1"])), data.draw(st.sampled_from(["nearest", "linear", "cubic"]))
    x = make_random_array((1, data.draw(st.integers(1, 4)), 40, data.draw(st.integers(100, 400))), dtype)
    if dtype == "f4":
        x[0, 0, 20, 50] = np.nan
    scale = data.draw(st.sampled_from([0.11, 0.2, 0.25, 0.3, 0.5, 0.7, 1.3, 2, 3.7]))
    antialias = mode != "nearest" and data.draw(st.booleans())
    op = migx.op("resize", scales=(1, 1, scale, scale), mode=mode, antialias=antialias)
    x = channels_last(x) if data.draw(st.booleans()) else x
    if dtype == "u1":
        assert_rounded(op.run([x]), run_reference(op, x.astype("f8")), x.dtype)
    else:
        assert_close(op.run([x]), run_reference(op, x), 8)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((1, 3, 200, 700), (37, 50), {"mode": "cubic", "antialias": True}),
        ((2, 20, 30, 40), (95, 131), {"mode": "linear"}),
        ((1, 3, 300, 500), (190, 170), {"mode": "nearest"}),
        ((1, 2, 12, 20, 30), (25, 13, 70), {"mode": "cubic"}),
        ((1, 2, 3, 9000), (2, 20_000), {"mode": "linear"}),
    ],
)
def test_large_plans(shape, size, options, is_channels_last, isa):
    op, x = migx.op("resize", sizes=shape[:2] + size, **options), make_random_array(shape)
    x = channels_last(x) if is_channels_last else x
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], migx.Device(tiles=5, tile_bytes=32 << 10))
    dy, exact = make_random_array(shape[:2] + size, "f8", 1), x.astype("f8")
    gradient = migx.interpolate_grad(dy, exact, size=dy.shape, **options)
    assert_adjoint(op.run([exact]), exact, gradient, dy)
    assert_close(op.run([x]), op.run([exact]).astype("f4"), 4)


@pytest.mark.parametrize("dtype", SMALL_INTEGER_DTYPES, ids=str)
def test_constant_image_stays_constant(dtype, isa):
    """Saturation hides weights that sum above 1 at the limits of `dtype`, so values inside the range are tested too."""
    limits = np.iinfo(dtype)
    for value in (limits.min, limits.max // 2, limits.max - 1, limits.max):
        image = np.full((61, 47, 3), value, dtype)
        for size in [(13, 9), (100, 131)]:
            actual = migx.interpolate(image, size=size, axes=(0, 1), mode="cubic", antialias=True)
            np.testing.assert_array_equal(actual, value)


def test_result_is_independent_of_memory_layout():
    x = make_random_array((2, 3, 11, 23))
    for name, view in (make_views(x) | {"channels-last": channels_last(x)}).items():
        expected = migx.interpolate(x.T.copy(), 1.7, "cubic", axes=(0, 1)).T if name == "fortran" else None
        expected = migx.interpolate(x, 1.7, "cubic") if expected is None else expected
        assert_same_bits(migx.interpolate(view, 1.7, "cubic"), expected)


def test_volume_needs_no_large_intermediate():
    op = migx.op("resize", scales=(1.5, 1.5, 1.5), mode="cubic")
    assert op.plan([migx.Shape("float32", (400, 400, 400))], migx.Device(2, 1 << 20)).peak_scratch <= 1 << 20


def test_zero_weight_does_not_propagate_nan():
    x = np.float32([0, 0, 0, np.nan, 0, 0, 0])
    np.testing.assert_array_equal(migx.interpolate(x, size=[3], mode="linear", antialias=True), [0, np.nan, 0])


@pytest.mark.parametrize("factor", [2.3, 3, 4.8, 5, 15])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(("channel_count", "dtype"), [(1, "f4"), (3, "f4"), (3, "u1"), (4, "f8")])
def test_long_overlapping_filters_match_ref(isa, factor, mode, channel_count, dtype):
    """An odd `factor` gives a cubic filter taps of weight 0, which must not propagate a NaN."""
    x = make_random_array((round(37 * factor), round(41 * factor), channel_count), dtype)
    if x.dtype.kind == "f":
        x[int(20.5 * factor), int(18.5 * factor)] = np.nan
    op = migx.op("resize", mode=mode, sizes=(37, 41), axes=(0, 1), antialias=True)
    assert op.plan([x]).kernel == ("image_vertical_first" if dtype == "u1" else "stages(taps, taps)")
    assert_resize_matches_ref(migx.op("resize", mode=mode, sizes=[37], axes=[0], antialias=True), x)
    assert_resize_matches_ref(op, x)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 7, 9, 16, 21, 70])
def test_nearest_upsampling_copies_pixels_of_any_size(channel_count, dtype, isa):
    for input_shape, sizes in [((5, 7), (10, 14)), ((3, 90), (7, 117)), ((9, 150), (4, 450)), ((3, 4, 33), (5, 9, 70))]:
        x = make_random_array((2, *input_shape, channel_count), dtype)
        op = migx.op("resize", sizes=sizes, axes=range(1, len(input_shape) + 1))
        assert op.plan([x]).kernel == "nearest_copy"
        assert_same_bits(op.run([x]), run_reference(op, x))
        assert_plan_valid(op, [x], migx.Device(tiles=3, tile_bytes=16 << 10))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("channel_count", [48, 70, 1030])
def test_many_channels_last_at_any_scale(channel_count, mode, dtype, isa):
    x = channels_last(make_random_array((1, channel_count, 3, 100 if channel_count < 1000 else 6), dtype))
    for scale in (0.4, 1.3, 3):
        op = migx.op("resize", mode=mode, scales=(1, 1, 2, scale))
        assert op.plan([x]).kernel == "fused_channels_last"
        assert_close(op.run([x]), run_reference(op, x), 4)
        assert_same_on_every_device(op, x)


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("size", [(23, 131), (20, 100), (8, 80), (13, 67), (9, 31), (11, 230)])
def test_uint8_images_match_ref(size, channel_count, isa):
    op = migx.op("resize", mode="linear", sizes=size, axes=(0, 1))
    x = np.random.default_rng(0).integers(0, 256, (40, 200, channel_count), np.uint8)
    if min(size) >= MIN_FIXED_POINT_SIDE:
        assert op.plan([x]).kernel == "image_vertical_first"
    elif channel_count == 1 or isa != "baseline":  # a vector must hold two pixels
        assert op.plan([x]).kernel == "fused_vertical_first"
    assert_resize_matches_ref(op, x)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "u1"])
@pytest.mark.parametrize("channel_count", [16, 48, 53, 100, 131])
@pytest.mark.parametrize(("mode", "size"), [("linear", (7, 301)), ("cubic", (5, 47)), ("linear", (3, 11))])
def test_strips_of_many_channels(mode, size, channel_count, dtype, isa):
    op = migx.op("resize", mode=mode, sizes=(1, channel_count, *size))
    x = channels_last(np.abs(50 * make_random_array((1, channel_count, 4, 60))).clip(0, 255).astype(dtype))
    if dtype in ("f4", "f8"):  # the baseline and sanitized builds omit the f2 and u1 variants
        assert op.plan([x]).kernel == "fused_channels_last"
    assert_resize_matches_ref(op, x)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize(
    ("input_shape", "sizes"), [((7, 7), (14, 14)), ((12, 9, 12), (3, 2, 3)), ((4, 5, 6), (8, 9, 13))]
)
def test_many_small_planes(input_shape, sizes, mode, isa):
    op, x = migx.op("resize", mode=mode, sizes=(2, 37, *sizes)), make_random_array((2, 37, *input_shape))
    if sizes[-1] > input_shape[-1]:
        assert op.plan([x]).kernel == "fused_horizontal_first"
    assert_close(op.run([x]), run_reference(op, x), 4)
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], migx.Device(tiles=3))


@given(st.data())
def test_maps_and_volumes_of_every_dtype_match_ref(isa, data):
    """Covers the fused kernels, skipped planes, gradients with empty windows and NaN propagation."""
    dtype = data.draw(st.sampled_from(["f4", "f4", "f8", "f2", "u1", "u2", "i2"]))
    input_shape = data.draw(st.tuples(st.integers(2, 70), st.integers(4, 90)) | st.tuples(*[st.integers(4, 18)] * 3))
    sizes = [max(1, round(n * data.draw(st.sampled_from([0.2, 0.5, 0.9, 1.3, 2, 3.7])))) for n in input_shape]
    x = make_random_array(
        (1, data.draw(st.sampled_from([1, 3, 3, 5, 50] if max(input_shape) < 12 else [1, 3, 5])), *input_shape), dtype
    )
    if x.dtype.kind == "f":
        x.flat[x.size // 2] = data.draw(st.sampled_from([0, np.nan]))
    x = channels_last(x) if data.draw(st.booleans()) else x
    options = {"mode": data.draw(st.sampled_from(["nearest", "linear", "cubic"])), "sizes": (*x.shape[:2], *sizes)}
    op = migx.op("resize", **options)
    assert_resize_matches_ref(op, x)
    assert_same_on_every_device(op, x)
    assert_plan_valid(op, [x], migx.Device(tiles=3))
    if x.dtype.kind == "f":
        gradient, dy = migx.op("resize_grad", **options), make_random_array(options["sizes"], dtype, 1)
        assert_close(
            gradient.run([dy, x]), run_reference(gradient, dy, x), 4 * max(1, dy.size / x.size, 4 ** len(input_shape))
        )
