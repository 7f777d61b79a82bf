"""Folders and tables in a bucket give the pack that a local copy gives. The server is a real one."""

import gzip
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import soundfile
from helpers import pack, run, run_json, save_image, update
from pyarrow import parquet
from s3_link import KEY, SECRET

from h5press import H5pressError
from h5press.storage.remote import buckets


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "split": {"val": 0.3}, "size": 4}])
def test_a_folder_is_listed_once_and_only_changes_are_fetched(bucket, photos, options):
    for number, name in enumerate(
        ["a b+c%20&é.png", "x?y#[1]*.png", "deep/er.png", ".hidden.png", "Thumbs.db", "README"]
    ):
        save_image(photos / "dog/x.png", 50 + number)
        (photos / "dog" / name).parent.mkdir(exist_ok=True)
        (photos / "dog/x.png").rename(photos / "dog" / name)
    url = bucket.upload("photos")
    bucket.store.pipe({f"{url}2/cat/other.png": b"no", f"{url}/cat/": b""})
    assert update(f"{url}/", "train/", **options).digest == pack(photos, "local/", **options).digest
    assert bucket.asked() == {"list": 1, "GET": 15}
    assert not update(url, "train/", **options).summary.changed
    assert bucket.asked() == {"list": 1} or "split" in options  # whose spot checks fetch three
    save_image(photos / "cat/00.png", 90), save_image(photos / "cat/new.png", 91)
    bucket.upload("photos"), bucket.store.rm_file(f"{url}/dog/01.png"), (photos / "dog/01.png").unlink()
    ds = update(url, "train/", **options)
    assert (ds.summary.evaluated, ds.digest) == (2, pack(photos, "local/", **options).digest)
    assert bucket.asked()["GET"] <= 6 and ds.attrs["source"] == url


def test_a_listing_of_several_pages_and_a_source_that_has_moved_to_the_bucket(bucket):
    os.mkdir("texts")
    for number in range(1100):
        Path(f"texts/{number}.txt").write_text(f"text {number}")
    digest = update("texts").digest
    ds = update(bucket.upload("texts"))
    assert (ds.digest, ds.summary.evaluated, bucket.asked()["list"]) == (digest, 0, 2)


@pytest.mark.parametrize(
    "source", ["t/a.csv", "t/*.jsonl.gz", "t/parts", "t/parts/**/*.parquet", "t/parts/year=2020/*"]
)
def test_tables(bucket, source):
    for year in (2020, 2021):
        os.makedirs(f"t/parts/year={year}")
        parquet.write_table(pyarrow.table({"x": [year, 1]}), f"t/parts/year={year}/0.parquet")
        Path(f"t/{year}.jsonl.gz").write_bytes(gzip.compress(b'{"x": %d}\n{"x": 0.5}' % year))
    Path("t/a.csv").write_text("A title\n\nx;y\n1;a\n2;b\n")
    bucket.upload("t")
    assert pack(f"{bucket.url}/{source}").digest == pack(source, "local.h5").digest and bucket.asked()["list"] == 1


def test_manifests_and_metadata_name_objects(bucket, photos):
    soundfile.write(photos / "long.wav", np.linspace(-1, 1, 8000), 8000)
    Path("photos/lists").mkdir()
    Path("photos/lists/t.csv").write_text("file,n\n../cat/00.png,1\n..\\dog\\01.png,2\n")
    Path("photos/clips.jsonl").write_text(
        "".join(f'{{"wav": "long.wav", "offset": 0.{n % 9}, "duration": 0.1}}\n' for n in range(200))
    )
    Path("photos/cat/metadata.csv").write_text("file_name,caption\n00.png,a cat\n02.png,another\n")
    url, images = bucket.upload("photos"), {"columns": {"file": "image"}}
    for source, options in (("lists/t.csv", images), ("cat", {}), ("clips.jsonl", {"columns": {"wav": "audio"}})):
        bucket.asked()
        assert (
            pack(f"{url}/{source}", num_workers=0, **options).digest
            == pack(photos / source, "local.h5", **options).digest
        )
    assert bucket.asked()["GET"] < 100  # one for each task, and not for each stretch
    expected = pack("photos/lists/t.csv", "local.h5", **images).digest
    assert pack("photos/lists/t.csv", root=f"{url}/lists", **images).digest == expected
    Path("urls.csv").write_text(f"file,n\n{url}/cat/00.png,1\n{url}/dog/01.png,2\n")
    assert pack("urls.csv", **images).digest == expected


def test_a_table_in_a_bucket_reaches_no_local_file(bucket, photos):
    bucket.store.pipe(f"{bucket.url}/t.csv", f"file\n{photos}/cat/00.png\n".encode())
    with pytest.raises(H5pressError, match=f"{bucket.url}/t.csv, line 2.*names no file"):
        pack(f"{bucket.url}/t.csv", columns={"file": "image"})


def test_a_url_in_a_later_row_is_checked_like_one_in_the_first(bucket, photos):
    for cell, cause in (
        ("s3://no-such-bucket/a.png", "does not exist"),
        (f"s3://{KEY}:{SECRET}@data/a.png", "password"),
    ):
        Path("t.csv").write_text(f"file\nphotos/cat/00.png\ns3://data\n{cell}\n")
        with pytest.raises(H5pressError, match=cause) as raised:
            pack("t.csv", columns={"file": "image"}, max_errors=3)
        assert SECRET not in str(raised.value)


