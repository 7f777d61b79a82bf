"""CSV, JSON Lines and Parquet, as people save them."""

import csv
import datetime
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import zstandard
from helpers import assert_same, flip_byte, pack, save_image
from PIL import Image

from h5press import H5pressError

CLEAN = 'name,score,day,ok\n"Zoë, B",1.5,2020-03-04,true\nAl,NA,2021-11-30,false\nBo,-2,2020-01-02,true\n'
EXPECTED = [
    {"name": "Zoë, B", "score": 1.5, "day": datetime.date(2020, 3, 4), "ok": True},
    {"name": "Al", "score": None, "day": datetime.date(2021, 11, 30), "ok": False},
    {"name": "Bo", "score": -2.0, "day": datetime.date(2020, 1, 2), "ok": True},
]
SEMICOLONS = CLEAN.replace(",", ";").replace("Zoë;", "Zoë,")


def table(text, name="t.csv", **options):
    Path(name).write_bytes(text.encode())
    return pack(name, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1.5", "1,5"),
        SEMICOLONS.replace(";", "\t"),
        SEMICOLONS.replace(";", "; "),
        "Survey of 2020\n\n" + CLEAN,
        "Survey,,,\nExported,today,,\n,,,\n" + CLEAN,
        CLEAN.replace("\n", "\n\n") + "  \n,,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("true", "TRUE"),
        CLEAN.replace("2020-03-04", "04/03/2020").replace("2021-11-30", "30/11/2021").replace("2020-01-02", "2/1/2020"),
        CLEAN.replace("2020-03-04", "4 Mar 2020")
        .replace("2021-11-30", "30 Nov 2021")
        .replace("2020-01-02", "2 Jan 2020"),
    ],
)
def test_a_table_as_people_save_it(text):
    assert_same(list(table(text)), EXPECTED)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "1e5", "12"], ["007", "1e5", "12"]),
        (["9007199254740993123", "1"], [9007199254740993123, 1]),
        (["9007199254740993123", "0.5"], ["9007199254740993123", "0.5"]),
        (["9" * 25, "1"], ["9" * 25, "1"]),
        (["NA", "3"], [None, 3]),
        (["NA", "DE", ""], ["NA", "DE", ""]),
        (["03/04/2020"], ["03/04/2020"]),
        (["12e345", "4e12"], ["12e345", "4e12"]),
        (["+420123456789", "+1"], ["+420123456789", "+1"]),
        (["1_000", "2"], ["1_000", "2"]),
        (['"1,2"', '"3,4"'], ["1,2", "3,4"]),
        (['"1\n2"', "3"], ["1\n2", "3"]),
    ],
)
def test_cells_are_typed_only_where_nothing_is_lost(cells, expected):
    assert_same([row["cell"] for row in table("n,cell\n" + "".join(f"1,{cell}\n" for cell in cells))], expected)


def test_one_float_far_down_makes_a_float_column():
    assert_same(table("x\n" + "1\n" * 200_000 + "1.5\n")[-2:, "x"], np.array([1, 1.5]))


