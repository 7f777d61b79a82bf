"""A loader's length, order and random numbers in the training frameworks themselves, across a resume."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import pack

pytestmark = pytest.mark.integration

ROWS = 128
on_one_rank_and_two = pytest.mark.parametrize("ranks", [1, 2])


def train(framework, ranks):
    pack([{"id": row, "tokens": np.ones(1 + row * 7 % 40)} for row in range(ROWS)], "rows.h5")
    with h5py.File("volume.h5", "w") as file:
        file["places"] = np.arange(200**3, dtype=np.int32).reshape(200, 200, 200)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    script = Path(__file__).with_name("train_in_frameworks.py")
    done = subprocess.run([sys.executable, *launcher * (ranks > 1), script, framework], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(ranks)]


def ids(batches):
    return sorted(row if isinstance(row, int) else row[0] for batch in batches for row in batch)


def assert_all_differ(batches, count):
    assert len(ids(batches)) == len(set(ids(batches))) == count


@on_one_rank_and_two
def test_lightning(ranks):
    seen = train("lightning", ranks)
    for name in ("rows", "tokens", "crops"):
        for rank in seen:
            for step, resumed in rank[name]["resumed"].items():
                assert resumed == rank[name]["whole"][int(step) :], (name, step)
    for name in ("rows", "tokens"):
        for epoch in range(3):
            assert ids(batch for rank in seen for at, batch in rank[name]["whole"] if at == epoch) == list(range(ROWS))
    assert_all_differ([batch for rank in seen for _, batch in rank["crops"]["whole"]], 72)
    assert_all_differ([batch for rank in seen for _, batch in rank["stock crops"]], 72)
    for rank in seen:
        assert (
            rank["rebuilt"] == rank["rows"]["whole"]
            if ranks == 1
            else "use_distributed_sampler=False" in rank["rebuilt"]
        )


@on_one_rank_and_two
def test_stateful_data_loader(ranks):
    seen = train("stateful", ranks)
    assert all(run["resumed"] == run["whole"] for rank in seen for run in rank.values())
    for workers in (0, 2):
        assert ids(batch for rank in seen for batch in rank[f"rows {workers}"]["whole"]) == sorted([*range(ROWS)] * 3)
        assert_all_differ([batch for rank in seen for batch in rank[f"crops {workers}"]["whole"]], 72 * ranks)


@on_one_rank_and_two
def test_accelerate(ranks):
    seen = train("accelerate", ranks)
    assert ids(batch for rank in seen for batch in rank["whole"]) == list(range(ROWS))
    assert_all_differ([batch for rank in seen for _, batch in rank["stock crops"]], 48)
    for rank in seen:
        assert rank["before"] + rank["after"] == rank["second"] != rank["whole"]
        assert "prepare" in rank["prepared"] and "load_state_dict" in rank["skipped"]


@on_one_rank_and_two
def test_the_hugging_face_trainer(ranks):
    seen = train("trainer", ranks)
    for name in ("Trainer", "WithOurLoader"):
        assert ids(batch for rank in seen for batch in rank[name]["whole"]) == sorted([*range(ROWS)] * 2)
    for rank in seen:
        assert rank["Trainer"]["resumed"] == rank["Trainer"]["whole"][2:]
        assert "stock DataLoader" in rank["WithOurLoader"]["resumed"]


def test_ranks_that_share_their_batches():
    seen = train("groups", 4)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert ids(seen[0]["rows"] + seen[2]["rows"]) == list(range(ROWS))
    assert_all_differ(seen[0]["crops"] + seen[2]["crops"], 24)
