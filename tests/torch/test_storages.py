"""Reuse of the storages of large results."""

import functools

import numpy as np
import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import get_handled_names, make_tensor, run_with_and_without_migx

torch = import_optional("torch")
torchvision = import_optional("torchvision")
F = torch.nn.functional


def make_large_result(x):
    return F.interpolate(x, scale_factor=4)


def test_large_result_reuses_a_released_storage():
    x = make_tensor()
    with migx.torch.enabled():
        y = make_large_result(x)
        y.untyped_storage().is_marked = True
        del y
        y = make_large_result(-x)
        assert y.untyped_storage().is_marked
        assert (y.untyped_storage().nbytes(), y.requires_grad) == (y.nbytes, False)
        del y
        migx.empty_cache()
        assert not hasattr(make_large_result(x).untyped_storage(), "is_marked")


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: lambda: y,
        lambda y: y[1:].detach().clone,
        lambda y: y.numpy().copy,
        lambda y: np.from_dlpack(y).copy,
        lambda y: functools.partial(torch.empty(0).set_, y.untyped_storage()),
        lambda y: y._lazy_clone().clone,
        lambda y: y.share_memory_().clone,
        lambda y: functools.partial(
            lambda node: node._saved_self, torch.mul(y, torch.ones(1).requires_grad_()).grad_fn
        ),
    ],
)
def test_referenced_storage_is_not_reused(hold):
    x = make_tensor()
    expected = hold(make_large_result(x))()  # PyTorch's own result, which is never in the pool
    migx.torch.report(reset=True)
    with migx.torch.enabled():
        read = hold(make_large_result(x))
        for _ in range(3):
            make_large_result(-x)
    assert get_handled_names() == {"upsample_nearest2d"}
    torch.testing.assert_close(read(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda y: y.untyped_storage().resize_(0)]
)
def test_modified_storage_is_not_reused(change):
    x = make_tensor()
    with migx.torch.enabled():
        change(make_large_result(x))
        y = make_large_result(x)
    assert (y.is_shared(), torch.equal(y, make_large_result(x))) == (False, True)
    y.resize_(2 * y.numel())


def test_inputs_can_still_be_resized():
    boxes, scores = make_tensor((99, 4)).abs().cumsum(1), make_tensor((99,)).clone()
    assert run_with_and_without_migx(lambda: torchvision.ops.nms(boxes, scores, 0.5))[2] == {"nms"}
    assert boxes.untyped_storage().resizable() and scores.untyped_storage().resizable()
