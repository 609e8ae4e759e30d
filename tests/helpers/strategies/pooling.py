"""Random pooling calls."""

import functools

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import DTYPES, FLOAT_DTYPES, SMALL_INTEGER_DTYPES, channels_last, make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.strategies import seeds

POOLING_MODES = ["average", "max", "lpnorm"]
# Calls that span several blocks and tiles. Together they select every stage method.
LARGE_POOLINGS = [
    ((2, 5, 90, 130), {"lengths": (3, 3), "stride": (2, 2), "padding": (1, 1)}),
    ((3, 70, 7, 7), {"lengths": (5, 5), "padding": (2, 2)}),
    ((1, 2, 150, 170), {"lengths": (31, 25), "padding": (15, 3), "dilations": (1, 2)}),
    ((1, 2, 40_000), {"lengths": (5,), "stride": (3,), "padding": (4, 9), "in_dilations": (2,), "out_pads": (2, 1)}),
    ((2, 2, 30_000), {"lengths": (700,), "stride": (2,)}),
    ((1, 3, 20, 30, 40), {"lengths": (3, 2, 4), "stride": (2, 1, 3), "ceil_mode": True}),
    ((3, 45, 7, 9, 8), {"lengths": (2, 3, 2), "stride": (2, 2, 2), "padding": (0, 1, 3)}),
    ((2, 70, 18, 12), {"lengths": (11, 9), "padding": (4, 4)}),
    ((4, 40, 30, 33), {"dyn_global": True}),
]


