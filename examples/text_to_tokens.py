"""Text to tokens to a small language model.

python examples/text_to_tokens.py TABLE COLUMN
"""

import sys

import torch
from torch import nn

import h5press

source, column = sys.argv[1:]
options = {"tokenizer": "openai-community/gpt2", "text_column": column, "end_token": "<|endoftext|>"}
print(h5press.pack_to_hdf(source, "tokens.h5", exists="update", **options))

torch.manual_seed(0)
embedding, recurrent, head = nn.Embedding(50257, 32), nn.GRU(32, 32, batch_first=True), nn.Linear(32, 50257)
optimizer = torch.optim.Adam(nn.ModuleList([embedding, recurrent, head]).parameters(), 0.03)
losses = []
for batch in h5press.WindowDataset("tokens.h5", "tokens", window_size=32).loader(8, shuffle=True):
    logits = head(recurrent(embedding(batch["input_ids"]))[0])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["target_ids"].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if len(losses) == 30:
        break
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
