"""Well-known layouts, against a pool that only decodes their files; a large COCO file; and `max_size`."""

import json
import os
import shutil
import tarfile
from functools import partial
from pathlib import Path

import datasets
import h5py
import nibabel
import numpy as np
import soundfile
from buckets import fresh, peak_memory
from harness import Line, Race, fact, files_of, rate, remove, seconds, writing
from PIL import Image
from sources import checked_bytes, pool, storing_pool
from workloads import PHOTO_SIZE, generator, photo_folder

import h5press
from h5press.api.pack import run_stages
from h5press.format.audio import decode_audio

COUNT = 3000


def against_pool(case, source, function, arguments, **options):
    contenders = {
        "h5press": writing(len(arguments), "out/", partial(h5press.pack_to_hdf, source, **options)),
        "a pool that only decodes": pool(function, arguments),
        "the limit": storing_pool(function, arguments, len(arguments)),
    }
    race = Race(f"pack {case}", contenders)
    yield from (race.line("a pool that only decodes", 0.9), race.line("the limit"))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def coco_file(path, names, outline_points):
    """With as many boxes as COCO has, seven or eight an image."""
    random, (width, height) = generator(), PHOTO_SIZE
    images = [{"id": at, "file_name": name, "width": width, "height": height} for at, name in enumerate(names)]
    outlines = [json.dumps([random.uniform(0, 300, 2 * outline_points).round(2).tolist()]) for _ in range(100)]
    boxes = random.uniform(1, 150, (int(7.3 * len(names)), 4)).round(2).tolist()
    annotations = (
        f'{{"segmentation": {outlines[at % 100]}, "area": 702.1, "iscrowd": 0, "image_id": {at % len(names)}, '
        f'"bbox": {box}, "category_id": {at % 80}, "id": {at}}}'
        for at, box in enumerate(boxes)
    )
    rest = json.dumps({"images": images, "categories": [{"id": at, "name": f"c{at}"} for at in range(80)]})
    write(path, f'{rest[:-1]}, "annotations": [{",".join(annotations)}]}}')


def with_mask(path):
    return np.r_[checked_bytes(path), np.asarray(Image.open(f"pairs/masks/{Path(path).stem}.png"))[0]]


def photos():
    paths = photo_folder("photos", COUNT, PHOTO_SIZE)
    for archive in ("tar", "gztar", "zip"):
        name = os.path.basename(shutil.make_archive("photos", archive, "photos"))
        yield from against_pool(name, name, checked_bytes, paths)
    mask = Image.fromarray(np.kron(generator().integers(9, size=(6, 8), dtype=np.uint8), np.ones((99, 99), np.uint8)))
    mask.crop((0, 0, *PHOTO_SIZE)).save("mask.png")
    with tarfile.open("shard.tar", "w") as shard:
        for path in paths:
            write(f"yolo/labels/{path.stem}.txt", "3 0.5 0.5 0.25 0.125\n" * 7)
            write(f"captioned/{path.stem}.txt", f"A photo with the number {path.stem}")
            for folder in ("yolo/images", "pairs/images", "captioned", "coco/images"):
                os.makedirs(folder, exist_ok=True), os.link(path, f"{folder}/{path.name}")
            os.makedirs("pairs/masks", exist_ok=True), shutil.copy("mask.png", f"pairs/masks/{path.stem}.png")
            shard.add(path, path.name), shard.add(f"captioned/{path.stem}.txt", f"{path.stem}.txt")
    coco_file("coco/instances.json", [path.name for path in paths], 25)
    features = datasets.Features({"image": datasets.Image()})
    datasets.Dataset.from_dict({"image": [path.read_bytes() for path in paths]}, features).save_to_disk("saved")
    for case, source in (
        ("WebDataset", "shard.tar"),
        ("YOLO", "yolo"),
        ("COCO", "coco"),
        ("images with captions", "captioned"),
    ):
        yield from against_pool(case, source, checked_bytes, paths)
    yield from against_pool("images and masks", "pairs", with_mask, paths)
    yield from against_pool("a saved Hugging Face dataset", "saved", checked_bytes, paths)
    sizes = [sum(file.stat().st_size for file in files_of(path)) for path in ("out", "photos")]
    yield fact("its pack, against its images' bytes (target: 1.05x)", f"{sizes[0] / sizes[1]:.3f}x")
    remove(*Path().iterdir())


