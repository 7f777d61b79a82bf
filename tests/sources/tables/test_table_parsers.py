"""Arrow parses the plain parts of a table, and must give what the careful parsers give."""

import csv
import io
import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import assert_same, pack
from hypothesis import given, settings
from hypothesis import strategies as st

from h5press import H5pressError
from h5press.sources.tables import json_lines, reader
from h5press.sources.tables.csv import reader as csv_reader

INTEGERS = ["0", "7", "-12", "123456789", "NA", "", "null"]
FLOATS = [*INTEGERS, "1.5", "-0.25", "2.", "1e5", "3E-07", "0.1234567890123456789", "100000.000"]
ODD_NUMBERS = [
    "007",
    "-0",
    "-0.0",
    "+5",
    " 5",
    "5 ",
    ".5",
    "1e400",
    "1e-400",
    "nan",
    "-inf",
    "0x10",
    "1_0",
    "1,5",
    "1.500",
    "-",
    "1-2",
    "1/2",
    "1.2.3",
    "#DIV/0!",
    "٣",
    "1e",
    "--1",
]
ODD_NUMBERS += [str(number) for power in (53, 63, 64) for number in (2**power - 1, 2**power + 1, -(2**power) - 1)]
TEXTS = [
    "a",
    "Zoë",
    " b ",
    "x,y",
    "x;y",
    "x\ty",
    'say "hi"',
    "two\nlines",
    "two\r\nlines",
    "\u3000",
    "\ufeff",
    "a\0",
    "",
]
KINDS = [
    INTEGERS,
    FLOATS,
    TEXTS,
    ["true", "FALSE", ""],
    ["2020-01-31", "2021-12-01", "NA"],
    ["03/04/2020", "30/04/2020"],
]
ODD_LINES = ["", "  ", ",", "1", "1,2,3,4,5", 'a"b,1', '"a"b,1', '"open,1', "c0,c1", "1,2,", "\t", "a\rb"]


def outcome(name, **options):
    shutil.rmtree(".out.h5.work", ignore_errors=True)
    try:
        with pack(name, **options) as ds:
            return list(ds), ds.digest, ds.summary.notes
    except H5pressError as error:
        return str(error).splitlines()[0]


def careful_outcome(name, **options):
    with ExitStack() as stack:
        for owner, function in (
            (csv_reader, "regular_quotes"),
            (csv_reader, "plain_numbers"),
            (json_lines.JsonLinesReader, "_parse_flat"),
        ):
            stack.enter_context(patch.object(owner, function, return_value=None))
        return outcome(name, **options)


def in_small_blocks(size):
    return patch.multiple(reader, BLOCK_BYTES=size, _COLUMN_BYTES=0)


def assert_alike(name, block, **options):
    with in_small_blocks(block):
        fast = outcome(name, **options)
    careful = careful_outcome(name, **options)
    if isinstance(careful, str):  # of several bad cells, each may name another
        assert isinstance(fast, str), careful
    else:
        assert_same(fast, careful)


@st.composite
def csv_texts(draw):
    kinds, count = draw(st.lists(st.sampled_from(KINDS), min_size=1, max_size=3)), draw(st.integers(1, 30))
    rows = [[draw(st.sampled_from(kind)) for kind in kinds] for _ in range(count)]
    for cell in draw(st.lists(st.sampled_from(ODD_NUMBERS), max_size=2)):
        draw(st.sampled_from(rows))[draw(st.integers(0, len(kinds) - 1))] = cell
    end, delimiter = draw(st.sampled_from(["\n", "\r\n"])), draw(st.sampled_from(",,;\t"))
    quoting, lines = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])), []
    for row in [[f"c{at}" for at in range(len(kinds))], *rows]:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=end).writerow(row)
        lines.append(line.getvalue())
    for line in draw(st.lists(st.sampled_from(ODD_LINES), max_size=1)):
        lines.insert(draw(st.integers(1, len(lines))), line.replace(",", delimiter) + end)
    return draw(st.sampled_from(["", "\ufeff"])) + "".join(lines).removesuffix(draw(st.sampled_from(["", end])))


OPTIONS = st.sampled_from(
    [{}, {}, {"split": {"val": 0.5}}, {"max_errors": 9}, {"columns": {"c0": "text"}}, {"key": "c0"}]
)
BLOCKS = st.sampled_from([16, 64, 1 << 20])


