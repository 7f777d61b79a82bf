"""Each peer at the best settings that we found. All give the same batches: tensors, padded, and lists of text.

`write` packs a dataset. `take` gives the batch of some rows in the peer's fastest way, and `dataset` is for a stock
DataLoader.
"""

import os
from pathlib import Path

import datasets
import granular
import h5py
import lance
import numpy as np
import pyarrow as pa
import torch
from litdata import StreamingDataset
from litdata.streaming.cache import Cache
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from torchwrench.extras import hdf as torchwrench

datasets.disable_progress_bars()


def pad_tokens(rows):
    return {"tokens": pad_sequence([torch.as_tensor(row["tokens"]) for row in rows], batch_first=True)}


def collate_for(first):
    return pad_tokens if "tokens" in first else default_collate


def items(rows):
    return [rows[index] for index in range(len(rows))]


def flattened(rows):
    return [{k: v.ravel() if isinstance(v, np.ndarray) else v for k, v in row.items()} for row in items(rows)]


class Peer:
    infers_schema = False
    in_own_order = None

    def __init__(self, path, first):
        self.first, self.collate = first, collate_for(first)
        self.dataset = self.open(str(path))

    def take(self, rows):
        return self.collate([self.dataset[row] for row in rows.tolist()])

    def from_arrow(self, table):
        batch = {}
        for name, model in self.first.items():
            column = table[name].combine_chunks()
            if name == "tokens":
                batch[name] = padded(column.flatten().to_numpy(), column.offsets.to_numpy(), np.arange(len(column)))
            elif isinstance(model, np.ndarray):
                batch[name] = torch.from_numpy(column.flatten().to_numpy().reshape(-1, *model.shape))
            else:
                batch[name] = column.to_pylist() if isinstance(model, str) else torch.from_numpy(column.to_numpy())
        return batch


def padded(values, offsets, rows):
    starts, stops = offsets[rows], offsets[rows + 1]
    block = np.zeros((len(rows), (stops - starts).max()), values.dtype)
    for target, start, stop in zip(block, starts.tolist(), stops.tolist()):
        target[: stop - start] = values[start:stop]
    return torch.from_numpy(block)


class H5pyRows:
    def __init__(self, path, names=None):
        file = h5py.File(path)
        self.columns = {name: file[name].asstr() if name == "text" else file[name] for name in names or file}

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def __getitem__(self, row):
        return {name: column[row] for name, column in self.columns.items()}


class H5pyLoop(Peer):
    @staticmethod
    def write(rows, path, **options):
        with h5py.File(path, "w") as file:
            for name, model in rows[0].items():
                dtype = h5py.string_dtype() if name == "text" else np.asarray(model).dtype
                shape, dtype = ((), h5py.vlen_dtype(dtype)) if name == "tokens" else (np.shape(model), dtype)
                file.create_dataset(name, (len(rows), *shape), dtype, **(options if shape else {}))
            for start in range(0, len(rows), 256):
                batch = [rows[index] for index in range(start, min(start + 256, len(rows)))]
                for name, column in file.items():
                    values = [row[name] for row in batch]
                    column[start : start + 256] = (
                        np.array(values, object if name == "tokens" else None) if name != "text" else values
                    )

    open = staticmethod(H5pyRows)


class Torchwrench(Peer):
    infers_schema = True

    @staticmethod
    def write(rows, path):
        torchwrench.pack_to_hdf(rows, path, batch_size=256, num_workers=0).close()

    open = staticmethod(torchwrench.HDFDataset)


class Reshaped:
    """Rows from a peer that reads a batch as an Arrow table."""

    def __init__(self, length, table_of, first):
        self.length, self.table_of, self.first = length, table_of, first

    def __len__(self):
        return self.length

    def __getitems__(self, rows):
        table, columns = self.table_of(rows), []
        for name, model in self.first.items():
            column = table[name].combine_chunks()
            if name == "tokens":
                columns.append(column.to_numpy(zero_copy_only=False))
            else:
                is_array = isinstance(model, np.ndarray)
                columns.append(
                    column.flatten().to_numpy().reshape(-1, *model.shape) if is_array else column.to_pylist()
                )
        return [dict(zip(self.first, values)) for values in zip(*columns)]

    def __getitem__(self, row):
        return self.__getitems__([row])[0]


