"""The last guard of a rebuild: a few reused rows are evaluated again, in case a fingerprint has missed something."""

import random

import numpy as np

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.encode import convert
from h5press.format.folder.version import Shard
from h5press.format.readable import positions
from h5press.format.types import unify
from h5press.packing.job import Job
from h5press.packing.pieces import Group, Piece, Seen, is_mixed
from h5press.packing.sieve import dropped_in
from h5press.packing.workers.dispatch import ENDLESS, Dispatcher
from h5press.packing.workers.sequence import StateFoundError
from h5press.storage.hashes import expand
from h5press.storage.remote.urls import place, remove

_SAMPLES = 3


def first_difference(job: Job, dispatcher: Dispatcher, pieces: list[Piece]) -> str | None:
    """The input that now gives other rows, if one is found. It looks at the first row, and at others by chance."""
    batch_of, chooser = job.cuts.around, random.SystemRandom()
    first = min(pieces, key=lambda piece: piece.covers.input_of(0) if piece.table else ENDLESS)
    picks = {batch_of(first.covers.input_of(0) if first.table else first.covers.start).start: first}
    for piece in chooser.choices(pieces, [len(piece.covers.inputs) for piece in pieces], k=_SAMPLES - 1):
        picks[batch_of(int(piece.covers.inputs[chooser.randrange(len(piece.covers.inputs))])).start] = piece
    for number, (start, piece) in enumerate(picks.items()):
        entries = slice(*np.searchsorted(positions(piece.covers.inputs), [start, batch_of(start).stop]))
        inputs = range(start, start + entries.stop - entries.start)
        fresh = _evaluate(job, dispatcher, inputs)
        if fresh is None:
            return job.source.locate(start)
        if fresh.covers.rows > piece.covers.rows_each()[entries].sum() and _has_dropped_rows(job, piece, entries):
            continue
        if _same(fresh.cells, _cells(piece, entries).cells, piece):
            if number == 0:
                piece.structure = fresh.structure  # the first row decides the order of keys
            continue
        # A random transform has no one right result, so what an interrupted run made with it is as good as any.
        again = _evaluate(job, dispatcher, inputs) if piece.table is not job.previous else None
        if again is None or _same(fresh.cells, again.cells, piece):
            return job.source.locate(start)
    return None


def _has_dropped_rows(job: Job, piece: Piece, entries: slice) -> bool:
    """Those that `unique` or `exclude` has dropped are not there to compare with."""
    ledger = piece.covers.ledger
    return ledger is not None and bool(
        np.isin(ledger["fingerprint"][entries], dropped_in(job.previous)["fingerprint"]).any()
    )


def _evaluate(job: Job, dispatcher: Dispatcher, inputs: range) -> Group | None:
    dispatcher.todo.append((inputs.start, inputs.stop))
    dispatcher.structure = None
    try:
        results = list(dispatcher.run(job.passing_checkpoint(job.cluster is not None)))
    except DataError, StateFoundError:
        dispatcher.todo.clear()
        return None
    pieces = [piece for result in results for piece in result.pieces]
    group = Group.join([_cells(piece, slice(None), piece.seen) for piece in pieces])
    remove([place(piece.table.path) for piece in pieces if isinstance(piece.table, Shard)])
    return group


def _cells(piece: Piece, entries: slice, seen: Seen | None = None) -> Group:
    rows = expand(piece.starts()[entries], piece.covers.rows_each()[entries])
    if piece.table is None or not len(rows):
        return Group(piece.covers, None, {})
    names = list(piece.table.schema.columns)
    cells = dict(zip(names, piece.table.read(names, range(rows[0], rows[-1] + 1))))
    for name, types in (seen or {}).items():
        cells[name].seen = dict.fromkeys(types, 0)
    return Group(piece.covers, piece.structure, cells)


def _same(fresh: dict[str, Cells], stored: dict[str, Cells], piece: Piece) -> bool:
    if fresh.keys() != stored.keys():
        return False
    for name, old in stored.items():
        new = fresh[name]
        try:
            if not is_mixed(old.type, piece.seen[name]) and unify({*new.types_seen(), old.type}) != old.type:
                return False
            new = convert(new, old.type)
        except ValueError:
            return False
        if not new.equals(old):
            return False
    return True
