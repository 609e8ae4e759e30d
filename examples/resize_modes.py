"""Draws the picture in docs/resize.md: python examples/resize_modes.py docs/resize_modes.png"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import migx

PANEL_SIZE, GAP = 160, 22


def main(path: str) -> None:
    patch = np.random.default_rng(3).integers(30, 226, (5, 5, 3), np.uint8)
    y, x = np.mgrid[-1:1:800j, -1:1:800j]
    rings = (127.5 + 127.5 * np.cos(260 * (x * x + y * y))).astype(np.uint8)
    upsampling_cases = [
        ("nearest", "half_pixel"),
        ("linear", "half_pixel"),
        ("linear", "align_corners"),
        ("cubic", "half_pixel"),
    ]
    downsampling_cases = [("nearest", False), ("linear", False), ("linear", True), ("cubic", True)]
    panels = [(f"{m}, {c}", patch, {"mode": m, "coordinate_transformation_mode": c}) for m, c in upsampling_cases]
    panels += [
        (m + ", antialias" * antialias, rings, {"mode": m, "antialias": antialias})
        for m, antialias in downsampling_cases
    ]
    image = Image.new("RGB", (4 * (PANEL_SIZE + GAP) + GAP, 2 * (PANEL_SIZE + GAP) + GAP), "white")
    for index, (title, input_image, options) in enumerate(panels):
        left, top = GAP + index % 4 * (PANEL_SIZE + GAP), GAP + index // 4 * (PANEL_SIZE + GAP)
        image.paste(
            Image.fromarray(migx.interpolate(input_image, size=PANEL_SIZE, axes=(0, 1), **options)), (left, top)
        )
        ImageDraw.Draw(image).text((left, top - 14), title, fill="black")
    image.save(path)


if __name__ == "__main__":
    main(sys.argv[1])
