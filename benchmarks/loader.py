"""The DataLoader of examples/data_loader.py, beside the same augmentation with torchvision's transforms."""

import argparse
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from examples.data_loader import MEAN, SIZE, STD, create_loader

IMAGE_COUNT, DISTINCT_IMAGE_COUNT, BATCH_SIZE = 1024, 64, 64


class Photos(Dataset):
    """Synthetic photos of ImageNet's sizes, held in memory as JPEG files or decoded."""

    def __init__(self, is_encoded: bool, transform: Callable[[Any], Any] | None = None) -> None:
        rng, self.photos, self.transform = np.random.default_rng(0), [], transform
        for _ in range(DISTINCT_IMAGE_COUNT):
            size = tuple(rng.permutation([500, rng.integers(300, 500)]).tolist())
            photo = Image.fromarray(rng.integers(0, 256, (60, 60, 3), np.uint8)).resize(size)
            photo.save(file := io.BytesIO(), "jpeg", quality=90)
            self.photos.append(file.getvalue() if is_encoded else photo)

    def __len__(self) -> int:
        return IMAGE_COUNT

    def __getitem__(self, index: int) -> tuple[Any, int]:
        photo = self.photos[index % DISTINCT_IMAGE_COUNT]
        photo = Image.open(io.BytesIO(photo)).convert("RGB") if isinstance(photo, bytes) else photo
        return self.transform(photo) if self.transform else photo, index


def create_torchvision_loader(is_encoded: bool, uses_tensors: bool, worker_count: int) -> DataLoader:
    geometric = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    steps = [v2.ToImage(), *geometric] if uses_tensors else [*geometric, v2.ToImage()]
    dataset = Photos(is_encoded, v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]))
    return DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, persistent_workers=worker_count > 0)


def measure_images_per_second(loader: DataLoader) -> float:
    start = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Source | Workers | migx, images/s | torchvision on Pillow images | On tensors | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    for is_encoded in (True, False):
        for worker_count in args.workers:
            loaders = [create_loader(Photos(is_encoded), BATCH_SIZE, worker_count)]
            loaders += [create_torchvision_loader(is_encoded, uses_tensors, worker_count) for uses_tensors in (0, 1)]
            rates = np.max([list(map(measure_images_per_second, loaders)) for _ in range(args.rounds)], axis=0)
            columns = ["JPEG" if is_encoded else "Decoded", worker_count, *(f"{rate:.0f}" for rate in rates)]
            print(f"| {' | '.join(map(str, columns))} | {rates[0] / max(rates[1:]):.1f}x |", flush=True)


if __name__ == "__main__":
    main()
