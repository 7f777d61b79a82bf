"""The last guard of a rebuild: a few reused rows are evaluated again, in case a fingerprint has missed something."""

import random
from collections.abc import Sequence

import numpy as np

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.format.encode import convert
from h5press.format.types import unify
from h5press.packing.dispatch import Dispatcher
from h5press.packing.job import Job
from h5press.packing.pieces import Group, Piece
from h5press.packing.sequence import StateFoundError
from h5press.packing.spool import Spool
from h5press.packing.stores import PieceReader

_SAMPLES = 3


def first_difference(job: Job, dispatcher: Dispatcher, spool: Spool, pieces: list[Piece]) -> str | None:
    """The input that now gives other rows, if one is found. It looks at the first row, and at others by chance."""
    unit, chooser = job.pipeline.unit, random.SystemRandom()
    scratch = Spool(job.handle.folder, spool.rule)
    sizes = [piece.covers.stop - piece.covers.start for piece in pieces]
    first = next((piece for piece in pieces if piece.structure), pieces[0])
    picks = {(first.covers.input_of(0) if first.structure else first.covers.start) // unit * unit: first}
    for piece in chooser.choices(pieces, sizes, k=_SAMPLES - 1):
        picks[chooser.randrange(piece.covers.start, piece.covers.stop, unit)] = piece
    for number, (start, piece) in enumerate(picks.items()):
        stop = min(start + unit, piece.covers.stop)
        fresh = _evaluate(job, dispatcher, scratch, start, stop)
        if fresh is None:
            return job.source.locate(start)
        if _same(fresh.cells, _stored(job, spool, piece, start, stop), piece):
            if number == 0:
                piece.structure = fresh.structure  # the first row decides the order of keys
            continue
        # A random transform has no one right result, so what an interrupted run made with it is as good as any.
        again = _evaluate(job, dispatcher, scratch, start, stop) if piece.store == "spool" else None
        if again is None or _same(fresh.cells, again.cells, piece):
            return job.source.locate(start)
    return None


def _evaluate(job: Job, dispatcher: Dispatcher, scratch: Spool, start: int, stop: int) -> Group | None:
    dispatcher.todo.append((start, stop))
    dispatcher.structure = None
    try:
        pieces = [piece for result in dispatcher.run(scratch) for piece in result.pieces]
    except (DataError, StateFoundError):
        dispatcher.todo.clear()
        return None
    reader = PieceReader(job.handle, scratch)
    return Group.join(
        [Group(p.covers, p.structure, {name: reader.cells(p, name) for name in p.profiles}) for p in pieces]
    )


def _stored(job: Job, spool: Spool, piece: Piece, start: int, stop: int) -> dict[str, Cells]:
    counts, first = piece.covers.rows_each(), piece.covers.start
    before, count = int(counts[: start - first].sum()), int(counts[start - first : stop - first].sum())
    names: Sequence[str] = list(piece.profiles) if count else []
    if piece.store == "previous":
        assert job.previous is not None
        return dict(
            zip(names, job.previous.read(names, range(piece.first_row + before, piece.first_row + before + count)))
        )
    reader = PieceReader(job.handle, spool)
    return {name: reader.cells(piece, name).take(np.arange(before, before + count)) for name in names}


def _same(fresh: dict[str, Cells], stored: dict[str, Cells], piece: Piece) -> bool:
    if fresh.keys() != stored.keys():
        return False
    for name, old in stored.items():
        new, profile = fresh[name], piece.profiles[name]
        try:
            is_mixed = set(profile.seen) != {profile.type}
            if not is_mixed and unify({*new.types_seen(), profile.type}) != profile.type:
                return False
            new = convert(new, old.type)
        except ValueError:
            return False
        if not new.equals(old):
            return False
    return True
