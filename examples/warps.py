"""Draws the picture in docs/warps.md: python examples/warps.py docs/warps.png"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import migx

SIDE, GAP = 160, 22


def main(path: str) -> None:
    y, x = np.indices((SIDE, SIDE))
    image = np.uint8(np.dstack([60 + x, 60 + y, 220 - x]) * (0.55 + 0.45 * ((x // 20 + y // 20) % 2))[..., None])
    rotation = migx.opencv.getRotationMatrix2D((79.5, 79.5), 25, 0.7)
    offsets = np.stack([y, x]) - 79.5
    panels = {
        "input": image,
        "rotation, constant border": migx.opencv.warpAffine(image, rotation, None, borderValue=(225, 225, 225)),
        "rotation, reflected border": migx.opencv.warpAffine(
            image, rotation, None, borderMode=migx.opencv.BORDER_REFLECT
        ),
        "homography": migx.warp(
            image, [[0.9, 0, -8], [0, 1, -40], [-0.003, -0.0005, 0.85]], axes=(0, 1), border_value=225
        ),
        "radial remap": migx.remap(
            image, 79.5 + offsets * (0.8 + (offsets**2).sum(0) / 2e4), axes=(0, 1), border_value=225
        ),
    }
    canvas = Image.new("RGB", (len(panels) * (SIDE + GAP) + GAP, SIDE + 2 * GAP), "white")
    for index, (title, panel) in enumerate(panels.items()):
        canvas.paste(Image.fromarray(panel), (left := GAP + index * (SIDE + GAP), GAP))
        ImageDraw.Draw(canvas).text((left, GAP - 14), title, fill="black")
    canvas.save(path)


if __name__ == "__main__":
    main(sys.argv[1])
