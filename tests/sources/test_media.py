"""Media is decoded whole and right, or is a bad row."""

import io
import subprocess
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import soundfile
import tifffile
from helpers import assert_same, pack, program
from PIL import Image, ImageFile, ImageOps

from h5press import H5pressError, LazyArray

INDICES = (np.add.outer(np.arange(16) // 8, 2 * (np.arange(24) // 8)) % 4).astype(np.uint8)
COLUMNS = {"columns": {"mask": "mask", "photo": "image"}}


def with_mask(mask, orientation=1, pixels=INDICES, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels * 60).save("photo.png", exif=exif)
    Path("t.csv").write_text(f"mask,photo\n{mask},photo.png\n")
    return pack("t.csv", mode="L", **COLUMNS, **options)[0]


def lines_up(row):
    return np.array_equal(np.rint(row["photo"][0].numpy() / 60), row["mask"])


@pytest.mark.parametrize("options", [{}, {"decode": True}, {"size": 16}], ids=str)
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_mask_is_turned_with_its_photo_or_left_if_it_is_upright(orientation, options):
    Image.fromarray(INDICES).save("stored.png")
    row = with_mask("stored.png", orientation, **options)
    assert lines_up(row)
    Image.fromarray(np.asarray(ImageOps.exif_transpose(Image.open("photo.png"))) // 60).save("upright.png")
    assert_same(with_mask("upright.png", orientation, **options), row)


@pytest.mark.parametrize(("orientation", "pixels"), [(3, INDICES), (2, INDICES[:, :16]), (6, INDICES[:, :16])])
def test_a_mask_that_could_be_either_way_is_a_bad_row(orientation, pixels):
    Image.fromarray(pixels).save("mask.png")
    with pytest.raises(H5pressError, match=r"column 'mask', mask\.png: .*no telling"):
        with_mask("mask.png", orientation, pixels)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save("mask.png", exif=exif)
    assert lines_up(with_mask("mask.png", orientation, pixels))


MASKS = {
    "gray.png": lambda path: Image.fromarray(INDICES).convert("RGB").save(path),
    "opaque.png": lambda path: Image.fromarray(INDICES).convert("RGBA").save(path),
    "alpha.png": lambda path: Image.fromarray(INDICES).convert("LA").save(path),
    "three.pgm": lambda path: Path(path).write_bytes(b"P5 24 16 3\n" + INDICES.tobytes()),
    "text.pgm": lambda path: Path(path).write_text("P2 24 16 3\n" + " ".join(map(str, INDICES.ravel()))),
    "deep.pgm": lambda path: Path(path).write_bytes(b"P5 24 16 1000\n" + INDICES.astype(">u2").tobytes()),
    "three.ppm": lambda path: Path(path).write_bytes(b"P6 24 16 3\n" + INDICES.repeat(3).tobytes()),
    "white.tif": lambda path: tifffile.imwrite(path, INDICES, photometric="miniswhite"),
    "four.tif": lambda path: tifffile.imwrite(path, INDICES, bitspersample=4),
}


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_the_indices_that_it_stores(name, decode):
    MASKS[name](name)
    assert with_mask(name, decode=decode)["mask"].tolist() == INDICES.tolist()


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (INDICES[:8, :12], "the mask is 12 x 8, and its image 24 x 16"),
        (INDICES.T, "the mask is 16 x 24"),
        (np.dstack([INDICES, 0 * INDICES, INDICES]), "in colours"),
        (np.dstack([0 * INDICES, INDICES]), "has transparency"),
    ],
)
def test_a_mask_that_has_no_indices_for_its_photo(pixels, cause):
    Image.fromarray(pixels).save("mask.png")
    with pytest.raises(H5pressError, match=cause):
        with_mask("mask.png", size=8)


def test_masks_of_two_values():
    tifffile.imwrite("mask.tif", INDICES > 1)
    assert with_mask("mask.tif")["mask"].tolist() == (INDICES > 1).tolist()
    mask = Image.fromarray(INDICES % 2)
    mask.putpalette([0, 0, 0, 255, 255, 255])
    mask.save("mask.bmp")
    with pytest.raises(H5pressError, match="short palette"):
        with_mask("mask.bmp")


@pytest.mark.parametrize("column", ["boxes", "bbox", "objects", "keypoints", "xmin", "BoundingBox", "nose_x"])
def test_size_would_leave_coordinates_stale(column):
    Image.fromarray(INDICES).save("a.png")
    cell = {"objects": '{"bbox": [[1, 2, 3, 4]]}', "xmin": "3", "nose_x": '3, "nose_y": 4'}.get(
        column, "[[1, 2, 3, 4]]"
    )
    Path("metadata.jsonl").write_text(f'{{"file_name": "a.png", "{column}": {cell}}}')
    options = {"columns": {"file_name": "image"}}
    for source, given in (("metadata.jsonl", options), (".", {})):
        with pytest.raises(H5pressError, match=f"`size` .*'{column}'"):
            pack(source, "../boxes.h5", size=8, **given)
    assert (
        len(pack("metadata.jsonl", **options))
        == len(pack("metadata.jsonl", size=8, select="file_name", **options))
        == 1
    )


def only_image(name, **options):
    return pack(name, **options)[0, "image"].numpy()


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"decode": True}, {"size": 16}], ids=str)
@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "deep"])
def test_ink_on_a_transparent_ground_is_laid_on_white(kind, options):
    ink = INDICES[:, :16] == 1
    image = Image.fromarray(np.dstack([0 * ink] * 3 + [255 * ink]).astype(np.uint8))
    if kind == "deep":
        Path("a.png").write_bytes(imagecodecs.png_encode(np.asarray(image) * np.uint16(257)))
    else:
        (image.quantize() if kind == "P" else image.convert(kind)).save("a.png")
    assert (only_image("a.png", depth=8, **options) == 255 * ~ink).all()


