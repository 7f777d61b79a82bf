"""Tables and text, against Hugging Face datasets and against the floor: Arrow's reader and one write."""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import zstandard
from harness import Race, fact, files_of, remove, seconds, writing
from pyarrow import parquet
from scale import in_fresh_process, pack_and_remove
from sources import pool
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from workloads import SEED, generator
from xxhash import xxh3_64_intdigest

import h5press
from h5press.sources.base import hash_numbers
from h5press.sources.tables.row_texts import row_hashes

ROWS = 2_000_000 + 50_000 * SEED
READERS = {
    "csv": (datasets.Dataset.from_csv, pyarrow.csv.read_csv),
    "jsonl": (datasets.Dataset.from_json, pyarrow.json.read_json),
    "parquet": (datasets.Dataset.from_parquet, parquet.read_table),
}
NAMES = {"csv": "CSV", "jsonl": "JSON Lines", "parquet": "Parquet"}


def words(count):
    random = generator()
    return ["".join(random.choice(list("abcdefghijklmnop"), size)) for size in random.integers(2, 9, count)]


def plain_table(count):
    random, vocabulary = generator(count), pa.array(words(5000))
    columns = {
        "id": np.arange(count),
        "user": random.integers(10**6, size=count),
        "label": random.integers(9, size=count),
    }
    columns |= {name: random.normal(0, 10**digits, count).round(6 - digits) for digits, name in enumerate("xyz")}
    return pa.table(columns | {name: vocabulary.take(random.integers(5000, size=count)) for name in ("city", "word")})


def save(table, path):
    if path.endswith(".parquet"):
        parquet.write_table(table, path)
    elif path.endswith(".csv"):
        pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(quoting_style="none"))
    else:
        with open(path, "w") as file:
            for batch in table.to_batches(100_000):
                batch.to_pandas().to_json(file, orient="records", lines=True)