def checked_sound(path):
    decode_audio(data := Path(path).read_bytes())
    return np.frombuffer(data, np.uint8)


def read_run(path):
    with h5py.File(path) as file:
        return file["u"][...]


def read_scan(path):
    return np.asarray(nibabel.load(path).dataobj)


def speech_and_science():
    soundfile.write("clip.flac", generator().normal(0, 0.05, 12 * 16_000), 16_000)
    clips = [f"libri/{number // 100}/1/{number // 100}-1-{number}.flac" for number in range(1500)]
    for clip in map(Path, clips):
        clip.parent.mkdir(parents=True, exist_ok=True), shutil.copy("clip.flac", clip)
        with open(clip.with_name("1.trans.txt"), "a") as transcript:
            transcript.write(f"{clip.stem} SOME WORDS THAT WERE READ\n")
    yield from against_pool("LibriSpeech", "libri", checked_sound, clips)
    with h5py.File("run.h5", "w") as file:
        file.create_dataset("u", data=generator().random((20, 128, 128), np.float32).round(2), compression="gzip")
    nibabel.Nifti1Image(generator().integers(999, size=(128, 128, 64), dtype=np.int16), np.eye(4)).to_filename(
        "a.nii.gz"
    )
    os.mkdir("runs"), os.mkdir("scans")
    runs = [shutil.copy("run.h5", f"runs/{number}.h5") for number in range(500)]
    yield from against_pool("HDF5 runs in gzip", "runs", read_run, runs)
    scans = [shutil.copy("a.nii.gz", f"scans/{number}.nii.gz") for number in range(300)]
    write("scans.csv", "\n".join(["scan", *scans]))
    yield from against_pool("a table of NIfTI files", "scans.csv", read_scan, scans, columns={"scan": "npy"})
    remove(*Path().iterdir())


def planned(path):
    imports = peak_memory()  # with PyTorch, which a dry run does not need
    return seconds(
        run_stages, h5press.Recipe(source=path, output="out.h5", dry_run=True).resolved(), None, 0
    ), peak_memory() - imports


def large_coco(count=100_000):
    write("coco/images/0.jpg", "")
    coco_file("coco/instances.json", [f"{number}.jpg" for number in range(count)], 30)
    spent, memory = fresh(planned, "coco/instances.json")
    case = f"plan a COCO file of {count:,} images and {os.path.getsize('coco/instances.json') / 1e6:.0f} MB"
    yield fact(f"{case} (target: 10 s, 1.5 GB)", f"{spent:.1f} s, {memory / 1e3:.2f} GB beyond the imports")
    remove("coco")


def shrinking():
    photo_folder("large", 300, (1632, 1224))
    packs = {
        "h5press": h5press.pack_to_hdf("large", "small.h5", max_size=256),
        "full size": h5press.pack_to_hdf("large", "full.h5"),
    }
    contenders = {
        name: partial(rate, partial(iter, ds.loader(16, True, collate_fn=list)), budget=1) for name, ds in packs.items()
    }
    yield Race("read 2-megapixel photos packed with `max_size: 256`", contenders).line("full size", 8)
    small, full = (ds.summary.bytes for ds in packs.values())
    yield Line("the size of that pack", f"{small / 1e6:.1f} MB", "full size", [full / small], 10)
    remove("large", "small.h5", "full.h5")


def run():
    for part in (photos, speech_and_science, large_coco, shrinking):
        yield from part()