@settings(max_examples=80)
@given(csv_texts(), BLOCKS, OPTIONS)
def test_csv(text, block, options):
    Path("t.csv").write_bytes(text.encode())
    assert_alike("t.csv", block, **options)


JSON_KINDS = [
    ["1", "-7", "null"],
    ["1", "2.5", "1e3", "0.1234567890123456789", "null"],
    ['"a"', '"2020-01-01"', '"Zo\\u00eb ë"', '""', '"\\n\\u0000"', "null"],
    ["true", "false"],
    ["[1, 2]", "[]"],
    ['{"a": 1}', '{"b": null}'],
]
ODD_VALUES = [
    *["-0", "-0.0", "NaN", "Infinity", "Inf", "-NaN", "1e400", "1e-400", "01", "1.", "true", "[1]", "tru"],
    '"\\ud800"',
    '"\\udc00"',
    '"\t"',
]
ODD_VALUES += [str(2**53 + 1), str(2**63), str(2**64), '"7"', '1, "c0": 2', '1, "late": 2', '1}{"c0": 2', "1,"]


@st.composite
def json_texts(draw):
    kinds, count = draw(st.lists(st.sampled_from(JSON_KINDS), min_size=1, max_size=3)), draw(st.integers(1, 20))
    rows = [{f"c{at}": draw(st.sampled_from(kind)) for at, kind in enumerate(kinds)} for _ in range(count)]
    for value in draw(st.lists(st.sampled_from([*ODD_VALUES, None]), max_size=1)):
        draw(st.sampled_from(rows))[draw(st.sampled_from(list(rows[0])))] = value
    lines = ["{" + ", ".join(f'"{name}": {value}' for name, value in row.items() if value) + "}" for row in rows]
    for line in draw(st.lists(st.sampled_from(["", " ", "{}", "[]", ' {"c0": null} ', '{"c0":', "}"]), max_size=1)):
        lines.insert(draw(st.integers(0, len(lines))), line)
    return draw(st.sampled_from(["\n", "\r\n"])).join(lines)


@settings(max_examples=80)
@given(json_texts(), BLOCKS, OPTIONS)
def test_json_lines(text, block, options):
    Path("t.jsonl").write_bytes(text.encode())
    with patch.object(json_lines, "_SAMPLE_LINES", 0):  # so that Arrow meets what is odd
        assert_alike("t.jsonl", block, **options)


@pytest.mark.parametrize("cell", ODD_NUMBERS)
@pytest.mark.parametrize("usual", ["12", "1.5"])
def test_one_odd_cell_among_numbers(usual, cell):
    Path("t.csv").write_text("n,x\n" + f"1,{usual}\n" * 20 + f'2,"{cell}"\n' + f"3,{usual}\n" * 20)
    assert_same(outcome("t.csv"), careful_outcome("t.csv"))


@pytest.mark.parametrize("value", ODD_VALUES)
@pytest.mark.parametrize("usual", ["12", "1.5", '"a"'])
def test_one_odd_value_far_down(usual, value):
    Path("t.jsonl").write_text("".join(f'{{"c0": {found}}}\n' for found in [*[usual] * 200, value, usual]))
    assert_same(outcome("t.jsonl"), careful_outcome("t.jsonl"))


def test_plain_files_need_no_care_and_equal_what_python_reads():
    rows = [{"n": row - 50, "x": row / 7, "text": TEXTS[row % len(TEXTS)]} for row in range(500)]
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with (
        in_small_blocks(999),
        patch.object(csv_reader._File, "_careful", side_effect=AssertionError),
        patch.object(json_lines.JsonLinesReader, "_careful", side_effect=AssertionError),
    ):
        for name in ("t.csv", "t.jsonl"):
            assert_same(list(pack(name)), rows)


def test_an_error_names_its_line_after_many_blocks():
    good = '1,"two\nlines"\n\n2,b\n' * 100
    with in_small_blocks(100):
        for bad, cause in (("3\n", "it has 1 cell,"), ('"1,500",c\n', "a formatted number"), ('4,"c\n', "not closed")):
            Path("t.csv").write_text(f"n,text\n{good}{bad}5,d\n")
            with pytest.raises(H5pressError, match=f"line 402.*{cause}"):
                pack("t.csv")
