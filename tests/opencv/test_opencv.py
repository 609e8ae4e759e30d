"""`migx.opencv` beside OpenCV, on seeded random arguments."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.strategies.warp import make_matrix

cv2 = import_optional("cv2")
seeds = st.integers(0, 2**32)


def draw_image(rng, dtypes=("u1", "u1", "u2", "i2", "f4", "f8")):
    shape = *rng.integers(1, 90, 2), *[(), (1,), (3,), (3,), (4,), (2,)][rng.integers(6)]
    return rng.uniform(0, 255, shape).astype(rng.choice(dtypes))


def draw_warp(name, interpolation, rng):
    border_mode = int(rng.integers(6 if interpolation in (cv2.INTER_NEAREST, cv2.INTER_LINEAR) else 5))
    image, size = draw_image(rng), tuple(rng.integers(1, 70, 2).tolist())
    if border_mode == cv2.BORDER_TRANSPARENT:
        image = np.dstack([image] * 3)[..., :3].astype(rng.choice(["u1", "f4"]))
    if interpolation == cv2.INTER_CUBIC:  # OpenCV's cubic loop stops folding positions beyond twice the side
        border_mode, size = (border_mode, (5, 5)) if min(image.shape[:2]) > 60 else (border_mode % 2, size)
    options = {"borderMode": border_mode}
    options["borderValue"] = [0, 114, (1, 2, 3), (9.0, 8.0, 7.0, 6.0)][rng.integers(4)]
    if options["borderMode"] == cv2.BORDER_TRANSPARENT:
        options["dst"] = rng.uniform(0, 255, (*size[::-1], *image.shape[2:])).astype(image.dtype)
    matrix = make_matrix(rng, 2, name == "warpPerspective")
    while np.linalg.cond(matrix[:2, :2]) > 4 or np.abs(matrix[2:, :2]).sum() > 0.005:
        matrix = make_matrix(rng, 2, name == "warpPerspective")
    if name != "remap":
        return (image, matrix, size), options | {"flags": interpolation | int(rng.choice([0, cv2.WARP_INVERSE_MAP]))}
    maps = np.float32(np.tensordot(matrix, [*np.indices(size[::-1]), np.ones(size[::-1])], 1))
    maps = [maps, (np.dstack(maps), None), cv2.convertMaps(*maps, cv2.CV_16SC2)][rng.integers(3 - ("dst" in options))]
    return (image, *maps, interpolation | (cv2.WARP_RELATIVE_MAP if rng.random() < 0.1 else 0)), options


@pytest.mark.parametrize("interpolation", range(5))
@pytest.mark.parametrize("name", ["warpAffine", "warpPerspective", "remap"])
@given(seed=seeds)
def test_warps_match_opencv(name, interpolation, seed):
    results = []
    for module in migx.opencv, cv2:
        args, options = draw_warp(name, interpolation, np.random.default_rng(seed))
        results.append(getattr(module, name)(*args, **options))
        assert results[-1] is options.get("dst", results[-1])
    if interpolation == cv2.INTER_NEAREST:  # OpenCV's float32 positions may round to the other side of a tie
        assert np.count_nonzero(results[0] != results[1]) <= 4 + results[0].size / 500
    assert_similar(
        *results, 255 if interpolation == cv2.INTER_NEAREST else 1 if results[0].dtype.kind in "iu" else 0.05
    )


def assert_similar(actual, expected, tolerance):
    assert (actual.shape, actual.dtype, actual.flags.c_contiguous) == (expected.shape, expected.dtype, True)
    np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance)


def draw_resize(interpolation, rng):
    image = draw_image(rng)
    if rng.random() < 0.5:
        return (image, tuple(rng.integers(1, 120, 2).tolist())), {"interpolation": interpolation}
    factors = rng.choice([0.5, 0.5, 0.3, 2, 1, 1.7, rng.uniform(0.2, 3)], 2)
    factors = np.maximum(factors, 1 / np.array(image.shape[1::-1]))
    return (image, None), {"fx": factors[0], "fy": factors[1], "interpolation": interpolation}


@pytest.mark.parametrize("interpolation", range(7))
@given(seed=seeds)
def test_resize_matches_opencv(interpolation, seed):
    args, options = draw_resize(interpolation, np.random.default_rng(seed))
    actual = migx.opencv.resize(*args, **options)
    float_tolerance = 0.5 if interpolation == cv2.INTER_AREA else 0.01  # OpenCV drops overlaps below 0.001
    assert_similar(actual, cv2.resize(*args, **options), 1 if actual.dtype.kind in "iu" else float_tolerance)


def test_flags_and_rotation_matrices_are_opencvs():
    names = [name for name in migx.opencv.__all__ if name.isupper()]
    assert [getattr(migx.opencv, name) for name in names] == [getattr(cv2, name) for name in names]
    np.testing.assert_allclose(*(module.getRotationMatrix2D((3.3, 9), 31, 1.2) for module in (migx.opencv, cv2)), 1e-14)


def test_dst_is_written_only_if_it_matches():
    image, matrix = make_random_array((9, 11, 3), "u1"), np.float32([[1, 0, 2], [0, 1, 1]])
    expected, other = cv2.warpAffine(image, matrix, (0, 0)), np.zeros((3, 3), "u1")
    np.testing.assert_array_equal(migx.opencv.warpAffine(image, matrix, None, other), expected)
    assert migx.opencv.warpAffine(image, matrix, (11, 9), dst=image) is image
    np.testing.assert_array_equal(image, expected)
    assert not other.any()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("warpAffine", (np.eye(3), (4, 4)), r"M: expected shape \(2, 3\)"),
        ("warpPerspective", (np.full((3, 3), np.inf), (4, 4)), "M: expected finite values"),
        ("warpAffine", (np.eye(2, 3), (4.5, 4)), "dsize: expected an integer"),
        ("warpAffine", (np.eye(2, 3), (4, 4), None, 6), "flags"),
        ("warpAffine", (np.eye(2, 3), (4, 4), None, 1, 9), "borderMode"),
        ("warpAffine", (np.eye(2, 3), (4, 4), None, 1.0), "flags: expected an integer"),
        ("warpAffine", (np.eye(2, 3), (4, 4), None, 1, 0, "red"), "borderValue: expected a number"),
        ("remap", (np.zeros((3, 3), "f4"), None, 1), "map1, map2"),
        ("resize", (None,), "without dsize, fy"),
    ],
)
def test_errors_name_the_argument(name, args, message):
    with pytest.raises(migx.Error, match=message):
        getattr(migx.opencv, name)(np.zeros((4, 5), "u1"), *args)


IMAGE, SHIFT = np.arange(20, dtype="u1").reshape(4, 5) * 8, np.float32([[1, 0, 1.25], [0, 1, 0]])


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("resize", (IMAGE.astype("i8") << 33, (10, 8), None, 0, 0, 0)),
        ("resize", (IMAGE.astype("i8"), (10, 8), None, 0, 0, 0)),
        ("resize", (IMAGE.astype("i4"), (5, 4))),
        ("resize", (IMAGE > 50, (5, 4))),
        ("resize", (IMAGE[0], (10, 2))),
        ("resize", (IMAGE, (10, 4), None, None, None, None)),
        ("resize", (IMAGE, (-1, -1), None, 2, 1)),
        ("warpAffine", (IMAGE, SHIFT, (-1, -1), None, None, None, None)),
        ("warpAffine", (IMAGE, SHIFT, None, None, np.uint8(0), np.int64(0), True)),
        ("warpPerspective", (IMAGE, np.diag([2.0, 1, 1]), None, None, None)),
        ("remap", (IMAGE, np.float32([1.25, 2]), np.float32([0, 3]), None)),
        ("getRotationMatrix2D", ((1, 2), np.float32(0), np.float32(1.1))),
    ],
)
def test_unusual_argument_forms_match_opencv(name, args):
    np.testing.assert_array_equal(*(getattr(module, name)(*args) for module in (migx.opencv, cv2)), strict=True)
