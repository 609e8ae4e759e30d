import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import FLOAT_DTYPES, channels_last, make_random_array
from tests.helpers.assertions import (
    DEVICES,
    assert_close,
    assert_plan_valid,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.resize import resizes


@given(resizes(FLOAT_DTYPES))
def test_gradient_matches_ref(isa, call):
    op, x = call
    gradient = migx.op("resize_grad", **op.reflect())
    dy = make_random_array(op.compute_shape([migx.Shape.of(x)]).lens, x.dtype, 1)
    scale = 4 * np.abs(run_reference(gradient, np.ones(dy.shape), x.astype("f8"))).max(initial=1)
    assert_close(gradient.run([dy, x]), run_reference(gradient, dy, x), scale)
    assert_same_on_every_device(gradient, dy, x)
    assert_plan_valid(gradient, [dy, x], DEVICES[1])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("channel_count", [17, 64])
def test_unread_inputs_get_zero_gradient(channel_count, mode, isa):
    x, dy = channels_last(make_random_array((2, channel_count, 21, 25))), make_random_array((2, channel_count, 5, 7))
    gradient = migx.op("resize_grad", sizes=dy.shape, mode=mode)
    assert_close(gradient.run([dy, x], np.full_like(x, np.nan)), run_reference(gradient, dy, x), 4)


def test_gradient_of_a_large_scale_stays_accurate(isa):
    dy = np.full((1, 1, 2, 1_000_000), 0.1, np.float32)
    np.testing.assert_allclose(migx.interpolate_grad(dy, dy[..., :2], size=dy.shape), 50_000, rtol=1e-5)