@pytest.mark.parametrize("text", ["a.jpg,cat\nb.jpg,dog\n", "5,x\n7,y\n"])
def test_a_first_row_of_data_is_not_taken_for_names(text):
    ds = table(text)
    assert (len(ds), ds.column_names) == (2, ("column0", "column1"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n\n3,4\n5\n6,7\n", r"t.csv, line 5 \(row 2\): it has 1 cell,"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote is not closed"),
        ("country,2019,2020\nDE,1,2\nFR,3,5\n", "could be column names or data"),
        ("text\nhi, you\nbye, now\n", "put quotes around"),
        ("a;b\n1,234;x\n", "decimals or thousands"),
        ("word,pos\nthe,DET\nword,NOUN\n", "could be column names or data"),
        ("a;b\n12;x\n1.500;y\n", "line 3: '1.500', in column 'a', could have a mark for decimals or thousands"),
        ('a,b\n12,x\n"1,500",y\n', "line 3: '1,500', in column 'a', is a formatted number"),
        ("a,b\n12,x\n(3.5),y\n", "is a formatted number"),
        ("a;b\n12,5;x\n1.300,25;y\n", "line 3: '1.300,25', in column 'a', is a formatted number"),
        ("a;b\n1\xa0300,25;x\n-0,5;y\n", "line 2: .*, in column 'a', is a formatted number"),
        ("n,a\n,kg\nx,1\ny,3\n", "column names or units"),
        ("n,a,b\n-,kg,m\nx,1,2\ny,3,4\n", "column names or units"),
        ("n,a\nx,1\ny,3\nTotal,4\n", "line 4, looks like a total"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, message):
    with pytest.raises(H5pressError, match=message):
        table(text)


def test_another_encoding_is_named_and_can_be_given():
    Path("t.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(H5pressError, match="encoding=cp1252"):
        pack("t.csv")
    assert_same(list(pack("t.csv", encoding="cp1252")), EXPECTED)


def test_a_glob_of_compressed_files():
    Path("part2.CSV.gz").write_bytes(gzip.compress(b"a,b\n1,x\n"))
    Path("part10.csv.zst").write_bytes(zstandard.compress(b"B,A\ny,2.5\n"))
    assert list(pack("part*")) == [{"a": 1.0, "b": "x"}, {"a": 2.5, "b": "y"}]
    Path("part2.CSV.gz").write_bytes(gzip.compress(b"a,b\n1,x\n")[:-9])
    with pytest.raises(H5pressError, match="cannot be decompressed"):
        pack("part*")


def test_cells_that_point_at_files():
    pixels = save_image("data/img/a.png", 0, (8, 8))
    mask = Image.fromarray(np.repeat(np.array([[0, 0, 0, 0, 7, 7, 7, 7]], np.uint8), 8, axis=0), "P")
    mask.putpalette(range(255))
    mask.save("data/mask.png")
    soundfile.write("data/a.wav", np.zeros(5), 8000)
    np.save("data/a.npy", np.arange(3))
    text = "File,seg,wav,feat,species\nimg\\a.png,mask.png,a.wav,a.npy,10\n\n img/a.png ,mask.png,a.wav,a.npy,9\n"
    columns = {"file": "image", "seg": "mask", "wav": "audio", "feat": "npy", "species": "class"}
    ds = table(text, "data/t.csv", columns=columns)
    assert ds.classes == ["9", "10"] and ds["species"].tolist() == [1, 0]
    assert_same(ds[1, "file"].numpy(), pixels.transpose(2, 0, 1))
    assert (ds[0, "wav"].shape, ds[0, "sample_rate"], ds[0, "feat"].tolist()) == ((1, 5), 8000, [0, 1, 2])
    assert table(text, columns=columns, root="data", size=4)[0, "seg"].tolist() == [[0, 0, 7, 7]] * 4
    with pytest.raises(
        H5pressError, match=r"t.csv, line 4 \(row 1\): column 'file': there is no file .*/data/img/b.png"
    ):
        table(text.replace("/a.png", "/b.png"), "data/t.csv", columns=columns)
    with pytest.raises(H5pressError, match="Did you mean 'species'"):
        pack("data/t.csv", columns={"specis": "class"})


def test_json_lines():
    text = '{"n": 1, "ids": [1, 2], "meta": {"a": 1}}\r\n\n{"n": 2.5, "ids": [], "meta": {"b": [2]}, "late": "2020-01-01"}\n'
    assert_same(
        list(table(text, "t.jsonl")),
        [
            {"n": 1.0, "ids": np.array([1, 2]), "meta": {"a": 1}, "late": None},
            {"n": 2.5, "ids": np.array([], np.int64), "meta": {"b": [2]}, "late": "2020-01-01"},
        ],
    )
    with pytest.raises(H5pressError, match=r"line 4 .*not valid JSON"):
        table(text + "{oops\n", "t.jsonl")
    assert len(pack("t.jsonl", max_errors=1, select=["n"])) == 2
    with pytest.raises(H5pressError, match=r"line 4 .*'n' is str, but float64 in t.jsonl, line 3"):
        table(text + '{"n": "x"}', "t.jsonl")


def test_parquet_keeps_dtypes_and_can_hold_images():
    pixels = save_image("a.png", 0)
    columns = {
        "small": pa.array([1, None], pa.int8()),
        "vector": pa.array([[0.5], [1, 2]], pa.list_(pa.float32())),
        "when": pa.array([0, 1000], pa.timestamp("ns")),
        "image": [{"bytes": Path("a.png").read_bytes(), "path": "x"}, {"bytes": None, "path": "a.png"}],
    }
    pq.write_table(pa.table(columns), "t.parquet")
    ds = pack("t.parquet", columns={"image": "image"})
    assert_same(ds["small"], [np.int8(1), None])
    assert_same(ds[1, "vector"], np.array([1, 2], np.float32))
    assert ds[1, "when"] == datetime.datetime(1970, 1, 1, microsecond=1)
    assert all(np.array_equal(image, pixels.transpose(2, 0, 1)) for image in ds["image"])


def test_the_tables_of_the_corpus(corpus):
    folder = corpus / "tables"
    for name, delimiter in (("penguins_raw.csv", ","), ("deepweeds_labels.csv", ","), ("uninum_codes.tsv", "\t")):
        with open(folder / name, newline="", encoding="utf-8") as file:
            typed = list(csv.DictReader(file, delimiter=delimiter))
        ds = pack(folder / name)
        assert len(ds) == len(typed) and list(ds.column_names) == list(typed[0])
        for row, cells in zip(ds, typed):
            for value, cell in zip(row.values(), cells.values()):
                assert (
                    cell in ("NA", "")
                    if value is None
                    else value == float(cell)
                    if type(value) is float
                    else str(value) == cell
                )
    assert pack(folder / "penguins_raw.csv")["Body Mass (g)"][2:4] == [3250, None]
    numerals = pack(folder / "uninum_hin.tsv")
    assert len(numerals) == 110 and numerals["column0"].max() > 2**31
    lines = (folder / "gsm8k_test.jsonl").read_text().splitlines()
    assert list(pack(folder / "gsm8k_test.jsonl")) == list(map(json.loads, lines))


def test_a_doubt_is_settled_by_an_option():
    assert table("a;b\n1,234;x\n", columns={"a": "float"})[0]["a"] == 1.234
    assert table('a,b\n"1,500",x\n', columns={"a": "text"})[0]["a"] == "1,500"
    assert len(table("hello,spam\nbye,spam\n", header=False)) == len(table("a,b\nx,y\na,b\n", header=True)) == 2
    assert table("a,b\n1,2\n,\n3,4\n").summary.notes == ["t.csv: left out 1 empty rows."]


@pytest.mark.parametrize("texts", [['"Hello', "plain", 'bye"'], ['"Hi" she said', "x"]])
def test_quotes_in_a_tsv_that_was_never_quoted(texts):
    assert table("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts), "t.tsv")["text"] == texts
    with open("quoted.tsv", "w", newline="") as file:
        csv.writer(file, "excel-tab").writerows([["id", "text"], *([1, f"{text}\nmore"] for text in texts)])
    assert pack("quoted.tsv")["text"] == [f"{text}\nmore" for text in texts]


def test_nanoseconds_are_never_cut():
    pq.write_table(pa.table({"span": pa.array([999], pa.duration("ns")), "n": [1]}), "t.parquet")
    with pytest.raises(H5pressError, match="column 'span' would lose nanoseconds"):
        pack("t.parquet")
    assert list(pack("t.parquet", select="n")) == [{"n": 1}]


def test_a_data_frame_keeps_large_integers_beside_gaps():
    import pandas as pd

    frame = pd.DataFrame({"id": pd.array([2**53 + 1, None], "Int64"), "text": ["a", None], "x": [0.5, 1]})
    assert list(pack(frame)) == [{"id": 2**53 + 1, "text": "a", "x": 0.5}, {"id": None, "text": None, "x": 1}]
    for odd in (pd.NaT, pd.Timestamp(1)):
        with pytest.raises(H5pressError, match="does not fit Python's times"):
            pack([odd])


def test_class_names_are_not_those_of_a_column_that_a_transform_dropped():
    ds = table("a,b\n1,x\n2,y\n", columns={"a": "class", "b": "class"}, transform=lambda row: {"label": row["b"]})
    assert ds.classes is None and ds.classes_by_column["b"] == ["x", "y"] and not hasattr(ds, "targets")


@pytest.mark.parametrize("columns", [None, {"who": "class"}])
def test_a_split_can_list_its_values(columns):
    Path("t.csv").write_text("who,n\nal,1\nbo,2\ncy,3\nal,4\n")
    options = {"split_by": "who", "columns": columns}
    assert pack("t.csv", split={"val": ["al"], "test": ["cy"]}, **options)["split"] == ["val", "train", "test", "val"]
    assert pack("t.csv", split={"val": [2]}, split_by="n")["split"] == ["train", "val", "train", "train"]
    for split, message in (({"val": ["all"]}, "Did you mean 'al'"), ({"a": ["al"], "b": ["al"]}, "one split only")):
        with pytest.raises(H5pressError, match=message):
            pack("t.csv", split=split, **options)
    with pytest.raises(H5pressError, match="`split_by` must"):
        pack("t.csv", split={"val": ["al"]})


def test_clips_at_several_rates_get_a_note():
    for rate in (8000, 44100):
        soundfile.write(f"{rate}.wav", np.zeros(99), rate)
    assert "from 8,000 to 44,100 Hz" in pack("*.wav").summary.notes[0]
    assert not pack("*.wav", sample_rate=8000).summary.notes


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
@pytest.mark.parametrize("separator", "|\t")
@pytest.mark.parametrize("first", [0, 1])
def test_a_quotation_over_several_lines_of_unquoted_text(name, separator, first):
    texts = ["Well, then", '"Go, she said', "and, so on", "and on, too", 'to the, end"', '"Hi," he said'][first:]
    rows = [[f"a{number}", text, text.lower().replace('"', "").replace(",", "")] for number, text in enumerate(texts)]
    assert [list(row.values()) for row in table("".join(separator.join(row) + "\n" for row in rows), name)] == rows


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg"])
def test_a_manifest_names_stretches_of_a_recording(kind):
    soundfile.write(f"a.{kind}", np.sin(np.arange(80_000) / 9) / 2, 8000)
    whole = soundfile.read(f"a.{kind}", dtype="float32")[0]
    lines = [
        {"audio_filepath": f"a.{kind}", "offset": offset, "duration": duration}
        for offset, duration in ((1.5, 2), (9, 1.004), (8, None))
    ]
    text, options = "\n".join(map(json.dumps, lines)), {"columns": {"audio_filepath": "audio"}}
    for ds in (table(text, "m.json", **options), pack("m.json", "chosen.h5", select="audio_filepath", **options)):
        assert_same(
            [clip[0].numpy() for clip in ds["audio_filepath"]], [whole[12_000:28_000], whole[72_000:], whole[64_000:]]
        )
    with pytest.raises(H5pressError, match=r"line 1 .*not within its 10 seconds"):
        table(text.replace("1.5", "12000"), "m.json", **options)


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        ([-1, 0, 1], None, [None, 0, 1]),
        ([-1.0, 10.0, 2.0, "NA"], None, [None, 1, 0, None]),
        ([10.5, 2.5], None, [1, 0]),
        ([-1, 1], None, [0, 1]),
        ([-2, -1, 0], None, [0, 1, 2]),
        ([-1, 0], ["0", "-1"], [1, 0]),
    ],
)
def test_minus_one_is_no_class_unless_it_is_one(labels, classes, expected):
    ds = table("n,label\n" + "".join(f"1,{label}\n" for label in labels), columns={"label": "class"}, classes=classes)
    assert ds.targets == expected


@pytest.mark.parametrize("columns", [None, {"label": "class"}])
def test_the_class_names_of_hugging_face(columns):
    import datasets

    features = datasets.Features({"label": datasets.ClassLabel(names=["pos", "neg", "mixed", "other"])})
    datasets.Dataset.from_dict({"label": [2, -1, 0]}, features).to_parquet("t.parquet")
    ds = pack("t.parquet", columns=columns)
    assert (ds.classes, ds.targets) == (["pos", "neg", "mixed", "other"], [2, None, 0])


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", "#NAME?", "#WERT!", "Err:502", "####"])
def test_a_formula_that_failed_among_numbers(cell):
    text = f"name,x\na,1.5\nb,{cell}\nc,2\n"
    with pytest.raises(H5pressError, match=r"line 3: .*in column 'x', is a formula that failed"):
        table(text)
    assert table(text, columns={"x": "text"})[1, "x"] == table(text.replace("1.5", "word"))[1, "x"] == cell


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n3,4,5\n",
        "0,1\n1,0\n1,1\n",
        "0,1,0.5\n1,1,0.7\n",
        "1,5;2,5\n3,5;4,5\n",
        "1.5e+00 2\n3 4\n",
        "1.5,,\n1,2,3\n1,2,4\n",
    ],
)
def test_numbers_alone_need_no_header(text):
    cells = text.replace(",", ".") if ";" in text else text
    expected = [[float(cell) if cell else None for cell in re.split("[,; ]", line)] for line in cells.splitlines()]
    assert [list(row.values()) for row in table(text)] == expected


