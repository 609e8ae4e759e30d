"""The functions that `migx.torch` adds to PyTorch's, and their custom operators."""

import functools
import inspect
import itertools

import numpy as np
import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import make_tensor

torch = import_optional("torch")
torchvision = import_optional("torchvision")
import_optional("migx.torch")

BOXES = torch.tensor([[0.5, 1, 5, 4.2], [2, 0.3, 6.5, 5], [-1, -2, 30, 25]]), torch.tensor([1, 0, 1])
VOLUME_BOXES = torch.tensor([[0.5, 1, 0, 5, 4.2, 2], [2, 0.3, 1, 6.5, 5, 3]]), torch.tensor([1, 0])
IMAGE, LEVEL_SIZES = (2, 3, 6, 7), [(3, 4), (2, 3)]
# Each case has the shapes of its inputs, and calls a function of `m`, which is `migx` or `migx.torch`.
LINEAR_CASES = {
    "roi_align": ([IMAGE], lambda m, x: m.roi_align(x, *BOXES, (2, 3), 0.9, aligned=True)),
    "volume": ([(2, 2, 4, 6, 7)], lambda m, x: m.roi_align(x, *VOLUME_BOXES, 2, 1.0)),
    "pyramid": (
        [IMAGE, (2, 3, 3, 4)], lambda m, *x: m.multiscale_roi_align(x, *BOXES, 2, (1, 0.5), canonical_scale=99)
    ),
    "average_pool": ([IMAGE], lambda m, x: m.average_pool(x, 3, 2, 1, ceil_mode=True)),
    "adaptive_average_pool": ([IMAGE], lambda m, x: m.adaptive_average_pool(x, (None, 3))),
    "cubic": ([IMAGE], lambda m, x: m.interpolate(x, 0.7, "cubic", antialias=True)),
    "lanczos": ([IMAGE], lambda m, x: m.interpolate(x, size=9, mode="lanczos", axes=-1)),
    "area": ([IMAGE], lambda m, x: m.interpolate(x, size=(4, 5), mode="area", preset="pillow")),
}  # fmt: skip
MAX_CASES = {
    "roi_max": ([IMAGE], lambda m, x: m.roi_align(x, *BOXES, 2, 1.0, 2, mode="max")),
    "roi_max_interpolated": ([IMAGE], lambda m, x: m.roi_align(x, *BOXES, 2, 1.0, 2, mode="max_interpolated")),
    "max_pool": ([IMAGE], lambda m, x: m.max_pool(x, (3, 2), 2, auto_pad="same_upper")),
    "max_pool_with_indices": ([IMAGE], lambda m, x: m.max_pool(x, 2, storage_order="column", return_indices=True)),
    "adaptive_max_pool": ([IMAGE], lambda m, x: m.adaptive_max_pool(x, 1)),
    "adaptive_max_pool_with_indices": ([IMAGE], lambda m, x: m.adaptive_max_pool(x, 2, return_indices=True)),
}
SMOOTH_CASES = {
    "lp_pool": ([IMAGE], lambda m, x: m.lp_pool(x, 3, 2, 1, ceil_mode=True, p=3)),
    "grid_sample": ([IMAGE, (2, 4, 5, 2)], lambda m, x, grid: m.grid_sample(x, grid, "cubic", "border")),
    "attention": (
        [(2, 18, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3)],
        lambda m, value, *points: m.deformable_attention(value, LEVEL_SIZES, *points),
    ),
    "attention_with_counts": (
        [(2, 18, 2, 4), (2, 5, 2, 4, 2), (2, 5, 2, 4)],
        lambda m, value, *points: m.deformable_attention(value, LEVEL_SIZES, *points, point_counts=[1, 3]),
    ),
}
DIFFERENTIABLE_CASES = LINEAR_CASES | MAX_CASES | SMOOTH_CASES
CASES = DIFFERENTIABLE_CASES | {"argmax": ([IMAGE], lambda m, x: m.interpolate_argmax(x, (9, 11)))}


def make_case(name, dtype=torch.float64, requires_grad=False):
    shapes, call = CASES[name]
    generator = torch.Generator().manual_seed(0)
    inputs = [(1.4 * torch.rand(shape, generator=generator, dtype=torch.float64) - 0.3).to(dtype) for shape in shapes]
    return functools.partial(call, migx.torch), tuple(x.requires_grad_(requires_grad) for x in inputs)


