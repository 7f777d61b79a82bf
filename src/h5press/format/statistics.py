"""What `h5press show` prints of a column, gathered while the bytes pass by for their checksums."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from h5press.format.decode import to_rows
from h5press.format.padded import row_blocks
from h5press.format.readable import Readable
from h5press.format.schema import Column
from h5press.format.streams import windows
from h5press.format.types import ENCODED_LEAVES, as_numbers
from h5press.storage.files import Array

_SAMPLE_SIZE = 5000
_MOST_CATEGORIES = 1000


class Tally(NamedTuple):
    """Of one segment. `sample` is a few finite values, for the histogram."""

    low: float
    high: float
    nans: int
    sample: Array


def has_range(column: Column) -> bool:
    return column.type.is_number and "complex" not in column.type.dtype and "[" not in column.type.dtype


@lru_cache(16)
def _picks(count: int, wanted: int) -> Array:
    return np.random.default_rng(0).integers(count, size=wanted)


def tally(values: Array, column: Column) -> Tally | None:
    dtype = column.type.dtype
    if not len(values):
        return None
    extremes = values
    if dtype in ("float16", "bfloat16"):  # NumPy is slow with these; as integers, their bits have the same extremes
        signed, unsigned = values.view(np.int16), values.view(np.uint16)
        bits = [signed.min(), signed.max(), unsigned.min(), unsigned.max()]
        extremes = as_numbers(np.array(bits).astype(np.uint16).view(values.dtype), dtype)
    low, high, nans = extremes.min(), extremes.max(), 0
    if low != low:
        numbers = as_numbers(values, dtype)
        low, high, nans = np.fmin.reduce(numbers), np.fmax.reduce(numbers), int(np.isnan(numbers).sum())
    wanted = max(1, _SAMPLE_SIZE * len(values) // column.size)
    picked = values if wanted >= len(values) else values.take(_picks(len(values), wanted))
    sample = as_numbers(picked, dtype).astype(np.float64)
    plain = int if values.dtype.kind in "biu" and dtype != "bfloat16" else float
    return Tally(plain(low), plain(high), nans, sample[np.abs(sample) < 1e300])


def _histogram(sample: Array) -> dict[str, Any]:
    low, high = float(sample.min()), float(sample.max())
    bins = int(min(24, high - low + 1)) if (sample == sample.round()).all() else 24
    positions = np.minimum((sample - low) / (high - low or 1) * bins, bins - 1).astype(np.int64)
    return {"from": low, "to": high, "counts": np.bincount(positions, minlength=bins).tolist()}


def _lengths(pack: Readable, column: Column) -> Iterator[Array]:
    """Along the last axis, of the rows that are present, and a part at a time."""
    decoded = pack.decoded_shapes(column.name) if column.type.leaf in ENCODED_LEAVES else None
    for rows in windows(column.length):
        shapes, present = pack.outline(column.name, rows)
        shapes = shapes if decoded is None else decoded[rows.start : rows.stop]
        lengths = np.full(len(rows), shapes[-1]) if isinstance(shapes, tuple) else shapes[:, -1]
        yield lengths if present is None else lengths[present]


def _summarise_lengths(pack: Readable, column: Column) -> dict[str, Any]:
    step = max(1, (column.length - column.missing) // _SAMPLE_SIZE) | 1
    parts = ((part.min(), part.max(), part[::step].copy()) for part in _lengths(pack, column) if len(part))
    lows, highs, samples = zip(*parts)
    middle = np.percentile(sample := np.concatenate(samples), [50, 90, 99], method="nearest").tolist()
    lengths = dict(zip(("min", "p50", "p90", "p99", "max"), [int(min(lows)), *middle, int(max(highs))]))
    return {"lengths": lengths, "length_histogram": _histogram(sample.astype(np.float64))}


def _count_values(pack: Readable, column: Column) -> tuple[Counter[Any], dict[Any, int]]:
    """The rows of each value, and one row that has it."""
    counts, examples = Counter[Any](), dict[Any, int]()
    for rows in row_blocks(column):
        counts.update(values := to_rows(pack.read([column.name], rows)[0]))
        if len(counts) > len(examples):
            examples |= {value: row for value, row in dict(zip(values, rows)).items() if value not in examples}
    return counts, examples


def _listed_examples(pack: Readable, column: Column, classes: int) -> Iterable[int]:
    """A row for each class, in a column whose cells are lists of classes."""
    examples: dict[int, int] = {}
    for rows in row_blocks(column):
        (cells,) = pack.read([column.name], rows)
        values, places = np.unique(cells.values, return_index=True)
        found = cells.offsets().searchsorted(places, "right") - 1 + rows.start
        examples = dict(zip(values.tolist(), found.tolist())) | examples
        if len(examples) >= classes:
            break
    return examples.values()


def summarise(pack: Readable, column: Column, tallies: Sequence[Tally], classes: list[str] | None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if tallies:
        found["nans"] = sum(part.nans for part in tallies)
        if known := [part for part in tallies if part.low == part.low]:
            found.update(min=min(part.low for part in known), max=max(part.high for part in known))
        if len(sample := np.concatenate([part.sample for part in tallies])):
            found["histogram"] = _histogram(sample)
    if column.shape is None and column.missing < column.length:
        found |= _summarise_lengths(pack, column)
    is_split = column.name.strip().casefold() == "split" and column.type.leaf == "str"
    if classes is not None and column.type.ndim == 1 and "int" in column.type.dtype and column.type.is_number:
        found["examples"] = sorted(set(_listed_examples(pack, column, len(classes))))
    elif (classes is not None and column.shape == ()) or is_split:
        counts, examples = _count_values(pack, column)
        if classes is not None:
            found["counts"] = {name: counts[number] for number, name in enumerate(classes)}
            found["examples"] = [examples[number] for number in range(len(classes)) if number in examples]
        elif len(counts) <= _MOST_CATEGORIES:
            found["counts"] = {str(name): count for name, count in counts.items()}
            found["examples"] = list(examples.values())
    return found
