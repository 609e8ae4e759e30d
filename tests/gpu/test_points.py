"""`grid_sample`, deformable attention and their gradients, against `ref`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import as_tuple, channels_last, make_random_array
from tests.helpers.assertions import assert_close, assert_rounded, assert_same_bits, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.gpu import compile_kernels, download, run_on_gpu, run_operator, to_gpu, torch
from tests.helpers.strategies.sampling import (
    EXTREME_VALUES,
    FLOATS,
    attention_calls,
    grid_calls,
    make_coordinates,
    make_gradient_call,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes NaN with NumPy
few_examples = settings(max_examples=settings.default.max_examples // 12)
LEVEL_SIZES = [(3, 4), (2, 1)]


def assert_matches_ref(op, *args):
    actual = run_on_gpu(op, *args)
    if args[0].dtype.kind in "iu":
        assert_rounded(actual, np.nan_to_num(run_reference(op, args[0].astype("f8"), *args[1:])), args[0].dtype)
        return
    for result, expected in zip(as_tuple(actual), as_tuple(run_reference(op, *args)), strict=True):
        magnitudes = np.abs(expected.astype("f8"))
        assert_close(result, expected, 4 + magnitudes[np.isfinite(magnitudes)].max(initial=0))


def crop_grid_call(call):
    """The interpreter runs one tap of one block at a time."""
    op, x, grid = call
    image_count, channel_count = (1, 3) if op.mode == "cubic" else (2, 9)
    return op, x[:image_count, :channel_count], grid[:image_count, *[slice(5)] * (grid.ndim - 2)]


def crop_attention_call(call):
    op, value, locations, weights = call
    op = migx.op(op.name, level_sizes=op.level_sizes, point_counts=[count % 3 for count in op.point_counts])
    points = np.s_[:1, :7, :2, : sum(op.point_counts)] if op.point_counts else np.s_[:1, :7, :2, :, :2]
    return op, value[:1, :, :2], locations[points], weights[points]


def make_attention_call(dtype="f4", channel_count=3, query_count=5, image_count=2):
    shape = image_count, query_count, 1, 2
    value = make_random_array((image_count, 14, 1, channel_count), dtype)
    op = migx.op("deformable_attention", level_sizes=LEVEL_SIZES, point_counts=(1, 1))
    return op, value, make_coordinates((*shape, 2), "f4", 0, -0.25, 1.25), make_random_array(shape)


def make_grid_call(dtype="f4", channel_count=3, point_count=5, **attributes):
    grid = make_coordinates((1, 1, point_count, 2), "f4", 0, -1.25, 1.25)
    return migx.op("grid_sample", **attributes), make_random_array((1, channel_count, 3, 4), dtype), grid


@few_examples
@given(grid_calls().map(crop_grid_call))
def test_grid_sample_matches_ref(call):
    assert_matches_ref(*call)


@few_examples
@given(grid_calls(FLOATS).map(crop_grid_call), st.sampled_from(["both", "t", "grid"]))
def test_grid_sample_gradient_matches_ref(call, wrt):
    assert_matches_ref(*make_gradient_call(*call, wrt=wrt))


@settings(max_examples=settings.default.max_examples // 20)
@given(attention_calls().map(crop_attention_call))
def test_attention_and_its_gradient_match_ref(call):
    assert_matches_ref(*call)
    assert_matches_ref(*make_gradient_call(*call))


@pytest.mark.parametrize(
    "call",
    [
        make_grid_call("f2", 9, 130),
        make_grid_call(point_count=0),
        make_grid_call(channel_count=0),
        make_attention_call("f2", 70, 9, 1),
        make_attention_call(query_count=0),
    ],
)
def test_several_blocks_and_no_blocks(call):
    assert_matches_ref(*call)
    assert_matches_ref(*make_gradient_call(*call))


def test_a_volume_matches_ref():
    op = migx.op("grid_sample", padding_mode="reflection", align_corners=True)
    call = op, make_random_array((1, 2, 2, 3, 5)), make_coordinates((1, 2, 3, 4, 3), "f4", 0, -4, 4)
    assert_matches_ref(*call)
    assert_matches_ref(*make_gradient_call(*call))


def test_channels_last_is_kept():
    op, x, grid = make_grid_call()
    for call_op, *args in (op, channels_last(x), grid), make_gradient_call(op, channels_last(x), grid, wrt="t"):
        assert_matches_ref(call_op, *args)
        assert run_operator(call_op, [*map(to_gpu, args)]).stride(1) == 1


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_extreme_coordinates_match_ref(mode, padding_mode):
    """In float64, as `ref` is. Beyond 2**53 pixels, it has no accurate reflection or padded cubic taps."""
    is_accurate = padding_mode == "zeros" or (padding_mode == "border" and mode != "cubic")
    values = [x for x in EXTREME_VALUES if is_accurate or not 2**53 < abs(x) < np.inf]
    grid = np.array([*values, *np.arange(-3, 3, 0.125)]).reshape(1, -1, 1)
    call = migx.op("grid_sample", mode=mode, padding_mode=padding_mode), make_random_array((1, 2, 4), "f8"), grid
    assert_matches_ref(*call)
    assert_matches_ref(*make_gradient_call(*call))


@pytest.mark.parametrize("padding_mode", ["border", "reflection"])
def test_huge_coordinates_read_only_their_plane(padding_mode):
    x, grid = np.float32([[[1] * 3, [2] * 3]]), np.float32([[[1e38], [-1e38], [2**31], [-(2**63)]]])
    actual = run_on_gpu(migx.op("grid_sample", mode="cubic", padding_mode=padding_mode), x, grid)
    assert_close(actual, x[..., :1].repeat(4, 2))


def test_extreme_locations_match_ref():
    op, value, locations, weights = make_attention_call(query_count=len(EXTREME_VALUES), image_count=1)
    locations[0, :, 0, 1, 0] = EXTREME_VALUES  # no position overflows in a level of width 1
    assert_matches_ref(op, value, locations, weights)
    assert_matches_ref(*make_gradient_call(op, value, locations, weights))


def test_integer_samples_at_extreme_coordinates_match_the_cpu():
    op, x, grid = make_grid_call("i2")
    grid[0, 0, :3, 0] = np.nan, np.inf, 3e38
    assert_same_bits(run_on_gpu(op, x, grid)[..., :3], op.run([x, grid])[..., :3])


def test_non_finite_gradients_reach_only_their_support():
    op, dy, x, grid = make_gradient_call(*make_grid_call(channel_count=4, point_count=12), wrt="t")
    dy[0, 0, 0, :3], dy[0, 1, 0, :3], dy[0, 2, 0, :3] = np.nan, np.inf, -np.inf
    dy[0, 3, 0] = [np.inf, -np.inf] * 6
    assert_matches_ref(op, dy, x, grid)


@pytest.mark.parametrize(("dtype", "exponent"), [("f4", 120), ("f8", 1000)])
def test_each_image_has_its_own_fixed_point_scale(dtype, exponent):
    op, dy, *args = make_gradient_call(*make_attention_call(dtype))
    factors = np.array([2.0**exponent, 2.0 ** (20 - exponent)], dtype)[:, None, None]
    actual = run_on_gpu(op, dy * factors, *args)[0] / factors[..., None]
    assert_close(actual, run_reference(op, dy, *args)[0], 4)


def test_the_largest_terms_on_one_pixel_do_not_overflow():
    op, shape = migx.op("deformable_attention_grad", level_sizes=[(1, 1)]), (1, 127, 1, 1, 1)
    dy, weights = np.full(shape[:3], 3e38, "f4"), np.full(shape, 1.99 * 2.0**-20, "f4")
    dvalue = run_on_gpu(op, dy, np.zeros((1, 1, 1, 1), "f4"), np.full((*shape, 2), 0.5, "f4"), weights)[0]
    assert dvalue.item() == pytest.approx(127 * 3e38 * 1.99 * 2.0**-20, 1e-6)


def test_the_input_gradient_does_not_depend_on_the_order_of_points():
    op, dy, x, grid = make_gradient_call(*make_grid_call(point_count=200), wrt="t")
    assert_same_bits(run_on_gpu(op, dy[..., ::-1], x, grid[:, :, ::-1]), run_on_gpu(op, dy, x, grid))


@pytest.mark.parametrize("name", ["grid_sample", "deformable_attention"])
def test_functions_and_custom_operators_take_gpu_tensors(name, monkeypatch):
    is_grid = name == "grid_sample"
    call = make_grid_call() if is_grid else make_attention_call(image_count=1)
    gradient_op, dy, *arrays = make_gradient_call(*call)
    expected = call[0].run(arrays), *gradient_op.run([dy, *arrays])
    dy, tensors = to_gpu(dy), [to_gpu(array).requires_grad_() for array in arrays]
    args, options = (tensors, {}) if is_grid else ([tensors[0], LEVEL_SIZES, *tensors[1:]], {"point_counts": (1, 1)})
    results = getattr(migx, name)(*args, **options), *getattr(migx, f"{name}_grad")(dy, *args, **options)
    migx_torch = import_optional("migx.torch")
    monkeypatch.setattr("migx.torch.operators.execution.is_gpu_tensor", torch.is_tensor)
    monkeypatch.setattr("migx.torch.operators.execution.get_cache_entry", None)  # the CPU's path would call it
    y = getattr(migx_torch, name)(*args, **options)
    for actual, array in zip((*results, y, *torch.autograd.grad(y, tensors, dy)), expected * 2, strict=True):
        assert actual.device == dy.device
        assert_close(download(actual), array, 10)


def test_kernels_compile():
    calls = (
        "[(migx.op('grid_sample', mode='nearest', padding_mode='border'), np.zeros((1, 1, 4), 'u1'),"
        " np.zeros((1, 5, 1))),"
        " (migx.op('grid_sample_grad', mode='cubic', padding_mode='reflection', wrt='t'),"
        " *[np.zeros((1, 1, 1))] * 3),"
        " (migx.op('grid_sample_grad', wrt='grid'), *[np.zeros((1, 1, 1, 1, 1), 'f4')] * 2,"
        " np.zeros((1, 1, 1, 1, 3), 'f4')),"
        " (migx.op('deformable_attention_grad', level_sizes=[(2, 2)]), np.zeros((1, 3, 32), 'f2'),"
        " np.zeros((1, 4, 1, 32), 'f2'), np.zeros((1, 3, 1, 1, 4, 2), 'f4'), np.zeros((1, 3, 1, 1, 4), 'f4'))]"
    )
    kernel_names = {"sample_points", "differentiate_points", "scatter_points", "find_exponents", "convert_sums"}
    assert compile_kernels(calls) == kernel_names
