"""Finds the separator of a CSV file, and tells its quotes from quotation marks in the text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from h5press.format.types import MOST_COLUMNS
from h5press.sources.tables.csv.types import is_number

SELDOM_QUOTED = "\t|"
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_CELL_QUOTED_FOR_COMMAS = re.compile(r'(?<![^,])"(?:[^"]++|"")*+"(?![^,\r\n])')


def filled(record: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, record)))


def too_wide(lines: list[str], delimiter: str) -> int | None:
    """The first line with more cells than a table may have. Parsing it would take long."""
    inside_quotes = False
    for at, line in enumerate(lines):
        if line.count(delimiter) >= MOST_COLUMNS:
            unquoted = line.split('"', 8 * MOST_COLUMNS)[inside_quotes : 8 * MOST_COLUMNS : 2]
            if sum(part.count(delimiter) for part in unquoted) >= MOST_COLUMNS:
                return at
        inside_quotes ^= line.count('"') % 2 == 1
    return None


def _usual_width(lines: list[str], delimiter: str) -> tuple[int, int]:
    """How many lines have it, and the width."""
    records = csv.reader(lines[: too_wide(lines, delimiter)], delimiter=delimiter, skipinitialspace=True)
    counts = [Counter(len(record) for record in records if any(map(str.strip, record)))]
    if delimiter in SELDOM_QUOTED:  # a stray quote would swallow the lines after it
        unquoted = (_CELL_QUOTED_FOR_COMMAS.sub("", line) for line in lines if line.strip())
        as_typed = Counter(line.count(delimiter) + 1 for line in unquoted)
        counts += [as_typed] if 10 * max(as_typed.values(), default=0) >= 8 * as_typed.total() else []
    return max(((count, width) for widths in counts for width, count in widths.items()), default=(0, 1))


def find_delimiter(lines: list[str], usual: str) -> tuple[str, int]:
    """The delimiter that gives the most lines one width, and that width.

    Commas are common in text and in numbers, so another delimiter that fits every line is the likelier one.
    """
    best, every = (0, usual, 1), sum(bool(line.strip()) for line in lines)
    for delimiter in filter("".join(lines).__contains__, dict.fromkeys(usual + ",;\t|")):
        count, width = _usual_width(lines, delimiter)
        outdoes_commas = count == every > 1 and best[1] == "," and not any(map(_CELL_QUOTED_FOR_COMMAS.search, lines))
        if width > 1 and (count > best[0] or outdoes_commas) and (usual != "\t" or best[1] != "\t" or not best[0]):
            best = (count, delimiter, width)
    if not best[0] and all(is_number(word) for line in lines for word in line[:1000].split()[:20]):
        count, width = _usual_width(lines, " ")  # as NumPy saves them
        best = (count, " ", width) if width > 1 and count == every else best
    return best[1:]


def quoting_strays(lines: Iterable[str], delimiter: str, width: int) -> Iterator[str]:
    """Many files with tabs or pipes are never quoted, so a stray quote in a whole line is just a character."""
    inside_quotes = False
    for line, following in itertools.pairwise(itertools.chain(lines, [delimiter * (width - 1)])):
        if '"' in line:
            cells = line.rstrip("\r\n").split(delimiter, MOST_COLUMNS)
            strays = [cell for cell in cells if cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell)]
            could_run_on = strays == cells[-1:] and _QUOTED_CELL.fullmatch(cells[-1] + '"')
            runs_on = could_run_on and following.count(delimiter) != width - 1
            if strays and len(cells) == width and not inside_quotes and not runs_on:
                line = delimiter.join('"' + cell.replace('"', '""') + '"' for cell in cells) + "\n"
            elif strays or inside_quotes:
                inside_quotes ^= line.count('"') % 2 == 1
        yield line
