"""`deform_conv2d` gives torchvision's values, strides, errors and gradients under migx."""

import functools
import random

import pytest

import migx
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import assert_transparent, make_tensor, restride, run_with_gradients

torch = import_optional("torch")
torchvision = import_optional("torchvision")
pytestmark = pytest.mark.usefixtures("takes_slower_calls")
HANDLED_NAMES = {"deform_conv2d", "_deform_conv2d_backward"}


@pytest.fixture
def set_block_bytes(monkeypatch):
    def set_bytes(size_bytes):
        monkeypatch.setattr("migx.torch.deform_conv.BLOCK_BYTES", size_bytes)
        monkeypatch.setattr("migx.torch.deform_conv.BLOCK_TO_WEIGHT_RATIO", 0)
        migx.empty_cache()

    return set_bytes


def make_inputs(
    shape=(2, 6, 7, 9), output_channels=4, kernel_shape=(3, 3), output_sizes=None, groups=2, offset_groups=3,
    dtype=torch.float32,
):  # fmt: skip
    """Return x, offset, weight, bias and mask."""
    point_count, output_sizes = offset_groups * kernel_shape[0] * kernel_shape[1], output_sizes or shape[2:]
    shapes = [shape, (shape[0], 2 * point_count, *output_sizes), (output_channels, shape[1] // groups, *kernel_shape)]
    shapes += [(output_channels,), (shape[0], point_count, *output_sizes)]
    return [make_tensor(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def run_convolution(x, offset, weight, bias=None, mask=None, padding=1, **options):
    return torchvision.ops.deform_conv2d(x, offset, weight, bias, mask=mask, padding=padding, **options)


def compare_gradients(inputs, label="", make_gradient=torch.clone, **options):
    call = functools.partial(run_convolution, **options)
    return assert_transparent(lambda: run_with_gradients(call, inputs, make_gradient), label)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_random_options_strides_and_blocks(dtype, set_block_bytes):
    for seed in range(40):
        rng = random.Random(seed)
        channel_count, groups, offset_groups = rng.choice([(6, 2, 3), (6, 6, 1), (1, 1, 1), (20, 1, 2), (32, 2, 1)])
        kernel_shape, stride, dilation = (rng.choices([1, 2, 3], k=2) for _ in range(3))
        padding, output_sizes = rng.choices([0, 1, 2], k=2), rng.choices([1, 4, 7], k=2)
        extents = [
            (n - 1) * s + (k - 1) * d + 1
            for n, s, k, d in zip(output_sizes, stride, kernel_shape, dilation, strict=True)
        ]
        padding = [min(pad, (extent - 1) // 2) for pad, extent in zip(padding, extents, strict=True)]
        shape = rng.choice([1, 3]), channel_count, *(n - 2 * pad for n, pad in zip(extents, padding, strict=True))
        output_channels = groups * rng.choice([1, 2, 9])
        inputs = make_inputs(shape, output_channels, kernel_shape, output_sizes, groups, offset_groups, dtype)
        inputs = [restride(x, seed + index) if x.ndim > 1 else x for index, x in enumerate(inputs)]
        set_block_bytes(rng.choice([1000, 5000, 30000, 1 << 20]))
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        make_gradient = functools.partial(restride, seed=seed)
        assert compare_gradients(inputs[: rng.choice([3, 4, 5, 5])], seed, make_gradient, **options) == HANDLED_NAMES


@pytest.mark.parametrize("pixel_count", [4, 20, 130, 1000], ids=["part of a row", "rows", "images", "batch"])
def test_blocks_of_channel_slices(pixel_count, set_block_bytes):
    set_block_bytes(pixel_count * 9 * 6 * 4)
    x, offset, weight, bias, mask = make_inputs((3, 6, 7, 9))
    offset, mask = torch.cat([offset, mask], 1).split([54, 27], 1)
    assert compare_gradients([x, offset, weight, bias, mask]) == HANDLED_NAMES


@pytest.mark.parametrize("groups", [1, 4])
def test_call_larger_than_the_default_block(groups):
    assert compare_gradients(make_inputs((1, 32, 60, 62), 16, groups=groups, offset_groups=2)) == HANDLED_NAMES


@pytest.mark.parametrize("scale", [0, 1, 1e12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_integer_offsets(dtype, scale):
    """With padding, these points lie on kinks, exactly on -1 and on the size."""
    inputs = make_inputs(dtype=dtype)
    inputs[1] = (inputs[1] * min(scale, 1)).round() * scale
    assert compare_gradients(inputs) == HANDLED_NAMES


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("index", [0, 4], ids=["x", "mask"])
def test_non_finite_values_fall_back(index, value):
    inputs = make_inputs()
    inputs[1].zero_()
    inputs[index][1, 2, 3, 4] = value
    assert not compare_gradients(inputs)


def test_gradients_are_identical_for_every_thread_count(set_block_bytes):
    set_block_bytes(1 << 20)
    inputs = make_inputs((1, 32, 48, 48), 8, groups=1, offset_groups=1)
    results = []
    for tile_count in (1, 2, 5):
        migx.torch.report(reset=True)
        with migx.Device(tiles=tile_count), migx.torch.enabled():
            results.append(run_with_gradients(run_convolution, inputs))
        assert set(migx.torch.report()) == {(name, "taken") for name in HANDLED_NAMES}
    assert all(torch.equal(a, b) for result in results[1:] for a, b in zip(result, results[0], strict=True))


def test_autocast_does_not_lower_the_precision():
    call = torch.autocast("cpu")(run_convolution)
    assert assert_transparent(lambda: run_with_gradients(call, make_inputs())) == HANDLED_NAMES


@pytest.mark.parametrize("options", [{"shape": (0, 6, 7, 9)}, {"dtype": torch.float16}])
def test_empty_and_16_bit_calls_fall_back(options):
    assert not compare_gradients(make_inputs(**options))


@pytest.mark.parametrize(
    ("index", "modify"),
    [
        *((index, torch.Tensor.double) for index in range(5)),
        *((index, lambda x: x[1:]) for index in range(5)),
        *((index, lambda x: x[:, 1:]) for index in (0, 1, 4)),
        *((index, lambda x: x[..., 1:]) for index in (0, 1, 2, 4)),
        (4, lambda x: x[:, :, 0]),
    ],
)
def test_mismatched_inputs_fall_back(index, modify):
    inputs = make_inputs()
    inputs[index] = modify(inputs[index])
    assert not assert_transparent(lambda: (run_convolution(*inputs),))
    assert migx.torch.report()


@pytest.mark.parametrize("options", [{"padding": -1, "dilation": -1}, {"stride": -1}, {"dilation": 0, "padding": 0}])
def test_invalid_options_raise(options):
    with migx.torch.enabled(), pytest.raises(RuntimeError):
        run_convolution(*make_inputs(), **options)
