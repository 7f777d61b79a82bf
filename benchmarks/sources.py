"""Sources that decode, against a pool that only decodes, and against the peers' recipes for resizing."""

import multiprocessing
import os
from functools import partial
from pathlib import Path

import datasets
import litdata
import numpy as np
import soundfile
import tifffile
from harness import Race, fact, remove, seconds, writing
from PIL import Image, ImageOps
from workloads import PHOTO_SIZE, Rows, generator, photo_folder
from xxhash import xxh3_128_digest

import h5press
from h5press.format.audio import decode_audio
from h5press.format.images import Fit, decode_image
from h5press.sources.folders import Folder
from h5press.sources.inputs import Files
from h5press.sources.listing import list_files

datasets.disable_progress_bars()
h5press.HDFDataset  # noqa: B018  (imports are not timed)


def resized(path):
    return np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224), Image.Resampling.BILINEAR))


class Photos(Rows):
    def __getitem__(self, index):
        return {"image": resized(self.items[index]), "label": index % 10}


def discarding(function, argument):
    function(argument)


def from_file(decode, path):
    return decode(Path(path).read_bytes())


def pool(function, arguments, count=None):
    def evaluate():
        with multiprocessing.get_context("fork").Pool(os.cpu_count()) as workers:
            workers.map(partial(discarding, function), arguments, chunksize=8)

    return lambda: (count or len(arguments)) / seconds(evaluate)


def storing(folder, function, argument):
    found = function(argument)
    data = np.ascontiguousarray(found[0] if isinstance(found, tuple) else found).data.cast("B")
    with open(f"{folder}/{os.getpid()}", "a+b", buffering=0) as file:
        file.write(data)
        assert xxh3_128_digest(os.pread(file.fileno(), len(data), file.tell() - len(data))) == xxh3_128_digest(data)


def storing_pool(function, arguments, count):
    """The limit: each worker hashes its rows, appends them to a file of its own, and reads them back."""

    def store(folder):
        os.mkdir(folder)
        pool(partial(storing, folder, function), arguments)()

    return writing(count, "limit", store)


def against_pool(case, source, function, arguments, count=None, **options):
    count, outputs = count or len(arguments), {"h5press": "out.h5", "folder": "out/"}
    contenders = {
        name: writing(count, path, partial(h5press.pack_to_hdf, source, **options)) for name, path in outputs.items()
    }
    contenders["a pool that only decodes"] = pool(function, arguments, count)
    contenders["the limit"] = storing_pool(function, arguments, count)
    race = Race(case, contenders)
    yield race.line("a pool that only decodes", 0.9)
    yield race.line("a pool that only decodes", 0.9, "folder", f"{case}, to a folder")
    yield race.line("the limit", None, "folder", f"{case}, to a folder")


def checked_bytes(path):
    decode_image(data := Path(path).read_bytes(), mode="RGB")
    return np.frombuffer(data, np.uint8)


def decoding():
    paths = photo_folder("photos", 4000, PHOTO_SIZE)
    yield from against_pool("pack a dataset that decodes JPEGs", Photos(paths), resized, paths)
    yield from against_pool("pack an image folder", "photos", checked_bytes, paths)
    resize = partial(from_file, partial(decode_image, mode="RGB", size=Fit(224)))
    yield from against_pool("pack an image folder, size=224", "photos", resize, paths, size=224)
    Path("photos.csv").write_text("file,label\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    options = {"size": 224, "columns": {"file": "image"}}
    yield from against_pool("pack a manifest of images, size=224", "photos.csv", resize, paths, **options)

    os.mkdir("clips")
    soundfile.write("clip.flac", generator().normal(0, 0.05, (5 * 44_100, 2)), 44_100)
    clips = [f"clips/{number}.flac" for number in range(800)]
    for clip in clips:
        os.link("clip.flac", clip)
    convert = partial(from_file, partial(decode_audio, sample_rate=16_000, mono=True))
    yield from against_pool("pack FLAC clips, to 16 kHz mono", "clips", convert, clips, sample_rate=16_000, mono=True)

    stack = generator().integers(999, size=(128, 1024, 1024), dtype=np.uint16)
    tifffile.imwrite("stack.tif", stack, compression="zlib")
    planes = partial(read_planes, "stack.tif")
    yield from against_pool("pack a compressed TIFF stack", "stack.tif", planes, range(0, 128, 2), 128)


def read_planes(path, first):
    return tifffile.imread(path, key=[first, first + 1], maxworkers=1)


def resize_batch(batch):
    return {
        "image": [ImageOps.fit(image.convert("RGB"), (224, 224), Image.Resampling.BILINEAR) for image in batch["image"]]
    }


def camera():
    paths = list(map(str, photo_folder("camera", 60, (4000, 3000))))

    def hugging_face(path):
        files = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
        files.map(resize_batch, batched=True, batch_size=10, num_proc=2).save_to_disk(path)

    def lit(path):
        litdata.optimize(resized, paths, path, chunk_bytes="64MB", num_workers=2, start_method="fork", verbose=False)

    ours = partial(h5press.pack_to_hdf, "camera", size=224)
    contenders = {
        name: writing(60, f"{name}.out", function)
        for name, function in (("h5press", ours), ("Hugging Face", hugging_face), ("LitData", lit))
    }
    race = Race("pack 12-megapixel photos, size=224", contenders)
    yield from (race.line(name, 2) for name in ("Hugging Face", "LitData"))


def large_listings():
    for number in range(200):
        os.makedirs(f"many/{number}")
        for name in range(1000):
            Path(f"many/{number}/{name}.jpg").touch()
    took = seconds(lambda: Folder("many", list_files("many", None), h5press.Recipe(), "many", Path(), Files()).inputs())
    yield fact("list 200,000 files", f"{took:.1f} s")


def run():
    for part in (decoding, camera, large_listings):
        yield from part()
    remove("photos", "camera", "many", "stack.tif", "out.h5")
