"""Spoken digits to log-mel features to a classifier.

python examples/spoken_digits.py RECORDINGS

RECORDINGS is the folder of the Free Spoken Digit Dataset, by Zohar Jackson and contributors, whose files are named
like 7_jackson_0.wav.
"""

import sys

import torch
from torch import nn

import h5press

RATE, WINDOW, BANDS = 8000, 256, 32


class LogMel:
    def __init__(self):
        def to_mel(hertz):
            return torch.log1p(hertz / 700)

        centres = torch.linspace(0, to_mel(torch.tensor(RATE / 2)), BANDS + 2)
        bins = to_mel(torch.linspace(0, RATE / 2, WINDOW // 2 + 1))
        self.filters = (1 - (bins - centres[1:-1, None]).abs() / centres[1]).clamp(min=0)

    def __call__(self, row):
        spectrum = torch.stft(row["audio"][0], WINDOW, 80, window=torch.hann_window(WINDOW), return_complex=True)
        mel = torch.log(self.filters @ spectrum.abs().square() + 1e-6)
        return {"mel": (mel - mel.mean()) / mel.std(), "digit": int(row["path"][0])}


h5press.pack_to_hdf(sys.argv[1], "spoken.h5", LogMel, sample_rate=RATE, mono=True, split={"val": 0.2}, exists="update")

torch.manual_seed(0)
layers = nn.Sequential(nn.Conv1d(BANDS, 64, 5, padding=2), nn.ReLU(), nn.Conv1d(64, 10, 9, padding=8, dilation=2))


def scores(batch):
    """The mean over each clip's own frames, leaving out the padding."""
    frames = batch["mel_lengths"][:, 1:]
    real = torch.arange(batch["mel"].shape[2]) < frames
    return (layers(batch["mel"]) * real[:, None]).sum(2) / frames


optimizer = torch.optim.Adam(layers.parameters(), 0.005)
loader = h5press.HDFDataset("spoken.h5", split="train").loader(16, shuffle=True)
for _epoch in range(25):
    for batch in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores(batch), batch["digit"]).backward()
        optimizer.step()

val = h5press.HDFDataset("spoken.h5", split="val")
right = sum((scores(batch).argmax(1) == batch["digit"]).sum() for batch in val.loader(64))
print(f"Validation accuracy: {right / len(val):.3f}")
