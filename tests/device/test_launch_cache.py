import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import migx
from migx.device import launch_cache
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits
from tests.helpers.strategies.roi import make_roi_call

ROI_ALIGN, *ROI_ARGS = make_roi_call((1, 64, 50, 76), 200, (7, 7), sampling_ratio=2).forward
BOX, BATCH_INDEX = np.float32([[1, 1, 6, 6]]), np.array([0])
FUNCTIONS = {
    "interpolate": lambda x: migx.interpolate(x, 1.5, "cubic"),
    "interpolate to new sizes": lambda x: migx.interpolate(x, size=(x.shape[3], 9), mode="linear"),
    "max_pool": lambda x: migx.max_pool(x, 3, 2),
    "average_pool_grad": lambda x: migx.average_pool_grad(x, x, 3, padding=1),
    "max_pool_grad": lambda x: migx.max_pool_grad(x, x, 3, padding=1),
    "adaptive_average_pool": lambda x: migx.adaptive_average_pool(x, 3),
    "roi_align": lambda x: migx.roi_align(x, BOX, BATCH_INDEX, 2, 1.0),
}


def record_calls(monkeypatch, owner, method_name):
    """Return a list that gains an item on each call of the method."""
    calls, method = [], getattr(owner, method_name)
    monkeypatch.setattr(owner, method_name, lambda *args: calls.append(args) or method(*args))
    return calls


def test_cached_launch_does_not_retain_box_values():
    x, rois, index = (np.copy(arg) for arg in ROI_ARGS)
    first = migx.roi_align(x, rois, index, 3, 1.0)
    rois[:] = rois[::-1]
    assert_same_bits(migx.roi_align(x, rois, index, 3, 1.0), first[::-1])


def test_cache_keeps_one_oversized_launch_without_evicting_small_ones(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_TABLE_BYTES", 1000)
    migx.empty_cache()
    for key, size in [("small", 10), ("oversized", 2000), ("later", 10), ("larger", 3000), ("last", 10)]:
        launch_cache.put_cache_entry(key, types.SimpleNamespace(table_bytes=size))
    cached_keys = [
        key for key in ("small", "oversized", "later", "larger", "last") if launch_cache.get_cache_entry(key)
    ]
    assert cached_keys == ["small", "later", "larger", "last"]
    migx.empty_cache()


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_new_shape_constructs_no_operator_and_adds_one_entry(function, monkeypatch):
    migx.empty_cache()
    constructions = record_calls(monkeypatch, migx.Operation, "__post_init__")
    for width in range(10, 20):
        function(make_random_array((1, 2, 8, width), "f4"))
    assert (len(constructions), len(launch_cache._entries)) == (1, 10)


def test_cycle_of_1024_shapes_is_validated_once(monkeypatch):
    migx.empty_cache()
    validations = record_calls(monkeypatch, migx.ops.Pooling, "compute_shape")
    with migx.Device(threads=1):
        for size in [*range(1, 1025)] * 2:
            migx.max_pool(np.ones((1, 1, size), np.float32), 1)
    assert len(validations) == 1024


def test_cached_operator_does_not_skip_checks_of_sizes_or_option_types():
    migx.interpolate(np.ones((1, 3, 20, 20), np.float32), 2)
    with pytest.raises(migx.ArgumentError, match="needs axes"):
        migx.interpolate(np.ones((1, 20, 20, 3), np.float32), 2)
    with pytest.raises(migx.DTypeError, match="scale_factor"):
        migx.interpolate(np.ones((1, 3, 21, 20), np.float32), True)
    migx.max_pool(np.ones((1, 1, 5), np.float32), 4)
    with pytest.raises(migx.ShapeError, match="to fit a kernel of 4"):
        migx.max_pool(np.ones((1, 1, 3), np.float32), 4)


def test_second_run_precomputes_tables_within_the_byte_limit(monkeypatch):
    op, device = migx.op("resize", sizes=[40, 50], mode="cubic"), migx.Device(threads=1)
    monkeypatch.setattr(launch_cache, "MAX_TABLE_BYTES", 200_000)
    migx.empty_cache()
    for width in range(20, 60):
        arrays, launch = op.get_or_create_launch([make_random_array((30, width), "f4")], device)
        byte_counts = []
        for _ in range(3):
            launch.run(arrays)
            byte_counts.append(launch.table_bytes)
        assert byte_counts[0] < byte_counts[1] == byte_counts[2]
        assert launch_cache._table_bytes == sum(entry.table_bytes for entry in launch_cache._entries.values())
        assert 0 < launch_cache._table_bytes <= 200_000
    assert len(launch_cache._entries) < 40


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_threads_may_run_a_launch_while_one_precomputes_its_tables(function):
    with ThreadPoolExecutor(4) as pool:
        for width in range(300, 305):
            x = make_random_array((1, 4, 200, width), "f4")
            results = list(pool.map(function, [x] * 4))
            migx.empty_cache()
            expected = function(x)
            for actual in results:
                assert_same_bits(actual, expected)
