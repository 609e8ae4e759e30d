import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array, make_random_boxes
from tests.helpers.assertions import assert_close, assert_same_on_every_device, run_reference
from tests.helpers.strategies.roi import ROI_MODES

SCALES = (1 / 4, 1 / 8, 1 / 16, 1 / 32)


@pytest.mark.parametrize("apply_layout", [lambda x: x, channels_last])
@pytest.mark.parametrize("channel_count", [2, 19])
@pytest.mark.parametrize("mode", ROI_MODES)
def test_matches_ref(mode, channel_count, apply_layout, isa):
    levels = [
        apply_layout(make_random_array((2, channel_count, int(320 * s), int(512 * s)), "f8", k))
        for k, s in enumerate(SCALES)
    ]
    boxes, dy = make_random_boxes(30, (320, 512), 2, 1), make_random_array((30, channel_count, 2, 3), "f8")
    attributes = {"mode": mode, "output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scales": SCALES}
    forward, backward = migx.op("multiscale_roialign", **attributes), migx.op("multiscale_roialign_grad", **attributes)
    assert {vertex.level for vertex in forward.plan([*levels, *boxes]).vertices} >= {0, 1, 2}
    y = migx.multiscale_roi_align(levels, *boxes, (2, 3), SCALES, 2, aligned=True, mode=mode)
    assert_close(y, run_reference(forward, *levels, *boxes))
    gradients = migx.multiscale_roi_align_grad(dy, *boxes, levels, SCALES, 2, aligned=True, mode=mode)
    for actual, expected in zip(gradients, run_reference(backward, dy, *boxes, *levels), strict=True):
        assert_close(actual, expected, 10)
    assert_same_on_every_device(forward, *levels, *boxes)
    assert_same_on_every_device(backward, dy, *boxes, *levels)


def test_scales_must_match_the_levels():
    with pytest.raises(migx.Error, match="the finest first"):
        migx.multiscale_roi_align([make_random_array((1, 1, 4, 4))] * 2, [], [], 2, (0.25, 0.5))
    with pytest.raises(migx.Error, match="expected 6 inputs"):
        migx.multiscale_roi_align([make_random_array((1, 1, 4, 4))] * 2, [], [], 2, SCALES)
