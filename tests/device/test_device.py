from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array, make_random_boxes
from tests.helpers.assertions import assert_same_bits
from tests.helpers.environment import run_python
from tests.helpers.strategies.roi import make_roi_call

ROI_ALIGN, *ROI_ARGS = make_roi_call((1, 64, 50, 76), 200, (7, 7), sampling_ratio=2).forward


def test_device_context_is_thread_local():
    default = migx.current_device()
    with migx.Device(tiles=3) as outer, ThreadPoolExecutor(1) as pool:
        with migx.Device(tiles=5) as inner:
            assert migx.current_device() == inner
        assert migx.current_device() == outer
        assert pool.submit(migx.current_device).result() == default
    assert migx.current_device() == default


@pytest.mark.parametrize("arguments", [{"tiles": 0}, {"threads": -1}, {"tile_bytes": 1.5}, {"threads": 10**6}])
def test_invalid_device_arguments_raise(arguments):
    with pytest.raises(migx.ArgumentError, match=next(iter(arguments))):
        migx.Device(**arguments)


def test_default_thread_count_follows_omp_num_threads():
    assert run_python("print(migx.Device().threads)", OMP_NUM_THREADS="1") == "1\n"


def test_plan_is_balanced_and_fits_its_tiles():
    device = migx.Device(tiles=8, tile_bytes=624 * 1024)
    plan = ROI_ALIGN.plan(ROI_ARGS, device)
    assert (plan.tiles_used, plan.balance > 0.9, plan.peak_scratch <= device.tile_bytes) == (8, True, True)
    assert "8 of 8 tiles" in str(plan)


@pytest.mark.parametrize("threads", [3, 100])
def test_work_stealing_runs_every_vertex(threads):
    x = ROI_ARGS[0].repeat(8, axis=1)
    expected = migx.max_pool(x, 3)
    with migx.Device(tiles=150, threads=threads):
        for _ in range(5):
            assert_same_bits(migx.max_pool(x, 3, out=np.full_like(expected, np.nan)), expected)


def run_each_operator(seed):
    x, (rois, index) = make_random_array((1, 24, 60 + seed, 70), seed=seed), make_random_boxes(40, (60, 70), seed=seed)
    crops = migx.roi_align(x, rois, index, 7, 1.0)
    return (
        crops,
        migx.roi_align_grad(crops, rois, index, x, 1.0),
        *migx.max_pool(x, 3, 2, return_indices=True),
        migx.average_pool(x, 11),
        migx.interpolate(x, 1.7, "cubic"),
        migx.nms(rois, x[0, 0, 0, :40], 0.3),
    )


def test_concurrent_calls_match_serial_calls():
    x, *boxes = ROI_ARGS
    expected_crops, expected_outputs = ROI_ALIGN.run(ROI_ARGS), [run_each_operator(seed) for seed in range(6)]

    def check_shared_launch(sign):
        np.testing.assert_array_equal(ROI_ALIGN.run([sign * x, *boxes]), sign * expected_crops)

    def check_each_operator(iteration):
        if iteration % 50 == 0:
            migx.empty_cache()
        assert_same_bits(run_each_operator(iteration % 6), expected_outputs[iteration % 6])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_shared_launch, [1, -1] * 16))
        list(pool.map(check_each_operator, range(240)))


def test_parallel_call_works_after_fork():
    code = """
        import signal
        x = np.ones((8, 64, 64, 64), np.float32)
        def are_results_correct():
            with migx.Device(threads=2):
                crops = migx.roi_align(x, [[0, 0, 30, 30]] * 99, [0] * 99, 7, 1.0)
                return crops.mean().round(3) == migx.max_pool(x, 3).min() == 1
        are_results_correct()
        if not os.fork():
            signal.alarm(20)
            os._exit(int(not are_results_correct()))
        print(os.wait()[1], are_results_correct())
    """
    assert run_python(code) == "0 True\n"
