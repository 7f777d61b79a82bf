"""Whatever a transform depends on is an input, and one that keeps state gives what one process would."""

import collections
import datetime
import functools
import itertools
import logging
import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pydantic_settings
import pytest
import torch
from helpers import pack, run_json, save_image, update

import h5press
from h5press import SKIP, H5pressError


def counts(ds):
    return ds.summary.evaluated, ds.summary.reused


@pytest.fixture
def table():
    """So many rows that spot checks would miss a change to one."""
    Path("t.csv").write_text("n,note\n" + "".join(f"{row},notes/{row}.txt\n" for row in range(200)))
    return "t.csv"


def with_attribute(limit):
    def holder():
        pass

    holder.limit = limit
    return holder


class Hiding:
    def __init__(self, limit):
        self.limit = limit

    def __getstate__(self):
        return {}


HELD = {
    "regex": (lambda n: re.compile(str(n)), lambda held: int(held.pattern)),
    "bound method": (lambda n: re.compile(str(n)).match, lambda held: int(held.__self__.pattern)),
    "proxy": (lambda n: types.MappingProxyType({"n": n}), lambda held: held["n"]),
    "keys": (lambda n: {n: 0}.keys(), lambda held: min(held)),
    "values": (lambda n: collections.OrderedDict(a=n).values(), lambda held: min(held)),
    "function attribute": (with_attribute, lambda held: held.limit),
    "mask": (lambda n: np.ma.array(np.zeros(200), mask=np.arange(200) == n), lambda held: held.mask.argmax()),
    "sparse": (lambda n: torch.eye(200)[n].to_sparse(), lambda held: int(held.indices()[0, 0])),
    "csr": (lambda n: torch.eye(200)[n : n + 1].to_sparse_csr(), lambda held: int(held.col_indices()[0])),
    "objects": (lambda n: np.array([n, None]), lambda held: held[0]),
    "large dict": (lambda n: {**dict.fromkeys(range(999)), 5: n}, lambda held: held[5]),
    "deep": (
        lambda n: functools.reduce(lambda inner, _: [inner], range(150), n),
        lambda held: int(str(held).strip("[]")),
    ),
    "getstate": (Hiding, lambda held: held.limit),
    "memoryview": (lambda n: memoryview(bytes([n])), lambda held: held[0]),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("kind", HELD)
def test_an_edit_to_anything_that_a_transform_holds_is_seen(table, kind, as_argument):
    make, read = HELD[kind]

    def run(number):
        held = make(number)
        if as_argument:
            return update(table, transform=lambda row, given: row["n"] == read(given), transform_args={"given": held})
        return update(table, transform=lambda row: row["n"] == read(held))

    run(150)
    assert counts(run(150)) == ((200, 0) if kind == "memoryview" else (0, 200))
    assert np.flatnonzero(run(151)[:]).tolist() == [151]


@pytest.fixture
def notes():
    Path("notes").mkdir()
    for row in range(201):
        Path(f"notes/{row}.txt").write_text("old")


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_file_that_a_rows_cells_name_is_that_rows_input(table, notes, num_workers):
    options = {"transform": lambda row: Path(row["note"]).read_text(), "num_workers": num_workers}
    update(table, **options)
    Path("notes/77.txt").write_text("new")
    ds = update(table, **options)
    assert counts(ds) == (1, 199) and ds[77] == "new"
    Path("notes/78.txt").write_text("new")
    assert counts(update(table, **options)) == (1, 199) and counts(update(table, **options)) == (0, 200)
    assert os.getcwd().encode() not in Path("out.h5").read_bytes()


def on_a_thread(row):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(Path(f"notes/{row['n']}.txt").read_text).result()


def as_several(row):
    yield Path(f"notes/{row['n']}.txt").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda row: Path(f"notes/{row['n']}.txt").read_text()},
        {"transform": lambda row: Path(f"notes/{row['n']}.txt").read_text(), "num_workers": 2},
        {"transform": on_a_thread},
        {"transform": as_several},
        {"batch_transform": lambda batch: [Path(f"notes/{n}.txt").read_text() for n in batch["n"]]},
    ],
    ids=["plain", "workers", "thread", "generator", "batch"],
)
def test_any_other_file_that_it_opens_is_an_input_of_every_row(table, notes, options):
    options = {**options, "select": "n"}
    update(table, **options)
    assert counts(update(table, **options)) == (0, 200)
    Path("notes/77.txt").write_text("new")
    ds = update(table, **options)
    assert ds[77] == "new" and "notes/77.txt, which the transform reads" in ds.summary.notes[0]


