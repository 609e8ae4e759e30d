import io
import json
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

import migx
from tests.helpers.arrays import make_random_array, make_views
from tests.helpers.assertions import assert_same_bits, assert_same_on_every_device, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.strategies import seeds

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PHOTO = make_random_array((75, 100, 3), "u1")
SIDES = st.integers(1, 40) | st.sampled_from([64, 150])


@st.composite
def preprocess_calls(draw):
    channel_count = draw(st.sampled_from([1, 2, 3, 3, 4, 7, 130]))
    sides = SIDES if channel_count < 10 else st.integers(1, 9)
    images, crops = [], []
    for _ in range(draw(st.integers(1, 3))):
        height, width = draw(sides), draw(sides)
        dtype = draw(st.sampled_from(["u1", "u1", "u1", "i1", "u2", "i2", "f2", "f4", "f8"]))
        image = make_random_array((channel_count, height, width), dtype, draw(seeds)).transpose(1, 2, 0)
        image = np.ascontiguousarray(image) if draw(st.integers(0, 2)) else image
        images.append(np.flip(image, draw(st.sets(st.integers(0, 2)).map(tuple))))
        x1, y1 = draw(st.integers(0, width // 2)), draw(st.integers(0, height // 2))
        crops.append([x1, y1, draw(st.integers((x1 + width + 1) // 2, width)), height])
    values = st.sampled_from([1, channel_count]).flatmap(lambda count: st.tuples(*[st.floats(0.5, 2)] * count))
    op = migx.op(
        "preprocess",
        size=(draw(sides), draw(sides)),
        fit=draw(st.sampled_from(["stretch", "letterbox", "center_crop"])),
        mode=draw(st.sampled_from(["nearest", "linear", "cubic", "lanczos", "area"])),
        swap_rb=channel_count in (3, 4) and draw(st.booleans()),
        dtype=draw(st.sampled_from(["float32", "float32", "float64"])),
        **{name: draw(values) for name in ("scale", "mean", "std", "pad_value")},
        **{name: draw(st.booleans()) for name in ("antialias", "channels_last")},
    )
    return op, *images, np.array(crops), np.array([draw(st.booleans()) for _ in images])


@given(preprocess_calls())
def test_matches_ref(isa, call):
    op, *args = call
    actual, expected = op.run(args), run_reference(op, *args)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.transpose(0, 2, 3, 1) if op.channels_last else actual).flags.c_contiguous
    for image, result, expected_result in zip(args, actual, expected, strict=False):
        tolerance = 0.11 if image.dtype == np.uint8 else 1e-5 * (1 + np.abs(image.astype("f8")).max())
        np.testing.assert_allclose(result, expected_result, 0, tolerance * max(op.scale) / min(op.std))


@given(preprocess_calls())
def test_plan_covers_the_result_and_is_device_independent(call):
    op, *args = call
    assert_same_on_every_device(op, *args)
    assert migx.Operation.from_json(json.dumps(op.to_json(), allow_nan=False)) == op
    write_counts = np.zeros(op.run(args).shape, int)
    for vertex in op.plan(args, migx.Device(tiles=7)).vertices:
        write_counts[vertex.output_box] += 1
    assert (write_counts == 1).all()


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_matches_torchvision(mode, antialias):
    torch, functional = import_optional("torch"), import_optional("torchvision.transforms.v2.functional")
    tensor = torch.from_numpy(PHOTO)
    options = {"interpolation": functional.InterpolationMode(f"bi{mode}"), "antialias": antialias}
    resized = functional.resized_crop(tensor.permute(2, 0, 1).float(), 5, 10, 60, 80, [32, 48], **options)
    expected = functional.normalize(functional.horizontal_flip(resized).clamp(0, 255) / 255, MEAN, STD)
    actual = migx.preprocess(
        tensor, (32, 48), crop=(10, 5, 90, 65), flip=True, mode=mode, antialias=antialias, mean=MEAN, std=STD
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=0.1 / 255 / min(STD))


def test_letterbox_matches_pillow():
    expected = ImageOps.pad(Image.fromarray(PHOTO), (64, 64), Image.Resampling.BILINEAR, color=(114, 20, 3))
    actual = migx.preprocess(Image.fromarray(PHOTO), 64, fit="letterbox", pad_value=(114, 20, 3), scale=1, dtype="u1")
    np.testing.assert_allclose(actual.transpose(1, 2, 0).astype(int), expected, rtol=0, atol=1)


@pytest.mark.parametrize("size", [(375, 500), (640, 480), (427, 640)])
def test_center_crop_matches_torchvision(size):
    v2 = import_optional("torchvision.transforms.v2")
    image = make_random_array((*size, 3), "u1")
    expected = v2.CenterCrop(224)(v2.Resize(224)(Image.fromarray(image)))
    actual = migx.preprocess(image, 224, fit="center_crop", scale=1)
    np.testing.assert_allclose(actual.transpose(1, 2, 0), expected, rtol=0, atol=1.2)


def test_errors_name_the_index_of_the_image(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "photo.png")
    with Image.open(tmp_path / "photo.png") as closed_image:
        pass
    for image, crop, message in [
        (closed_image, None, "closed"),
        (PHOTO.transpose(2, 0, 1), None, "channels first"),
        (PHOTO, [(0, 0, 9, 9), None], "crop"),
    ]:
        with pytest.raises(migx.Error, match=f"image 1: .*{message}"):
            migx.preprocess([PHOTO, image], 8, crop=crop)


def test_odd_padding_is_at_the_end_and_a_crop_starts_at_an_even_offset():
    row = np.uint8([[1, 2, 3, 4, 5]])
    assert migx.preprocess(row, (1, 8), fit="letterbox", scale=1).tolist() == [[[0, 1, 2, 3, 4, 5, 0, 0]]]
    assert migx.preprocess(row, (1, 2), fit="center_crop", scale=1).tolist() == [[[3, 4]]]
    assert migx.preprocess(row, (1, 2), fit="center_crop", scale=1, flip=True).tolist() == [[[3, 2]]]


@pytest.mark.parametrize("fit", ["stretch", "letterbox", "center_crop"])
def test_transform_maps_result_positions_to_the_image(fit):
    """Linear resizing reproduces an image whose values are its own pixel centers."""
    centers = np.moveaxis(np.mgrid[:90, :131][::-1] + 0.5, 0, -1)
    options = {"crop": [(3, 7, 120, 60), (10, 0, 50, 90)], "flip": [True, False], "antialias": False, "scale": 1}
    results, scales, offsets = migx.preprocess([centers] * 2, (31, 40), fit=fit, return_transform=True, **options)
    for x, y in (20, 15), (17, 18):
        np.testing.assert_allclose(results[:, :, y, x], np.array([x + 0.5, y + 0.5]) * scales + offsets, atol=1e-4)
    assert migx.preprocess(centers, 8, return_transform=True)[1].shape == (2,)


def test_batches_and_views_equal_single_images(isa):
    batch = make_random_array((30, 41, 53, 3), "u1")
    expected = np.stack([migx.preprocess(image, (20, 33), mean=MEAN) for image in batch])
    for images in (list(batch), [*map(Image.fromarray, batch)], *make_views(batch).values()):
        assert_same_bits(migx.preprocess(images, (20, 33), mean=MEAN), expected)
    assert migx.preprocess(batch[:0], 5).shape == (0, 3, 5, 5)
    assert migx.preprocess(batch[0, ..., 0], 5).shape == (1, 5, 5)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
@pytest.mark.parametrize("shape", [(20, 30, 3), (2, 20, 30, 3)])
def test_a_repeated_shape_reads_each_array_and_retains_none(shape, dtype):
    for seed, flip in enumerate([False, False, True, True]):
        images = make_random_array(shape, dtype, seed)
        expected = migx.preprocess(list(images.reshape(-1, 20, 30, 3)), 9, crop=(0, 0, 30, 20), flip=flip)
        actual, reference = migx.preprocess(images, 9, flip=flip), weakref.ref(images)
        del images
        assert reference() is None
        assert_same_bits(actual.reshape(expected.shape), expected)


def test_extreme_levels_are_exact(isa):
    for mode in ("linear", "cubic", "lanczos"):
        assert np.unique(migx.preprocess(np.full_like(PHOTO, 255), (31, 130), mode=mode)) == [1]
        result = migx.preprocess(PHOTO // 128 * 255, (131, 130), mode=mode)
        assert (result.min(), result.max()) == (0, 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "int8"])
def test_narrow_results_are_rounded_once(dtype, isa):
    expected = migx.preprocess(PHOTO, (20, 37), scale=1, mean=30)
    if "int" in dtype:
        expected = expected.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    actual = migx.preprocess(PHOTO, (20, 37), scale=1, mean=30, dtype=dtype)
    assert_same_bits(actual, expected.astype(actual.dtype))
    assert actual.dtype.name == dtype


def test_filters_do_not_read_beyond_the_crop():
    image = np.full((40, 40), np.nan, "f4")
    image[10:30, 5:25] = 255
    np.testing.assert_allclose(migx.preprocess(image, 7, crop=(5, 10, 25, 30), mode="lanczos"), 1, 1e-6)


def test_center_crop_of_a_thin_image_resizes_only_the_visible_part():
    assert np.unique(migx.preprocess(np.full((1, 10**7), 255, "u1"), 512, fit="center_crop")) == [1]


def test_out_receives_the_result_and_an_error_leaves_it_unchanged():
    batch = np.zeros((2, 3, 16, 20), "f4")
    for out in batch[1], batch[0, :, ::-1]:
        assert migx.preprocess(PHOTO, (16, 20), out=out) is out
        assert_same_bits(out.copy(), migx.preprocess(PHOTO, (16, 20)))
    expected = batch.copy()
    with pytest.raises(migx.ArgumentError, match="image 1: crop"):
        migx.preprocess([PHOTO[::-1], PHOTO[:9]], (16, 20), crop=(0, 0, 20, 20), out=batch)
    assert_same_bits(batch, expected)


def test_runs_in_a_program_with_named_sizes(tmp_path):
    program = migx.Program()
    module = program.get_main_module()
    image = module.add_parameter("image", migx.Shape("u1", ["H", "W", 3]))
    crop = module.add_parameter("crop", migx.Shape("i8", [1, 4]))
    module.add_return([migx.preprocess(image, (16, 20), crop=crop, mean=MEAN)])
    migx.save(program, tmp_path / "program.json")
    program = migx.load(tmp_path / "program.json")
    program.compile(migx.get_target("cpu"))
    for photo, box in [(PHOTO, (1, 2, 50, 60)), (PHOTO, (9, 2, 30, 40)), (PHOTO[5:], (9, 2, 30, 40))]:
        [actual] = program.run({"image": photo, "crop": np.array([box])})
        assert_same_bits(actual, migx.preprocess(photo, (16, 20), crop=box, mean=MEAN))


def open_truncated_image():
    Image.fromarray(PHOTO).save(file := io.BytesIO(), "png")
    return Image.open(io.BytesIO(file.getvalue()[:5000]))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "expected an array of numbers"),
        ("photo.jpg", "expected an array of numbers"),
        (PHOTO[:0], "non-empty"),
        (PHOTO[0, 0], r"\(H, W\) or \(H, W, C\)"),
        (PHOTO[None], r"\(H, W\) or \(H, W, C\)"),
        (PHOTO[..., 0], "expected 3 channels"),
        (PHOTO.astype(int), "expected type"),
        (Image.fromarray(PHOTO).convert("P"), "convert"),
        (open_truncated_image(), "cannot decode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_image_is_named_by_its_index(image, message):
    with pytest.raises(migx.Error, match=f"preprocess: image 2: .*{message}"):
        migx.preprocess([PHOTO, PHOTO, image], 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (3, 4, 5)}, "size: expected"),
        ({"size": 0}, "size: expected at least 1"),
        ({"size": 2**30}, "would need"),
        ({"crop": (0, 0, 101, 5)}, "x2 <= 100"),
        ({"crop": (5, 0, 5, 5)}, "x1 < x2"),
        ({"crop": (0.5, 0, 5, 5)}, "whole pixels"),
        ({"crop": [(0, 0, 5, 5)] * 3}, "crop: expected one for each of 2 images"),
        ({"flip": [True] * 3}, "flip: expected one for each of 2 images"),
        ({"flip": 0.5}, "flip: expected True or False"),
        ({"mean": (1, 2)}, "mean: expected one value, or one for each of the 3 channels"),
        ({"std": 0}, "std: expected nonzero"),
        ({"fit": "pad"}, "letterbox"),
        ({"mode": "bilinear"}, 'mode="linear"'),
        ({"dtype": "int64"}, "dtype"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(migx.Error, match=message):
        migx.preprocess([PHOTO, PHOTO], **{"size": 16} | options)