def tiff_folder(pixels, **options):
    Path("tiffs").mkdir(exist_ok=True)
    tifffile.imwrite("tiffs/a.tif", pixels, **options)
    return "tiffs"


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_fourth_band_is_kept_or_refused(dtype):
    bands = np.dstack([INDICES + n for n in range(4)]).astype(dtype)
    folder = tiff_folder(bands, photometric="rgb", extrasamples=[0])
    with pytest.raises(H5pressError, match="mode=native"):
        pack(folder, depth=8)
    assert_same(only_image(folder, mode="native"), bands.transpose(2, 0, 1))


def test_deep_tiffs():
    deep = INDICES * np.uint16(20_000)
    assert (only_image(tiff_folder(deep, photometric="miniswhite"), depth=16) == 65535 - deep).all()
    twelve = tiff_folder(INDICES * np.uint16(1365), bitspersample=12)
    assert (only_image(twelve, depth=8) == INDICES * 85).all() and only_image(twelve, mode="native").max() == 4095
    with pytest.raises(H5pressError, match="not plain gray or RGB"):
        pack(tiff_folder(np.dstack([deep] * 4), photometric="separated"), depth=16)
    assert only_image(tiff_folder(-INDICES.astype(np.int8)), mode="native").min() == -3


def test_a_deep_avif_is_not_cut_unasked():
    Path("a.avif").write_bytes(
        imagecodecs.avif_encode(np.full((16, 16, 3), 1001, np.uint16), bitspersample=10, level=100)
    )
    for options in ({}, {"depth": 16}, {"mode": "native"}):
        with pytest.raises(H5pressError, match="more than 8 bits"):
            pack("a.avif", **options)
    assert abs(only_image("a.avif", depth=8).mean() - 1001 / 1023 * 255) < 1


