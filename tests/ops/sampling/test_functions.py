"""The point-sampling functions against values derived by hand and against PyTorch, and their errors."""

import itertools

import numpy as np
import pytest

import migx
from tests.helpers.arrays import channels_last, make_random_array
from tests.helpers.assertions import assert_close, assert_same_bits, run_reference
from tests.helpers.environment import import_optional

ROW = np.float32([[[[10, 20, 40, 80]]]])
MODES = list(itertools.product(["nearest", "linear", "cubic"], ["zeros", "border", "reflection"], [False, True]))


def make_row_grid(positions):
    """Return the grid of `positions`, in pixels of `ROW`."""
    return np.float32([[[[(2 * position + 1) / 4 - 1, 0] for position in positions]]])


@pytest.mark.parametrize(
    ("mode", "padding_mode", "positions", "expected"),
    [
        ("linear", "zeros", [-1, -0.5, 0.25, 3.5, 4], [0, 5, 12.5, 40, 0]),
        ("linear", "border", [-9, 3.5, 1e30], [10, 80, 80]),
        ("linear", "reflection", [-1, -1.5, 5, 8.5], [10, 15, 40, 15]),
        ("nearest", "zeros", [-0.5, 0.5, 1.5, 2.5, 3.5], [10, 10, 40, 40, 0]),
        ("cubic", "border", [1, -0.5, 1e20], [20, 10 - 10 * 3 / 32, 80]),
        ("linear", "zeros", [np.nan, np.inf, 1], [np.nan, np.nan, 20]),
    ],
)
def test_grid_sample_gives_known_values(mode, padding_mode, positions, expected, isa):
    grid, op = make_row_grid(positions), migx.op("grid_sample", mode=mode, padding_mode=padding_mode)
    for actual in migx.grid_sample(ROW, grid, mode, padding_mode), run_reference(op, ROW, grid):
        assert_close(actual.ravel(), np.float32(expected), 80)


@pytest.mark.parametrize(("mode", "padding_mode", "align_corners"), MODES)
@pytest.mark.parametrize("shapes", [((2, 3, 7, 10), (2, 5, 9, 2)), ((1, 9, 4, 5, 6), (1, 3, 4, 7, 3))])
def test_grid_sample_and_its_gradients_match_torch(shapes, mode, padding_mode, align_corners, isa):
    torch = import_optional("torch")
    x, grid = (make_random_array(shape, "f8") for shape in shapes)
    tensors = [torch.from_numpy(array).requires_grad_() for array in (x, grid)]
    torch_mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    y = torch.nn.functional.grid_sample(*tensors, torch_mode, padding_mode, align_corners)
    dy, options = make_random_array(y.shape, "f8", 1), (mode, padding_mode, align_corners)
    expected = [y.detach(), *torch.autograd.grad(y, tensors, torch.from_numpy(dy))]
    for t in x, channels_last(x):
        results = [migx.grid_sample(t, grid, *options), *migx.grid_sample_grad(dy, t, grid, *options)]
        for actual, tensor in zip(results, expected, strict=True):
            assert_close(actual, tensor.numpy(), 100)
        for wrt, gradient in zip(["t", "grid"], results[1:], strict=True):
            assert_same_bits(migx.grid_sample_grad(dy, t, grid, *options, wrt=wrt), gradient)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 1, 7), (2, 1, 3, 4, 2)])
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_affine_grid_matches_torch(size, align_corners):
    torch = import_optional("torch")
    theta = make_random_array((2, len(size) - 2, len(size) - 1))
    expected = torch.nn.functional.affine_grid(torch.from_numpy(theta), size, align_corners)
    assert_close(migx.affine_grid(theta, size, align_corners), expected.numpy())


def test_affine_grid_of_an_empty_batch_allocates_nothing():
    assert migx.affine_grid(np.zeros((0, 3, 4)), (0, 1, 1 << 20, 1 << 20, 4)).shape == (0, 1 << 20, 1 << 20, 4, 3)