def get_first(result):
    return result[0] if isinstance(result, tuple) else result


def run_with_gradients(function, inputs):
    y = get_first(function(*inputs))
    return y, torch.autograd.grad(y, inputs, make_tensor(y.shape, y.dtype))


def make_detections(count=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, generator=generator) * 20
    scores, classes = (torch.randint(-1, 3, (count,), generator=generator) for _ in range(2))
    return torch.hstack([corners, corners + 12]), scores.float(), 7 * classes


class CallRecorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "migx":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def test_signatures_are_those_of_the_numpy_functions():
    def get_parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values() if p.name != "out"]

    names = [name for name in migx.torch.__all__ if hasattr(migx.functional, name)]
    assert len(names) == 12
    for name in names:
        assert get_parameters(getattr(migx.torch, name)) == get_parameters(getattr(migx, name)), name


@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_the_numpy_functions(name):
    for dtype, requires_grad in itertools.product((torch.float32, torch.float16), (False, True)):
        function, inputs = make_case(name, dtype, requires_grad)
        expected = CASES[name][1](migx, *(x.detach().numpy() for x in inputs))
        np.testing.assert_equal(torch.utils._pytree.tree_map(lambda y: y.detach().numpy(), function(*inputs)), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_strides_do_not_change_results(name):
    function, inputs = make_case(name, requires_grad=True)
    expected = run_with_gradients(function, inputs)
    for restride in (
        lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1),
        lambda x: torch.stack([x, x], -1)[..., 0],
    ):
        for _ in range(2):  # the second call has a cached launch
            torch.testing.assert_close(run_with_gradients(function, [restride(x) for x in inputs]), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE_CASES)
def test_derivatives_are_correct_or_raise(name):
    function, inputs = make_case(name, requires_grad=True)
    has_forward_mode = name not in [*MAX_CASES, "lp_pool"]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=has_forward_mode, fast_mode=True)
    if name in MAX_CASES:
        gradient = torch.autograd.grad(get_first(function(*inputs)).square().sum(), inputs, create_graph=True)[0]
        with pytest.raises(migx.ArgumentError, match="a second derivative is not implemented"):
            gradient.sum().backward()
    else:
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=name in LINEAR_CASES, fast_mode=True)
    if not has_forward_mode:
        with pytest.raises(migx.ArgumentError, match="forward mode is not implemented"):
            torch.func.jvp(function, inputs, inputs)


@pytest.mark.parametrize("name", ["roi_align", "lanczos", "grid_sample"])
def test_nested_transforms_give_the_hessian(name):
    function, (x, *others) = make_case(name)

    def compute_loss(scales):
        return function((x * scales).sin(), *others).square().sum()

    scales = make_tensor((7,), torch.float64)
    expected = torch.autograd.functional.hessian(compute_loss, scales)
    transforms = torch.func.jacrev, torch.func.jacfwd
    # PyTorch's sampler, which computes the tangents, has no forward mode for its gradient.
    for outer, inner in itertools.product(transforms[:1] if name == "grid_sample" else transforms, transforms):
        torch.testing.assert_close(outer(inner(compute_loss))(scales), expected)


@pytest.mark.parametrize("name", CASES)
def test_vmap_matches_a_loop(name):
    function, (x, *others) = make_case(name)
    functions = [function]
    if name in DIFFERENTIABLE_CASES:
        functions.append(torch.func.grad(lambda *inputs: get_first(function(*inputs)).square().sum()))
    batch = torch.stack([x, -x, x.flip(0)], 1)
    for mapped in functions:
        items = [mapped(item, *others) for item in batch.unbind(1)]
        expected = torch.utils._pytree.tree_map(lambda *results: torch.stack(results), *items)
        torch.testing.assert_close(torch.vmap(mapped, (1, *[None] * len(others)))(batch, *others), expected)
    if name in DIFFERENTIABLE_CASES:
        loss = get_first(function(x.requires_grad_(), *others)).square().sum()
        torch.testing.assert_close(expected[0], torch.autograd.grad(loss, x)[0])


