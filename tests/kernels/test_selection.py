"""Each kernel and stage method has a call that selects it, with 4, 8 or 16 float32 lanes.

Most rules compare the channel count with the lane count, so the calls have at most 3 channels or 48.
"""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import DEVICES, assert_close, assert_same_bits, assert_same_on_every_device, run_reference
from tests.helpers.strategies.roi import make_roi_call


def make_input(shape, is_channels_last=False, seed=0):
    x = make_random_array(shape, seed=seed)
    return channels_last(x) if is_channels_last else x


def make_resize_call(x, size, **attributes):
    return migx.op("resize", sizes=size, axes=(2, 3), **attributes), x


def make_pooling_call(x, **attributes):
    return migx.op("pooling", **attributes), x


def make_max_gradient_call(x, with_indices=False, **window):
    y, indices = migx.op("pooling", mode="max", with_indices=True, **window).run([x])
    op = migx.op("pooling_grad", mode="max", with_indices=with_indices, **window)
    return op, make_input(y.shape, seed=1), x, *([indices] if with_indices else [])


def make_unpool_call(crosses_planes):
    values, indices = migx.max_pool(make_input((2, 3, 8, 10)), 2, 2, return_indices=True)
    return migx.op("max_unpool", lengths=(2, 2), stride=(2, 2)), values, indices[:, ::-1] if crosses_planes else indices


def make_roi_align_call(channel_count, is_channels_last=False):
    flags = is_channels_last, is_channels_last
    return make_roi_call((2, channel_count, 20, 24), 6, (3, 4), channels_last_flags=flags, sampling_ratio=2)


SIGNALS = make_input((2, 3, 300))
PLANAR = make_input((1, 2, 24, 200))
FEW_CHANNELS_LAST = make_input((1, 3, 20, 24), is_channels_last=True)
MANY_CHANNELS_LAST = make_input((1, 48, 9, 11), is_channels_last=True)
ROTATION = np.array([[0.8, 0.6, -3], [-0.6, 0.8, 9]])
STRIDE_2 = {"lengths": (3, 3), "stride": (2, 2)}
MAX_WITH_INDICES = {"mode": "max", "with_indices": True}

# Pairs of a kernel name and a function that returns an operator and its inputs.
CASES = [
    ("nearest_copy", lambda: make_resize_call(PLANAR, (48, 400), mode="nearest")),
    ("fused_horizontal_first", lambda: make_resize_call(PLANAR, (48, 400), mode="linear")),
    ("fused_vertical_first", lambda: make_resize_call(PLANAR, (11, 90), mode="linear")),
    ("fused_channels_last", lambda: make_resize_call(MANY_CHANNELS_LAST, (18, 22), mode="linear")),
    ("fused_argmax", lambda: make_pooling_call(PLANAR, **STRIDE_2, **MAX_WITH_INDICES)),
    ("fused_argmax_channels_last", lambda: make_pooling_call(MANY_CHANNELS_LAST, **STRIDE_2, **MAX_WITH_INDICES)),
    ("stages(taps)", lambda: make_pooling_call(SIGNALS, lengths=(3,))),
    ("stages(taps, taps)", lambda: make_resize_call(PLANAR, (7, 45), mode="cubic", antialias=True)),
    ("stages(box_reduce)", lambda: make_pooling_call(MANY_CHANNELS_LAST, dyn_global=True)),
    ("stages(contiguous_reduce)", lambda: make_pooling_call(PLANAR, dyn_global=True)),
    ("stages(contiguous_reduce)", lambda: make_pooling_call(FEW_CHANNELS_LAST, dyn_global=True)),
    ("stages(van_herk)", lambda: make_pooling_call(SIGNALS, mode="max", lengths=(31,))),
    (
        "global_split into stages(contiguous_reduce)",
        lambda: make_pooling_call(make_input((1, 1, 520, 530)), dyn_global=True),
    ),
    (
        "global_split into stages(box_reduce)",
        lambda: make_pooling_call(make_input((1, 48, 80, 80), is_channels_last=True), dyn_global=True),
    ),
    ("max_grad_recompute after fused_argmax", lambda: make_max_gradient_call(PLANAR, **STRIDE_2)),
    (
        "max_grad_recompute after fused_argmax_channels_last",
        lambda: make_max_gradient_call(MANY_CHANNELS_LAST, **STRIDE_2),
    ),
    ("max_grad_recompute after stages(van_herk)", lambda: make_max_gradient_call(SIGNALS, lengths=(31,))),
    ("max_grad_indexed", lambda: make_max_gradient_call(PLANAR, with_indices=True, **STRIDE_2)),
    ("unpool", lambda: make_unpool_call(crosses_planes=False)),
    ("unpool_across_planes", lambda: make_unpool_call(crosses_planes=True)),
    ("warp_nearest", lambda: (migx.op("warp", mode="nearest"), PLANAR, ROTATION)),
    ("warp_points", lambda: (migx.op("warp", mode="cubic"), PLANAR, ROTATION)),
    ("warp_channels", lambda: (migx.op("warp", mode="cubic"), FEW_CHANNELS_LAST, ROTATION)),
    ("warp_bilinear", lambda: (migx.op("warp"), FEW_CHANNELS_LAST, ROTATION)),
    ("warp_bilinear", lambda: (migx.op("warp"), np.eye(24, dtype="u1"), np.eye(2, 3))),
    ("planar", lambda: make_roi_align_call(3).forward),
    ("row_cache", lambda: make_roi_align_call(48).forward),
    ("channels_last", lambda: make_roi_align_call(48, is_channels_last=True).forward),
    ("backward_planar", lambda: make_roi_align_call(3).backward),
    ("backward", lambda: make_roi_align_call(48).backward),
]


