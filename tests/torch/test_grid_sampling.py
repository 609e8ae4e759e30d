"""`F.grid_sample` gives PyTorch's values, strides, errors and derivatives under migx."""

import functools
import itertools
import random

import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import assert_transparent, make_tensor, restride, run_with_gradients

torch = import_optional("torch")
F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("takes_slower_calls")
MODES, PADDING_MODES = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
OPTIONS = list(itertools.product(MODES, PADDING_MODES, [False, True]))
DTYPES = [torch.float32, torch.float64]


def bind_options(mode="bilinear", padding_mode="zeros", align_corners=False):
    return functools.partial(F.grid_sample, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def make_inputs(rank=2, channel_count=3, dtype=torch.float32):
    x = make_tensor((2, channel_count, *(4, 5, 7)[-rank:]), dtype)
    return x, make_tensor((2, *(3, 6, 5)[-rank:], rank), dtype, 2)


def run_forward(call, *inputs):
    return (call(*inputs),)


def assert_handled(call, inputs, label="", **options):
    name = f"grid_sampler_{inputs[0].ndim - 2}d"
    handled_names = assert_transparent(lambda: run_with_gradients(call, inputs, **options), label)
    assert handled_names == {name, f"{name}_backward"}, f"{label}: {migx.torch.report()}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d"])