def test_attention_sums_weighted_samples_of_each_level(isa):
    value = np.float32([1, 2, 3, 4, 100]).reshape(1, 5, 1, 1)
    locations = np.float32([[0.5, 0.5], [0.75, 0.25], [1, 0.5]]).reshape(1, 1, 1, 3, 2)
    weights, arguments = np.float32([2, 10, 1]).reshape(1, 1, 1, 3), (value, [(2, 2), (1, 1)], locations)
    assert migx.deformable_attention(*arguments, weights, point_counts=[2, 1]).item() == 2 * 2.5 + 10 * 2 + 50
    dvalue, _, dweights = migx.deformable_attention_grad([[[np.float32(1)]]], *arguments, weights, point_counts=[2, 1])
    assert (dvalue.ravel().tolist(), dweights.ravel().tolist()) == ([0.5, 10.5, 0.5, 0.5, 0.5], [2.5, 2, 50])


def test_a_saved_program_gives_the_results_of_the_functions(tmp_path):
    x, theta = make_random_array((2, 3, 6, 7)), make_random_array((2, 2, 3))
    program = migx.Program()
    module = program.get_main_module()
    inputs = [module.add_parameter(name, migx.Shape.of(array)) for name, array in [("x", x), ("theta", theta)]]
    module.add_return([migx.grid_sample(inputs[0], migx.affine_grid(inputs[1], (2, 3, 4, 5)), "cubic")])
    migx.save(program, tmp_path / "program.json")
    program = migx.load(tmp_path / "program.json")
    program.compile(migx.get_target("cpu"))
    expected = migx.grid_sample(x, migx.affine_grid(theta, (2, 3, 4, 5)), "cubic")
    assert_same_bits(program.run({"x": x, "theta": theta})[0], expected)


def attend(value=(1, 6, 2, 4), sizes=((2, 3),), locations=(1, 5, 2, 1, 4, 2), weights=(1, 5, 2, 1, 4), **options):
    return migx.deformable_attention(np.zeros(value), sizes, np.zeros(locations), np.zeros(weights), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: migx.grid_sample(ROW, np.zeros((1, 2, 2, 3))), migx.ShapeError, "grid"),
        (lambda: migx.grid_sample(ROW, np.zeros((2, 2, 2, 2))), migx.ShapeError, "grid"),
        (lambda: migx.grid_sample(ROW, np.zeros((1, 2, 2, 2), int)), migx.DTypeError, "grid"),
        (lambda: migx.grid_sample(ROW[..., :0], np.zeros((1, 2, 2, 2))), migx.ShapeError, "non-empty"),
        (lambda: migx.grid_sample(ROW, make_row_grid([0]), "bilinear"), migx.ArgumentError, "linear"),
        (lambda: migx.grid_sample(ROW, make_row_grid([0]), padding_mode="wrap"), migx.ArgumentError, "reflection"),
        (lambda: migx.grid_sample_grad(ROW, ROW, make_row_grid([0])), migx.ShapeError, "dy"),
        (lambda: migx.affine_grid(np.zeros((1, 3, 3)), (1, 1, 2, 2)), migx.ShapeError, "theta"),
        (lambda: migx.affine_grid(np.zeros((1, 2, 3)), (2, 2)), migx.ArgumentError, "N, C, H, W"),
        (lambda: attend(sizes=[(2, 2)]), migx.ShapeError, "4 pixels"),
        (lambda: attend(sizes=[(6,)]), migx.ArgumentError, "level_sizes"),
        (lambda: attend(weights=(1, 5, 2, 1, 3)), migx.ShapeError, "weights"),
        (lambda: attend(point_counts=[2, 2]), migx.ArgumentError, "point_counts"),
        (
            lambda: migx.grid_sample(np.broadcast_to(ROW[..., :1], (1, 1, 1, 1 << 25)), make_row_grid([0])),
            migx.LimitError,
            "16777216",
        ),
    ],
)
def test_invalid_calls_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
