"""Mixes, weights, packed batches, crops, time steps and augmented photos."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import deflate
import h5py
import numpy as np
import soundfile
import torch
from harness import Race, fact, rate, remove, seconds
from torch.utils.data import DataLoader
from workloads import BATCH, PHOTO_SIZE, SEED, SMALL_SIDE, Rows, generator, photo_folder

import h5press

GSM8K = Path(__file__).resolve().parents[2] / "shared" / "corpus" / "tables" / "gsm8k_test.jsonl"
SHARES = [0.6, 0.3, 0.1]


def reading(loader, key="label", budget=0.5):
    return partial(rate, partial(iter, loader), lambda batch: len(batch[key]), budget)


def whole_epochs(loader):
    """With the planning of each epoch."""
    return lambda: 3 * len(loader.dataset) / seconds(lambda: [None for _ in range(3) for _ in loader])


def litdata_row(row):
    return {"x": torch.from_numpy(row[0].copy()), "label": int(row[1])}


def peers_of_a_mix(parts):
    import datasets
    import litdata

    for number, part in enumerate(parts):
        litdata.optimize(
            litdata_row,
            list(zip(*part.values())),
            f"lit{number}",
            chunk_bytes="64MB",
            start_method="fork",
            verbose=False,
        )
    streams = [litdata.StreamingDataset(f"lit{number}", shuffle=True) for number in range(3)]
    combined = litdata.CombinedStreamingDataset(streams, weights=SHARES, iterate_over_all=False)
    tables = [datasets.Dataset.from_dict(part) for part in parts]
    mixed = datasets.interleave_datasets(tables, SHARES, seed=0).with_format("arrow")

    def arrow_batches():
        for rows in np.array_split(generator().permutation(len(mixed)), len(mixed) // BATCH):
            table = mixed[rows]
            x = table["x"].combine_chunks().flatten().to_numpy().reshape(len(rows), -1)
            yield torch.from_numpy(x), torch.from_numpy(table["label"].to_numpy())

    return {
        "LitData's combined dataset": reading(litdata.StreamingDataLoader(combined, batch_size=BATCH)),
        "`interleave_datasets`": partial(rate, arrow_batches, lambda batch: len(batch[0])),
    }


def mixes():
    for case, width, count in (("150 B", 150 + SEED, 210_000), ("3 KB", 3 * SMALL_SIDE**2, 60_000)):
        x, labels = generator().integers(256, size=(count, width), dtype=np.uint8), generator().geometric(0.1, count)
        parts = [{"x": x[number::3], "label": labels[number::3]} for number in range(3)]
        packs = [h5press.pack_to_hdf(part, f"part{number}.h5") for number, part in enumerate(parts)]
        one, peers = h5press.pack_to_hdf({"x": x, "label": labels}, "one.h5"), peers_of_a_mix(parts)
        loaders = {
            "mix": h5press.mix(packs, SHARES).loader(BATCH, True),
            "the plain loader on the three": h5press.HDFDataset("part*.h5").loader(BATCH, True),
            "weighted": one.loader(BATCH, True, weights=generator().random(count)),
            "balanced": one.loader(BATCH, True, balance="label"),
            "the plain loader on one file": one.loader(BATCH, True),
        }
        race = Race(
            case, {name: whole_epochs(loader) for name, loader in loaders.items()} | peers, repeats=5, warm_up=True
        )
        for against, target in (("the plain loader on the three", 0.7), ("the plain loader on one file", None)):
            yield race.line(against, target, "mix", f"a mix of three, {case} rows")
        yield from (race.line(peer, 3, "mix", f"a mix of three, {case} rows") for peer in peers)
        for name in ("weighted", "balanced"):
            yield race.line("the plain loader on one file", 0.7, name, f"{name} {case} rows")
        remove("one.h5", *Path().glob("part*.h5"), *Path().glob("lit?"))


def packed():
    import datasets
    from tokenizers import Tokenizer
    from transformers import DataCollatorWithFlattening

    if not GSM8K.exists():
        yield fact("packed batches", "not measured: the corpus is not beside this checkout")
        return
    texts = [f"{row['question']}\n{row['answer']}" for row in map(json.loads, GSM8K.read_text("utf-8").splitlines())]
    tokens = [
        np.array(found.ids, np.int32)
        for found in Tokenizer.from_pretrained("openai-community/gpt2").encode_batch(texts)
    ]
    options = {"max_tokens": 4096, "shuffle": True, "packed": True}
    loader = h5press.pack_to_hdf(Rows([{"input_ids": row} for row in tokens]), "gsm8k.h5").loader(**options)
    total, sizes = sum(map(len, tokens)), [[batch["input_ids"].numel() for batch in loader] for _ in range(20)]
    without_last = np.mean(np.sort(sizes)[:, 1:]) / 4096
    shares = f"{total / len(loader) / 4096:.1%} of {len(loader)} batches, of which {-(-total // 4096)} are the fewest; "
    shares += f"{without_last:.1%} without the last"
    yield fact("packed batches of 4,096 tokens, the corpus's part of GSM8K: how full (target: 99%)", shares)
    many = [{"input_ids": tokens[row]} for row in generator().integers(len(tokens), size=1_000_000)]
    ds, theirs = h5press.pack_to_hdf(Rows(many), "many.h5"), datasets.Dataset.from_list(many[:50_000])
    planning = seconds(lambda: next(iter(ds.loader(**options))))
    full = sum(len(row["input_ids"]) for row in many) / len(loader := ds.loader(**options)) / 4096
    yield fact(
        "a million such rows: until the first batch (target: 2 s), and how full", f"{planning:.2f} s, {full:.1%}"
    )
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    loaders = {"h5press": loader, "Hugging Face with its collator": DataLoader(theirs, 26, True, collate_fn=collator)}
    contenders = {
        name: partial(rate, partial(iter, found), lambda b: b["input_ids"].numel()) for name, found in loaders.items()
    }
    yield Race("packed batches", contenders, "tokens/s").line("Hugging Face with its collator", 5)
    remove("many.h5")


def crops(count=8, sample_rate=16_000):
    os.makedirs("sounds/all")
    frames, size = (600 + SEED) * sample_rate, 3 * sample_rate
    for number in range(count):
        tone = 0.3 * np.sin(np.arange(frames) * (0.05 + number / 100)) + generator(number).normal(0, 0.02, frames)
        soundfile.write(f"sounds/all/{number}.flac", tone, sample_rate)
    ds = h5press.pack_to_hdf("sounds", "sounds.h5").select(np.arange(512) % count)

    def bare():
        for at, start in enumerate(generator().integers(frames - size, size=512).tolist()):
            yield soundfile.read(f"sounds/all/{at % count}.flac", size, start, dtype="float32")

    contenders = {f"batches of {n}": reading(ds.loader(n, True, crop={"audio": size}), "audio") for n in (1, 16)}
    race = Race(
        "crops", contenders | {"a bare seek and read": partial(rate, bare, lambda _: 1)}, "crops/s", warm_up=True
    )
    yield from (
        race.line("a bare seek and read", 0.8, name, f"3 s of 10-minute FLAC files, {name}") for name in contenders
    )
    remove("sounds", "sounds.h5")


class HandWrittenSteps:
    def __init__(self, paths):
        self.runs = [h5py.File(path, rdcc_nbytes=(128 << 20) // len(paths))["u"] for path in paths]
        self.index = [(run, step) for run, found in enumerate(self.runs) for step in range(len(found) - 5)]

    def __len__(self):
        return len(self.index)

    def __getitem__(self, index):
        run, step = self.index[index]
        window = torch.from_numpy(self.runs[run][step : step + 6])
        return {"input": window[:4], "target": window[4:], "run": run, "step": step}


def only_decompressing(path):
    with h5py.File(path) as file:
        chunks = [file["u"].id.read_direct_chunk((step, 0, 0, 0))[1] for step in range(96)] * 10
        inflate = partial(deflate.zlib_decompress, originalsize=file["u"][0].nbytes)

    def contender():
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return len(chunks) / 6 / seconds(lambda: sum(map(len, threads.map(inflate, chunks))))

    return contender


def time_steps():
    side = 128 + 2 * SEED
    for case, shape, options in (
        ("4 KB", (1024 + SEED,), {}),
        ("130 KB", (2, side, side), {}),
        ("130 KB, gzip", (2, side, side), {"compression": "gzip", "chunks": (1, 2, side, side)}),
    ):
        paths = [f"run{number}.h5" for number in range(40)]
        for number, path in enumerate(paths):
            with h5py.File(path, "w") as file:
                file.create_dataset("u", data=generator(number).random((100, *shape), np.float32).round(2), **options)
        loaders = {
            "h5press": h5press.StepDataset(paths, "u", 4, 2).loader(32, True),
            "an h5py Dataset": DataLoader(HandWrittenSteps(paths), 32, True),
        }
        contenders = {name: reading(loader, "run", 1) for name, loader in loaders.items()}
        contenders |= {"only decompressing, the limit": only_decompressing(paths[0])} if options else {}
        race = Race(f"4 and 2 time steps of {case}", contenders, warm_up=True)
        yield from (race.line(name, 3 if "h5py" in name else None) for name in list(contenders)[1:])
        remove(*paths)


def photos():
    """All on one core."""
    import imagecodecs
    from torchvision import datasets, transforms
    from torchvision.transforms import v2

    on_pil = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])
    on_tensors, threads, cores = v2.RandomResizedCrop(224), torch.get_num_threads(), os.sched_getaffinity(0)
    for size in (PHOTO_SIZE, (1600 + 16 * SEED, 1200)):
        files = [path.read_bytes() for path in photo_folder("photos", 200, size)]
        h5press.pack_to_hdf("photos", "photos.h5")

        def only_work(files=files):
            return (on_tensors(torch.from_numpy(imagecodecs.jpeg8_decode(data)).permute(2, 0, 1)) for data in files)

        contenders = {
            "tensors": reading(h5press.HDFDataset("photos.h5", {"image": on_tensors}).loader(16, True), budget=1),
            'decode="pil"': reading(
                h5press.HDFDataset("photos.h5", {"image": on_pil}, decode="pil").loader(16, True), budget=1
            ),
            "`ImageFolder`": reading(DataLoader(datasets.ImageFolder("photos", on_pil), 16, True), 1, 1),
            "only decoding and cropping, the limit": partial(rate, only_work, lambda _: 1, 1),
        }
        torch.set_num_threads(1), os.sched_setaffinity(0, {min(cores)})
        os.environ["LOCAL_WORLD_SIZE"] = str(len(cores))  # so that h5press starts no threads
        race, case = (
            Race("photos", contenders, repeats=5, warm_up=True),
            f"random crops of {size[0]} x {size[1]} JPEGs, one core",
        )
        torch.set_num_threads(threads), os.sched_setaffinity(0, cores), os.environ.pop("LOCAL_WORLD_SIZE")
        yield race.line("`ImageFolder`", 2, "tensors", f"{case}, tensors")
        yield race.line("only decoding and cropping, the limit", None, "tensors", f"{case}, tensors")
        yield race.line("`ImageFolder`", 1, 'decode="pil"', f'{case}, `decode="pil"`')
        remove("photos", "photos.h5")


def run():
    for part in (mixes, packed, crops, time_steps, photos):
        yield from part()