@pytest.mark.parametrize("name", [*CASES, "batched_nms"])
def test_operators_pass_opcheck(name):
    with CallRecorder() as recorder:
        if name == "batched_nms":
            migx.torch.batched_nms(*make_detections(), 0.5)
        else:
            function, inputs = make_case(name, torch.float32)
            inputs = [x.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_() for x in inputs]
            function(*inputs) if name == "argmax" else run_with_gradients(function, inputs)
    calls = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), recorder.calls
    )
    torch.library.opcheck(*calls[0])
    for call in calls[1:]:  # the forward operator's check has traced these
        torch.library.opcheck(*call, test_utils=("test_schema", "test_faketensor"))


def combine_cases(names):
    """Return a function that runs the cases `names`, and its inputs."""
    functions, inputs = zip(*(make_case(name, torch.float32, requires_grad=True) for name in names), strict=True)
    return lambda *inputs: [function(*x) for function, x in zip(functions, inputs, strict=True)], inputs


@pytest.mark.parametrize(("backend", "names"), [("aot_eager", CASES), ("inductor", ["cubic", "attention"])])
def test_functions_compile_to_one_graph(backend, names):
    function, inputs = combine_cases(names)

    def run_step(function):
        results = function(*inputs)
        outputs = [y for y in map(get_first, results) if y.requires_grad]
        leaves = torch.utils._pytree.tree_leaves(inputs)
        return results, torch.autograd.grad(outputs, leaves, outputs, allow_unused=True)

    torch.testing.assert_close(run_step(torch.compile(function, fullgraph=True, backend=backend)), run_step(function))


def run_dynamic_calls(x, boxes, scores, classes):
    height, width = x.shape[2:]
    value, grid = x.flatten(2).mT[:, :, None], x.permute(0, 2, 3, 1)[..., :2]
    locations = grid.flatten(1, 2)[:, :, None, None, None]
    return [
        migx.torch.roi_align(x, boxes, classes * 0, 2, 0.3),
        migx.torch.max_pool(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        migx.torch.average_pool(x, (3, 2), 2, 1, count_include_pad=True),
        migx.torch.lp_pool(x, 2, 2, auto_pad="same_lower", p=3),
        migx.torch.adaptive_average_pool(x, 1),
        migx.torch.interpolate(x, 1.5, "cubic"),
        migx.torch.interpolate(x, size=(width + 1, 2 * height), mode="linear"),
        migx.torch.interpolate_argmax(x, scale_factor=2),
        migx.torch.grid_sample(x, grid, padding_mode="reflection"),
        migx.torch.deformable_attention(value, [(height, width)], locations, locations[..., 0]),
        migx.torch.batched_nms(boxes, scores, classes, 0.3, score_threshold=-0.5, max_output=12),
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("exporter", ["strict", "non-strict", "onnx"])
def test_exports_accept_other_sizes(exporter):
    module, dynamic = FunctionModule(run_dynamic_calls).eval(), torch.export.Dim.DYNAMIC
    example = make_tensor((2, 3, 10, 13)), *make_detections()
    inputs = make_tensor((4, 3, 15, 8)), *make_detections(23, seed=1)
    dynamic_shapes = [({0: dynamic, 2: dynamic, 3: dynamic}, *[{0: dynamic}] * 3)]
    program = torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes, strict=exporter == "strict")
    if exporter == "onnx":
        import_optional("onnxruntime")
        import_optional("onnxscript")
        actual = torch.onnx.export(program, verbose=False)(inputs)
    else:
        actual = program.module()(inputs)
    torch.testing.assert_close(*map(torch.utils._pytree.tree_leaves, (actual, module(inputs))), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["pyramid", "lanczos"])
def test_onnx_export_rejects_what_onnx_lacks(name):
    import_optional("onnxscript")
    function, inputs = make_case(name, torch.float32)
    with pytest.raises(torch.onnx.OnnxExporterError, match="ONNX has no equivalent"):
        torch.onnx.export(FunctionModule(function).eval(), (inputs,), verbose=False)


@pytest.mark.parametrize(
    ("call", "is_symbolic"),
    [
        (lambda x: migx.torch.max_pool(x, 2, 3, (1, 5), 1, 2, 2, ceil_mode=True), True),
        (lambda x: migx.torch.max_pool(x, 2, 3, ceil_mode=True), True),
        (lambda x: migx.torch.average_pool(x, 2, 3, in_dilations=2, auto_pad="same_upper", ceil_mode=True), True),
        (lambda x: migx.torch.interpolate(x, 0.7, axes=2), True),
        (lambda x: migx.torch.interpolate(x, 2**0.5, axes=2), False),
        (lambda x: migx.torch.interpolate(x, size=(9, 9), axes=(1, 2), keep_aspect_ratio_policy="not_larger"), False),
    ],
)
def test_symbolic_sizes_match_the_kernels(call, is_symbolic):
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = torch._subclasses.FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.ones(2, 3, 11))
    with mode:
        symbol, result_size = x.shape[2].node.expr, call(x).shape[2]
    assert isinstance(result_size, torch.SymInt) == is_symbolic
    for size in range(4, 24) if is_symbolic else [11]:
        actual = result_size.node.expr.subs(symbol, size) if is_symbolic else result_size
        assert actual == call(torch.ones(2, 3, size)).shape[2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["grid_sample", "attention"])
