"""What real code passes: views, unbatched inputs, uint8 images and the less common operators."""

import functools
import itertools
import random

import pytest

import migx
from tests.helpers.arrays import as_tuple
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import assert_transparent, make_tensor, restride, run_with_gradients

torch = import_optional("torch")
torchvision = import_optional("torchvision")
F = torch.nn.functional
BOXES = torch.tensor([[0, 1, 2, 9, 12.5], [1, 0, 0, 14, 7]])
CALLS = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (5, 3)),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (5, 3)),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (31, 9), mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (31, 9), mode="bicubic"),
    "lanczos": lambda x: F.interpolate(x, (31, 9), mode="lanczos", antialias=True),
    "roi_align": lambda x: torchvision.ops.roi_align(x, BOXES, 7),
}


def make_view(x, seed):
    """Return the values of `x` as a slice of a larger tensor, with some steps of 2, in a random order of axes."""
    rng = random.Random(seed)
    steps = [rng.choice([1, 1, 1, 2]) for _ in x.shape]
    margins = [rng.choice([0, 3]) for _ in x.shape]
    base = restride(x.new_zeros([n * step + m for n, step, m in zip(x.shape, steps, margins, strict=True)]), seed)
    return base[tuple(slice(m, None, step) for step, m in zip(steps, margins, strict=True))].copy_(x)


@pytest.mark.parametrize("name", CALLS)
def test_views_are_taken_forward_and_backward(name, takes_slower_calls):
    for seed in range(40):
        x = make_view(make_tensor((2, [3, 20][seed % 2], 21, 26)), seed)
        run = functools.partial(run_with_gradients, CALLS[name], [x], functools.partial(make_view, seed=seed + 1))
        assert len(assert_transparent(run, f"strides {x.stride()}, seed {seed}")) == 2, migx.torch.report()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", ["bilinear", "avg_pool", "roi_align"])
def test_crops_and_slices_are_not_copied(name, memory_format):
    """Only resizing reads a slice of the channels of a channels-last tensor in place."""
    slices_channels = name == "bilinear" or memory_format is torch.contiguous_format
    x = make_tensor((2, 72 if slices_channels else 64, 30, 40)).to(memory_format=memory_format)
    x = x[:, :64, 3:24, 5:31].requires_grad_()
    with migx.torch.enabled(), torch.profiler.profile(record_shapes=True) as profile:
        y = CALLS[name](x)
        if slices_channels and name != "roi_align":
            torch.autograd.grad(y, x, torch.cat([y, y], 1).detach()[:, 64:])
    copied_shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert copied_shapes == [[2, 64, 7, 7]] * (name == "roi_align" and not slices_channels)  # its result is transposed


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"])
def test_unbatched_pooling_is_taken(name, rank):
    pool, x = getattr(F, f"{name}{rank}d"), make_tensor((6, *[(300,), (21, 26), (7, 8, 9)][rank - 1]))
    assert len(assert_transparent(lambda: run_with_gradients(lambda x: pool(x, 2), [x]))) == 2
    assert assert_transparent(torch.no_grad()(lambda: as_tuple(pool(x, 2))))
    for view in map(functools.partial(make_view, x), range(15)):
        assert_transparent(functools.partial(run_with_gradients, lambda x: pool(x, 2), [view]), str(view.stride()))


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [*itertools.product(["bilinear", "bicubic"], [False, True]), ("lanczos", True), ("inter-area", False)],
)
def test_uint8_is_within_one_level_of_pytorch(mode, antialias):
    """Black and white noise overshoots the most."""
    handled_count = 0
    for seed in range(60):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape = rng.randint(1, 2), rng.choice([1, 3, 4]), rng.randint(40, 150), rng.randint(40, 150)
        x = torch.randint(0, 256, shape, generator=generator, dtype=torch.uint8)
        x = make_view((x > 127).byte() * 255 if seed % 2 else x, seed)
        x = x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)[None] if seed % 5 == 0 else x
        size = [rng.choice([n, *rng.sample(range(12, n if "area" in mode else 2 * n), 4)]) for n in shape[2:]]
        call = functools.partial(F.interpolate, x, size, mode=mode, antialias=antialias)
        handled_count += len(assert_transparent(lambda call=call: (call(),), f"seed {seed}", uint8_tolerance=1))
    assert handled_count >= 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 3, 700), (1, 1, 203), (5, 203)])
@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (2, 1), (9, 1), (3, 100)])
def test_maxima_of_signals_with_a_stride_of_1(kernel_size, dilation, shape, dtype):
    x = make_tensor(shape, dtype)
    x[..., 17] = torch.nan
    assert assert_transparent(lambda: (F.max_pool1d(x, kernel_size, 1, 0, dilation),))


def test_inter_area_is_taken_for_floats():
    assert assert_transparent(lambda: (F.interpolate(make_tensor(), (11, 17), mode="inter-area"),))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_unpool_is_taken(rank, takes_slower_calls):
    """Overlapping windows repeat indices."""
    x = make_tensor((2, 9, *[(301,), (21, 27), (7, 9, 9)][rank - 1]))
    values, indices = getattr(F, f"max_pool{rank}d")(x, 3, 2, 1, return_indices=True)
    unpool = functools.partial(getattr(F, f"max_unpool{rank}d"), kernel_size=3, stride=2, padding=1)
    for seed in range(15):
        views = make_view(values, seed), make_view(indices, seed + 1)
        assert assert_transparent(lambda views=views: (unpool(*views),), f"seed {seed}")
    assert assert_transparent(lambda: run_with_gradients(functools.partial(unpool, indices=indices), [values]))
    for index in -1, x[0, 0].numel() + 40:
        invalid = indices.clone()
        invalid.view(-1)[77] = index
        assert not assert_transparent(lambda invalid=invalid: (unpool(values, invalid),))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: F.avg_pool2d(make_tensor().long(), 2), "the dtype is int64; convert to float32 or float64"),
        (lambda: F.interpolate(torch.ones(1, 1, 28, 28), 50), "faster for one small plane; batch the calls"),
        (
            lambda: F.grid_sample(torch.ones(1, 1, 999, 999).mT, torch.zeros(1, 99, 99, 2), align_corners=True),
            "strides (998001, 998001, 1, 999); keep it contiguous",
        ),
    ],
)
def test_report_names_the_cause_and_the_remedy(call, reason):
    assert not assert_transparent(lambda: (call(),))
    assert reason in str(migx.torch.report())