def test_op_info_samples(name, dtype):
    import_optional("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    [info] = [info for info in op_db if info.name == name]
    samples = [sample for sample in info.sample_inputs("cpu", dtype) if sample.input.numel() < 100_000]
    assert samples
    for sample in samples:
        grid, *args = sample.args
        call = functools.partial(
            lambda x, grid, args, kwargs: info.op(x, grid, *args, **kwargs), args=args, kwargs=sample.kwargs
        )
        assert_handled(call, (sample.input, grid), sample.summary())


@pytest.mark.parametrize("rank", [2, 3])
def test_every_stride_pattern_and_output_mask(rank):
    for seed in range(80):
        rng = random.Random(seed)
        batch_size, dtype = rng.choice([1, 2]), rng.choice(DTYPES)
        x = make_tensor((batch_size, rng.choice([1, 3, 17]), *rng.choices([1, 2, 5], k=rank)), dtype, seed)
        grid = make_tensor((batch_size, *rng.choices([1, 3, 6], k=rank), rank), dtype, seed + 1)
        inputs = restride(x, seed), restride(grid, seed + 1)
        call, make_gradient = bind_options(*rng.choice(OPTIONS)), functools.partial(restride, seed=seed + 2)
        run = functools.partial(run_with_gradients, call, inputs, make_gradient, rng.choice([[0], [1], [0, 1]]))
        assert len(assert_transparent(run, f"seed {seed}")) == 2 or inputs[0].numel() > run()[0].numel(), seed


@pytest.mark.parametrize("rank", [2, 3])
def test_views_are_handled(rank):
    x, grid = make_inputs(rank, 20)
    channels_last_x, flow = x.movedim(1, -1).contiguous().movedim(-1, 1), grid.movedim(-1, 1).contiguous()
    for x_view in (x[:, 2:11], x[:1].expand_as(x), x[..., ::2], channels_last_x, channels_last_x[:, 2:11]):
        for grid_view in (flow.movedim(1, -1), grid[:1].expand_as(grid), grid[:, ::2]):
            assert_handled(bind_options(), (x_view, grid_view), make_gradient=lambda dy: dy[:1, :1].expand_as(dy))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rank", [2, 3])
def test_ties_and_kinks_follow_pytorch_rounding(rank, dtype):
    """Sample each pixel's centre and edge, and the adjacent floating-point values, over several reflections."""
    for (mode, padding_mode, align_corners), width in itertools.product(OPTIONS, [1, 7, 12, 37]):
        positions = torch.arange(-8 * width, 10 * width, dtype=torch.float64) / 2
        values = (2 * positions / max(width - 1, 1) - 1 if align_corners else (2 * positions + 1) / width - 1).to(dtype)
        values = torch.cat([values, values.nextafter(values + 1), values.nextafter(values - 1)])
        grid = torch.full((1, *[1] * (rank - 1), len(values), rank), 0.13, dtype=dtype)
        grid[..., 0] = values
        call = bind_options(mode, padding_mode, align_corners)
        assert_handled(call, (make_tensor((1, 1, *[3] * (rank - 1), width), dtype), grid), f"{call}, width {width}")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("rank", [2, 3])
def test_non_finite_values_give_pytorch_results(rank, value):
    for options, channel_count, index in itertools.product(OPTIONS, [3, 9], range(3)):
        x, grid = make_inputs(rank, channel_count)
        x, grid = x.movedim(1, -1).contiguous().movedim(-1, 1), (2 * grid).round() / 2  # taps of weight 0
        dy = make_tensor((*x.shape[:2], *grid.shape[1:-1]))
        (x, grid, dy)[index][0, 0, ..., 0] = value
        run = functools.partial(run_with_gradients, bind_options(*options), (x, grid), lambda _, dy=dy: dy)
        if index == 1 and options[1] != "zeros":  # PyTorch's own backward pass can crash for these coordinates
            run = functools.partial(run_forward, bind_options(*options), x, grid)
        assert_transparent(run, f"{options}, {channel_count} channels, tensor {index}")


@pytest.mark.parametrize("scale", [1e3, 1e5, 1e7, 1e12, 1e37])
@pytest.mark.parametrize("rank", [2, 3])
def test_huge_coordinates_give_pytorch_results(rank, scale):
    x, grid = make_inputs(rank)
    for options in OPTIONS:
        assert_transparent(functools.partial(run_with_gradients, bind_options(*options), (x, grid * scale)), options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_dtypes_fall_back(dtype):
    assert not assert_transparent(lambda: run_with_gradients(bind_options(), make_inputs(dtype=dtype)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, grid: torch.grid_sampler_2d(x, grid.double(), 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x.long(), grid.long(), 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x, grid[:1], 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x, grid[..., :1], 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x, grid[0], 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x[:, :, :0], grid, 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x[:0], grid[:0], 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x, grid[:, :0], 0, 0, False),
        lambda x, grid: torch.grid_sampler_2d(x, grid[:0], 0, 0, False),
        lambda x, grid: torch.grid_sampler_3d(x, grid, 0, 0, False),
    ],
)
def test_invalid_and_empty_calls_fall_back(call):
    assert not assert_transparent(lambda: run_forward(call, *make_inputs()))


def compute_second_derivatives(call, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    gradients = torch.autograd.grad(call(*inputs).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)


def compute_per_sample_gradients(call, inputs):
    compute_gradient = torch.func.grad(lambda x, grid: call(x[None], grid[None]).square().sum())
    return (torch.func.vmap(compute_gradient)(*inputs),)


def run_under_autocast(call, inputs):
    with torch.autocast("cpu"):
        return run_with_gradients(call, [x.bfloat16() for x in inputs])


def modify_result_in_place(call, inputs):
    return run_with_gradients(lambda *inputs: call(*inputs).mul_(2), inputs)


@pytest.mark.parametrize(
    "transform", [compute_second_derivatives, compute_per_sample_gradients, run_under_autocast, modify_result_in_place]
)
@pytest.mark.parametrize("rank", [2, 3])
def test_autograd_features_are_unchanged(rank, transform):
    x, grid = make_inputs(rank, 9)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert len(assert_transparent(lambda: transform(bind_options(), (x, grid)))) == 2


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_forward_mode_is_unchanged():
    assert assert_transparent(lambda: torch.func.jvp(bind_options(), make_inputs(), make_inputs()))


@pytest.mark.parametrize(
    ("padding_mode", "value"), [("border", torch.nan), ("reflection", torch.nan), ("reflection", torch.inf)]
)
def test_gradient_of_a_nan_position_stays_in_migx(padding_mode, value):
    """PyTorch's own kernel crashes."""
    grid = torch.zeros(1, 9, 9, 2)
    grid[0, 4, 4, 0] = value
    with migx.torch.enabled():
        _, dx, dgrid = run_with_gradients(
            lambda x, grid: F.grid_sample(x, grid, "bilinear", padding_mode, False), [make_tensor((1, 3, 8, 8)), grid]
        )
    assert dx.isnan().any()
    assert dgrid[0, :4].isfinite().all()
