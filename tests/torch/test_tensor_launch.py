"""The layouts that dispatch rules read from tensors."""

import itertools

import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import make_tensor

torch = import_optional("torch")


@pytest.mark.parametrize(("rank", "channels_last"), [(4, torch.channels_last), (5, torch.channels_last_3d)])
def test_suggested_memory_format_is_pytorchs(rank, channels_last):
    from migx.torch.tensor_launch import suggest_memory_format

    for shape in itertools.product((1, 2), repeat=rank):
        for order in itertools.permutations(range(rank)):
            dense = torch.empty_permuted(shape, order)
            for x in (dense, dense[..., ::2], dense[:, :1].expand(shape), dense[:0]):
                expected = torch.ops.aten.is_strides_like_format(x, channels_last)
                assert (suggest_memory_format(x.shape, x.stride()) == channels_last) == expected, (x.shape, x.stride())


def test_functions_validate_each_new_shape():
    migx.torch.interpolate(make_tensor((1, 3, 20, 20)), size=(4, 4))
    with pytest.raises(migx.ArgumentError, match="needs axes"):
        migx.torch.interpolate(make_tensor((1, 20, 20, 3)), size=(4, 4))
    for requires_grad in (False, True):
        with pytest.raises(migx.ShapeError, match="is empty"):
            migx.torch.interpolate(make_tensor((1, 3, 0, 20)).requires_grad_(requires_grad), size=(4, 4))
