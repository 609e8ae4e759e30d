"""Under `migx.torch`, a caller sees PyTorch's values, strides, errors and autograd behaviour."""

import functools
import os
import random

import pytest

import migx
from tests.helpers.arrays import as_tuple
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import assert_transparent, restride

torch = import_optional("torch")
torchvision = import_optional("torchvision")
F = torch.nn.functional
CASE_COUNT = int(os.environ.get("MIGX_EXAMPLES", 150))


def run_with_gradient(call, x, make_gradient=torch.clone):
    """`detach` keeps the strides of `x`."""
    leaf = x.detach().requires_grad_(x.is_floating_point())
    results = call(leaf)
    results = results if isinstance(results, tuple) else (results,)
    if not leaf.requires_grad:
        return results
    dy = torch.randn(results[0].shape, generator=torch.Generator().manual_seed(1)).to(x.dtype)
    return (*results, *torch.autograd.grad(results[0], leaf, make_gradient(dy)))


def draw_call(rng, operator_name, lengths):
    rank = len(lengths)
    if operator_name in ("max", "avg"):
        kernel = rng.randint(1, 3)
        options = {"kernel_size": kernel, "stride": rng.randint(1, 3), "padding": rng.randint(0, kernel // 2)}
        options["ceil_mode"] = rng.random() < 0.5
        if operator_name == "max":
            # PyTorch's own gradient writes out of bounds if a dilated window holds no element.
            options |= {"return_indices": rng.random() < 0.5, "dilation": rng.choice([1, 1, min(2, *lengths)])}
        return functools.partial(getattr(F, f"{operator_name}_pool{rank}d"), **options)
    size = [rng.choice([1, 1, 2, 5, 12]) for _ in range(rank)]
    if operator_name.startswith("adaptive"):
        options = {"return_indices": True} if operator_name == "adaptive_max" else {}
        return functools.partial(getattr(F, f"{operator_name}_pool{rank}d"), output_size=size, **options)
    options = {"mode": ["linear", "bilinear", "trilinear"][rank - 1] if operator_name == "linear" else operator_name}
    if "nearest" not in operator_name:
        options |= {"align_corners": rng.random() < 0.3, "antialias": rank == 2 and rng.random() < 0.3}
    amount = {"size": size} if rng.random() < 0.6 else {"scale_factor": rng.choice([0.5, 1, 1.5, 2, 3])}
    return functools.partial(F.interpolate, **amount, **options)


OPERATOR_NAMES = ["max", "avg", "adaptive_max", "adaptive_avg", "nearest", "nearest-exact", "linear"]


@pytest.mark.parametrize(
    ("operator_name", "rank"),
    [*((operator_name, rank) for operator_name in OPERATOR_NAMES for rank in (1, 2, 3)), ("bicubic", 2)],
)
def test_every_stride_pattern_gives_pytorch_strides_and_errors(operator_name, rank, takes_slower_calls):
    handled_count = 0
    for seed in range(CASE_COUNT):
        rng = random.Random(seed)
        shape = [rng.choice([1, 1, 2]), rng.choice([1, 3, 17]), *(rng.choice([1, 4, 6, 7]) for _ in range(rank))]
        dtype = rng.choice([torch.float32] * 6 + [torch.float64, torch.float16, torch.bfloat16, torch.uint8])
        if dtype == torch.uint8 and operator_name in ("linear", "bicubic"):  # PyTorch's result varies for a width of 1
            shape[-1] += 1
        x = restride((torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 9).round().to(dtype), seed)
        call = draw_call(rng, operator_name, shape[2:])
        label = f"{call} of {dtype} {shape} with strides {x.stride()}, seed {seed}"
        if rng.random() < 0.7:
            run = functools.partial(run_with_gradient, call, x, functools.partial(restride, seed=seed + 1))
        else:
            run = rng.choice([torch.no_grad, torch.inference_mode])()(lambda call=call, x=x: as_tuple(call(x)))
        handled_count += bool(
            assert_transparent(run, label, uint8_tolerance=int(operator_name in ("linear", "bicubic")))
        )
    assert handled_count > CASE_COUNT // 8


@pytest.mark.parametrize("size", [(20, 30), (200, 300)])
def test_permuted_image_gives_a_contiguous_result(size):
    x = torch.rand(96, 128, 3).permute(2, 0, 1)[None]
    call = functools.partial(F.interpolate, size=size, mode="bilinear")
    assert len(assert_transparent(lambda: run_with_gradient(call, x))) == 2
    assert migx.torch.interpolate(x, size=size, mode="linear").stride() == call(x).stride()


@functools.cache
def list_op_infos():
    import_optional("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    pools = [f"{operator_name}_pool{rank}d" for operator_name in OPERATOR_NAMES[:4] for rank in (1, 2, 3)]
    names = {f"nn.functional.{name}" for name in (*pools, "interpolate", "upsample_bilinear", "upsample_nearest")}
    return {info.full_name: info for info in op_db if info.name in names}


OP_INFO_NAMES = [
    *(f"{operator_name}_pool{rank}d" for operator_name in OPERATOR_NAMES[:4] for rank in (1, 2, 3)),
    *(f"interpolate.{mode}" for mode in ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear")),
    "interpolate.area",
    "upsample_bilinear",
    "upsample_nearest",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", OP_INFO_NAMES)
def test_op_info_samples(name, dtype, takes_slower_calls):
    info, handled_count = list_op_infos()[f"nn.functional.{name}"], 0
    samples = list(info.sample_inputs("cpu", dtype))
    for sample in random.Random(0).sample(samples, min(len(samples), CASE_COUNT)):
        call = functools.partial(lambda x, sample: info.op(x, *sample.args, **sample.kwargs), sample=sample)
        for x in (sample.input, restride(sample.input, handled_count) if sample.input.ndim > 2 else sample.input):
            handled_count += bool(assert_transparent(functools.partial(run_with_gradient, call, x), sample.summary()))
    is_declined = (name, dtype) == ("upsample_nearest", torch.float64)  # no sample has a power of 2 for its scale
    assert handled_count or is_declined or dtype not in info.supported_dtypes("cpu")


@pytest.mark.parametrize("name", [name for name in OP_INFO_NAMES if "pool" in name])
def test_op_info_errors(name, takes_slower_calls):
    info = list_op_infos()[f"nn.functional.{name}"]
    error_inputs = list(info.error_inputs("cpu"))
    assert error_inputs
    for error_input in error_inputs:
        sample = error_input.sample_input
        with migx.torch.enabled(), pytest.raises(error_input.error_type, match=error_input.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x[0], 9, mode="bilinear", antialias=True),
        lambda x: F.interpolate(x[0], 9, mode="bicubic", antialias=True),
    ],
)
def test_dtypes_that_pytorch_lacks_raise_for_large_calls(call, dtype):
    with migx.torch.enabled(), pytest.raises(NotImplementedError):
        call(torch.ones(2, 4, 8, 32, 32, dtype=dtype))


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("box", [[0, 9, 1, 1, 9], [0, 9, 9, 1, 1]])
def test_flipped_boxes_in_aligned_roi_align(box, ratio):
    call = functools.partial(torchvision.ops.roi_align, boxes=torch.tensor([box]).float(), output_size=4, aligned=True)
    x = torch.rand(1, 32, 12, 12)
    handled_names = assert_transparent(lambda: run_with_gradient(functools.partial(call, sampling_ratio=ratio), x))
    assert ("roi_align" in handled_names) == (ratio > 0)


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, -0.0])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_windows_of_equal_values_have_pytorch_indices(value, memory_format):
    x = torch.full((1, 9, 20, 20), value).to(memory_format=memory_format)
    assert assert_transparent(lambda: run_with_gradient(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x))


@pytest.mark.parametrize("call", [lambda x: F.adaptive_avg_pool2d(x, 2), lambda x: F.max_pool2d(x, 2)])
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_fallback_is_counted_once(grad_mode, call):
    migx.torch.report(reset=True)
    with migx.torch.enabled(), grad_mode():
        call(torch.ones(1, 1, 8, 8))
    assert sum(migx.torch.report().values()) == 1
