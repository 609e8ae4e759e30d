import numpy as np
import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import DEVICES, assert_plan_valid, assert_same_bits, run_reference


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize("shape", [(2, 3, 9), (3, 20, 40, 41), (1, 2, 4, 5, 6), (1, 2, 3, 4, 3, 4)])
def test_unpool_restores_maxima_at_their_indices(shape, dtype, is_channels_last):
    x = channels_last(make_random_array(shape, dtype)) if is_channels_last else make_random_array(shape, dtype)
    values, indices = migx.max_pool(x, 3, 2, 1, out_pads=1, return_indices=True)
    expected = np.zeros(shape, dtype)
    expected.flat[indices[indices >= 0]] = x.flat[indices[indices >= 0]]
    assert_same_bits(migx.max_unpool(values, indices.astype("i4"), 3, 2, 1, output_size=shape[2:]), expected)
    op = migx.op("max_unpool", lengths=(3,) * len(shape[2:]), output_size=shape[2:])
    args = migx.max_pool(x, 3, 2, 1, return_indices=True)
    assert op.plan(args).kernel == "unpool"
    assert_same_bits(op.run(args), expected)
    assert_plan_valid(op, args, DEVICES[1])


@pytest.mark.parametrize("apply_layout", [np.copy, channels_last])
def test_indices_may_cross_planes_and_the_last_duplicate_wins(apply_layout):
    x, indices = make_random_array((2, 3, 4, 4)), np.random.default_rng(0).integers(0, 150, (2, 3, 4, 4))
    op = migx.op("max_unpool", lengths=(2, 2))
    assert op.plan([apply_layout(x), indices]).kernel == "unpool_across_planes"
    assert_same_bits(op.run([apply_layout(x), indices]), run_reference(op, x, indices))


@pytest.mark.parametrize("index", [-2, 4, 2**63 - 1, -(2**63)])
def test_out_of_range_index_is_reported(index):
    with pytest.raises(migx.ArgumentError, match=rf"indices: expected values in \[0, 4\), got {index}"):
        migx.max_unpool([[[1.0, 2.0]]], [[[0, index]]], 2, 2)
