"""The programs in examples/."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, needs_model, pack

pytestmark = pytest.mark.integration


def example(name, *arguments, launcher=()):
    command = [sys.executable, *launcher, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def last_numbers(text):
    return list(map(float, re.findall(r"\d+\.\d+", text.splitlines()[-1])))


def test_digits_alone_and_on_two_ranks():
    example("digits_to_folder.py", "digits")
    pack("digits", "digits.h5", size=8, mode="L")
    for launcher in (
        (),
        ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
    ):
        assert last_numbers(example("train_classifier.py", "digits.h5", launcher=launcher))[0] > 0.93


def test_spoken_digits(corpus):
    assert last_numbers(example("spoken_digits.py", corpus / "fsdd"))[0] > 0.75


def test_volume(corpus):
    path = corpus / "volumes" / "train_3Dc_3D.h5"
    first, last = last_numbers(example("train_volume.py", path / "raw", path / "label"))
    assert last < 0.8 * first


def test_fine_tuning_carries_on(corpus):
    needs_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = list(map(json.loads, (corpus / "tables" / "gsm8k_test.jsonl").read_text("utf-8").splitlines()))
    for name, own in (("a", rows[:100]), ("b", rows[100:300])):
        turns = (
            [{"role": "user", "content": r["question"]}, {"role": "assistant", "content": r["answer"]}] for r in own
        )
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"messages": found}) + "\n" for found in turns))
    first, second = (example("fine_tune.py", "a.jsonl", "b.jsonl") for _ in range(2))
    assert "row 0 of" in first and "row 0 of" not in second
    assert last_numbers(second)[0] < 0.8 * last_numbers(first)[0]


def test_embeddings():
    needs_model("sentence-transformers/all-MiniLM-L6-v2")
    Path("t.csv").write_text("text\nThe cat sleeps\nInterest rates rose\nA kitten naps\nThe bridge is closed\n")
    text = example("embeddings.py", "t.csv", "text")
    assert "embedding: float32 (384)" in text and "A kitten naps" in text
