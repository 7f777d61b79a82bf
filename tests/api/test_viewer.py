"""`show` with rows: in the terminal, and its page in a real browser."""

import base64
import datetime
import io
import os
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
import tokenizers
from helpers import pack, run, run_json, save_image
from PIL import Image

from h5press.api.report import describe
from h5press.api.viewer.choosing import chosen_rows
from h5press.api.viewer.page import as_html
from h5press.errors import RecipeError
from h5press.format.opening import open_pack


@pytest.fixture
def shown(browser):
    def show(path="out.h5", *flags, **options):
        run("show", path, "--html", "page.html", *flags)
        page = browser.new_page(**options)
        page.goto(Path("page.html").absolute().as_uri())
        return page

    return show


def pixels_of(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image.get_attribute("src").partition(",")[2]))), int)


def test_each_class_and_split_has_a_card_that_fits_a_phone_and_text_stays_text(shown):
    hostile = "<img src=x onerror=alert(1)>\n::error::\x1b[31m"
    for number in range(90):
        save_image(f"photos/{'common' if number > 28 else number or hostile}/{number}.png", number, (30, 10))
    ds = pack("photos", split={"val": 0.05})
    text = run("show", "out.h5").stdout + run("show", "out.h5", "--rows", "0:90").stdout
    assert "\x1b" not in text and "\n::" not in text
    page = shown(viewport={"width": 360, "height": 700}, color_scheme="dark")
    tags = {" ".join(tag.split()) for tag in page.locator(".tag").all_text_contents()}
    assert tags == {"split train", "split val", *(" ".join(f"label {name}".split()) for name in ds.classes)}
    assert set(page.locator("img").evaluate_all("all => all.map(i => `${i.naturalWidth} ${i.naturalHeight}`)")) == {
        "320 107"
    }
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and page.locator(".bars").count()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 22, 28)"
    assert shown("out.h5", "--where", "label=COMMON", "--rows", "2:5").locator("article").count() == 3


def test_masks_boxes_grays_embeddings_volumes_and_long_text(shown):
    Image.new("RGB", (64, 32), (50, 50, 50)).save("gray.png")
    Image.fromarray(np.repeat([[0] * 48 + [1] * 16], 32, 0).astype(np.uint8)).save("mask.png")
    row = {"image": "gray.png", "mask": "mask.png", "boxes": [[4, 4, 20, 28]], "embedding": np.random.rand(1, 768)}
    row |= {"volume": np.indices((9, 10, 11))[0], "flat": np.full((9, 9), 700.0), "text": "word " * 200 + "the end"}
    pack([row], columns={"image": "image", "mask": "mask", "boxes": "boxes"})
    page = shown()
    (image,), (mask,), (flat,) = (
        map(pixels_of, page.locator(f"img[alt={n}]").all()) for n in ("image", "mask", "flat")
    )
    assert image[80, 200].tolist() == mask[80, 200].tolist() == [50] * 3 and flat.min() == 128
    assert np.ptp(image[80, 20]) > 100 and np.ptp(mask[80, 300]) > 50
    assert [np.ptp(pixels_of(found)) for found in page.locator("img[alt=volume]").all()] == [0, 255, 255]
    assert page.locator("img[alt=embedding], audio").count() == 0 and "the end" not in page.inner_text("article")
    page.get_by_text("show more").last.click()
    assert "the end" in page.inner_text("article")


@pytest.mark.parametrize("options", [{}, {"sample_rate": 16000, "dtypes": {"audio": "int16"}}])
def test_audio_plays(shown, options):
    os.mkdir("clips")
    for name, seconds in (("a.flac", 1.5), ("b.wav", 70)):
        soundfile.write(f"clips/{name}", np.sin(np.arange(int(44100 * seconds)) / 9) / 2, 44100)
    pack("clips", **options)
    page = shown()
    lengths = page.locator("audio").evaluate_all(
        "all => Promise.all(all.map(async a => { a.muted = true; await a.play(); return a.duration }))"
    )
    assert lengths == pytest.approx([1.5, 30], abs=0.01)
    assert all(part in page.inner_text("body") for part in ("1.5 s", "1 min 10 s", "The first 30 s play", " samples"))
    sound, _ = soundfile.read(
        io.BytesIO(base64.b64decode(page.locator("audio").first.get_attribute("src").partition(",")[2]))
    )
    assert sound.std() == pytest.approx(0.5 / 2**0.5, abs=0.01)


def test_tokens_are_text_only_with_the_very_tokenizer():
    def save(words):
        model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
        model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        model.save("words.json")

    save("abc")
    pack([{"text": "c b"}], tokenizer="words.json")
    assert "c b (2 tokens)" in run("show", "out.h5", "--rows", "0").stdout
    save("cba")
    assert "2, 1 (2 tokens)" in run("show", "out.h5", "--rows", "0").stdout


