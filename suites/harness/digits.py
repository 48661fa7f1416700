"""Handwritten digits, without a download: scikit-learn's 8x8 ones, or MNIST from a folder."""

import gzip
import math
import struct
from pathlib import Path

import numpy as np
import torch


def load(mnist_folder=None):
    """(images, labels) for training and for testing. An image is a row of pixels from 0 to 1."""
    if mnist_folder:
        return [_mnist(Path(mnist_folder), part) for part in ("train", "t10k")]
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32)
    labels = torch.tensor(labels)
    held_out = torch.arange(len(labels)) % 5 == 0
    return [(images[rows], labels[rows]) for rows in (~held_out, held_out)]


def _mnist(folder, part):
    images, labels = (_read_idx(folder, f"{part}-{name}-ubyte") for name in ("images-idx3", "labels-idx1"))
    return images.flatten(1) / 255, labels.long()


def _read_idx(folder, name):
    candidates = [place / file for place in (folder, folder / "MNIST" / "raw") for file in (name, f"{name}.gz")]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"neither {folder} nor its MNIST/raw holds {name} or {name}.gz")
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    dimensions = content[3] if content[:3] == b"\0\0\x08" and len(content) > 16 else 0
    start = 4 + 4 * dimensions
    shape = struct.unpack(f">{dimensions}I", content[4:start]) if 1 <= dimensions <= 3 else None
    if shape is None or len(content) != start + math.prod(shape):
        raise ValueError(f"{path} is not a complete MNIST file")
    return torch.tensor(np.frombuffer(content, np.uint8, offset=start).reshape(shape))
