"""How sizes, scales, axes and roi are interpreted and validated."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.ops.resize.resize import CROP_MODE
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_resize_matches_ref, assert_same_bits, run_reference


def test_no_scale_or_size_returns_a_copy():
    x = make_random_array((4, 5))
    assert_same_bits(migx.interpolate(x, mode="cubic"), x)
    assert not np.shares_memory(migx.interpolate(x), x)


def test_sizes_from_an_instruction():
    program = migx.Program()
    module = program.get_main_module()
    size = module.add_parameter("size", migx.Shape("int64", (2,)))
    assert migx.interpolate(make_random_array((3, 4, 2)), size=size, axes=(0, 1)).shape.lens == (None, None, 2)
    assert program.run({"size": [5, 9]})[0].shape == (5, 9, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_factor": (1, np.inf, 1)}, "scale_factor: expected a positive, finite number, got inf"),
        ({"scale_factor": (1, 0, 1)}, "scale_factor: expected a positive"),
        ({"scale_factor": 2}, r"a single number needs axes"),
        ({"size": (2, 2)}, "size: expected one value for each of 3 axes"),
        ({"size": (2, -2, 3)}, "size: expected at least 0"),
        ({"size": 2, "axes": (0, -3)}, "repeated axis"),
        ({"size": 2, "axes": 3}, r"axes: expected values in \[-3, 3\)"),
        ({"size": 2, "scale_factor": 2, "axes": 0}, "got both"),
        ({"size": 10**6, "axes": (0, 1)}, "would need .* bytes"),
        ({"scale_factor": 1e300, "axes": 0}, "at most 2147483647 elements"),
        ({"roi": (0, 0, 0, 1, 1, 1)}, "roi=.* would be ignored"),
        ({"roi": (0, 1), "coordinate_transformation_mode": CROP_MODE}, "roi: expected 6 values"),
        ({"antialias": True}, "antialias=True would be ignored"),
        ({"mode": "quadratic"}, "mode: expected one of 'nearest', 'linear', 'cubic'"),
    ],
)
def test_invalid_argument_error_names_the_argument(options, message):
    with pytest.raises(migx.Error, match=message):
        migx.interpolate(make_random_array((4, 5, 3)), **options)


@pytest.mark.parametrize(
    ("size", "length", "roi", "mode", "index", "expected"),
    [
        (129, 129, (0.785, 1), "nearest", 28, 106),
        (80, 120, (1, -0.19), "linear", 100, 0),
        (31, 16, (1.3, -0.2), "linear", 3, 30),
        (10, 7, (1 / 3, 2 / 3), "nearest", 1, 3),
        (11, 4, (0.1 + 0.2, 0.45), "nearest", 1, 3),
    ],
)
def test_rounding_of_roi_does_not_change_ties(size, length, roi, mode, index, expected):
    options = {"coordinate_transformation_mode": CROP_MODE, "extrapolation_value": -1.0}
    op, x = migx.op("resize", mode=mode, sizes=(length,), roi=roi, **options), np.arange(size, dtype="f4")
    assert op.run([x])[index] == expected
    assert_resize_matches_ref(op, x)


@pytest.mark.parametrize("to_float", [float, np.float32])
@pytest.mark.parametrize("ratio", [(1, 5), (1, 3), (1, 10), (2, 3), (7, 10), (8, 5), (11, 10), (123, 1000)])
def test_scale_is_interpreted_as_a_simple_fraction(ratio, to_float):
    numerator, denominator = ratio
    x, scale = np.arange(3000, dtype=np.int32), to_float(numerator / denominator)
    expected = np.arange(3000 * numerator // denominator) * denominator // numerator
    op = migx.op("resize", scales=[scale], nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    for actual in (op.run([x]), run_reference(op, x)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("size", "scale", "expected"),
    [(2**24 + 1, 2, 2**25 + 2), (6_000_001, 3, 18_000_003), (2**25 + 1, 0.5, 2**24), (10_000_007, 0.7, 7_000_004)],
)
def test_length_from_a_scale_is_exact_on_a_long_axis(size, scale, expected):
    for value in (scale, np.float32(scale)):
        assert migx.op("resize", scales=[value]).compute_shape([migx.Shape("uint8", [size])]).lens == (expected,)


@given(st.integers(1, 100_000), st.integers(1, 100_000), st.sampled_from([float, np.float32]))
def test_scale_computed_from_two_lengths_gives_the_output_length(length, size, to_float):
    op = migx.op("resize", scales=[to_float(length / size)])
    assert op.compute_shape([migx.Shape("uint8", [size])]).lens == (length,)


def test_spatial_values_need_no_axes():
    assert migx.interpolate(make_random_array((2, 256, 4, 4)), size=(6, 7)).shape == (2, 256, 6, 7)
    assert migx.interpolate(make_random_array((2, 3, 4, 4, 4)), (1, 2, 3)).shape == (2, 3, 4, 8, 12)


@pytest.mark.parametrize("amount", [{"scale_factor": 0.5}, {"size": 8}, {"size": (8, 8)}, {"scale_factor": [2, 2]}])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_nhwc_batch_requires_axes(channel_count, amount):
    x = make_random_array((2, 16, 20, channel_count))
    for call in (lambda: migx.interpolate(x, **amount), lambda: migx.interpolate_grad(x, x, **amount)):
        with pytest.raises(migx.ArgumentError, match=r"axes=\(1, 2\)"):
            call()
    assert migx.interpolate(x, axes=(1, 2), **amount).shape[3] == channel_count


@pytest.mark.parametrize(("size", "scale", "expected"), [(2327, 2.7211, 6331), (100_001, 1.993, 199_301)])
def test_float64_scale_is_not_rounded_to_float32(size, scale, expected):
    assert migx.op("resize", scales=[scale]).compute_shape([migx.Shape("uint8", [size])]).lens == (expected,)
