"""Embeddings from a pretrained model, computed once. It needs `transformers`.

python examples/embeddings.py TABLE COLUMN [DEVICE ...]

The same from the command line:
h5press pack TABLE embeddings.h5 --batch-transform examples/embeddings.py:Embed --transform-args column=COLUMN
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import h5press


class Embed:
    def __init__(self, column, model="sentence-transformers/all-MiniLM-L6-v2", device="cpu"):
        self.column, self.device = column, device
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model).to(device).eval()

    def __call__(self, batch):
        tokens = self.tokenizer(batch[self.column], padding=True, truncation=True, return_tensors="pt").to(self.device)
        states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return {**batch, "embedding": torch.nn.functional.normalize(states.sum(1))}


if __name__ == "__main__":
    source, column, *devices = sys.argv[1:]
    options = {"batch_transform": Embed, "transform_args": {"column": column}, "devices": devices or ["cpu"]}
    ds = h5press.pack_to_hdf(source, "embeddings.h5", exists="update", **options)
    nearest = (ds["embedding"][1:] @ ds[0, "embedding"]).argmax() + 1
    print(f"{ds}\nNearest to {ds[0, column]!r} is row {nearest}: {ds[nearest, column]!r}")
