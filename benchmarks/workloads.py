"""Seeded inputs. `BENCH_SEED` gives other sizes and contents, which nothing was tuned to."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

SEED = int(os.environ.get("BENCH_SEED", 0))
BATCH = 256


def generator(*more):
    return np.random.default_rng([SEED, *more])


class Rows:
    """A dataset whose items cost next to nothing."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


SMALL_SIDE, LARGE_SIDE, PHOTO_SIZE = 32 + SEED, 224 + 4 * SEED, (500 + 12 * SEED, 375 - 9 * SEED)


def images(count, side):
    block = generator().integers(256, size=(count, 3, side, side), dtype=np.uint8)
    return [{"image": image, "label": row % 1000} for row, image in enumerate(block)]


def records(text):
    block = generator().random((200_000, 32 + 7 * SEED), np.float32)
    return [
        {"x": x, "label": row % 10, **({"text": f"record number {row}"} if text else {})} for row, x in enumerate(block)
    ]


def tokens():
    random = generator()
    lengths = np.minimum(random.lognormal(5.7 - SEED / 2, 1, 50_000), 4096).astype(int) + 1
    return [
        {"tokens": row}
        for row in np.split(random.integers(50_000, size=lengths.sum(), dtype=np.int32), np.cumsum(lengths)[:-1])
    ]


WORKLOADS = {
    "records with text": lambda: records(True),
    "records of numbers": lambda: records(False),
    "token lists": tokens,
    "3 KB images": lambda: images(50_000, SMALL_SIDE),
    "150 KB images": lambda: images(2000, LARGE_SIDE),
}


def photo(number, size):
    """A JPEG cut from one of scikit-learn's two sample photographs, with a camera's noise."""
    random = generator(number)
    left, top = random.integers(100, size=2)
    image = Image.fromarray(load_sample_images().images[number % 2]).resize(
        size, box=(left, top, left + 500, top + 320)
    )
    noise = random.integers(-4, 5, size=(size[1], size[0], 1), dtype=np.int16)
    buffer = io.BytesIO()
    Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def photo_folder(folder, count, size):
    """Twenty different pictures, repeated. Each file differs in a few trailing bytes."""
    pictures, paths = [photo(number, size) for number in range(20)], []
    for number in range(count):
        paths.append(Path(folder, f"class{number % 10}", f"{number:06}.jpg"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(pictures[number % 20] + number.to_bytes(4))
    return sorted(paths)
