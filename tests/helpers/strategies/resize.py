"""Random resizes."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import migx
from migx.ops.resize.resize import COORDINATE_MODES, CROP_MODE, MODES, NEAREST_MODES
from tests.helpers.arrays import DTYPES, FLOAT_DTYPES, SMALL_INTEGER_DTYPES, make_random_array
from tests.helpers.strategies import seeds


@st.composite
def resizes(draw, dtypes=None):
    mode, rank = draw(st.sampled_from(("nearest", "linear", "cubic", *MODES))), draw(st.integers(1, 4))
    dtypes = dtypes or (DTYPES if mode == "nearest" else FLOAT_DTYPES + SMALL_INTEGER_DTYPES)
    lengths = st.sampled_from([[1, 7, 33, 300], [1, 3, 17, 70], [1, 3, 8, 21], [1, 2, 3, 9]][rank - 1])
    x = make_random_array(
        draw(st.tuples(*[lengths] * rank)), draw(st.sampled_from(dtypes) | st.just(dtypes[0])), draw(seeds)
    )
    axis_order = draw(st.permutations(range(rank)))
    x = np.ascontiguousarray(x.transpose(axis_order)).transpose(np.argsort(axis_order))
    axes = draw(st.lists(st.integers(0, rank - 1), unique=True))
    count = len(axes) or rank
    attributes = {
        "mode": mode,
        "axes": [axis - rank * (axis % 2) for axis in axes],
        "nearest_mode": draw(st.sampled_from(NEAREST_MODES)),
        "coordinate_transformation_mode": draw(st.sampled_from(COORDINATE_MODES)),
        "cubic_coeff_a": draw(st.sampled_from([-0.75, -0.5])),
        "antialias": mode != "nearest" and draw(st.booleans()),
        "exclude_outside": draw(st.booleans()),
    }
    if draw(st.booleans()):
        attributes["scales"] = draw(st.tuples(*[st.sampled_from([0.1, 0.5, 0.7, 1, 1.3, 2, 3.75])] * count))
    else:
        if x.dtype in FLOAT_DTYPES and draw(st.booleans()):  # with scales, rounding decides which weights are 0
            x.flat[:: max(11, x.size // 3)] = np.nan
        attributes["sizes"] = draw(st.tuples(*[lengths | st.integers(1, 12)] * count))
        attributes["keep_aspect_ratio_policy"] = draw(st.sampled_from(["stretch"] * 4 + ["not_larger", "not_smaller"]))
    if attributes["coordinate_transformation_mode"] == CROP_MODE:
        attributes["roi"] = draw(st.tuples(*[st.sampled_from([-0.25, 0, 0.125, 0.5, 0.875, 1, 1.5])] * (2 * count)))
        attributes["extrapolation_value"] = draw(st.sampled_from([0, -7.5, 1e9, np.nan]))
    op = migx.op("resize", **attributes)
    output_shape = op.compute_shape([migx.Shape.of(x)]).lens
    assume(max(output_shape) < 1200 and np.prod(output_shape) < 100_000)
    return op, x
