"""The rows of the files in data/, which have every kind of column. The files are never written again."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import torch

PLAIN = [
    {
        "scalar": row + 0.5,
        "numpy": np.int16(row),
        "tensor": torch.full((2, 2), row).bfloat16(),
        "ragged": np.ones((row + 1, 2), np.complex64),
        "str": "é" * row,
        "bytes": b"\xff" * (row + 1),
        "date": datetime.date(2020, 1, row + 1),
    }
    for row in range(3)
]
ROWS = [
    {
        **PLAIN[row],
        "maybe": row or None,
        "maybe array": np.arange(2) if row else None,
        "moments": np.array([row], "M8[s]"),
        "group": {"a/b": True, "pair": (Path("a", str(row)), decimal.Decimal(row))},
        "times": (datetime.time(row), datetime.datetime(2020, 1, 1, row), datetime.timedelta(row)),
        "nested": [["a"] * row, {"k": (1, b"x")}, torch.ones(row)],
        "null": None,
        "empty": [],
    }
    for row in range(3)
]
VOLUME = np.arange(2 * 3 * 4 * 5, dtype=np.uint16).reshape(2, 3, 4, 5)
PIXELS = np.arange(2 * 3 * 3, dtype=np.uint8).reshape(2, 3, 3)
SOUND = np.array([0, 0.5, -0.25], np.float32)
FOLDER_BEFORE = [{"id": number, "large": np.full(300, number), **ROWS[number % 3]} for number in range(8)]
FOLDER_AFTER = [*FOLDER_BEFORE[:2], {**FOLDER_BEFORE[0], "id": 99, "large": None}, *FOLDER_BEFORE[3:]]