def _draw_input(draw, spatial_shape, dtype):
    x = make_random_array(
        (draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 9, 20])), *spatial_shape), dtype, draw(seeds)
    )
    if dtype in FLOAT_DTYPES and draw(st.booleans()):
        x = np.round(x.astype("f8")).astype(dtype) + dtype.type(0)  # ties
        x.flat[:: max(7, x.size // 4)] = np.nan
    return channels_last(x) if draw(st.booleans()) else x


@st.composite
def poolings(draw, modes=POOLING_MODES, dtypes=None, has_long_windows=False):
    """Draw a pooling operator and its input."""
    mode, rank = draw(st.sampled_from(modes)), draw(st.integers(1, 2 if has_long_windows else 3))
    dtype = draw(
        st.sampled_from(dtypes or (DTYPES if mode == "max" else FLOAT_DTYPES + SMALL_INTEGER_DTYPES))
        | st.just(FLOAT_DTYPES[0])
    )

    def draw_tuple(values, count=rank):
        return draw(st.tuples(*[st.sampled_from(values)] * count))

    spatial_shape = draw_tuple(
        [30, 47, 75] if has_long_windows else [[1, 5, 16, 33, 100], [1, 2, 7, 17, 35], [1, 3, 6, 9]][rank - 1]
    )
    attributes = {"mode": mode}
    if mode == "max" and draw(st.booleans()):
        attributes |= {"with_indices": True, "storage_order": draw(st.sampled_from(["row", "column"]))}
    if mode == "lpnorm":
        attributes["lp_order"] = draw(st.integers(1, 4))
    window_type = draw(st.sampled_from(["sliding"] * 5 + ["adaptive", "global"]))
    if window_type == "adaptive":
        op = migx.op("adaptive_pooling", output_size=draw_tuple([None, 1, 2, 3, 7, 20]), **attributes)
    elif window_type == "global":
        op = migx.op("pooling", dyn_global=True, **attributes)
    else:
        padding_mode = draw(st.sampled_from(["not_set"] * 4 + ["valid", "same_upper", "same_lower"]))
        op = migx.op(
            "pooling",
            lengths=draw_tuple([2, 17, 25, 30, 70] if has_long_windows else [1, 2, 3, 4, 7]),
            stride=draw_tuple([1, 1, 2, 9, 30] if has_long_windows else [1, 1, 2, 3, 5]),
            dilations=draw_tuple([1, 1, 1, 2, 3]),
            in_dilations=draw_tuple([1, 1, 1, 1, 2, 3]),
            padding=draw_tuple([0, 1, 20] if has_long_windows else [0, 0, 1, 2, 5], 2 * rank)
            if padding_mode == "not_set"
            else (),
            out_pads=draw_tuple([0, 0, 0, 2], 2 * rank) if draw(st.booleans()) else (),
            padding_mode=padding_mode,
            ceil_mode=draw(st.booleans()),
            count_include_pad=mode == "average" and draw(st.booleans()),
            **attributes,
        )
        counts = [op.compute_window(axis, size).window_count for axis, size in enumerate(spatial_shape)]
        assume(min(counts) > 0 and np.prod(counts) < 1500)
    return op, _draw_input(draw, spatial_shape, dtype)


@st.composite
def torch_poolings(draw, modes=POOLING_MODES):
    """Draw a pooling operator, its input and the equivalent PyTorch function."""
    functions = import_optional("torch").nn.functional
    mode, rank = draw(st.sampled_from(modes)), draw(st.integers(1, 3))

    def draw_tuple(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    x = make_random_array((2, draw(st.sampled_from([1, 5, 17])), *draw_tuple(9, 20)), seed=draw(seeds))
    name, with_indices = f"{('avg', 'max', 'lp')[POOLING_MODES.index(mode)]}_pool{rank}d", mode == "max"
    options = {"return_indices": True} if with_indices else {}
    if mode != "lpnorm" and draw(st.booleans()):
        op = migx.op("adaptive_pooling", mode=mode, output_size=draw_tuple(1, 12), with_indices=with_indices)
        return op, x, functools.partial(getattr(functions, f"adaptive_{name}"), output_size=op.output_size, **options)
    kernel, stride, ceil_mode = draw_tuple(1, 5), draw_tuple(1, 4), mode != "lpnorm" and draw(st.booleans())
    attributes = {}
    if mode == "lpnorm":
        options["norm_type"] = 2
    else:
        options["padding"] = attributes["padding"] = tuple(draw(st.integers(0, k // 2)) for k in kernel)
        if mode == "max":
            options["dilation"] = attributes["dilations"] = draw_tuple(1, 2)
        else:
            options["count_include_pad"] = attributes["count_include_pad"] = draw(st.booleans())
    op = migx.op(
        "pooling",
        mode=mode,
        lengths=kernel,
        stride=stride,
        ceil_mode=ceil_mode,
        with_indices=with_indices,
        **attributes,
    )
    pool = functools.partial(
        getattr(functions, name),
        kernel_size=kernel if rank > 1 else kernel[0],
        stride=stride,
        ceil_mode=ceil_mode,
        **options,
    )
    return op, x, pool


@st.composite
def model_poolings(draw):
    """Draw square windows on planes several vectors wide, as in common models. The fused kernels handle these."""
    kernel, mode = draw(st.sampled_from([2, 3, 4, 5, 7, 13])), draw(st.sampled_from(POOLING_MODES[:2]))
    op = migx.op(
        "pooling",
        mode=mode,
        lengths=(kernel,) * 2,
        stride=(draw(st.sampled_from([1, 1, 2, 3])),) * 2,
        dilations=(draw(st.sampled_from([1, 1, 2])) if kernel < 7 else 1,) * 2,
        padding=draw(st.tuples(*[st.integers(0, kernel // 2)] * 4)),
        with_indices=mode == "max" and draw(st.booleans()),
    )
    return op, _draw_input(draw, (draw(st.integers(13, 30)), draw(st.integers(13, 90))), FLOAT_DTYPES[0])


@st.composite
def single_element_poolings(draw):
    """Draw windows that contain at most one input element, whose maxima `nearest_copy` can compute."""
    # Input size, kernel size, dilation, input dilation and leading padding.
    kinds = [(3, 2, 3, 1, 1), (3, 2, 3, 1, 2), (6, 2, 3, 2, 0), (6, 2, 3, 2, 1), (5, 1, 1, 1, 0), (40, 1, 1, 1, 0)]
    axes = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3))
    spatial_shape, kernel, dilations, in_dilations, before = zip(*axes, strict=True)
    op = migx.op(
        "pooling",
        mode=draw(st.sampled_from(["max", "max", "average"])),
        lengths=kernel,
        stride=[draw(st.sampled_from([1, 2, 9])) for _ in axes],
        dilations=dilations,
        in_dilations=in_dilations,
        padding=(*before, *[0] * len(axes)),
    )
    assume(np.prod(spatial_shape) < 2000)
    return op, _draw_input(draw, spatial_shape, draw(st.sampled_from(FLOAT_DTYPES)))
