"""`interpolate_labels`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx import ops
from tests.helpers.arrays import DTYPES, make_random_array, make_views
from tests.helpers.assertions import assert_plan_valid, assert_same_bits, assert_same_on_every_device, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.strategies import seeds
from tests.helpers.strategies.resize import resizes

LABEL_DTYPES = [dtype for dtype in DTYPES if dtype.kind in "iub"]
SMALL_DEVICE = migx.Device(tiles=5, tile_bytes=4096)


def make_labels(shape, dtype="int32", label_count=5, patch_size=3, seed=0):
    """Return patches of `label_count` labels from the whole range of `dtype`, with a few isolated elements."""
    rng, values = np.random.default_rng(seed), make_random_array((label_count,), dtype, seed)
    labels = rng.choice(values, shape)[np.ix_(*(np.arange(size) // patch_size for size in shape))]
    return np.where(rng.random(shape) < 0.02, rng.choice(values, shape), labels)


@given(resizes(), st.sampled_from(LABEL_DTYPES), st.sampled_from([2, 3, 12]), st.sampled_from([1, 3, 20]), seeds)
def test_random_calls_match_ref(call, dtype, label_count, patch_size, seed):
    resize, x = call
    op, labels = ops.ResizeLabels(**resize.reflect()), np.empty_like(x, dtype)
    labels[...] = make_labels(x.shape, dtype, label_count, patch_size, seed)
    assert_same_bits(op.run([labels]), run_reference(op, labels))
    assert_same_on_every_device(op, labels)


@pytest.mark.parametrize("dtype", LABEL_DTYPES, ids=str)
@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear", "sizes": (9, 40, 150)},
        {"mode": "cubic", "sizes": (5, 33, 139), "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "sizes": (3, 4, 17), "antialias": True},
        {"mode": "linear", "sizes": (30, 30, 2)},
        {
            "mode": "linear",
            "sizes": (6, 20, 90),
            "coordinate_transformation_mode": "tf_crop_and_resize",
            "roi": (-0.25, 0.125, 1.25, 1, 1.5, -0.5),
            "extrapolation_value": 1,
        },
    ],
)
def test_volumes_match_ref_with_valid_plans(attributes, dtype):
    op, labels = ops.ResizeLabels(**attributes), make_labels((5, 17, 70), dtype, patch_size=6)
    assert_same_bits(op.run([labels]), run_reference(op, labels))
    assert_plan_valid(op, [labels], SMALL_DEVICE)
    assert op.plan([labels], SMALL_DEVICE).kernel == "label_runs"


@pytest.mark.parametrize(
    ("shape", "size", "torch_options", "options"),
    [
        ((20, 31), (40, 62), {"mode": "bilinear"}, {}),
        ((36, 60), (18, 10), {"mode": "bilinear"}, {}),
        ((20, 30), (33, 35), {"mode": "bicubic"}, {"mode": "cubic"}),
        ((60, 90), (10, 9), {"mode": "bilinear", "antialias": True}, {"antialias": True, "exclude_outside": True}),
        ((6, 10, 14), (9, 15, 21), {"mode": "trilinear"}, {}),
        (
            (6, 9, 8),
            (11, 25, 43),
            {"mode": "trilinear", "align_corners": True},
            {"coordinate_transformation_mode": "align_corners"},
        ),
    ],
)
def test_matches_pytorch_one_hot(shape, size, torch_options, options):
    """PyTorch breaks a mathematical tie by its rounding errors, so its scores are rounded first."""
    torch = import_optional("torch")
    labels = torch.from_numpy(np.unique_inverse(make_labels(shape, patch_size=2)).inverse_indices)
    one_hot = torch.nn.functional.one_hot(labels).movedim(-1, 0)[None].double()
    scores = torch.nn.functional.interpolate(one_hot, size, **torch_options)[0]
    assert_same_bits(migx.interpolate_labels(labels, size, **options), scores.round(decimals=10).argmax(0).numpy())


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("i1", -128, 127), ("i8", -(2**63), 0), ("u8", 2**63 - 1, 2**64 - 1)]
)
@pytest.mark.parametrize("size", [2, 6, 14, 250])
def test_ties_go_to_the_lowest_label(size, dtype, low, high):
    """Both halves have weights that sum to 1/2, in different orders."""
    labels = np.repeat(np.array([[low, high], [high, low]], dtype), size // 2, axis=1)
    assert migx.interpolate_labels(labels, (1,), axes=1, antialias=True).tolist() == [[low], [low]]


def test_window_of_a_million_distinct_labels():
    """A vote that is quadratic in the window's size would take hours."""
    labels = np.arange(10**6).reshape(1000, 1000) << 40
    labels[0, :3] = labels[499, 499] = -5
    assert migx.interpolate_labels(labels, 1, antialias=True).tolist() == [[-5]]


def test_huge_window_raises():
    with pytest.raises(migx.LimitError, match=r"at most 2\*\*48 labels"):
        migx.interpolate_labels(np.broadcast_to(0, (900,) * 6), (1,) * 6, antialias=True)


