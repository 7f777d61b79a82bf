"""The code of the recipes beside it. It needs `transformers`."""

import torch
from torch.nn.functional import interpolate

import h5press


class Embed:
    def __init__(self, model="facebook/dinov2-small", side=56):
        from transformers import AutoModel

        self.model, self.side = AutoModel.from_pretrained(model).eval(), side

    def __call__(self, batch):
        pixels = torch.cat([interpolate(image[None] / 255, self.side, mode="area") for image in batch["image"]])
        embeddings = self.model((pixels - 0.45) / 0.226).pooler_output
        return {"embedding": embeddings, "contrast": pixels.flatten(1).std(1)}


def drop_flat(row):
    return row if row["contrast"] > 0.01 else h5press.SKIP