def test_a_truncated_image_is_bad_whatever_pillow_has_been_told(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.effect_noise((64, 64), 50).save("a.jpg")
    Path("a.jpg").write_bytes(Path("a.jpg").read_bytes()[:-500])
    with pytest.raises(H5pressError, match="truncated"):
        pack("a.jpg")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_spacing_in_several_units():
    sizes = {
        "PhysicalSizeX": 250,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.25,
        "PhysicalSizeZ": 0.002,
        "PhysicalSizeZUnit": "mm",
    }
    stack = np.zeros((5, 6, 7), np.uint8)
    tifffile.imwrite("ome.tif", stack, ome=True, metadata={"axes": "ZYX", **sizes})
    metadata = {"axes": "ZYX", "unit": "nm", "zunit": "micron", "spacing": 2}
    tifffile.imwrite("imagej.tif", stack, imagej=True, resolution=(0.004, 0.004), metadata=metadata)
    for name in ("ome.tif", "imagej.tif"):
        attrs = LazyArray(pack(name).path, "raw").attrs
        assert attrs["spacing_unit"] == "nm" and np.allclose(attrs["spacing"], [2000, 250, 250])


def ffmpeg(*arguments):
    return subprocess.run([program("ffmpeg"), "-v", "error", *arguments], capture_output=True, check=True).stdout


def encoded(name, sound, *options):
    ffmpeg("-y", "-f", "lavfi", "-i", sound, *options, name)
    return Path(name).read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        ("-q:a", "2", "-write_xing", "0"),
        ("-write_xing", "0"),
        ("-q:a", "2"),
        ("-q:a", "2", "-ar", "16000", "-ac", "2", "-write_xing", "0"),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_an_mp3_is_read_to_its_end(options, copies):
    Path("a.mp3").write_bytes(encoded("a.mp3", "anoisesrc=d=2:a=0.3,apad=whole_dur=20", *options) * copies)
    ds = pack("a.mp3")
    clip, rate = ds[0, "audio"].numpy(), ds[0, "sample_rate"]
    assert 0 <= clip.shape[1] / rate - 20 * copies < 0.3
    for start in range(0, 20 * copies, 20):
        assert (
            clip[0, (start + 1) * rate :][: rate // 2].std() > 0.02 and not clip[0, (start + 4) * rate :][:rate].any()
        )


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_a_chained_ogg(subtype):
    def link(seconds, rate=48_000):
        soundfile.write(file := io.BytesIO(), np.sin(np.arange(seconds * rate) / 20) / 2, rate, subtype, format="OGG")
        return file.getvalue()

    links = [link(1), link(2)]
    Path("a.ogg").write_bytes(b"TAG".ljust(128).join(links))
    expected = np.concatenate([soundfile.read(io.BytesIO(data), dtype="float32")[0] for data in links])
    assert_same(pack("a.ogg")[0, "audio"][0].numpy(), expected)
    Path("a.ogg").write_bytes(link(1) + link(1, 16_000))
    with pytest.raises(H5pressError, match="differ in sample rate"):
        pack("a.ogg")


@pytest.mark.parametrize("share", [0.5, 0.999])
@pytest.mark.parametrize("name", "a.aiff a.au a.w64 rf64.wav a.caf a.ogg a.opus a.mp3 bare.mp3 a.flac".split())  # noqa: SIM905
def test_a_truncated_clip_is_a_bad_row(name, share):
    options = {"rf64.wav": ("-rf64", "always"), "bare.mp3": ("-write_xing", "0")}.get(name, ())
    data = encoded(name, "anoisesrc=d=5:a=0.3", *options)
    assert abs(pack(name)[0, "audio"].shape[1] - 240_000) < 3000
    Path(name).write_bytes(data[: int(len(data) * share) | 1])
    with pytest.raises(H5pressError, match=name):
        pack(name)


@pytest.mark.parametrize("kind", ["au", "wav", "ogg", "mp3", "flac"])
def test_a_clip_that_was_written_to_a_pipe_is_whole(kind):
    Path(f"a.{kind}").write_bytes(ffmpeg("-f", "lavfi", "-i", "anoisesrc=d=5:a=0.3", "-f", kind, "-"))
    assert abs(pack(f"a.{kind}")[0, "audio"].shape[1] - 240_000) < 3000


def test_an_mp3_inside_a_wav_is_read_to_its_end():
    encoded("a.wav", "anoisesrc=d=2:a=0.3,apad=whole_dur=20", "-c:a", "libmp3lame", "-q:a", "2")
    assert abs(pack("a.wav")[0, "audio"].shape[1] - 20 * 48_000) < 3000


@pytest.mark.parametrize(("kind", "tag"), [("NIST", b""), ("WAV", b"ID3\3\0\0\0\0\0\2\0\0")])
def test_other_truncated_files_named_wav(kind, tag):
    soundfile.write("a.wav", np.zeros(8000), 8000, format=kind)
    data = tag + Path("a.wav").read_bytes()
    Path("a.wav").write_bytes(data)
    assert pack("a.wav")[0, "audio"].shape == (1, 8000)
    Path("a.wav").write_bytes(data[:9000])
    with pytest.raises(H5pressError, match="truncated"):
        pack("a.wav")


def test_stretches_in_a_folders_metadata():
    Path("clips").mkdir()
    soundfile.write("clips/a.wav", np.arange(8000) / 8000, 8000, "FLOAT")
    Path("clips/metadata.csv").write_text("file_name,offset,duration\na.wav,0.5,0.25\na.wav,,0.5\na.wav,,\n")
    clips = [row["audio"][0] for row in pack("clips")]
    assert [(len(clip), clip[0].item()) for clip in clips] == [(2000, 0.5), (4000, 0), (8000, 0)]
