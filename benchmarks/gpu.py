"""How busy the loader keeps a GPU. It needs one, and so is no part of `make bench`: `python benchmarks/gpu.py`."""

import contextlib
import itertools
import tempfile
import time

import h5py
import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader

import h5press

BATCH, STEPS, ROWS = 256, 60, 20_000


class HandWritten:
    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.file = getattr(self, "file", None) or h5py.File("images.h5")
        return {"image": self.file["image"][row], "label": self.file["label"][row]}


def rows_a_second(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch in enumerate(itertools.islice(batches, 10 + STEPS)):
        if step == 10:
            torch.cuda.synchronize()
            began = time.perf_counter()
        images, labels = (batch[name].cuda(non_blocking=True) for name in ("image", "label"))
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last) / 255)
        loss = torch.nn.functional.cross_entropy(scores, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # as a loop that logs its loss does
    return STEPS * BATCH / (time.perf_counter() - began)


def main():
    torch.backends.cudnn.benchmark = True
    pixels = np.random.default_rng(0).integers(256, size=(ROWS, 3, 224, 224), dtype=np.uint8)
    ds = h5press.pack_to_hdf({"image": pixels, "label": np.arange(ROWS) % 1000}, "images.h5")
    on_gpu = {name: values.cuda() for name, values in next(iter(ds.loader(BATCH))).items()}
    loaders = {
        "loader()": ds.loader(BATCH, True),
        "loader(pin_memory=True)": ds.loader(BATCH, True, pin_memory=True),
        "loader(num_workers=2, pin_memory=True)": ds.loader(BATCH, True, num_workers=2, pin_memory=True),
        "h5py, 2 workers, pinned": DataLoader(HandWritten(), BATCH, True, num_workers=2, pin_memory=True),
        "h5py, 8 workers, pinned": DataLoader(HandWritten(), BATCH, True, num_workers=8, pin_memory=True),
    }
    for name in ("resnet18", "resnet50"):
        model = torchvision.models.get_model(name).cuda().to(memory_format=torch.channels_last)
        limit = max(rows_a_second(model, itertools.repeat(on_gpu)) for _ in range(2))
        print(f"{name} on {torch.cuda.get_device_name()}, with its batch already there: {limit:,.0f} rows/s")
        for way, loader in loaders.items():
            shares = sorted(rows_a_second(model, iter(loader)) / limit for _ in range(3))
            print(f"  {way}: {shares[1]:.0%} ({shares[0]:.0%}-{shares[2]:.0%})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
