"""Short cuts for the usual columns of a pack, where going by way of cells would cost more than the reading.

Each function returns None for a column that it does not know. A test holds them equal to the cells.
"""

from collections.abc import Callable
from typing import Any

from h5press.format.readable import Direct, Readable
from h5press.format.schema import Column
from h5press.format.table import Pack
from h5press.storage.contiguous import CheckingReader, ContiguousReader

# A larger row is read with one system call, which on a cold cache beats a page fault for each 4 KiB.
_MOST_MAPPED_BYTES = 16 << 10


def _is_plain_numbers(column: Column) -> bool:
    return column.type.is_number and column.type.leaf != "pil" and column.type.dtype == column.type.storage.name


def value_getter(pack: Pack, column: Column) -> Callable[[int], Any] | None:
    """From a row to its value."""
    readers: list[Any] = [pack.array(column, role).reader(pack.file.open()) for role in column.streams]
    get = _mapped_getter(pack, column, readers)
    if get is None or not any(isinstance(reader, CheckingReader) for reader in readers):
        return get
    check_values, *others = (r.check_range if isinstance(r, CheckingReader) else lambda *_: None for r in readers)
    offset, width = readers[-1].random_view.item, readers[0].row_size

    def checking(row: int) -> Any:
        if others:
            others[0](row, row + 2)
            check_values(offset(row), offset(row + 1))
        else:
            check_values(row * width, (row + 1) * width)
        return get(row)

    return checking


def _mapped_getter(pack: Pack, column: Column, readers: list[Any]) -> Callable[[int], Any] | None:
    values, leaf = readers[0], column.type.leaf
    is_mapped = all(isinstance(reader, ContiguousReader) for reader in readers)
    if column.missing or column.whole or not is_mapped or not isinstance(values, ContiguousReader):
        return None
    if not (_is_plain_numbers(column) or leaf == "str") or (column.shape is None and column.type.ndim > 1):
        return None
    numbers, most_mapped = values.random_view, _MOST_MAPPED_BYTES // values.dtype.itemsize
    if leaf in ("scalar", "numpy"):
        return numbers.item if leaf == "scalar" else numbers.__getitem__
    get: Callable[[int], Any]
    if column.shape is None:
        assert isinstance(readers[1], ContiguousReader)
        offset, size, longest = readers[1].random_view.item, column.size, column.max_shape[0]

        def get(row: int) -> Any:
            start, stop = offset(row), offset(row + 1)
            if not 0 <= start <= stop <= size or stop - start > longest:
                raise pack.damaged(column, "its offsets are out of order")
            return numbers[start:stop].copy() if stop - start <= most_mapped else values.flat(start, stop)

    elif (width := values.row_size) <= most_mapped:
        get = lambda row: numbers[row, ...].copy()  # noqa: E731
    else:
        get = lambda row: values.flat(row * width, (row + 1) * width).reshape(column.max_shape)  # noqa: E731
    if leaf == "str":
        return lambda row: _texts(pack, column, [get(row).data])[0]
    if leaf != "tensor":
        return get
    from torch import from_numpy

    return lambda row: from_numpy(get(row))


def batch_getter(pack: Direct, column: Column) -> Callable[[Any], Any] | None:
    """From located rows to one tensor, or to a list of text."""
    from torch import from_numpy

    if column.missing or column.whole:
        return None
    if column.type.leaf == "str":
        name = column.name
        return lambda rows: _texts(pack, column, pack.row_buffers(name, rows)[0])
    if column.shape is None or not _is_plain_numbers(column) or column.type.storage.char in "gG":
        return None
    take = pack.taker(column)
    return lambda rows: from_numpy(take(rows))


def _texts(pack: Readable, column: Column, buffers: list[Any]) -> list[str]:
    try:
        # One decode and one split are twice as quick as a decode for each row, unless a text holds the separator.
        texts = b"\0".join(buffers).decode("utf-8", "surrogatepass").split("\0")
        return texts if len(texts) == len(buffers) else [str(data, "utf-8", "surrogatepass") for data in buffers]
    except UnicodeError:
        raise pack.damaged(column, "its text is not UTF-8") from None
