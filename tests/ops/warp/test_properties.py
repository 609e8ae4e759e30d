"""Random warps and splines against `ref`."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import migx
from migx.ops.warp.filters import BORDER_MODES
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import (
    DEVICES,
    assert_close,
    assert_plan_valid,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.warp import make_warp_call
from tests.helpers.warps import assert_warp_matches_ref

seeds = st.integers(0, 2**32)
many_examples = settings(max_examples=3 * settings().max_examples)


@many_examples
@given(seeds)
def test_warps_match_ref(isa, seed):
    assert_warp_matches_ref(*make_warp_call(seed))


@given(seeds)
def test_plans_are_valid_and_give_the_same_bits(isa, seed):
    op, *args = make_warp_call(seed)
    assert_same_on_every_device(op, *args)
    if args[0].dtype != bool:
        assert_plan_valid(op, [args[0].copy("K"), *args[1:]], DEVICES[2])


@given(seeds)
def test_a_nan_reaches_only_the_outputs_that_weigh_it(isa, seed):
    op, t, *positions = make_warp_call(seed)
    t = np.where(np.random.default_rng(seed).random(t.shape) < 0.02, np.nan, make_random_array(t.shape)).astype("f4")
    attributes = {"mode": "cubic" if op.mode == "cubic" else "linear", "border_value": [np.nan]}
    op, positions = migx.op(op.name, **op.reflect() | attributes), [np.round(item * 2) / 2 for item in positions]
    if op.name == "warp":
        positions = [positions[0][..., : len(op.axes), :]]
    assert_warp_matches_ref(op, t, *positions)
    assert_same_on_every_device(op, t, *positions)


@given(seeds)
def test_extreme_coordinates_affect_only_their_points(isa, seed):
    op, t, *_ = make_warp_call(seed)
    rng, rank = np.random.default_rng(seed), len(op.axes)
    op = migx.op("remap", **{name: value for name, value in op.reflect().items() if name != "size"})
    coordinates = rng.uniform(0, 9, (rank, *[7] * rank))
    is_extreme = rng.random(coordinates.shape) < 0.1
    extreme = np.where(
        is_extreme, rng.choice([np.nan, np.inf, -np.inf, 1e300, -(2.0**63), 2.0**31], is_extreme.shape), coordinates
    )
    actual, expected = (np.moveaxis(op.run([t, item]), op.axes, range(rank)) for item in (extreme, coordinates))
    assert_same_bits(actual[~is_extreme.any(0)], expected[~is_extreme.any(0)])
    assert np.isfinite(actual.astype(float)).all()


@given(seeds, st.integers(0, 5), st.sampled_from(["float32", "float64", "int16"]))
def test_separable_splines_match_ref(isa, seed, order, dtype):
    rng = np.random.default_rng(seed)
    t = make_random_array(rng.choice([10, 11, 40, 70], rng.integers(1, 4)), dtype, seed)
    axes = rng.permutation(t.ndim)[: rng.integers(1, 4)].tolist()
    border_mode = str(rng.choice(BORDER_MODES[1:]))
    operators = [
        migx.op("spline_filter", axes=axes, order=order, border_mode=str(rng.choice(["mirror", "reflect"]))),
        migx.op("pad_borders", axes=axes, width=13, border_mode=str(rng.choice(BORDER_MODES[:5]))),
        migx.op(
            "spline_resample", axes=axes, order=order, sizes=rng.integers(1, 90, len(axes)), border_mode=border_mode,
            shifts=rng.normal(0, 9, len(axes)), steps=rng.normal(1, 1, len(axes)), max_positions=[np.inf] * len(axes),
            border_value=3, padding=4 * (border_mode in ("wrap", "replicate")),
        ),
    ]  # fmt: skip
    for op in operators:
        expected = run_reference(op, t)
        assert_close(op.run([t]), expected, 10 * np.abs(expected.astype(float)).max())