def test_globs_name_what_they_name_locally(bucket):
    for name in (
        "a?.txt",
        "ab.txt",
        "readme.txt",
        ".a.txt",
        "p0.txt",
        "p2.txt",
        "w[1]/x.txt",
        "w1/x.txt",
        "w1/.h/x.txt",
    ):
        Path("t", name).parent.mkdir(parents=True, exist_ok=True)
        Path("t", name).write_text(name)
    url = bucket.upload("t")
    for pattern in ("*.txt", "a?.txt", "p[01].txt", ".*.txt", "**.txt", "w[1]", "w[1]/*", "w[12]/*.txt", "w?/**/*.txt"):
        assert pack(f"{url}/{pattern}")["text"] == pack(f"t/{pattern}", "local.h5")["text"], pattern


@pytest.mark.parametrize("fault", [503, 500, "cut"])
def test_a_faulty_link_costs_only_time(bucket, photos, fault):
    url, failed = bucket.upload("photos"), set()
    bucket.link.fault = lambda method, path: None if path in failed else failed.add(path) or fault
    assert pack(url, num_workers=0).digest == pack(photos, "local.h5").digest and len(failed) == 13


def test_an_object_that_cannot_be_fetched_is_never_skipped_as_a_bad_row(bucket, photos):
    url = bucket.upload("photos")
    bucket.link.fault = lambda method, path: "cut" if path.endswith("07.png") else None
    with pytest.raises(ConnectionError, match=r"dog/07\.png cannot be fetched"):
        update(url, max_errors=5, num_workers=0)
    bucket.link.fault = lambda method, path: None
    ds = update(url, max_errors=5)
    assert len(ds) == 12 and ds.summary.reused == 9


def test_an_object_that_changes_after_the_listing_leaves_no_stale_row(bucket):
    os.mkdir("texts")
    for name in "abc":
        Path(f"texts/{name}.txt").write_text(name)
    url = bucket.upload("texts")
    bucket.link.fault = lambda method, path: (
        bucket.store.pipe(f"{url}/b.txt", b"X") and None if path.endswith("b.txt") else None
    )
    assert update(url, num_workers=0)["text"] == ["a", "X", "c"]
    bucket.link.fault = lambda method, path: None
    bucket.upload("texts")
    assert update(url)["text"] == ["a", "b", "c"]


def test_mistakes_are_quick_and_clear(bucket, monkeypatch):
    bucket.store.pipe(
        {f"{bucket.url}/a.h5": b"x", f"{bucket.url}/bad/a.png": b"x", f"{bucket.url}/pack/versions/00000001.json": b"x"}
    )
    for source, cause in (
        ("s3://no-such-bucket/photos", "The bucket s3://no-such-bucket does not exist"),
        (f"{bucket.url}/nothing", "does not exist"),
        (f"{bucket.url}/*.csv", "does not exist"),
        (f"{bucket.url}/pack", "00000001.json is damaged"),
        (f"{bucket.url}/a.h5", "cannot be read as HDF5"),
        (f"{bucket.url}/bad", f"{bucket.url}/bad/a.png \\(row 0\\)"),
        ("s3://*/photos", "names no bucket"),
        (f"s3://{KEY}:{SECRET}/more@data/photos", "Put credentials in"),
    ):
        with pytest.raises(H5pressError, match=cause) as raised:
            pack(source)
        assert SECRET not in str(raised.value)
    for variables in ({"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_SECRET_ACCESS_KEY": "", "AWS_ACCESS_KEY_ID": ""}):
        buckets._file_system.cache_clear()
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(H5pressError, match=r"is refused.*credentials"):
            pack(bucket.url)
    script = f"import sys, h5press; sys.modules['s3fs'] = None; h5press.pack_to_hdf('{bucket.url}', 'out.h5')"
    assert (
        "needs the 's3' extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_an_endpoint_that_does_not_answer_is_named_without_its_password(bucket, monkeypatch):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        with pytest.raises(ConnectionError, match="cannot be fetched") as raised:
            pack(bucket.url)
    assert "hunter2" not in str(raised.value)


def test_the_command_with_spawned_workers_and_a_transform_keeps_no_credentials(bucket, photos, api, monkeypatch):
    Path("credentials").write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.path.abspath("credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Path("steps.py").write_text("def f(row): return {**row, 'label': 1 - row['label']}")
    command = "pack", bucket.upload("photos"), "train/", "--transform", "steps.py:f", "--num-workers", "2"
    assert run_json(*command)["digest"] == pack(photos, "local/", "steps.py:f").digest
    Path("credentials").write_text(Path("credentials").read_text() + "# rotated\n")
    assert run_json(*command)["evaluated"] == 0
    stored = b"".join(path.read_bytes() for path in Path("train").rglob("*.*"))
    assert SECRET.encode() not in stored and b"credentials" not in stored and b"AWS_" not in stored
    assert "does not exist" in run("pack", f"{bucket.url}/nothing", "other/", status=1).stderr