def test_a_cached_file_is_an_input_of_all_the_rows_that_name_it(notes):
    Path("t.csv").write_text("n,note\n" + "".join(f"{row},notes/{row % 50}.txt\n" for row in range(200)))

    def run():
        read = functools.cache(lambda path: Path(path).read_text())
        return update("t.csv", transform=lambda row: read(row["note"]), num_workers=0)

    run()
    Path("notes/7.txt").write_text("new")
    assert [row for row, text in enumerate(run()) if text == "new"] == [7, 57, 107, 157]


@pytest.mark.parametrize(
    "look",
    [
        lambda n: os.path.exists(f"notes/{n}.skip"),
        lambda n: f"{n}.skip" in os.listdir("notes"),
        lambda n: any(Path("notes").glob(f"{n}.s*")),
        lambda n: os.access(f"notes/{n}.skip", os.R_OK),
        lambda n: os.path.lexists(f"notes/{n}.skip"),
    ],
)
def test_a_file_that_it_looked_for_and_that_appears(table, notes, look):
    update(table, transform=lambda row: look(row["n"]))
    Path("notes/77.skip").touch()
    assert update(table, transform=lambda row: look(row["n"]))[77] is True


@pytest.mark.parametrize("named_in", ["arguments", "code"])
def test_a_file_that_is_named_and_read_by_native_code(table, named_in):
    def is_banned(row, path=None):
        with h5py.File(path or "banned.h5") as file:
            return row["n"] in file["rows"][()]

    name, options = (
        ("other.h5", {"transform_args": {"path": "other.h5"}}) if named_in == "arguments" else ("banned.h5", {})
    )
    for banned in ([5], [5, 77]):
        with h5py.File(name, "w") as file:
            file["rows"] = banned
        assert np.flatnonzero(update(table, transform=is_banned, **options)[:]).tolist() == banned
    assert counts(update(table, transform=is_banned, **options)) == (0, 200)


@pytest.mark.parametrize("read", [lambda: os.environ.get("SKIPPED_ROW"), lambda: os.getenv("skipped_row".upper())])
def test_an_environment_variable_that_it_reads(table, read, monkeypatch):
    def run():
        return update(table, transform=lambda row: str(row["n"]) == read())

    run()
    for value in ("77", "178"):
        monkeypatch.setenv("SKIPPED_ROW", value)
        assert run()[int(value)] is True and counts(run()) == (0, 200)


def test_logs_and_temporary_files_are_no_inputs(table):
    def logging_rows(row):
        with open("calls.log", "a") as log:
            log.write(".")
        Path(f"{row['n']}.tmp").write_text("x")
        text = Path(f"{row['n']}.tmp").read_text()
        os.remove(f"{row['n']}.tmp")
        return text

    update(table, transform=logging_rows)
    assert [counts(update(table, transform=logging_rows)) for _ in range(2)] == [(0, 200)] * 2


def test_interrupted_work_is_kept_only_while_its_files_are_the_same(table, notes):
    def read(row):
        return Path(f"notes/{row['n']}.txt").read_text()

    for edited, least_reused in ((False, 100), (True, 0)):
        os.remove("notes/190.txt")
        with pytest.raises(H5pressError, match=r"190\.txt"):
            pack(table, transform=read, num_workers=0)
        Path("notes/190.txt").write_text("old")
        Path("notes/77.txt").write_text("new" if edited else "old")
        ds = pack(table, transform=read, num_workers=0)
        assert ds[77] == ("new" if edited else "old") and ds.summary.reused >= least_reused


def without_repeats(after=0):
    seen = set()

    def keep_first(row):
        if row["n"] < after:
            return row["n"]
        if row["n"] % 50 in seen:
            return SKIP
        seen.add(row["n"] % 50)
        return row["n"]

    return keep_first


class Numbering:
    def __init__(self):
        self.vocab = {}

    def __call__(self, row):
        return self.vocab.setdefault(row["n"] % 70, len(self.vocab))


