import migx
from migx.kernels.runtime import buffer_pool
from tests.helpers.assertions import assert_same_bits
from tests.helpers.strategies.roi import make_roi_call

ROI_ALIGN, *ROI_ARGS = make_roi_call((1, 64, 50, 76), 200, (7, 7), sampling_ratio=2).forward


def test_live_view_is_not_overwritten_by_later_calls():
    first = ROI_ALIGN.run(ROI_ARGS)
    view, expected = first[3:], first[3:].copy()
    del first
    for _ in range(3):
        ROI_ALIGN.run([-ROI_ARGS[0], *ROI_ARGS[1:]])
    migx.empty_cache()
    assert_same_bits(view, expected)


def test_memory_is_reused_and_can_be_freed():
    migx.empty_cache()
    assert len({ROI_ALIGN.run(ROI_ARGS).ctypes.data for _ in range(4)}) == 1
    assert buffer_pool.get_free_bytes() > 0
    migx.empty_cache()
    assert buffer_pool.get_free_bytes() == 0