class HuggingFace(Peer):
    infers_schema = True

    @staticmethod
    def write(rows, path):
        datasets.Dataset.from_list(flattened(rows)).save_to_disk(path)

    def open(self, path):
        loaded = datasets.load_from_disk(path).with_format("arrow")
        return Reshaped(len(loaded), loaded.__getitem__, self.first)

    def take(self, rows):
        return self.from_arrow(self.dataset.table_of(rows.tolist()))


class Lance(HuggingFace):
    infers_schema = False

    @staticmethod
    def write(rows, path):
        rows, columns = items(rows), {}
        for name, model in rows[0].items():
            values = [row[name] for row in rows]
            is_fixed = isinstance(model, np.ndarray) and name != "tokens"
            columns[name] = (
                pa.FixedSizeListArray.from_arrays(np.array(values).ravel(), model.size) if is_fixed else values
            )
        lance.write_dataset(pa.table(columns), path)

    def open(self, path):
        opened = lance.dataset(path)
        return Reshaped(opened.count_rows(), opened.take, self.first)


class LanceInferring(Lance):
    infers_schema = True

    @staticmethod
    def write(rows, path):
        lance.write_dataset(pa.Table.from_pylist(flattened(rows)), path)


class LitData(Peer):
    """Its writer is used directly, since `optimize` spends seconds starting processes."""

    infers_schema = True

    @staticmethod
    def write(rows, path):
        os.mkdir(path)
        cache = Cache(str(path), chunk_bytes="64MB")
        for index in range(len(rows)):
            cache[index] = rows[index]
        cache.done()
        cache.merge()

    def open(self, path):
        self.shuffled = StreamingDataset(path, shuffle=True)
        return StreamingDataset(path)

    def in_own_order(self, size):
        """It shuffles chunks, and rows within each, which is what it is made for."""
        return torch.utils.data.DataLoader(self.shuffled, size, collate_fn=self.collate)


class Granular(Peer):
    @staticmethod
    def write(rows, path):
        spec = {name: {int: "i64", str: "utf8"}.get(type(value), "array") for name, value in rows[0].items()}
        with granular.DatasetWriter(Path(path), spec, granular.encoders) as writer:
            for index in range(len(rows)):
                writer.append(rows[index], flush=index % 256 == 0)

    def open(self, path):
        return granular.DatasetReader(Path(path), granular.decoders)


class TensorDictMemmap(Peer):
    """Numbers of one shape only."""

    @staticmethod
    def write(rows, path):
        rows = items(rows)
        columns = {name: torch.from_numpy(np.array([row[name] for row in rows])) for name in rows[0]}
        TensorDict(columns, [len(rows)]).memmap_(path)

    def open(self, path):
        self.collate = lambda batch: batch  # it gives a DataLoader whole batches
        return TensorDict.load_memmap(path)

    def take(self, rows):
        return self.dataset[torch.from_numpy(rows)]


class Limit(Peer):
    """Evaluating the items and one write; a bare NumPy gather from a memory map."""

    @staticmethod
    def write(rows, path):
        rows = items(rows)
        os.mkdir(path)
        for name, model in rows[0].items():
            values = [row[name].encode() if name == "text" else row[name] for row in rows]
            if name in ("tokens", "text"):
                np.save(f"{path}/{name}.offsets.npy", np.cumsum([0, *map(len, values)]))
                values = np.concatenate(values) if name == "tokens" else np.frombuffer(b"".join(values), np.uint8)
            np.save(f"{path}/{name}.npy", np.asarray(values, getattr(model, "dtype", None)))

    def open(self, path):
        return {file.stem: np.asarray(np.load(file, "r")) for file in Path(path).iterdir()}

    def take(self, rows):
        batch = {}
        for name in self.first:
            values, offsets = self.dataset[name], self.dataset.get(f"{name}.offsets")
            if name == "text":
                data = values.data
                batch[name] = [
                    str(data[a:b], "utf-8") for a, b in zip(offsets[rows].tolist(), offsets[rows + 1].tolist())
                ]
            else:
                batch[name] = (
                    torch.from_numpy(values.take(rows, 0)) if offsets is None else padded(values, offsets, rows)
                )
        return batch


PEERS = {
    "h5py loop": H5pyLoop,
    "torchwrench": Torchwrench,
    "Hugging Face": HuggingFace,
    "LitData": LitData,
    "Granular": Granular,
    "Lance": Lance,
    "Lance, inferring": LanceInferring,
    "TensorDict": TensorDictMemmap,
    "the limit": Limit,
}
