"""Speech corpora, files with text beside them, HDF5 runs, NIfTI and Zarr."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from helpers import assert_same, pack, update

from h5press import H5pressError, StepDataset


def speak(path, seed, frames=800):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    samples = np.random.default_rng(seed).integers(-32768, 32768, frames, np.int16)
    soundfile.write(path, samples, 8000)
    return samples[None]


def test_librispeech_as_int16():
    sounds = []
    for split, speaker in (("dev-clean", 84), ("train-clean-100", 19)):
        folder = f"LibriSpeech/{split}/{speaker}/7"
        sounds += [speak(f"{folder}/{speaker}-7-000{n}.flac", speaker + n) for n in range(2)]
        Path(f"{folder}/{speaker}-7.trans.txt").write_text(
            "".join(f"{speaker}-7-000{n} IT'S NUMBER {n}\n" for n in range(2))
        )
    Path("LibriSpeech/SPEAKERS.TXT").write_text("; speakers")
    ds = pack("LibriSpeech", dtypes={"audio": "int16"}, columns={"speaker": "class"})
    assert ds.summary.source == "LibriSpeech, 2 classes, splits dev and train"
    assert_same(list(ds["audio"].numpy()), sounds)
    assert ds["text"] == ["IT'S NUMBER 0", "IT'S NUMBER 1"] * 2 and ds["speaker"].tolist() == [1, 1, 0, 0]
    speak("LibriSpeech/dev-clean/84/7/84-7-0009.flac", 0)
    with pytest.raises(H5pressError, match=r"0009\.flac.*no transcript"):
        pack("LibriSpeech")


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_ljspeech(start, end):
    sounds = [speak(f"lj/wavs/LJ001-000{n}.wav", n) for n in range(2)]
    lines = ['LJ001-0000|"In 1455, she said|"In fourteen fifty-five, she said', 'LJ001-0001|go."|go."']
    Path("lj/metadata.csv").write_bytes((start + end.join(lines) + end).encode())
    ds = pack("lj")
    assert ds["text"] == ['"In 1455, she said', 'go."'] and ds[0]["normalized_text"].startswith('"In fourteen')
    assert_same([(sound * 32768).short().numpy() for sound in ds["audio"]], sounds)


def test_common_voice():
    rows = {
        name: f'id{n}\tcv_{n}.mp3\t"Hello {n}{'"' * (n == 1)}\t2\t\n'
        for n, name in enumerate(("train", "dev", "test", "other"))
    }
    for n, (name, line) in enumerate(rows.items()):
        speak(f"cv/en/clips/cv_{n}.mp3", n, 4000)
        Path(f"cv/en/{name}.tsv").write_text(f"client_id\tpath\tsentence\tup_votes\tage\n{line}")
    Path("cv/en/clip_durations.tsv").write_text("clip\tduration[ms]\ncv_0.mp3\t500\n")
    ds = pack("cv")
    assert dict(zip(ds["split"], ds["text"])) == {"dev": '"Hello 1"', "test": '"Hello 2', "train": '"Hello 0'}
    assert ds[0]["audio"].shape == (1, 4000) and ds[0]["path"] == "cv_1.mp3"
    assert pack("cv/en/other.tsv")["text"] == ['"Hello 3']
    assert "sentence" in pack("cv/en/other.tsv", columns={"path": "audio"}, root="cv/en/clips").column_names


def test_a_nemo_manifest():
    sound = speak("n/wavs/long.wav", 0, 8000)
    lines = [
        {"audio_filepath": "wavs/long.wav", "offset": at / 2, "duration": 0.25, "text": f"part {at}"} for at in range(2)
    ]
    Path("n/manifest.json").write_text("".join(json.dumps(line) + "\n" for line in lines))
    ds = update("n/manifest.json", dtypes={"audio": "int16"})
    assert_same(list(ds["audio"].numpy()), [sound[:, :2000], sound[:, 4000:6000]])
    assert (
        ds["audio_filepath"] == ["wavs/long.wav"] * 2
        and pack("n", "f.h5", dtypes={"audio": "int16"}).digest == ds.digest
    )
    with open("n/manifest.json", "a") as file:
        file.write("{broken\n")
    summary = update("n/manifest.json", dtypes={"audio": "int16"}, max_errors=1).summary
    assert summary.reused == 2 and "line 3" in summary.skipped_rows[0]["where"]


def test_text_and_json_beside_each_file(photos):
    for path in sorted(photos.rglob("*.png"))[1:]:
        path.with_suffix(".txt").write_text(f"A photo, number {path.stem}\n")
        path.with_suffix(".json").write_text(json.dumps({"score": int(path.stem), "path": "elsewhere"}))
    ds = update(photos)
    assert ds.summary.source == "A folder of images with text or JSON beside them, 2 classes"
    assert ds[0]["text"] is None
    assert ds[1, ["text", "score", "label", "path"]] == {
        "text": "A photo, number 02",
        "score": 2,
        "label": 0,
        "path": "cat/02.png",
    }
    (photos / "dog" / "01.txt").write_text("Edited")
    assert update(photos).summary.evaluated == 1
    (photos / "dog" / "03.json").write_text("{")
    assert "03.json is not valid JSON" in update(photos, max_errors=1).summary.skipped_rows[0]["cause"]


def simulate(number, steps=None):
    u = np.random.default_rng(number).random((steps or 5 + number, 3))
    Path("runs").mkdir(exist_ok=True)
    with h5py.File(f"runs/run{number}.h5", "w") as file:
        file.create_dataset("fields/u", data=u, dtype=">f8", compression="gzip").attrs["units"] = np.bytes_("m/s")
        file["dt"], file["solver"] = np.float32(0.5), "rk4"
        file.attrs.update(Re=100.0 * number, regime="laminar" if number < 5 else "turbulent")
    return u


def test_a_row_for_each_hdf5_file(bucket):
    runs = [simulate(number) for number in (1, 2, 10)]
    options = {"attrs": ["Re", "regime", "fields/u/units"], "columns": {"regime": "class"}}
    ds = update("runs", **options)
    assert_same(ds["fields/u"], runs)
    expected = {
        "dt": np.float32(0.5),
        "solver": "rk4",
        "Re": 1000.0,
        "regime": 1,
        "fields/u/units": "m/s",
        "path": "run10.h5",
    }
    assert_same({name: ds[2][name] for name in expected}, expected)
    assert_same(StepDataset("out.h5", "fields/u", 1, 1)[5]["input"].numpy(), runs[1][:1])
    for source in ("runs/run*.h5", shutil.make_archive("r", "zip", "runs"), bucket.upload("runs") + "/*.h5"):
        assert pack(source, "other.h5", **options).digest == ds.digest
    simulate(2, 99)
    assert update("runs", **options).summary.evaluated == 1
    with h5py.File("runs/run2.h5", "a") as file:
        file["extra"] = 1
    Path("runs/run3.h5").write_bytes(Path("runs/run1.h5").read_bytes()[:999])
    first, second = pack("runs", max_errors=2).summary.skipped_rows
    assert "differ in the dataset 'extra'" in first["cause"] and "run3.h5" in second["where"]
    assert pack("runs", select=["dt", "solver"], columns={"solver": "class"}, max_errors=1).classes == ["rk4"]
    assert pack("runs", select="fields/u", max_errors=1).column_names == ("fields/u", "path")
    with pytest.raises(H5pressError, match="no attribute 'RE'"):
        pack("runs", attrs="RE")


def scans():
    import nibabel
    import zarr

    volume, affine = np.random.default_rng(0).integers(999, size=(40, 6, 5), dtype=np.int16), np.diag([-2, 1.5, 3, 1])
    for name, slope in (("a.nii.gz", 1), ("scaled.nii", 0.5)):
        image = nibabel.Nifti1Image(volume, affine)
        image.header.set_xyzt_units("mm"), image.header.set_slope_inter(slope, 0)
        image.to_filename(name)
    for version in (2, 3):
        axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
        levels = [
            {"path": str(n), "coordinateTransformations": [{"type": "scale", "scale": [2, 0.5 + n, 0.5 + n]}]}
            for n in (0, 1)
        ]
        pyramid = {"multiscales": [{"axes": axes, "datasets": levels}]}
        group = zarr.open_group(
            f"v{version}.zarr", mode="w", zarr_format=version, attributes={"ome": pyramid} if version == 3 else pyramid
        )
        for n in (0, 1):
            group.create_array(
                str(n), data=volume[:, :: n + 1, :: n + 1], chunks=(16, 4, 4), attributes={"stain": "DAPI"}
            )
    return volume, affine, nibabel.load("scaled.nii").get_fdata()


def test_nifti_and_zarr_as_volumes():
    volume, affine, scaled = scans()
    pack(
        None,
        arrays={"a": "a.nii.gz", "scaled": "scaled.nii", "v2": "v2.zarr", "v3": "v3.zarr", "low": "v3.zarr/1"},
        num_workers=2,
    )
    with h5py.File("out.h5") as file:
        for name, expected in {
            "a": volume,
            "scaled": scaled,
            "v2": volume,
            "v3": volume,
            "low": volume[:, ::2, ::2],
        }.items():
            assert_same(file[name][...], expected)
        assert_same(file["a"].attrs["affine"], affine)
        assert (file["a"].attrs["spacing"].tolist(), file["a"].attrs["spacing_unit"]) == ([2, 1.5, 3], "mm")
        for attrs in (file["v2"].attrs, file["v3"].attrs):
            assert (attrs["spacing"].tolist(), attrs["spacing_unit"], attrs["axes"], attrs["stain"]) == (
                [2, 0.5, 0.5],
                "µm",
                "ZYX",
                "DAPI",
            )
    assert pack("v3.zarr").summary.source == pack("a.nii.gz").summary.source == "Volumes"
    for name in ("a.nii.gz", "scaled.nii"):
        Path(f"cut_{name}").write_bytes(Path(name).read_bytes()[:-200])
        with pytest.raises(H5pressError, match="cannot be read"):
            pack(f"cut_{name}")


def test_nifti_images_beside_their_labels():
    volume, *_ = scans()
    for name in ("imagesTr/la_001_0000", "labelsTr/la_001", "imagesTs/la_002_0000"):
        Path(f"task/{name}").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("a.nii.gz", f"task/{name}.nii.gz")
    Path("task/dataset.json").write_text('{"labels": {"background": 0}}')
    ds = pack("task")
    assert ds["split"] == ["train", "test"] and ds[1]["mask"] is None
    assert_same([ds[0]["image"], ds[0]["mask"]], [volume] * 2)


def test_nifti_and_zarr_in_cells(bucket):
    import zarr

    volume, affine, _ = scans()
    Path("t.csv").write_text("scan\na.nii.gz\nv2.zarr\nv3.zarr\n")
    ds = update("t.csv", columns={"scan": "image"})
    assert_same(list(ds["scan"]), [volume] * 3)
    assert_same(ds[0]["scan_affine"], affine)
    assert (
        ds[2]["scan_spacing"].tolist() == [2, 0.5, 0.5]
        and ds[2]["scan_attrs"]["stain"] == "DAPI"
        and ds[1]["scan_path"] == "v2.zarr"
    )
    for name in ("t.csv", "a.nii.gz", "v2.zarr", "v3.zarr"):
        (shutil.copytree if name.endswith("zarr") else shutil.copy)(
            name, Path("up").mkdir(exist_ok=True) or f"up/{name}"
        )
    url = bucket.upload("up")
    assert pack(f"{url}/t.csv", "b.h5", columns={"scan": "image"}).digest == ds.digest
    assert pack(None, "b.h5", arrays={"a": f"{url}/a.nii.gz", "z": f"{url}/v3.zarr"})["z"].tolist() == volume.tolist()
    zarr.open("v2.zarr/0")[39, 0, 0] = -1
    ds = update("t.csv", columns={"scan": "image"})
    assert ds.summary.evaluated == 1 and ds[1]["scan"][39, 0, 0] == -1