@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_rows_are_chosen_as_plain_python_would(output):
    rows = [
        {"n": n % 7 or None, "who": "Al" if n % 3 else "bo", "kind": "xy"[n % 2], "all": ["p", "q"][: n % 3]}
        for n in range(300)
    ]
    pack(rows, output, columns={"kind": "class", "all": "classes"})
    table = open_pack(output)
    for span, conditions, expected in (
        ("100:120", [], range(100, 120)),
        ("-2:", [], [298, 299]),
        (None, ["n=0"], []),
        ("1:4", ["N = 2", "who=al", "kind=y"], [n for n in range(300) if n % 7 == 2 and n % 3 and n % 2][1:4]),
        (":3", ["all=q"], [2, 5, 8]),
    ):
        assert chosen_rows(table, span, conditions) == list(expected)
    for span, conditions, message in (
        ("a", [], "as in 100:120"),
        ("300", [], "names no row"),
        ("0:300", [], "up to 200"),
        (None, ["kind=z"], "no class 'z'"),
        (None, ["whom=al"], "Did you mean 'who'"),
        (None, ["n"], "COLUMN=VALUE"),
    ):
        with pytest.raises(RecipeError, match=message):
            chosen_rows(table, span, conditions)
    assert run_json("show", output, "--rows", "5") == [
        {"row": 5, "cells": {"n": "5", "who": "Al", "kind": "y", "all": "p, q"}}
    ]


def test_a_page_stays_small_and_says_what_it_leaves_out():
    noise = np.random.default_rng(0).integers(256, size=(3, 320, 320), dtype=np.uint8)
    pack([{**{f"image{n}": noise for n in range(3)}, "text": "<" * 20_000}] * 200)
    page = as_html(describe("out.h5"), open_pack("out.h5"), list(range(200)))
    assert (
        5e6 < len(page.encode()) < 10e6 and "more rows are left out" in page and "The rest is not on this page" in page
    )


def test_a_huge_foreign_volume_shows_three_slices_from_its_middle():
    with h5py.File("a.h5", "w") as file:
        volume = file.create_dataset("raw", (4096,) * 3, "u1", chunks=(64, 64, 64), compression="gzip")
        volume[2048, 2048, 2048] = 1
    page = as_html(describe("a.h5"))
    assert page.count("<img") == 3 and "[2048, 1920:2176, " in page


@pytest.mark.parametrize("output", ["out.h5", "out/"])
def test_a_packed_volume_shows_three_slices(output):
    np.save("raw.npy", np.indices((20, 30, 40))[1])
    pack(None, output, arrays={"raw": "raw.npy"})
    assert re.findall(r"<figcaption>(\[.*?)<", as_html(describe(output))) == ["[10, :, :]", "[:, 15, :]", "[:, :, 20]"]


ODD = [
    None,
    b"\xff",
    "",
    [],
    {"a": [1, {"b": None}]},
    np.zeros((0, 9)),
    np.ones((9, 9), complex),
    np.ones((2, 9, 9, 9, 3), bool),
]


@pytest.mark.parametrize(
    "value", [*ODD, np.full((9, 9), np.nan), np.datetime64("2020-01-01"), Image.new("LA", (9, 3))], ids=range(11)
)
@pytest.mark.parametrize("name", ["image", "mask", "audio", "tokens"])
def test_any_value_can_be_shown_under_any_name(name, value):
    pack([{name: value, "sample_rate": 8000}] * 2)
    assert as_html(describe("out.h5")).count("<article") == 2


@pytest.mark.parametrize("form", ["gray in three channels", "one-hot, channels last", "six instances"])
def test_masks_of_other_forms_lie_over_their_image(form):
    right = np.zeros((40, 50), np.uint8)
    right[:, 25:] = 1
    masks = {
        "gray in three channels": np.dstack([right] * 3),
        "one-hot, channels last": np.dstack([1 - right, right]),
        "six instances": np.stack([0 * right] * 5 + [right]),
    }
    pack([{"image": np.full((40, 50, 3), 90, np.uint8), "mask": masks[form]}])
    (address,) = re.findall(r'base64,([^"]*)" alt="mask', as_html(describe("out.h5")))
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(address))), int)
    assert (
        pixels.shape == (256, 320, 3) and (pixels[:, :150] == 90).all() and np.ptp(pixels[:, 170:], axis=2).min() > 30
    )


def test_the_start_of_a_large_clip_plays():
    os.mkdir("clips")
    soundfile.write("clips/a.flac", np.random.default_rng(0).random((48000 * 40, 2)) - 0.5, 48000, "PCM_24")
    pack("clips")
    assert "40 s, 48,000 Hz, 2 channels. The first 30 s play" in as_html(describe("out.h5"))


def test_classes_that_are_numbers_days_and_gaps_are_chosen_as_meant():
    days = [datetime.datetime(2024, 1, day, 7) for day in (1, 2, 2)]
    rows = [
        {"label": n, "at": at, "np": np.datetime64(at), "s": s} for n, at, s in zip((2, 10, 20), days, ("a", None, ""))
    ]
    pack(rows, columns={"label": "class"})
    table = open_pack("out.h5")
    conditions = ("label=2", "at=2024-01-02", "np=2024-01-02", "s=None")
    assert [chosen_rows(table, None, [one]) for one in conditions] == [[0], [1, 2], [1, 2], [1]]
    with pytest.raises(RecipeError, match="no class '1'"):
        chosen_rows(table, None, ["label=1"])