def one_write(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def with_hashes(table, source, path):
    """A side takes three: of the row's text, of the key that this gives, and of that key's hash. Updates need them."""
    if source.endswith(".parquet"):
        texts = np.concatenate([row_hashes(batch.columns) for batch in table.to_batches(100_000)])
    else:
        texts = np.fromiter(map(xxh3_64_intdigest, Path(source).read_bytes().splitlines()[-len(table) :]), np.uint64)
    keys = hash_numbers(texts, in_hex=True)
    one_write(
        table.append_column("a", [texts]).append_column("b", [keys]).append_column("c", [hash_numbers(keys)]), path
    )


def race_on(case, table, suffix, file_count=1, with_split=False):
    os.mkdir("data")
    paths, step = [f"data/{number:04}.{suffix}" for number in range(file_count)], -(-len(table) // file_count)
    for number, path in enumerate(paths):
        save(table.slice(number * step, step), path)
    load, read = READERS[suffix]
    writers = {
        "h5press": partial(h5press.pack_to_hdf, "data"),
        "Hugging Face": lambda path: load(paths, cache_dir=path),
        "the floor": lambda path: one_write(pa.concat_tables(map(read, paths)), path),
    }
    if with_split:
        writers["split"] = partial(h5press.pack_to_hdf, "data", split={"val": 0.1})
        writers["the floor with a row's hashes"] = lambda path: with_hashes(read(paths[0]), paths[0], path)
    contenders = {name: writing(len(table), f"{name}.out", function) for name, function in writers.items()}
    race = Race(case, contenders, repeats=5 if with_split else 3, once=["Hugging Face"])
    remove("data")
    return race


def against_both(race, target=None, of_floor=None):
    """A target is met if either of the two is."""
    peer, floor = race.line("Hugging Face", target), race.line("the floor", of_floor)
    if target and peer.ratio >= target:
        return peer, floor._replace(target=None)
    return peer._replace(target=None) if of_floor and floor.ratio >= of_floor else peer, floor


def formats():
    table = plain_table(ROWS)
    for suffix, name in NAMES.items():
        race, target = (
            race_on(f"pack {name}", table, suffix, with_split=True),
            2 if suffix == "csv" else 1.2,
        )
        yield from against_both(race, target, None if suffix == "csv" else 0.8)
        yield race.line("Hugging Face", target / 2, "split", f"pack {name}, with `split` and no key")
        yield race.line("the floor with a row's hashes", None, "split", f"pack {name}, with `split` and no key")
    texts = ("city", "word")
    values = sum(table[name].nbytes + 4 * ROWS * (name in texts) for name in table.column_names)
    yield fact(
        "a plain table's pack, against its values with their offsets (target: 1.1x)",
        f"{os.path.getsize('h5press.out') / values:.3f}x",
    )
    frame = table.to_pandas()
    writers = {
        "h5press": partial(h5press.pack_to_hdf, frame),
        "Hugging Face": lambda path: datasets.Dataset.from_pandas(frame).save_to_disk(path),
        "the floor": lambda path: one_write(pa.Table.from_pandas(frame), path),
    }
    contenders = {name: writing(ROWS, f"{name}.out", function) for name, function in writers.items()}
    yield from against_both(Race("pack a DataFrame", contenders, repeats=5, warm_up=True), 1.2, 0.8)


def documents(count, length):
    vocabulary, random = np.array(words(20_000), object), generator(count)
    return [" ".join(vocabulary[random.zipf(1.2, length) % 20_000]) for _ in range(count)]


def shapes():
    vectors = pa.FixedSizeListArray.from_arrays(generator().random(200_000 * 384, np.float32), 384)
    table = pa.table({"id": np.arange(200_000), "vector": vectors})
    yield from against_both(race_on("pack Parquet of vectors", table, "parquet"), 1.2, 0.8)
    table = pa.table({f"c{at}": column for at, column in enumerate(generator().random((500, 40_000)).round(4))})
    for suffix in ("csv", "parquet"):
        yield from against_both(race_on(f"pack {NAMES[suffix]} of 500 columns", table, suffix), 2)
    table = pa.table({"text": documents(20_000, 2000)})
    yield from against_both(race_on("pack JSON Lines of 11 KB texts", table, "jsonl"))
    for suffix, name in NAMES.items():
        yield from against_both(race_on(f"pack 1,000 small {name} files", plain_table(ROWS // 4), suffix, 1000))


def tokenize(lines, loaded={}):  # noqa: B006  (the default is each worker's cache)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = loaded.get("tokenizer") or loaded.setdefault("tokenizer", Tokenizer.from_file("tokenizer.json"))
    return {"tokens": [found.ids for found in tokenizer.encode_batch_fast(lines)]}


def corpus():
    lines, tokenizer = documents(100_000, 200), Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator(lines[:3000], trainers.BpeTrainer(vocab_size=8000, show_progress=False))
    tokenizer.save("tokenizer.json")
    os.mkdir("corpus")
    for at in range(0, len(lines), 2000):
        text = "".join(json.dumps({"text": line}) + "\n" for line in lines[at : at + 2000])
        Path(f"corpus/{at:06}.jsonl.zst").write_bytes(zstandard.compress(text.encode()))

    def hugging_face(path):
        ds = datasets.Dataset.from_json(list(map(str, files_of("corpus"))), cache_dir=path)
        ds.map(
            tokenize, batched=True, batch_size=100, input_columns="text", remove_columns="text", num_proc=os.cpu_count()
        )

    ours = partial(h5press.pack_to_hdf, "corpus", "tokens/", tokenizer="tokenizer.json", exists="update")
    contenders = {
        "h5press": writing(len(lines), "tokens", lambda _: ours()),
        "a pool that only tokenizes": pool(
            tokenize, [lines[at : at + 20] for at in range(0, len(lines), 20)], len(lines)
        ),
        "Hugging Face": writing(len(lines), "mapped", hugging_face),
    }
    race = Race("tokenize 50 .jsonl.zst files", contenders)
    yield from (race.line("a pool that only tokenizes", 0.95), race.line("Hugging Face", 2, note=" `map`"))
    with open("corpus/000000.jsonl.zst", "ab") as file:
        file.write(zstandard.compress(b'{"text": "one more"}\n'))
    yield fact("update it after a line is appended", f"{seconds(ours):.2f} s")


class Stop(BaseException):
    pass


def manifest():
    numbers = generator().permutation(1_000_000)
    save(pa.table({"file": [f"images/{n:07}.npy" for n in numbers], "label": numbers % 997}), "manifest.csv")
    os.mkdir("images")
    np.save(f"images/{numbers[0]:07}.npy", numbers[:9])

    def stop(_):
        raise Stop

    began = time.perf_counter()
    try:
        h5press.pack_to_hdf("manifest.csv", "files.h5", stop, columns={"file": "npy", "label": "class"}, num_workers=0)
    except Stop:
        yield fact(
            "a million-row manifest, until its first file is decoded (target: 2 s)",
            f"{time.perf_counter() - began:.2f} s",
        )


def sizes():
    """One huge file, against one of the usual size."""
    table = plain_table(ROWS)
    save(table, "usual.csv")
    save(pa.concat_tables([table] * 10), "huge.csv")
    contenders = {
        "h5press": writing(10 * ROWS, "out.h5", partial(h5press.pack_to_hdf, "huge.csv")),
        "the usual size": writing(ROWS, "out.h5", partial(h5press.pack_to_hdf, "usual.csv")),
    }
    yield Race("pack a CSV file of ten times the rows", contenders).line("the usual size")
    growth = in_fresh_process(partial(pack_and_remove, "huge.csv"))
    yield fact("memory a process, packing it (target: 1 GB)", f"{growth:.0f} MB")
    remove("huge.csv", "usual.csv", "out.h5")
    if shutil.disk_usage(".").free < 50e9:
        return
    text = "".join(json.dumps({"text": line}) + "\n" for line in documents(20_000, 400)).encode()
    frame = zstandard.compress(text)
    Path("corpus.jsonl.zst").write_bytes(frame * (20 * 10**9 // len(text) + 1))
    growth = in_fresh_process(partial(pack_and_remove, "corpus.jsonl.zst"))
    yield fact("memory a process, packing a corpus of 20 GB (target: 1 GB)", f"{growth:.0f} MB")


def run():
    for part in (formats, shapes, corpus, manifest, sizes):
        yield from part()