def counting(row, counter=None):
    counting.calls += 1
    return counting.calls


def with_attribute_counter():
    counting.calls = 0
    return counting


def from_a_generator():
    numbers = (number for number in itertools.count())
    return lambda row: next(numbers)


def first_as_reference():
    held = {}
    return lambda row: row["n"] - held.setdefault("first", row["n"])


def in_a_database():
    database = sqlite3.connect(":memory:")
    database.execute("create table seen (n primary key)")
    return lambda row: database.execute("insert or ignore into seen values (?)", [row["n"] % 50]).rowcount


def by_pipe():
    helper = subprocess.Popen(["cat", "-n"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def ask(row):
        helper.stdin.write(b"%d\n" % row["n"])
        return helper.stdout.readline()

    return ask


STATEFUL = {
    "seen": without_repeats,
    "late": lambda: without_repeats(120),
    "vocab": Numbering,
    "attribute": with_attribute_counter,
    "generator": from_a_generator,
    "database": in_a_database,
    "pipe": by_pipe,
}


def in_one_process(transform, numbers):
    return [value for value in (transform({"n": n}) for n in numbers) if value is not SKIP]


@pytest.mark.parametrize("source", ["table", "stream"])
@pytest.mark.parametrize("num_workers", ["auto", 2])
@pytest.mark.parametrize("kind", [*STATEFUL, "first"])
def test_a_transform_with_state_gives_what_one_process_would(table, kind, num_workers, source):
    make = STATEFUL.get(kind, first_as_reference)
    rows = table if source == "table" else ({"n": n} for n in range(200))
    assert list(pack(rows, transform=make(), num_workers=num_workers)) == in_one_process(make(), range(200))


@pytest.mark.parametrize("kind", [*STATEFUL, "first"])
def test_an_update_reuses_nothing_that_state_could_change(table, kind):
    make = STATEFUL.get(kind, first_as_reference)
    for numbers in (range(100), range(100), range(200), [199, *range(199)]):
        Path(table).write_text("n\n" + "".join(f"{n}\n" for n in numbers))
        ds = update(table, transform=make(), max_shrink=1)
        assert list(ds) == in_one_process(make(), numbers)
    assert ds.summary.reused == 0


def test_the_summary_names_the_state(table):
    assert "`seen` changes as rows pass" in pack(table, transform=without_repeats()).summary.notes[0]
    assert "`Numbering.vocab` changes" in pack(table, transform=Numbering, num_workers=2).summary.notes[0]
    assert "`helper` holds a Popen" in pack(table, transform=by_pipe()).summary.notes[0]


def test_state_on_threads_and_on_devices(table):
    with ThreadPoolExecutor(4) as threads:
        assert list(pack(table, transform=Numbering, executor=threads)) == in_one_process(Numbering(), range(200))
    Path("steps.py").write_text(
        "class Total:\n    total = 0\n    def __call__(self, batch):\n"
        "        self.total += len(batch['n'])\n        return [self.total] * len(batch['n'])"
    )
    ds = pack(table, batch_transform="steps.py:Total", batch_size=10, devices=["cpu", "cpu"])
    assert list(ds) == [row // 10 * 10 + 10 for row in range(200)]


def test_state_through_the_command(table, api):
    Path("steps.py").write_text(
        "import h5press\nseen = set()\ndef f(row):\n    n = row['n'] % 50\n    return h5press.SKIP if n in seen else seen.add(n) or n"
    )
    for _ in range(2):
        summary = run_json("pack", table, "out.h5", "--transform", "steps.py:f", "--num-workers", "2")
        assert list(h5press.HDFDataset("out.h5")) == list(range(50)) and "`seen`" in str(summary["notes"])


class Harmless:
    def __init__(self):
        self.model, self.lock, self.log, self.random = None, threading.Lock(), logging.getLogger("x"), random.Random(0)

    @functools.cached_property
    def offset(self):
        return 1

    def __call__(self, row):
        with self.lock:
            if self.model is None:
                self.model = torch.nn.Linear(1, 1)
                self.model.load_state_dict(torch.load("weights" + ".pt"))
        self.log.debug("%s", self.random.random())
        return square(row["n"]) + self.offset + int(self.model.bias), os.getpid() == os.getsid(0)


@functools.lru_cache
def square(number):
    return number**2


def save_weights(bias):
    torch.save({"weight": torch.zeros(1, 1), "bias": torch.tensor([float(bias)])}, "weights.pt")


@pytest.mark.parametrize("is_instance", [False, True])
def test_a_loaded_model_locks_loggers_generators_and_caches_are_no_state(table, is_instance):
    save_weights(0)
    transform = Harmless() if is_instance else Harmless
    assert not update(table, transform=transform, num_workers=0 if is_instance else 2).summary.notes
    Path(table).write_text(Path(table).read_text().replace("n,note\n", "n,note\n999,x\n"))
    assert counts(update(table, transform=transform)) == (1, 200)
    save_weights(5)
    assert update(table, transform=Harmless() if is_instance else Harmless)[101][0] == 100**2 + 6


def test_stateless_vouches_for_a_cache(table):
    cache = {}

    @h5press.stateless
    def cached(row):
        return cache.setdefault(row["n"], row["n"] * 2)

    assert not update(table, transform=cached).summary.notes and counts(update(table, transform=cached)) == (0, 200)
    pids = pack(table, transform=lambda row: (cached(row), os.getpid()), num_workers=2)["1"]
    assert os.getpid() not in pids


def test_an_npz_and_a_relative_import_that_fails(table):
    Path("steps.py").write_text(
        "import numpy as np\ntry:\n    from .. import fast\nexcept ImportError:\n    fast = None\nTABLE = np.load('x' + '.npz')\n"
        "def f(row):\n    try:\n        from . import other\n    except ImportError:\n        pass\n    return TABLE['x'][row['n']]"
    )
    for changed in (0, 1):
        np.savez("x.npz", x=(np.arange(200) == 77) * changed)
        ds = update(table, transform="steps.py:f", num_workers=2)
        assert ds[77] == changed and "one process" not in str(ds.summary.notes)
    assert counts(update(table, transform="steps.py:f")) == (0, 200)


@pytest.mark.parametrize("name", ["barracuda.jpg", "cuda/out of memory.jpg"])
def test_a_files_name_is_no_device_fault(name):
    def fail(row):
        if row:
            raise RuntimeError(f"cannot decode {name}" if row == 1 else "CUDA error: unspecified launch failure")
        return row

    assert pack([0, 1], transform=fail, max_errors=1).summary.skipped == 1
    with pytest.raises(RuntimeError, match="CUDA error"):
        pack([0, 2], transform=fail, max_errors=1)


def test_touched_files_are_hashed_once(photos):
    Path("weights").write_text("1")
    script = (
        "import sys, h5press\nopened = []\nsys.addaudithook(lambda e, a: e == 'open' and opened.append(str(a[0])))\n"
        "from h5press.api.pack import Live, run_stages\n"  # which, unlike a Dataset, needs no PyTorch
        "run_stages(h5press.Recipe(source='photos', output='out.h5', depends_on='weights'), Live())\n"
        "print(len({path for path in opened if path.endswith(('.png', '/weights'))}))"
    )

    def files_read():
        return int(subprocess.check_output([sys.executable, "-c", script]))

    files_read()
    for path in [*photos.rglob("*.png"), Path("weights")]:
        path.touch()
    assert files_read() == 13 and files_read() <= 3  # the spot checks
    save_image(photos / "cat/00.png", 99)
    assert counts(update(photos, depends_on="weights")) == (1, 11)


def test_deleting_skipped_files_and_adding_others_is_no_replacement(photos):
    for name in ("a", "b"):
        (photos / f"cat/{name}.png").write_text("no")
    update(photos, max_errors=2, split={"val": 0.3})
    for name in ("a", "b"):
        (photos / f"cat/{name}.png").unlink()
        save_image(photos / f"dog/{name}.png", ord(name))
    ds = update(photos, max_errors=2, split={"val": 0.3})
    assert (len(ds), ds.summary.notes) == (14, [])


def test_a_reader_stays_on_a_version_that_is_overwritten():
    reader = pack([0] * 4)
    loader = torch.utils.data.DataLoader(reader, 4, num_workers=1, multiprocessing_context="spawn")
    for number in (1, 2):
        pack([number] * 4).close()
    assert next(iter(loader)).tolist() == [0] * 4 and len(h5press.versions("out.h5")) == 1
    reader.close()
    pack([3]).close()
    assert os.listdir() == ["out.h5"]


def test_a_folder_that_it_looked_for_and_that_appears(table, notes):
    update(table, transform=lambda row: os.path.isdir(f"notes/{row['n']}"))
    Path("notes/77").mkdir()
    assert update(table, transform=lambda row: os.path.isdir(f"notes/{row['n']}"))[77] is True


REACHING = {
    "import": "def f(row):\n    from reached import call\n    return call(row)",
    "attribute": "import reached\nheld = [reached]\ndef f(row):\n    return held[0].call(row)",
    "getattr": "import reached\ndef f(row):\n    return getattr(reached, 'call')(row)",
    "globals": "from reached import call\ndef f(row):\n    return globals()['call'](row)",
}


@pytest.mark.parametrize("way", REACHING)
def test_a_helpers_state_is_seen_however_it_is_reached(table, way):
    sys.modules.pop("reached", None)
    Path("reached.py").write_text("seen = set()\ndef call(row):\n    seen.add(row['n'])\n    return len(seen)")
    Path("steps.py").write_text(REACHING[way])
    assert list(pack(table, transform="steps.py:f", num_workers=2)) == list(range(1, 201))


@pytest.mark.parametrize("maxsize", [None, 4])
def test_what_a_cache_already_holds_is_an_input(table, notes, maxsize):
    def run():
        read = functools.lru_cache(maxsize)(lambda n: Path(f"notes/{n}.txt").read_text())
        assert read(77)
        return update(table, transform=lambda row: read(77) if row["n"] == 77 else "")

    run()
    assert counts(run()) == (0, 200)
    Path("notes/77.txt").write_text("new")
    assert run()[77] == "new"


def in_a_cache():
    vocab = functools.cache(lambda: {})
    return lambda row: vocab().setdefault(row["n"], len(vocab()))


def from_the_first_day():
    days = {}

    def since(row):
        day = datetime.date.fromordinal(row["n"] + 1)
        return (day - days.setdefault("first", day)).days

    return since


def from_the_first_row_beside_a_file():
    first = None

    def since(row):
        nonlocal first
        first = row["n"] if first is None else first
        return row["n"] - first + len(Path("notes/0.txt").read_text()) - 3

    return since


@pytest.mark.parametrize("make", [in_a_cache, from_the_first_day, from_the_first_row_beside_a_file])
def test_state_that_looks_like_something_loaded(table, notes, make):
    assert list(pack(table, transform=make(), num_workers=2)) == list(range(200))


def test_a_flag_that_is_cleared_again_is_state(table):
    is_private = False

    def redact(row):
        nonlocal is_private
        is_private ^= row["n"] in (100, 103)
        return "" if is_private else row["note"]

    update(table, transform=redact)
    Path(table).write_text(Path(table).read_text().replace("notes/101.txt", "secret"))
    assert update(table, transform=redact)[101] == ""


def test_settings_from_defaults_and_the_environment(table, monkeypatch):
    def run(default):
        class Settings(pydantic_settings.BaseSettings):
            marked_row: int = default

        return update(table, transform=lambda row: row["n"] in (77, 78, 79) and row["n"] == Settings().marked_row)

    monkeypatch.setenv("MARKED_ROW", "77")
    assert run(0)[77]
    monkeypatch.delenv("MARKED_ROW")
    assert not run(0)[77] and run(78)[78] and run(79)[79]


def test_files_named_in_a_uri_or_to_a_shell(table, notes):
    def read(row):
        if row["n"] != 77:
            return ""
        count = sqlite3.connect("file:x.db?mode=ro", uri=True).execute("select count(*) from t").fetchone()[0]
        return subprocess.check_output("cat <notes/5.txt", shell=True, text=True) * count

    database = sqlite3.connect("x.db")
    database.executescript("create table t(n); insert into t values (1)")
    update(table, transform=read)
    database.executescript("insert into t values (2)")
    assert update(table, transform=read)[77] == "oldold"
    Path("notes/5.txt").write_text("new")
    assert update(table, transform=read)[77] == "newnew"
