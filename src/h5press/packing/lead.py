"""Moves the largest column to its place in the file while the scan is still running.

Its place is known early because it is allocated first, so its bytes depend only on the rows before them. The disk then
works while rows are evaluated, and that column never takes room in the spool for long.
"""

from collections import deque
from functools import partial

from h5press.packing.job import Job
from h5press.packing.pieces import Moved, Piece
from h5press.packing.spool import Spool

PAGE = 4096
LEAD_OFFSET = PAGE
"""Where HDF5 puts the first page-aligned dataset. The create stage checks that it has."""
_WORTHWHILE_BYTES = 1 << 20


class Lead:
    """Takes pieces in any order, and moves them in the order of their inputs. `earlier` are those that are reused."""

    def __init__(self, job: Job, spool: Spool, earlier: list[Piece]) -> None:
        recipe = job.recipe
        self._job, self._spool = job, spool
        self._is_possible = not (
            recipe.compression or recipe.col_kwds or recipe.file_kwds or recipe.layout == "padded" or job.cluster
        )
        self._out_of_order: dict[int, Piece] = {}
        self._in_order: deque[Piece] = deque()
        self._next_input = 0
        self._ahead = {piece.name: piece.moved for piece in earlier if piece.moved}
        self._place = next((Moved(moved.column, LEAD_OFFSET) for moved in self._ahead.values()), None)

    def place_for(self, start: int) -> Moved | None:
        """Rows that follow those in the file need no detour through the spool."""
        return self._place if self._is_possible and not self._ahead and start == self._next_input else None

    def add(self, piece: Piece) -> None:
        if not self._is_possible:
            return
        self._out_of_order[piece.covers.start] = piece
        while following := self._out_of_order.pop(self._next_input, None):
            self._in_order.append(following)
            self._next_input = following.covers.stop
            sizes = following.sizes
            if self._place is None and max(sizes.values(), default=0) >= _WORTHWHILE_BYTES:
                self._place = Moved(max(sizes, key=sizes.__getitem__), LEAD_OFFSET)
        while self._is_possible and self._place and self._in_order:
            self._place = self._move(self._in_order.popleft(), self._place)

    def _move(self, piece: Piece, place: Moved) -> Moved:
        following, write_behind = place.after(piece), self._job.write_behind
        if piece.moved == place:
            self._ahead.pop(piece.name, None)
        elif following == place:
            return place
        elif self._ahead or piece.store != "spool":
            self._is_possible = False  # it would overwrite what an interrupted run moved, or this is an update
            return place
        else:
            write_behind.later(partial(self._spool.shorten, piece, self._spool.move(piece, place)))
        write_behind.nudge(self._spool.lead)
        return following