def test_16_bit_values_take_float32_coordinates(name, dtype):
    function, (value, *others) = make_case(name, torch.float32, requires_grad=True)
    value = value.to(dtype)
    with torch.autocast("cpu", dtype):
        actual = run_with_gradients(function, [value, *others])
    expected = run_with_gradients(lambda x, *others: function(x.float(), *others).to(dtype), [value, *others])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 1, 1), (2, 1, 4, 5), (2, 3, 3, 4, 5)])
@pytest.mark.parametrize("index", range(2))
def test_grid_sample_differentiates_one_input(shape, index):
    rank = len(shape) - 2
    inputs = [make_tensor(shape, torch.float64), make_tensor((2, *[3] * rank, rank), torch.float64, 1).sin()]
    inputs[index].requires_grad_()
    with CallRecorder() as recorder:
        migx.torch.grid_sample(*inputs).sum().backward()
    assert recorder.calls[1][1][-1] == ["t", "grid"][index]
    assert torch.autograd.gradcheck(migx.torch.grid_sample, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(migx.torch.grid_sample, inputs, fast_mode=True)


@pytest.mark.parametrize("p", [1, 2, 40])
def test_lp_pool_gradient_is_finite_for_zeros_and_large_powers(p):
    x = torch.tensor([[[0.0, 0, 0, -100]]], requires_grad=True)
    migx.torch.lp_pool(x, 2, 2, p=p).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([[[0.0, 0, 0, -1]]]))


