"""Train a 784-256-128-10 MLP on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) or on MNIST.

The data directory must contain the four IDX files, optionally gzipped. Debian's dataset-fashion-mnist package
installs them in the default directory.
"""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import nn, optim

IDX_UINT8_TYPE_CODE = 8


def find_idx_file(directory, name, ndim):
    """Return the path of the IDX file `name` in `directory`, preferring an uncompressed file."""
    for suffix in ("", ".gz"):
        for path in directory.glob(f"{name}[-.]idx{ndim}-ubyte{suffix}"):
            if path.is_file():
                return path
    raise ValueError(f"{directory} has no file {name}-idx{ndim}-ubyte, with or without .gz")


def read_idx(path, ndim):
    """Return the array in an IDX file: a magic number, one big-endian uint32 size per axis, then the data."""
    try:
        content = path.read_bytes()
        if path.suffix == ".gz":
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: {error}") from None

    magic_number = bytes([0, 0, IDX_UINT8_TYPE_CODE, ndim])
    header_size = len(magic_number) + 4 * ndim
    if len(content) < header_size or not content.startswith(magic_number):
        raise ValueError(f"{path} is not a {ndim}-dimensional IDX file of uint8 values")

    shape = struct.unpack_from(f">{ndim}I", content, len(magic_number))
    data_size = len(content) - header_size
    if data_size != math.prod(shape):
        raise ValueError(f"{path} has {data_size} data bytes, expected {math.prod(shape)} for header shape {shape}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape)


def read_split(directory, split):
    """Return the flattened images, scaled to [0, 1], and the labels of `split`, which is "train" or "t10k"."""
    images = read_idx(find_idx_file(directory, f"{split}-images", ndim=3), ndim=3)
    labels = read_idx(find_idx_file(directory, f"{split}-labels", ndim=1), ndim=1)
    expected_shape = (len(labels), 28, 28)
    if images.shape != expected_shape:
        raise ValueError(f"{split} images have shape {images.shape}, expected {expected_shape} to match the labels")
    return images.reshape(-1, 784) / np.float32(255), labels


def main():
    """Parse the command line, train the model, and print its test accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    try:
        X, y = read_split(args.directory, "train")
        X_test, y_test = read_split(args.directory, "t10k")
        model = nn.MLP([784, 256, 128, 10], seed=args.seed)
        optimizer = optim.Adam(model.parameters(), lr=1e-3)
        history = mg.fit(
            model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=args.epochs, batch_size=128, seed=args.seed
        )
    except ValueError as error:
        parser.error(str(error))
    accuracy = (model.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"{history.steps:,} steps in {history.seconds:.1f} s")
    print(f"test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
