"""A PyTorch DataLoader whose training augmentation is one call to `migx.preprocess` for each batch.

python examples/data_loader.py DIRECTORY    # with one subdirectory of images for each class
"""

import argparse
from collections.abc import Sequence

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomResizedCrop

import migx

SIZE, MEAN, STD = (224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def draw_crop(image: Image.Image) -> tuple[int, int, int, int]:
    top, left, height, width = RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3])
    return left, top, left + width, top + height


def collate_batch(samples: Sequence[tuple[Image.Image, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Replaces RandomResizedCrop, RandomHorizontalFlip, ToTensor, Normalize and the default collation."""
    images, labels = zip(*samples, strict=True)
    batch = torch.empty(len(images), 3, *SIZE)
    if torch.utils.data.get_worker_info():
        batch.share_memory_()  # so that the worker need not copy the batch to send it
    crops, flips = [draw_crop(image) for image in images], torch.rand(len(images)) < 0.5
    migx.preprocess(images, SIZE, crop=crops, flip=flips, mean=MEAN, std=STD, out=batch.numpy())
    return batch, torch.tensor(labels)


def create_loader(dataset: Dataset, batch_size: int = 64, worker_count: int = 2) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=worker_count,
        collate_fn=collate_batch,
        persistent_workers=worker_count > 0,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    for batch, labels in create_loader(ImageFolder(parser.parse_args().directory)):
        print(tuple(batch.shape), labels.tolist())
