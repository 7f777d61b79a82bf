"""Trains a small classifier from a pack of images with `train` and `val` splits.

python examples/train_classifier.py digits.h5
torchrun --standalone --nproc-per-node 2 examples/train_classifier.py digits.h5
"""

import os
import sys

import torch
import torch.distributed.nn  # DDP would import it later, and it would then hold the process group for good
from torch import distributed, nn

import h5press

torch.manual_seed(0)
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
train = h5press.HDFDataset(sys.argv[1], split="train", as_tuple=("image", "label"))
val = h5press.HDFDataset(sys.argv[1], split="val", as_tuple=("image", "label"), version=train.digest)

model = nn.Sequential(nn.Flatten(), nn.Linear(train[0][0].numel(), 64), nn.ReLU(), nn.Linear(64, len(train.classes)))
trained = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader = train.loader(batch_size=64, shuffle=True)  # under torchrun, each rank gets its share
for _epoch in range(15):
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(trained(images / 255), labels).backward()
        optimizer.step()

right = torch.zeros(())
for images, labels in val.loader(batch_size=256):
    right += (model(images / 255).argmax(1) == labels).sum()
if distributed.is_initialized():
    distributed.all_reduce(right)
    del trained  # which holds the group too, and gloo's threads can abort a process that exits before them
    distributed.destroy_process_group()
if os.environ.get("RANK", "0") == "0":
    print(f"Trained on {len(train):,} rows. Validation accuracy: {right / len(val):.3f}")