@pytest.mark.parametrize(("kernel", "make_call"), CASES, ids=[kernel for kernel, _ in CASES])
def test_kernel_is_selected_and_matches_ref(kernel, make_call, isa):
    op, *args = make_call()
    plan = op.plan(args)
    assert plan.kernel == kernel
    assert f"kernel {kernel}" in str(plan)
    is_exact = op.name == "max_unpool" or (op.name in ("pooling", "resize") and op.mode in ("max", "nearest"))
    actual, expected = op.run(args), run_reference(op, *args)
    if is_exact:
        assert_same_bits(actual, expected)
    else:
        assert_close(actual, expected, 4)


@pytest.mark.parametrize(("kernel", "make_call"), CASES, ids=[kernel for kernel, _ in CASES])
def test_selection_is_device_independent(kernel, make_call, isa):
    op, *args = make_call()
    assert {op.plan(args, device).kernel for device in DEVICES} == {kernel}


@pytest.mark.parametrize(
    ("x", "window", "kernels"),
    [
        (PLANAR, {"lengths": (3, 3), "padding": (1, 1)}, ("fused_sliding", "fused_sliding", "fused_stride1")),
        (PLANAR, {"lengths": (5, 5), "stride": (3, 3)}, ("fused_sliding", "fused_sliding", "stages(taps, taps)")),
        (
            SIGNALS,
            {"lengths": (5,), "stride": (4,), "padding": (3,)},
            ("stages(taps)", "strided_windows", "stages(taps)"),
        ),
    ],
)
@pytest.mark.parametrize("mode", ["average", "max"])
def test_kernel_depends_on_instruction_set(x, window, kernels, mode, isa):
    op = migx.op("pooling", mode=mode, **window)
    assert op.plan([x]).kernel == kernels[["baseline", "avx2", "avx512"].index(isa)]
    assert_close(op.run([x]), run_reference(op, x), 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("kernel_size", "stride"), [(2, 3), (3, 2), (3, 3), (6, 2), (7, 2), (9, 9), (23, 4)])
@pytest.mark.parametrize("mode", ["average", "max"])
def test_strided_signals_match_ref(mode, kernel_size, stride, dtype, isa):
    x = make_random_array((1, 3, 1001), dtype)
    x[0, 1, 500] = np.nan
    op = migx.op("pooling", mode=mode, lengths=(kernel_size,), stride=(stride,), padding=(1,))
    assert_close(op.run([x]), run_reference(op, x), 4)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("seed", range(40))
def test_sliding_kernels_match_ref_on_every_device(seed, isa):
    rng = np.random.default_rng(seed)
    shape = rng.choice([9, 20, 61, 700]), rng.integers(8, 40)
    shape = shape[::-1] if seed % 4 else (rng.integers(300, 3000),)
    kernel = rng.integers(2, 9, len(shape))
    window = {"lengths": kernel, "stride": rng.integers(1, 5, len(shape)), "padding": rng.integers(0, kernel)}
    op = migx.op("pooling", mode=["average", "max"][seed // 4 % 2], **window)
    x = make_input((2, 3, *shape), seed=seed)
    if seed % 5 == 0:
        x.flat[seed] = np.nan
    actual = op.run([x])
    assert_close(actual, run_reference(op, x), 4)
    for device in DEVICES:
        with device:
            assert_same_bits(op.run([x]), actual)


def test_channels_last_volume_fuses_rows_and_columns_only(isa):
    x = make_input((1, 48, 8, 40, 40), is_channels_last=True)
    op = migx.op("resize", sizes=(4, 38, 30), axes=(2, 3, 4), mode="linear")
    assert_close(op.run([x]), run_reference(op, x), 4)
