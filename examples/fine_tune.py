"""Mixes tables of conversations, packs them into full batches, and trains a small language model. Run it again, and it
carries on where it stopped.

python examples/fine_tune.py TABLE [TABLE ...]

Each table needs a column `messages`.
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import h5press

STEPS, CHECKPOINT = 15, Path("checkpoint.pt")
options = {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "chat": "messages", "select": "messages"}
parts = [h5press.pack_to_hdf(table, f"{Path(table).stem}.h5", exists="update", **options) for table in sys.argv[1:]]
loader = h5press.mix(parts, weights=[1] * len(parts)).loader(max_tokens=512, shuffle=True, packed=True)

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=49152, use_cache=False, **sizes))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
saved = {"model": model, "optimizer": optimizer, "loader": loader}
if CHECKPOINT.exists():
    for name, state in torch.load(CHECKPOINT).items():
        saved[name].load_state_dict(state)

print(f"Starting at row {loader.state_dict()['position']} of epoch {loader.epoch}")
losses = []
for batch in loader:
    loss = model(**batch).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if len(losses) == STEPS:
        break
torch.save({name: part.state_dict() for name, part in saved.items()}, CHECKPOINT)
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
