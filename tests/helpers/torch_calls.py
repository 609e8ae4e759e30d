"""Runs PyTorch code with and without migx. Importing this module requires PyTorch."""

import random

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import capture_outcome
from tests.helpers.environment import import_optional

torch = import_optional("torch")
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float32: 3e-5, torch.float64: 1e-11}


def make_tensor(shape=(2, 8, 33, 41), dtype=torch.float32, seed=0):
    return torch.from_numpy(make_random_array(shape, "f8", seed)).to(dtype)


def get_handled_names():
    return {name for name, outcome in migx.torch.report() if outcome == "taken"}


def run_with_and_without_migx(function):
    """Return the result with migx, the result without it, and the names of the operators that migx handled."""
    expected = function()
    migx.torch.report(reset=True)
    with migx.torch.enabled():
        actual = function()
    return actual, expected, get_handled_names()


def run_with_gradient(call, x):
    leaf = x.clone().requires_grad_()
    y = call(leaf)
    results = y if isinstance(y, tuple) else (y,)
    dy = torch.empty_like(results[0]).copy_(make_tensor(results[0].shape, x.dtype, 1))
    return (*results, *torch.autograd.grad(results[0], leaf, dy))


def assert_transparent(call, label="", uint8_tolerance=0):
    """Compare the results or errors with and without migx, and return the names of the handled operators."""
    expected = capture_outcome(call)
    migx.torch.report(reset=True)
    with migx.torch.enabled():
        actual = capture_outcome(call)
    if isinstance(expected[0], type) or isinstance(actual[0], type):
        assert actual == expected, label
        return set()
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.stride() == b.stride(), f"result {index} of {label}"
        scale = max(1, b.nan_to_num(0, 0, 0).abs().max().item()) if b.numel() else 1
        tolerance = uint8_tolerance if b.dtype == torch.uint8 else TOLERANCES.get(b.dtype, 0) * scale
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}")
    return get_handled_names()


def restride(x, seed):
    """Return the values of `x` in a random order of axes, with arbitrary strides for the axes of length 1."""
    rng, axes = random.Random(seed), list(range(x.ndim))
    order = rng.choice([axes, axes, [0, *axes[2:], 1], [0, *axes[2:], 1], rng.sample(axes, x.ndim)])
    dense = x.permute(order).contiguous().permute([order.index(axis) for axis in axes])
    strides = dense.stride()
    if rng.random() < 0.7:
        choices = [0, 1, x.numel(), *strides]
        strides = [rng.choice([*choices, s, s]) if n == 1 else s for n, s in zip(x.shape, strides, strict=True)]
    return dense.as_strided(x.shape, strides)


def run_with_gradients(call, inputs, make_gradient=torch.clone, gradient_indices=None):
    """Return the result, then the gradients of the `inputs` at `gradient_indices`, by default of all."""
    inputs = [x.detach() for x in inputs]
    leaves = [inputs[index].requires_grad_() for index in gradient_indices or range(len(inputs))]
    y = call(*inputs)
    return (y, *torch.autograd.grad(y, leaves, make_gradient(make_tensor(y.shape, y.dtype, 1))))
