"""`torch.compile` with the default backend reaches migx's kernels exactly while migx is enabled."""

import functools

import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import get_handled_names, make_tensor, run_with_gradients

torch = import_optional("torch")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def empty_dynamo_cache():
    import_optional("migx.torch")
    torch.compiler.reset()


def run_and_list_handled_names(function, *inputs):
    migx.torch.report(reset=True)
    return run_with_gradients(function, inputs), get_handled_names()


def sample_in_every_way(x, grid):
    x = F.max_pool2d(x, 3, stride=1, padding=1)
    x = F.interpolate(F.avg_pool2d(x, kernel_size=2, ceil_mode=True), scale_factor=2.5, mode="bilinear")
    x = F.interpolate(x, size=(x.shape[2] + 3, 90), mode="bicubic", antialias=True)
    return F.grid_sample(F.interpolate(x, scale_factor=(2, 1)), grid, align_corners=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_one_dynamic_graph_runs_every_operator_and_gradient_in_migx(memory_format):
    compiled = torch.compile(sample_in_every_way, fullgraph=True, dynamic=True)
    for index, (height, width) in enumerate([(61, 72), (80, 66)]):
        x = make_tensor((2, 64, height, width)).to(memory_format=memory_format)  # smaller channels-last calls fall back
        inputs = x, make_tensor((2, height + 9, width + 5, 2)) / 3
        with migx.torch.enabled(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            expected, expected_names = run_and_list_handled_names(sample_in_every_way, *inputs)
            actual, names = run_and_list_handled_names(compiled, *inputs)
        assert names == expected_names
        assert len(names) == 12
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_each_state_has_its_own_compiled_code():
    """After `reset`, the code comes from Inductor's cache on disk."""
    x, pool = make_tensor((1, 8, 80, 80)), functools.partial(F.max_pool2d, kernel_size=2)
    compiled = torch.compile(lambda x: pool(x) + 1)
    for resets in False, True:
        for is_enabled in False, True, False, True:
            if resets:
                torch.compiler.reset()
            with migx.torch.enabled():
                if not is_enabled:
                    migx.torch.disable()
                compiled(x)
                with torch.profiler.profile() as profile:
                    assert torch.equal(compiled(x), pool(x) + 1)
            assert any(event.name == "migx::aten_max_pool2d" for event in profile.events()) == is_enabled


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x: F.interpolate(x, 9000, mode="linear", align_corners=True), (1, 8, 100)),
        (lambda x: F.interpolate(x, None, 1.7, "nearest-exact", recompute_scale_factor=True), (1, 8, 9, 20, 20)),
        (lambda x: F.interpolate(x, (70, 70), mode="area"), (1, 8, 90, 90)),
        (lambda x: F.max_pool3d(x, 2, return_indices=True)[0], (1, 4, 20, 21, 22)),
        (lambda x: torch.max_pool2d(x, [3], [2]), (8, 70, 71)),
        (lambda x: F.avg_pool3d(x, 3, 2, 1, False, False), (1, 4, 20, 21, 22)),
        (lambda x: F.interpolate(x.permute(2, 0, 1)[None], 100, mode="bilinear").view(-1), (120, 120, 3)),
        (lambda x: F.avg_pool3d(x.movedim(-1, 1), 2).view(2, -1), (2, 16, 16, 16, 8)),
        (lambda x: F.max_pool2d(x.permute(0, 3, 2, 1), 2).view(2, -1), (2, 64, 64, 8)),
        (lambda x: torch.vmap(lambda x: F.avg_pool2d(x, 2))(x), (2, 1, 8, 70, 70)),
    ],
)  # fmt: skip
def test_replacements_accept_the_arguments_of_their_originals(call, shape):
    from migx.torch.compilation.graph_pass import sampling_pass

    def compile_with_pass(module, inputs):
        sampling_pass(module.graph)
        module.recompile()
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    with migx.torch.enabled():
        actual = run_with_gradients(
            torch.compile(call, backend=compile_with_pass, fullgraph=True), [make_tensor(shape)]
        )
    torch.testing.assert_close(actual, run_with_gradients(call, [make_tensor(shape)]), rtol=1e-4, atol=1e-4)
