"""RoiAlign on a drawn scene: as a function, and as a program that is saved and loaded again.

python examples/demo.py OUTPUT_DIRECTORY
"""

import sys
import timeit
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import migx

WIDTH, HEIGHT, CROP_SIZE, GAP = 800, 480, 152, 8
OBJECTS = {
    "sun": (628.5, 28.0, 742.5, 142.0),
    "house": (96.0, 150.5, 344.0, 400.0),
    "tree": (410.0, 130.0, 550.5, 410.0),
    "ball": (640.25, 372.5, 690.25, 422.5),
    "window": (232.0, 262.0, 302.0, 332.0),
}


def draw_scene() -> Image.Image:
    sky = np.linspace((110, 170, 235), (225, 238, 250), HEIGHT)[:, None].repeat(WIDTH, axis=1)
    scene = Image.fromarray(sky.astype(np.uint8))
    draw = ImageDraw.Draw(scene)
    draw.rectangle((0, 360, WIDTH, HEIGHT), fill="#6aa84f")
    draw.ellipse((640, 40, 730, 130), fill="#ffd23f")
    draw.rectangle((120, 250, 320, 390), fill="#f3e3c3")
    draw.polygon([(104, 250), (220, 160), (336, 250)], fill="#b5402f")
    draw.rectangle((150, 300, 200, 390), fill="#6b4423")
    for left in (240, 269):
        for top in (270, 299):
            draw.rectangle((left, top, left + 25, top + 25), fill="#3d85c6")
    draw.rectangle((468, 280, 492, 400), fill="#6b4423")
    draw.ellipse((420, 140, 540, 300), fill="#2e6b34")
    for quadrant, color in enumerate(["#e63946", "white", "#1d3557", "white"]):
        draw.pieslice((645, 377, 685, 417), 90 * quadrant + 20, 90 * quadrant + 110, fill=color)
    return scene


def build_program() -> migx.Program:
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", (1, 3, "H", "W")))
    rois = module.add_parameter("rois", migx.Shape("float32", ("R", 4)))
    index = module.add_parameter("index", migx.Shape("int64", ("R",)))
    module.add_return([migx.roi_align(x, rois, index, CROP_SIZE, 1.0, aligned=True)])
    return program


def draw_result(scene: Image.Image, crops: np.ndarray) -> Image.Image:
    image = Image.new("RGB", (WIDTH, HEIGHT + CROP_SIZE + 2 * GAP), "white")
    image.paste(scene)
    draw = ImageDraw.Draw(image)
    for position, ((name, box), crop) in enumerate(zip(OBJECTS.items(), crops, strict=True)):
        left = GAP // 2 + position * (CROP_SIZE + GAP)
        image.paste(Image.fromarray(crop.transpose(1, 2, 0).round().astype(np.uint8)), (left, HEIGHT + GAP))
        draw.rectangle(box, outline="#7b2cbf", width=2)
        for corner in (box[:2], (left, HEIGHT + GAP)):
            draw.text((corner[0] + 4, corner[1] + 3), name, fill="white", stroke_width=2, stroke_fill="#7b2cbf")
    return image


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    scene = draw_scene()
    x = np.asarray(scene, np.float32).transpose(2, 0, 1)[None]  # channels-last, and read in position
    rois = np.array(list(OBJECTS.values()), np.float32)
    index = np.zeros(len(rois), np.int64)
    crops = migx.roi_align(x, rois, index, CROP_SIZE, 1.0, aligned=True)

    migx.save(build_program(), output_directory / "crops.json")
    program = migx.load(output_directory / "crops.json")
    feeds = {"x": x, "rois": rois, "index": index}
    np.testing.assert_array_equal(program.run(feeds)[0], crops)
    print(f"The program saved as {output_directory / 'crops.json'} matches the function.")

    [instruction] = program.get_main_module().find("roialign")
    print(repr(instruction.op.plan([x, rois, index])))

    calls = {
        "function": lambda: migx.roi_align(x, rois, index, CROP_SIZE, 1.0, aligned=True),
        "program": lambda: program.run(feeds),
    }
    for name, call in calls.items():
        seconds = min(timeit.repeat(call, number=20, repeat=5)) / 20
        print(f"{len(rois)} crops of {CROP_SIZE}x{CROP_SIZE} as a {name}: {seconds * 1e6:.0f} microseconds")

    draw_result(scene, crops).save(output_directory / "crops.png")
    print(f"The boxes and their crops: {output_directory / 'crops.png'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
