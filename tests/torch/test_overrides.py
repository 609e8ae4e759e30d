"""Unmodified PyTorch code, with migx enabled and disabled."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import get_handled_names, make_tensor, run_with_and_without_migx, run_with_gradient

torch = import_optional("torch")
torchvision = import_optional("torchvision")
F = torch.nn.functional
ROIS = torch.tensor([[0, 1.5, 2, 30, 27], [1, -3, 5, 12.25, 50], [0, 20, 20, 21, 21]]).repeat(4, 1)
CALLS = {
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "_adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (5, 7)),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "upsample_bilinear2d": lambda x: F.interpolate(x, (50, 61), mode="bilinear"),
    "_upsample_bicubic2d_aa": lambda x: F.interpolate(x, (25, 99), mode="bicubic", antialias=True),
    "roi_align": lambda x: torchvision.ops.roi_align(x, ROIS.to(x.dtype), 7, 1.0, 2),
}


def assert_matches_pytorch(call, x, atol=2e-5):
    actual, expected, handled_names = run_with_and_without_migx(lambda: run_with_gradient(call, x))
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=atol * max(1, b.abs().max().item()) * b.is_floating_point())
        assert [s for s, n in zip(a.stride(), a.shape, strict=True) if n > 1] == [
            s for s, n in zip(b.stride(), b.shape, strict=True) if n > 1
        ]
    return handled_names


@pytest.mark.parametrize("name", CALLS)
def test_calls_and_their_gradients_are_handled(name):
    assert len(assert_matches_pytorch(CALLS[name], make_tensor())) == 2
    assert name in assert_matches_pytorch(CALLS[name], make_tensor(dtype=torch.float64), 1e-11)
    assert_matches_pytorch(CALLS[name], make_tensor().contiguous(memory_format=torch.channels_last))
    if name not in ("roi_align", "_upsample_bicubic2d_aa"):  # these have no bfloat16 kernel to compare with
        assert_matches_pytorch(CALLS[name], make_tensor(dtype=torch.bfloat16), 0.05)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_channels_last_gradients_have_pytorch_strides(mode, antialias):
    call = functools.partial(F.interpolate, size=(50, 61), mode=mode, antialias=antialias)
    assert len(assert_matches_pytorch(call, make_tensor().contiguous(memory_format=torch.channels_last))) == 2


CALLS_BY_OPERATOR = {
    "max": lambda rank, x: getattr(F, f"max_pool{rank}d")(x, 3, 2, 1),
    "avg": lambda rank, x: getattr(F, f"avg_pool{rank}d")(x, 3, 2, 1),
    "adaptive max": lambda rank, x: getattr(F, f"adaptive_max_pool{rank}d")(x, 4, return_indices=True),
    "adaptive avg": lambda rank, x: getattr(F, f"adaptive_avg_pool{rank}d")(x, 4),
    "nearest": lambda rank, x: F.interpolate(x, scale_factor=2),
    "nearest exact": lambda rank, x: F.interpolate(x, scale_factor=2, mode="nearest-exact"),
    "linear": lambda rank, x: F.interpolate(x, scale_factor=2, mode=["linear", "bilinear", "trilinear"][rank - 1]),
}


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("channel_count", [3, 24])
@pytest.mark.parametrize("spatial_shape", [(3000,), (50, 61), (14, 15, 16)])
@pytest.mark.parametrize("operator_name", CALLS_BY_OPERATOR)
def test_each_operator_has_pytorch_values_and_strides_in_each_format(
    operator_name, spatial_shape, channel_count, is_channels_last
):
    x = make_tensor((2, channel_count, *spatial_shape))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    assert (
        assert_matches_pytorch(functools.partial(CALLS_BY_OPERATOR[operator_name], len(spatial_shape)), x)
        or is_channels_last
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.max_pool2d(make_tensor(), 2, dilation=[]),
        lambda: F.max_pool1d(torch.ones(2, 8, 200, dtype=torch.int32), 2),
        lambda: F.max_pool2d(torch.ones(1, 3, 99, 99, dtype=torch.uint8).to(memory_format=torch.channels_last), 2),
    ],
)
def test_pytorch_errors_are_preserved(call):
    with migx.torch.enabled(), pytest.raises(RuntimeError):
        call()


def draw_batch(data, rank):
    spatial_shape = data.draw(st.tuples(*[st.integers(*[(700, 1500), (25, 60), (9, 16)][rank - 1])] * rank))
    x = make_tensor((2, data.draw(st.sampled_from([1, 16, 27])), *spatial_shape))
    memory_format = {2: torch.channels_last, 3: torch.channels_last_3d}.get(rank)
    return x.to(memory_format=memory_format) if memory_format and data.draw(st.booleans()) else x


@pytest.mark.parametrize("operator_name", ["max", "avg", "adaptive_max", "adaptive_avg"])
def test_pooling_matches_pytorch(operator_name):
    outcomes = []

    @given(st.data(), st.integers(1, 3))
    def check_example(data, rank):
        kernel = data.draw(st.sampled_from([3, 2, 4, 5, 1]))  # draws favor the first value, and 1 falls back
        options = {"output_size": kernel}
        if "adaptive" not in operator_name:
            options = {
                "kernel_size": kernel,
                "stride": data.draw(st.integers(1, 3)),
                "ceil_mode": data.draw(st.booleans()),
            }
            options["padding"] = data.draw(st.integers(0, kernel // 2))
        if operator_name == "avg":
            options["count_include_pad"] = data.draw(st.booleans())
        elif "max" in operator_name:
            options["return_indices"] = True
        handled_names = assert_matches_pytorch(
            functools.partial(getattr(F, f"{operator_name}_pool{rank}d"), **options), draw_batch(data, rank).round()
        )
        outcomes.append(bool(handled_names))

    check_example()
    assert np.mean(outcomes) > 0.5  # some examples fall back


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "bicubic"])
def test_upsampling_matches_pytorch(mode):
    outcomes = []

    @given(st.data(), st.integers(1, 3))
    def check_example(data, rank):
        x = draw_batch(data, 2 if mode == "bicubic" else rank)
        options = {"mode": ["linear", "bilinear", "trilinear"][rank - 1] if mode == "linear" else mode}
        factors = data.draw(st.tuples(*[st.sampled_from([0.6, 1, 1.01, 1.3, 2, 2.7])] * (x.ndim - 2)))
        if data.draw(st.booleans()):
            options["scale_factor"] = factors
        else:
            options["size"] = [round(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
        if "nearest" not in mode:
            flags = [(False, False), (True, False), (False, True)] * 3 + [(True, True)]  # the last falls back
            align_corners, antialias = data.draw(st.sampled_from(flags))
            options |= {"align_corners": align_corners, "antialias": antialias and x.ndim == 4}
        handled_names = assert_matches_pytorch(functools.partial(F.interpolate, **options), x)
        outcomes.append(bool(handled_names))

    check_example()
    assert np.mean(outcomes) > 0.5  # some examples fall back


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7])
def test_nms_matches_torchvision(threshold):
    corners = (make_tensor((900, 2)) * 4).round()
    boxes = torch.hstack([corners, corners + (make_tensor((900, 2), seed=1).abs() * 6).round()])
    scores = make_tensor((900,))
    actual, expected, handled_names = run_with_and_without_migx(lambda: torchvision.ops.nms(boxes, scores, threshold))
    assert (actual.tolist(), handled_names) == (expected.tolist(), {"nms"})
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: torchvision.ops.nms(boxes.flip(1), scores, threshold)
    )
    assert (actual.tolist(), handled_names) == (expected.tolist(), set())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("indices", [False, True])
def test_integer_max_pooling_matches_pytorch(dtype, indices):
    x = (make_tensor() * 9).to(torch.int64).to(dtype)
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: F.max_pool2d(x, 3, 2, 1, return_indices=indices)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert handled_names


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_only_calls_with_a_nan_fall_back(memory_format, dtype):
    x = make_tensor((2, 19, 30, 31), dtype).contiguous(memory_format=memory_format)
    for value in (0, torch.nan, torch.inf):
        x[1, 18, 28:, 28:] = value
        actual, expected, handled_names = run_with_and_without_migx(lambda: F.max_pool2d(x, 2, return_indices=True)[1])
        assert (torch.equal(actual, expected), bool(handled_names)) == (True, value is not torch.nan)


def test_fallback_reports_its_reason_and_keeps_pytorch_errors():
    x = make_tensor()
    x[0, 0, :2, :2] = torch.nan
    actual, expected, handled_names = run_with_and_without_migx(lambda: F.max_pool2d(x, 2, return_indices=True)[1])
    assert (torch.equal(actual, expected), handled_names) == (True, set())
    assert "last NaN" in str(migx.torch.report())
    with migx.torch.enabled(), pytest.raises(RuntimeError, match="pad should be"):
        F.max_pool2d(x, 2, padding=2)


def compute_second_derivative(call, x):
    leaf = x.clone().requires_grad_()
    [first] = torch.autograd.grad(call(leaf).pow(2).sum(), leaf, create_graph=True)
    return torch.autograd.grad(first.pow(2).sum(), leaf)[0]


def compute_gradient_after_in_place_edit(call, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(call(leaf).mul_(2).relu_().sum(), leaf)[0]


def compute_tangent(call, x):
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(call(torch.autograd.forward_ad.make_dual(x, x.flip(0)))).tangent


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("execution_mode", [torch.no_grad, torch.inference_mode])
def test_maxima_that_need_no_gradient_skip_the_indices(execution_mode, rank):
    x = make_tensor((2, 8, 9, 33, 41)[:2] + (9, 33, 141)[-rank:])
    x[0, 0, :2] = torch.nan
    actual, expected, handled_names = run_with_and_without_migx(
        execution_mode()(lambda: getattr(F, f"max_pool{rank}d")(x, 3, 2, 1))
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert handled_names == {f"max_pool{rank}d"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        compute_tangent,
        lambda call, x: torch.func.grad(lambda x: call(x).pow(2).sum())(x),
        lambda call, x: torch.func.grad(lambda x: torch.func.grad(lambda y: (call(x) * y).pow(2).sum())(x.sum()))(x),
        lambda call, x: torch.func.vmap(call)(x[None]),
        lambda call, x: torch.inference_mode()(torch.compile(call, backend="aot_eager"))(x),
        lambda call, x: torch.export.export(call, (x,)).run_decompositions().module()(x),
    ],
)
@pytest.mark.parametrize("pool", [torch.nn.MaxPool2d(3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.AdaptiveAvgPool2d(3)])
def test_transforms_decompose_composite_operators(pool, transform):
    actual, expected, _ = run_with_and_without_migx(lambda: transform(pool, make_tensor()))
    assert expected.abs().sum() > 0
    torch.testing.assert_close(actual, expected)


EXECUTION_MODES = {
    "double backward": compute_second_derivative,
    "forward mode": lambda call, x: torch.func.jvp(call, (x,), (x.flip(0),))[1],
    "inference mode": lambda call, x: torch.inference_mode()(call)(x),
    "autocast": lambda call, x: torch.autocast("cpu")(call)(x),
    "compile": lambda call, x: torch.compile(call, backend="aot_eager")(x),
    "in place": compute_gradient_after_in_place_edit,
    "resized": lambda call, x: call(x).resize_(10**6)[:100],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("execution_mode", EXECUTION_MODES)
@pytest.mark.parametrize("name", ["max_pool2d_with_indices", "upsample_bilinear2d", "roi_align"])
def test_execution_modes_match_pytorch(name, execution_mode):
    if name == "roi_align" and execution_mode in ("double backward", "forward mode"):
        pytest.skip("torchvision's roi_align supports neither double backward nor forward mode")
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: EXECUTION_MODES[execution_mode](CALLS[name], make_tensor())
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert handled_names or execution_mode == "compile"  # the compiler may substitute its own kernels


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck(name):
    migx.torch.report(reset=True)
    with migx.torch.enabled():
        assert torch.autograd.gradcheck(CALLS[name], make_tensor(dtype=torch.float64).requires_grad_(), fast_mode=True)
    assert name in get_handled_names()
    assert len(get_handled_names()) == 2  # the forward and the backward operator


def test_forked_data_loader_workers():
    x, call = make_tensor(), CALLS["roi_align"]

    def call_in_worker(x):
        migx.torch.report(reset=True)
        return call(x), get_handled_names()

    with migx.torch.enabled():
        expected = call(x)
        loader = torch.utils.data.DataLoader(
            [x] * 2, None, num_workers=1, collate_fn=call_in_worker, multiprocessing_context="fork", timeout=60
        )
        assert [(torch.equal(actual, expected), names) for actual, names in loader] == [(True, {"roi_align"})] * 2


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("execution_mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("spatial_shape", [(300,), (1, 1), (7, 9), (5, 1), (5, 6, 7)])
def test_averages_without_gradients_have_exactly_pytorch_strides(
    spatial_shape, size, execution_mode, is_channels_last, takes_slower_calls
):
    """The strides of a 1x1 result determine the memory format of the next layer."""
    x = make_tensor((2, 600, *spatial_shape))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_channels_last else x
    actual, expected, handled_names = run_with_and_without_migx(
        execution_mode()(lambda: getattr(F, f"adaptive_avg_pool{len(spatial_shape)}d")(x, size))
    )
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert handled_names or len(spatial_shape) == 1 or spatial_shape == (1, 1)


@pytest.mark.filterwarnings("ignore")
def test_exported_graphs_are_unchanged():
    nn = torch.nn
    model = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(2), nn.MaxPool1d(1))
    actual, expected, _ = run_with_and_without_migx(
        lambda: str(torch.export.export(model, (make_tensor(),)).run_decompositions().graph)
    )
    assert actual == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert", [lambda x: x.to("meta"), lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)]
)
@pytest.mark.parametrize("execution_mode", [torch.no_grad, torch.inference_mode])
def test_meta_and_quantized_tensors_fall_back(execution_mode, convert):
    actual, expected, handled_names = run_with_and_without_migx(
        execution_mode()(lambda: F.adaptive_avg_pool2d(F.max_pool2d(convert(make_tensor()), 2), 1))
    )
    assert (str(actual), handled_names) == (str(expected), set())


def test_channels_last_volume_averaged_to_one_element_is_contiguous():
    x = make_tensor((2, 8, 4, 6, 6)).to(memory_format=torch.channels_last_3d)
    actual, expected, handled_names = run_with_and_without_migx(lambda: F.avg_pool3d(x, (4, 6, 6)))
    assert (actual.stride(), handled_names) == (expected.stride(), {"avg_pool3d"})
