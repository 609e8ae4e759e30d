"""Axes that are too long to store their taps, so that each block generates its own."""

import numpy as np
import pytest

import migx
from migx.geometry.resize_table import build_resize_table
from migx.ops.resize.resize import MODES
from migx.ops.separable import create_separable_launch
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_adjoint, assert_same_on_every_device

CASES = [
    *[(mode, {"scales": [0.9]}) for mode in MODES],
    ("linear", {"scales": [2]}),
    ("linear", {"sizes": [300_007], "coordinate_transformation_mode": "align_corners"}),
    ("cubic", {"scales": [1 / 3], "antialias": True, "exclude_outside": True}),
    ("cubic", {"scales": [1.5], "coordinate_transformation_mode": "half_pixel_symmetric"}),
    ("linear", {"sizes": [997], "antialias": True}),
    ("linear", {"sizes": [20], "antialias": True}),
    ("nearest", {"scales": [3], "coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}),
    ("linear", {"sizes": [250_000], "coordinate_transformation_mode": "tf_crop_and_resize", "roi": [-0.1, 1.2]}),
    ("linear", {"sizes": [250_000], "coordinate_transformation_mode": "tf_crop_and_resize", "roi": [0.9, 0.1]}),
]


def resize_with_stored_taps(op, x):
    [resize] = op.compute_axis_resizes(x.shape)
    filter_type = op.nearest_mode if op.mode == "nearest" else op.mode
    options = op.coordinate_transformation_mode, filter_type, op.antialias, op.cubic_coeff_a, op.exclude_outside
    table = build_resize_table(len(x), resize.output_size, resize.scale, *options, resize.roi, always_stores=True)
    inputs, shapes = [migx.arrays.Layout.from_array(x)], [migx.Shape(x.dtype, [resize.output_size])]
    return create_separable_launch(op.name, inputs, shapes, [0], [table], "sum", migx.Device()).run([x])


@pytest.mark.parametrize(("mode", "options"), CASES, ids=str)
def test_generated_taps_equal_stored_ones(mode, options):
    x, op = make_random_array((400_001,), "f8"), migx.op("resize", mode=mode, **options)
    assert op.build_axis_tables(x.shape)[0].nbytes == 0
    y = op.run([x])
    # Stored positions near 400,000 are rounded by 1e-10.
    np.testing.assert_allclose(y, resize_with_stored_taps(op, x), rtol=0, atol=1e-8)
    assert_same_on_every_device(op, x)
    dy, gradient = make_random_array(y.shape, "f8", 1), migx.op("resize_grad", **op.reflect())
    assert_adjoint(y, x, gradient.run([dy, x]), dy)
    assert_same_on_every_device(gradient, dy, x)


@pytest.mark.parametrize("name", ["resize", "resize_grad"])
@pytest.mark.parametrize("options", [{"scales": [0.9]}, {"sizes": [1_234_567_891]}])
def test_two_billion_samples_need_no_table(name, options):
    [table] = migx.op(name, mode="linear", **options).build_axis_tables([2 * 10**9])
    assert (table.nbytes, table.transpose().nbytes, table.max_tap_count) == (0, 0, 2)
