"""Random point-sampling calls. Coordinates are dyadic, so that every dtype puts them on the same side of each kink."""

import numpy as np
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES, SMALL_INTEGER_DTYPES, channels_last, make_random_array
from tests.helpers.strategies import seeds

CHANNEL_COUNTS = st.sampled_from([1, 2, 3, 8, 17, 32, 70, 130])
FLOATS = st.sampled_from(FLOAT_DTYPES[:1] * 3 + FLOAT_DTYPES)
SMALL_INTEGERS = st.sampled_from(SMALL_INTEGER_DTYPES)
EXTREME_VALUES = [np.nan, np.inf, -np.inf, 6e4, -6e4, 3e38, -3e38, 2.0**31, -(2.0**31), 2.0**63]


def make_coordinates(shape, dtype, seed, low, high):
    return (np.random.default_rng(seed).integers(32 * low, 32 * high, shape, endpoint=True) / 32).astype(dtype)


def insert_extreme_values(array, seed=0):
    rng, array = np.random.default_rng(seed), array.copy("K")
    is_extreme = rng.random(array.shape) < 0.1
    with np.errstate(over="ignore"):
        array[is_extreme] = rng.choice(EXTREME_VALUES, is_extreme.sum())
    return array


@st.composite
def grid_calls(draw, dtypes=FLOATS | SMALL_INTEGERS):
    """Return a forward operator, x and the grid."""
    rank, batch_size = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.integers(1, 3))
    sizes = st.tuples(*[st.sampled_from([1, 2, 3, 5, 9] + [40] * (rank < 3))] * rank)
    x = make_random_array((batch_size, draw(CHANNEL_COUNTS), *draw(sizes)), draw(dtypes), draw(seeds))
    grid_dtype = draw(FLOATS) if x.dtype != np.float64 else x.dtype
    grid = make_coordinates(
        (batch_size, *draw(sizes), rank), grid_dtype, draw(seeds), *draw(st.sampled_from([(-1, 1), (-4, 4)]))
    )
    if draw(st.booleans()):
        grid = np.moveaxis(np.ascontiguousarray(np.moveaxis(grid, -1, 1)), 1, -1)
    op = migx.op(
        "grid_sample",
        mode=draw(st.sampled_from(["nearest", "linear", "linear", "cubic"])),
        padding_mode=draw(st.sampled_from(["zeros", "border", "reflection"])),
        align_corners=draw(st.booleans()),
    )
    return op, channels_last(x) if draw(st.booleans()) else x, grid


@st.composite
def attention_calls(draw):
    """Return a forward operator, the value, the locations and the weights."""
    sizes = draw(st.lists(st.tuples(*[st.sampled_from([1, 2, 5, 12])] * 2), min_size=1, max_size=5))
    counts = draw(st.none() | st.lists(st.integers(0, 7), min_size=len(sizes), max_size=len(sizes)))
    batch_size, head_count = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 8]))
    points = (sum(counts),) if counts else (len(sizes), draw(st.sampled_from([1, 3, 4, 70])))
    shape = batch_size, draw(st.sampled_from([1, 7, 45])), head_count, *points
    value_shape = batch_size, sum(h * w for h, w in sizes), head_count, draw(CHANNEL_COUNTS.filter(lambda n: n < 100))
    value = make_random_array(value_shape, draw(FLOATS), draw(seeds))
    dtype = draw(st.sampled_from([value.dtype, np.dtype("f4")]))
    locations = make_coordinates((*shape, 2), dtype, draw(seeds), -0.25, 1.25)
    weights = make_random_array(shape, dtype, draw(seeds))
    return migx.op("deformable_attention", level_sizes=sizes, point_counts=counts or ()), value, locations, weights


@st.composite
def column_calls(draw):
    """Return a forward operator, x, the offset and optionally the mask."""
    attributes = {name: draw(st.tuples(*[st.integers(1, 3)] * 2)) for name in ("kernel_shape", "strides", "dilations")}
    op = migx.op(
        "deform_columns",
        origin=draw(st.tuples(*[st.integers(-2, 1)] * 2)),
        offset_groups=draw(st.sampled_from([1, 1, 2, 3])),
        **attributes,
    )
    sizes, dtype, batch_size = st.tuples(*[st.sampled_from([1, 2, 7, 19])] * 2), draw(FLOATS), draw(st.integers(1, 2))
    x = make_random_array((batch_size, op.offset_groups * draw(CHANNEL_COUNTS), *draw(sizes)), dtype, draw(seeds))
    shape = batch_size, op.offset_groups * np.prod(op.kernel_shape), *draw(sizes)
    offset = make_coordinates((shape[0], 2 * shape[1], *shape[2:]), dtype, draw(seeds), -2, 2)
    return op, x, offset, *[make_random_array(shape, dtype, draw(seeds))] * draw(st.booleans())


def make_gradient_call(op, *args, **attributes):
    """Return the gradient operator of a forward call, and its inputs."""
    shape = op.compute_shape([*map(migx.Shape.of, args)])
    inputs = [make_random_array(shape.lens, shape.dtype, 1), *args]
    if op.name == "deform_columns":
        inputs.insert(1, make_random_array(args[0].shape, args[0].dtype, 2))
    return migx.op(f"{op.name}_grad", **op.reflect(), **attributes), *inputs


forward_calls = grid_calls() | attention_calls() | column_calls()
gradient_calls = st.one_of(
    st.tuples(grid_calls(FLOATS), st.sampled_from(["both", "t", "grid"])).map(
        lambda pair: make_gradient_call(*pair[0], wrt=pair[1])
    ),
    (attention_calls() | column_calls()).map(lambda call: make_gradient_call(*call)),
)
