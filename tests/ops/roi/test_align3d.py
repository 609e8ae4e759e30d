import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import channels_last, make_random_array, make_random_boxes
from tests.helpers.assertions import (
    DEVICES,
    assert_adjoint,
    assert_close,
    assert_plan_valid,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies import seeds
from tests.helpers.strategies.roi import ROI_MODES

sides = st.tuples(*[st.sampled_from([2, 5, 19])] * 3)
bins = st.tuples(*[st.integers(1, 3)] * 3)


@given(sides, bins, st.sampled_from([1, 18]), st.sampled_from(ROI_MODES), st.integers(0, 2), st.booleans(), seeds)
def test_matches_ref(isa, spatial_shape, bins, channel_count, mode, ratio, is_channels_last, seed):
    x = make_random_array((2, channel_count, *spatial_shape), "f8", seed)
    dy = make_random_array((3, channel_count, *bins), "f8", seed + 1)
    x, boxes = channels_last(x) if is_channels_last else x, make_random_boxes(3, spatial_shape, 2, seed)
    attributes = dict(zip(["output_depth", "output_height", "output_width"], bins, strict=True))
    attributes |= {"mode": mode, "sampling_ratio": ratio}
    forward, backward = migx.op("roialign3d", **attributes), migx.op("roialign3d_grad", **attributes)
    y = migx.roi_align(x, *boxes, bins, 1.0, ratio, aligned=True, mode=mode)
    assert_close(y, run_reference(forward, x, *boxes))
    assert_close(forward.run([x.astype("f4"), *boxes]), y.astype("f4"))
    dx = migx.roi_align_grad(dy, *boxes, x, 1.0, ratio, aligned=True, mode=mode)
    assert_close(dx, run_reference(backward, dy, *boxes, x), 10)
    assert_adjoint(y, x, dx, dy)
    assert_same_on_every_device(backward, dy, *boxes, x)
    assert_plan_valid(forward, [x, *boxes], DEVICES[1], row_operand="output")
    assert_plan_valid(backward, [dy, *boxes, x], DEVICES[1], row_operand="input")


def test_pixel_aligned_box_is_a_crop():
    x = make_random_array((1, 2, 6, 7, 8))
    actual = migx.roi_align(x, [[1, 2, 3, 5, 5, 5]], [0], (2, 3, 4), 1.0, aligned=True)
    np.testing.assert_array_equal(actual, x[..., 3:5, 2:5, 1:5])
