"""Trains a small 3-D network to find the boundaries between labelled objects, from crops of a volume on disk.

python examples/train_volume.py volume.h5/raw volume.h5/label
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import h5press


def prepare(item):
    image, label = item["image"].astype(np.float32), item["label"]
    boundary = sum(np.diff(label, axis=axis, prepend=label.take([0], axis)) != 0 for axis in (1, 2, 3)) > 0
    return (image - image.mean()) / (image.std() + 1e-6), boundary.astype(np.float32)


crops = h5press.LazyH5VolumeDataset(sys.argv[1], sys.argv[2], patch_size=(24, 24, 24), iter_num=60, transforms=prepare)
torch.manual_seed(0)
model = nn.Sequential(nn.Conv3d(len(crops[0][0]), 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 1, 3, padding=1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
losses = []
for epoch in range(3):
    crops.set_epoch(epoch)
    for images, boundaries in DataLoader(crops, batch_size=4):
        loss = nn.functional.binary_cross_entropy_with_logits(model(images), boundaries)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"The loss went from {losses[0]:.2f} to {np.mean(losses[-15:]):.2f}")