def test_views_are_read_in_place():
    labels = make_labels((2, 3, 20, 21))
    op = ops.ResizeLabels(mode="linear", sizes=(31, 50), axes=(2, 3))
    expected = run_reference(op, labels)
    for name, view in make_views(labels).items():
        assert_same_bits(migx.interpolate_labels(view, (31, 50)), expected)
        [array], _ = op.get_or_create_launch([view], migx.current_device())
        assert np.shares_memory(array, view) == (name not in ("unaligned", "byte-swapped"))
    broadcast = np.broadcast_to(labels[..., :1], labels.shape)
    assert_same_bits(op.run([broadcast]), run_reference(op, broadcast))


def test_out_may_have_any_layout():
    labels = make_labels((20, 21))
    expected = migx.interpolate_labels(labels, (30, 40))
    for out in (np.zeros((30, 40), "i4"), np.zeros((32, 50), "i4")[1:31, 3:43], np.zeros((30, 40), "i4", order="F")):
        assert migx.interpolate_labels(labels, (30, 40), out=out) is out
        assert_same_bits(out, expected)


@pytest.mark.parametrize(
    ("shape", "options", "expected_shape"),
    [
        ((6,), {"scale_factor": 2}, (12,)),
        ((6, 7), {}, (6, 7)),
        ((6, 7), {"scale_factor": 2}, (12, 14)),
        ((5, 6, 7), {"size": (3, 4)}, (5, 3, 4)),
        ((5, 6, 7), {"size": (2, 3, 4)}, (2, 3, 4)),
        ((2, 1, 6, 7), {"size": (3, 4)}, (2, 1, 3, 4)),
        ((2, 1, 6, 7), {"scale_factor": 2}, (2, 1, 12, 14)),
        ((2, 5, 6, 7), {"size": (2, 3, 4)}, (2, 2, 3, 4)),
        ((2, 1, 5, 6, 7), {"size": 3}, (2, 1, 3, 3, 3)),
        ((20, 20, 1), {"size": (3, 4), "axes": (0, 1)}, (3, 4, 1)),
        ((0, 6, 7), {"size": (3, 4)}, (0, 3, 4)),
        ((6, 7), {"size": (3, 0)}, (3, 0)),
    ],
)
def test_default_axes(shape, options, expected_shape):
    assert_same_bits(migx.interpolate_labels(np.full(shape, 9), **options), np.full(expected_shape, 9))


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((5, 6, 7), "i4", {"scale_factor": 2}, migx.ArgumentError, "a single number needs axes"),
        ((2, 5, 6, 7), "i4", {"size": 8}, migx.ArgumentError, "a single number needs axes"),
        ((20, 20, 1), "i4", {"size": (3, 4)}, migx.ArgumentError, r"pass axes=\(0, 1\) if it does"),
        ((2, 20, 20, 1), "i4", {"size": (3, 4)}, migx.ArgumentError, r"pass axes=\(1, 2\) if it does"),
        ((6, 7), "i4", {"size": (2, 3, 4)}, migx.ArgumentError, "size: expected one value for each of 2 axes"),
        ((6, 7), "f4", {"size": (3, 4)}, migx.DTypeError, r"\(labels\): expected type uint8 .* got float32"),
        ((0, 7), "i4", {"size": (3, 4)}, migx.ShapeError, "axis 0 is empty"),
    ],
)
def test_invalid_arguments_raise(shape, dtype, options, error, message):
    with pytest.raises(error, match=message):
        migx.interpolate_labels(np.zeros(shape, dtype), **options)


@pytest.mark.parametrize("target", ["cpu", "ref"])
def test_program_with_named_and_run_time_sizes_saves_and_runs(target, tmp_path):
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("int32", ("N", "H", "W")))
    size = module.add_parameter("size", migx.Shape("int64", (2,)))
    module.add_return([migx.interpolate_labels(x, (9, 30)), migx.interpolate_labels(x, size, axes=(1, 2))])
    assert module.returns[0].tensor_shape == migx.Shape("int32", ("N", 9, 30))
    with pytest.raises(migx.ArgumentError, match="expected size as integers or scale_factor as floats"):
        migx.interpolate_labels(x, scale_factor=size, axes=(1, 2))
    migx.save(program, tmp_path / "program.json")
    program = migx.load(tmp_path / "program.json")
    program.compile(target)
    for shape, sizes in [((2, 6, 7), (5, 20)), ((2, 6, 7), (8, 3)), ((1, 20, 9), (8, 3))]:
        labels = make_labels(shape)
        expected = tuple(migx.interpolate_labels(labels, value) for value in ((9, 30), sizes))
        assert_same_bits(tuple(program.run({"x": labels, "size": sizes})), expected)


@pytest.mark.parametrize("label", [-1, 256, 0.5, np.nan])
def test_extrapolation_value_must_be_a_label_of_the_dtype(label):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (0, 2), "extrapolation_value": label}
    with pytest.raises(migx.ArgumentError, match="expected a label of type uint8"):
        migx.interpolate_labels(np.zeros(5, "u1"), (4,), **options)
