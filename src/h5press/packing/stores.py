"""Reads a piece's cells from wherever they are."""

from h5press.errors import DataError
from h5press.format.cells import Cells
from h5press.packing.context import Handle
from h5press.packing.evaluate import collecting_warnings, join_groups
from h5press.packing.evaluation import Evaluation
from h5press.packing.pieces import Piece
from h5press.packing.pipeline import Task
from h5press.packing.spool import Spool


class PieceReader:
    """Lives for one task, and opens each spooled piece once."""

    def __init__(self, handle: Handle, spool: Spool) -> None:
        self._handle, self._spool = handle, spool
        self._cells: dict[str, dict[str, Cells]] = {}
        self._hashes: dict[str, dict[str, str]] = {}
        self.warnings: list[str] = []

    def cells(self, piece: Piece, name: str) -> Cells:
        if piece.store in ("previous", "source"):
            context, rows = self._handle.context(), range(piece.first_row, piece.first_row + piece.profiles[name].count)
            if piece.store == "source":
                return self._as_described(piece, name, context.source.cells(name, rows.start, rows.stop))
            assert context.previous is not None
            return context.previous.read([name], rows)[0]
        if piece.name not in self._cells:
            spooled = self._spool.head(piece.name)
            self._cells[piece.name] = self._spool.read(spooled)
            self._hashes[piece.name] = spooled.hashes
        return self._cells[piece.name][name]

    def known_hash(self, piece: Piece, name: str) -> str | None:
        """The hash of a column's values from when they were evaluated, so that the check spans the spool too."""
        return self._hashes.get(piece.name, {}).get(name)

    def _as_described(self, piece: Piece, name: str, cells: Cells) -> Cells:
        profile = piece.profiles[name]
        if (cells.count, len(cells.values), cells.type.dtype) != (profile.count, profile.size, profile.type.dtype):
            where = self._handle.context().source.locate(piece.first_row)
            raise DataError(
                f"From {where} on, column {name!r} does not have the shape or dtype that the source stated."
            )
        return cells

    def evaluate(self, piece: Piece, task: Task) -> None:
        """Makes the cells of a piece that was left unevaluated. Its head alone is spooled, for a resume."""
        context = self._handle.context()
        source, pipeline = context.source, context.pipeline
        with collecting_warnings() as messages, pipeline.running():
            groups = [pipeline.finish(source, task, group) for group in Evaluation(source, pipeline, task).groups()]
        group = join_groups(groups, source)
        if group.covers.counts is not None and (odd := (group.covers.counts != 1).nonzero()[0]).size:
            where = source.locate(task.start + int(odd[0]))
            raise DataError(f"{where} gave no row, or several, unlike the first rows. Drop skip_scan to allow that.")
        spooled = self._spool.describe(group, piece.name)
        self._spool.write_head(spooled)
        self._hashes[piece.name] = spooled.hashes
        self._cells[piece.name] = {name: self._as_described(piece, name, cells) for name, cells in group.cells.items()}
        self.warnings += messages