def test_argmax_of_uint8_has_the_ties_of_the_resized_tensor():
    x = torch.randint(4, (1, 5, 9, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = migx.torch.interpolate(x, size=31, mode="linear").argmax(1)
    assert torch.equal(migx.torch.interpolate_argmax(x, 31), expected)


def test_batched_nms_compares_the_original_coordinates():
    boxes, _, classes = make_detections()
    boxes[0], scores = torch.tensor([0, 0, 1e9, 1e9]), make_tensor((40,))  # offsets of 1e9 would round the others
    expected = torchvision.ops.batched_nms(boxes.double(), scores.double(), classes, 0.3)
    assert len(expected) < 30
    assert torch.equal(migx.torch.batched_nms(boxes.requires_grad_(), scores, classes, 0.3), expected)
    compiled = torch.compile(migx.torch.batched_nms, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(boxes, scores, classes, 0.3), expected)
    assert migx.torch.batched_nms(*make_detections(0), 0.3).shape == (0,)
    with pytest.raises(migx.ArgumentError, match="vmap is not supported"):
        torch.vmap(lambda scores: migx.torch.batched_nms(boxes, scores, classes, 0.3))(scores[None])


@pytest.mark.parametrize("requires_grad", [False, True])
def test_options_are_converted_and_validated(requires_grad):
    x = make_tensor(IMAGE).requires_grad_(requires_grad)
    expected = migx.torch.interpolate(x, size=(4, 4), mode="linear", antialias=True)
    for size, axes in [(np.array([4, 4]), None), (np.int32(4), range(2, 4)), ([np.int64(4), 4], np.array([2, 3]))]:
        assert torch.equal(migx.torch.interpolate(x, size=size, axes=axes, mode="linear", antialias=np.True_), expected)
    function, (value, *points) = make_case("attention", requires_grad=requires_grad)
    actual = migx.torch.deformable_attention(value, torch.tensor(LEVEL_SIZES), *points)
    assert torch.equal(actual, function(value, *points))
    for call, message in [
        (lambda: migx.torch.interpolate(x, 2, align_corners=True), "use coordinate_transformation_mode"),
        (lambda: migx.torch.interpolate(x[0], 2), "a single number needs axes"),
        (lambda: migx.torch.max_pool(x, 2.5), "kernel_size"),
        (lambda: migx.torch.max_pool(x.to("meta"), 2), "expected a CPU or CUDA tensor"),
        (lambda: migx.torch.grid_sample(x, np.zeros((2, 1, 1, 2))), "input 1: expected a CPU or CUDA tensor"),
        (lambda: migx.torch.deformable_attention(value, [3, 4, 2, 3], *points), r"expected \(H, W\) for each level"),
        (lambda: migx.torch.deformable_attention(value, [(3, 4), (2, 4)], *points), "20 pixels"),
    ]:
        with pytest.raises(migx.Error, match=message):
            call()


def test_functions_are_traceable_and_resolve_lazy_views():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = make_tensor((1, 2, 5, 6))
    expected = migx.torch.interpolate(x, 2, "linear")
    assert "migx.interpolate" in make_fx(lambda t: migx.torch.interpolate(t, 2, "linear"))(x).code
    assert torch.equal(migx.torch.interpolate(torch._neg_view(x), 2, "linear"), -expected)
    with torch.inference_mode():
        assert torch.equal(migx.torch.interpolate(x.clone(), 2, "linear"), expected)
    assert migx.torch.interpolate(x.requires_grad_(), 2, "linear").requires_grad
    assert not torch.equal(migx.torch.interpolate(x, 2, "cubic"), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: migx.torch.MultiScaleRoIAlign(["0"], 7, 2)({"0": x}, [torch.tensor([[1.0, 1, 20, 20]])], [(32, 32)]),
        lambda x: migx.torch.roi_align(x, torch.tensor([[1.0, 1, 20, 20]]), torch.tensor([0]), 7, 1.0),
        lambda x: migx.torch.interpolate(x, 2.0, "linear"),
    ],
)
def test_linear_operators_do_not_save_their_input(call):
    x, saved_sizes = torch.rand(1, 4, 32, 32, requires_grad=True) * 2, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.numel()) or t, lambda t: t):
        y = call(x)
    assert all(size <= 4 for size in saved_sizes)
    x.relu_()
    y.sum().backward()


def test_fill_value_of_a_crop_has_no_derivative():
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": [-1, 2], "extrapolation_value": 5.0}
    call = functools.partial(migx.torch.interpolate, size=[7], mode="linear", **options)
    x = torch.rand(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(call, x)


def make_freed_tensor():
    x = torch.ones(1, 1, 64, 64)
    x.untyped_storage().resize_(0)
    return x


def make_fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(1, 1, 4, 4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_tensor",
    [
        lambda: torch.ones(1, 1, 4, 4, dtype=torch.complex64).conj().imag,
        lambda: torch._neg_view(torch.ones(1, 1, 4, 4)),
        lambda: torch._efficientzerotensor(1, 1, 4, 4),
        lambda: torch._to_functional_tensor(torch.ones(1, 1, 4, 4)),
        lambda: torch.masked.masked_tensor(torch.ones(1, 1, 4, 4), torch.ones(1, 1, 4, 4).bool()),
        lambda: torch.ones(1, 1, 4, 4).to_sparse(),
        lambda: torch.ones(1, 1, 4, 4).to_mkldnn(),
        lambda: torch.ones(1, 1, 4, 4, device="meta"),
        lambda: torch.quantize_per_tensor(torch.ones(1, 1, 4, 4), 0.1, 0, torch.quint8),
        make_freed_tensor,
        make_fake_tensor,
    ],
)
def test_tensor_without_plain_storage_is_rejected(create_tensor):
    x = create_tensor()
    migx.max_pool(torch.ones(x.shape), 2)  # so that a launch for this layout is cached
    with pytest.raises(migx.DTypeError, match="max_pool: t: cannot read"):
        migx.max_pool(x, 2)


@pytest.mark.parametrize("is_launch_cached", [False, True])
def test_functions_reject_a_freed_tensor(is_launch_cached):
    x = make_freed_tensor()
    migx.torch.interpolate(torch.ones(x.shape), 2) if is_launch_cached else migx.empty_cache()
    with pytest.raises(migx.DTypeError, match="no memory that holds its values"):
        migx.torch.interpolate(x, 2)