def test_the_numbered_columns_of_pandas_are_a_doubt():
    with pytest.raises(H5pressError, match="could be column names or data"):
        table("0,1,2\n0.5,0.7,0.1\n")


def test_numbers_that_are_declared_text():
    ds = table('{"id": 7}\n{"id": 1.10}\n{"id": "x"}\n{"id": null}\n{"id": true}', "t.jsonl", columns={"id": "text"})
    assert ds["id"] == ["7", "1.10", "x", None, "true"]
    pq.write_table(pa.table({"id": pa.array([7, None], pa.int8()), "n": [1, 2]}), "t.parquet")
    assert_same(
        list(pack("t.parquet", columns={"id": "text", "n": "float"})), [{"id": "7", "n": 1.0}, {"id": None, "n": 2.0}]
    )


def test_zstd_is_read_to_its_end_with_any_window():
    lines = b"".join(b'{"n": %d}\n' % (row * 7919 % 100_003) for row in range(60_000))
    settings = zstandard.ZstdCompressionParameters(window_log=31, write_checksum=True)
    stream = zstandard.ZstdCompressor(compression_params=settings).compressobj()
    frame = stream.compress(lines) + stream.flush()
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    Path("t.jsonl.zst").write_bytes(frame * 2)
    assert len(pack("t.jsonl.zst")) == 120_000
    for cut in (1, 5, len(frame) // 2, len(frame) - 3):
        Path("t.jsonl.zst").write_bytes((frame * 2)[:-cut])
        with pytest.raises(H5pressError, match="cannot be decompressed"):
            pack("t.jsonl.zst", max_errors=9)


def test_a_parquet_page_that_fails_its_checksum():
    options = {"write_page_checksum": True, "compression": None, "use_dictionary": False}
    pq.write_table(pa.table({"n": range(1000)}), "t.parquet", **options)
    flip_byte("t.parquet", 4000)
    with pytest.raises(H5pressError, match=r"t\.parquet .*CRC"):
        pack("t.parquet")


def endless(start, piece, count):
    return zstandard.compress(start) + zstandard.compress(piece * (2**24 // len(piece))) * count


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("t.jsonl.zst", lambda: endless(b'{"a": "', b"x", 512), "line of more than 128 MiB"),
        ("t.csv.zst", lambda: endless(b"a\n", b"x", 512), "line of more than 128 MiB"),
        ("t.csv.zst", lambda: endless(b'a,b\n1,2\n3,"', b"x" * 999 + b"\n", 512), "quote is not closed"),
        ("t.csv.zst", lambda: endless(b"a", b",a", 2), "more columns than the limit"),
        ("t.csv.zst", lambda: endless(b"a", b";a", 2) + zstandard.compress(b"\n1;2\n"), "more columns than the limit"),
        ("t.jsonl", lambda: b'{"a": ' + b"[" * 500 + b"]" * 500 + b"}", "nested more than 32"),
        ("t.jsonl", lambda: b'{"a": ' * 50_000 + b"1" + b"}" * 50_000, "nested more than 32"),
    ],
    ids=["json line", "csv line", "cell", "columns", "semicolons", "lists", "objects"],
)
def test_what_is_past_a_limit_is_refused_before_the_memory_is_spent(name, make, message):
    Path(name).write_bytes(make())
    script = f"import resource, h5press\nresource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2)\nh5press.pack_to_hdf({name!r}, 'out.h5')"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert "DataError" in done.stderr and message in done.stderr, done.stderr[-2000:]


def test_a_question_mark_in_the_first_row_is_no_name():
    assert table("63,?,145\n67,4,160\n37,3,130\n")["column0"].tolist() == [63, 67, 37]
