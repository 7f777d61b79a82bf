"""What is inside a file. The terminal, the HTML page and the Prefect artifact all show these same sections."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
from tqdm import tqdm

from h5press.errors import H5pressError
from h5press.format.folder.version import FolderPack
from h5press.format.opening import open_table
from h5press.format.records import is_pack, record_names
from h5press.format.roles import role_of
from h5press.format.schema import Column
from h5press.format.table import Table
from h5press.format.types import ENCODED_LEAVES
from h5press.storage.codecs import filters_of
from h5press.storage.files import FileRef, StrPath, hdf5_errors
from h5press.storage.locate import dataset_keys, layout_of, resolve
from h5press.words import counted

_MOST_ROWS = 50


class Section(NamedTuple):
    """With no `header`, each row is a name and a value."""

    title: str
    header: list[str]
    rows: list[list[str]]


def size_text(size: int) -> str:
    return f"{size} B" if size < 1000 else str(tqdm.format_sizeof(size, "B"))


def describe(path: StrPath) -> dict[str, Any]:
    """Reads only the metadata and the statistics that were gathered while packing."""
    file = FileRef.to(path)
    if not is_pack(file):
        return {"path": os.fspath(path), "bytes": file.identity.size, "datasets": _describe_tree(file)}
    table = open_table(file)
    shards = {"shards": len(table.shards)} if isinstance(table, FolderPack) else {}
    return {"path": os.fspath(path), "bytes": table.stored_bytes, **shards, **_describe_pack(table)}


def _length_unit(column: Column) -> str:
    """Lengths are along the last axis."""
    units = {"audio": "samples", "tokens": "tokens", "image": "pixels wide", "mask": "pixels wide"}
    if column.type.leaf != "pil" and (unit := units.get(role_of(column))):
        return unit
    return "bytes" if not column.type.is_number else "values" + " on the last axis" * (column.type.ndim > 1)


def _describe_pack(table: Table) -> dict[str, Any]:
    statistics, names = table.json_record("statistics", {}), record_names(table.file)
    for number, column in enumerate(table.schema.columns.values()):
        is_measured = isinstance(table, FolderPack) or f"sizes.{number}" in names
        if column.type.leaf in ENCODED_LEAVES and not is_measured:
            statistics[column.name] = {}  # its lengths are those of the files, in bytes
    columns = [
        {
            "name": name,
            "type": column.label,
            "dtype": column.type.dtype,
            "shape": column.shape,
            "bytes": sum(stream.nbytes for stream in column.streams.values()),
            "missing": column.missing,
            "length_unit": _length_unit(column),
            **{fact: value for fact, value in statistics.get(name, {}).items() if fact != "examples"},
        }
        for name, column in table.schema.columns.items()
    ]
    shown = {
        name: table.manifest[name] for name in ("digest", "created", "source", "transform", "commit", "compression")
    }
    skipped = table.json_record("skipped", [])
    return {"rows": table.length, **shown, "columns": columns, "skipped": skipped, "provenance": table.provenance}


def _describe_tree(file: FileRef) -> list[dict[str, Any]]:
    datasets = []
    for key in dataset_keys(file):
        try:
            with hdf5_errors(f"{file.path}: {key!r}"):
                owner, dataset = resolve(file, key)
                layout, filters = (
                    layout_of(owner, dataset),
                    [step.name or f"filter {step.code}" for step in filters_of(dataset)],
                )
                dtype = "text" if h5py.check_string_dtype(layout.dtype) else str(layout.dtype)
                # The stored size of chunks is their sum, and in a bucket each 64 of them would take a request.
                size = dataset.nbytes if file.is_remote and dataset.chunks else dataset.id.get_storage_size()
                stored = {"chunks": dataset.chunks, "filters": filters, "bytes": size}
                datasets.append({"name": f"/{key}", "dtype": dtype, "shape": layout.shape, **stored})
        except H5pressError as error:
            datasets.append({"name": f"/{key}", "error": str(error)})
    return datasets


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else f"{value:,}"


def _column_row(column: dict[str, Any]) -> list[str]:
    facts = [f"{_number(column['min'])} to {_number(column['max'])}"] if "min" in column else []
    facts += [f"{column[name]:,} {word}" for name, word in (("nans", "NaN"), ("missing", "None")) if column.get(name)]
    lengths = " / ".join(map(_number, column.get("lengths", {}).values()))
    lengths = lengths and f"{lengths} {column['length_unit']}"
    return [column["name"], column["type"], size_text(column["bytes"]), ", ".join(facts), lengths]


def _limited(rows: list[list[str]]) -> list[list[str]]:
    more = [f"and {len(rows) - _MOST_ROWS:,} more; h5press show --json lists all"] + [""] * (len(rows[0]) - 1)
    return rows if len(rows) <= _MOST_ROWS + 1 else [*rows[:_MOST_ROWS], more]


def _provenance_rows(made: dict[str, Any], prefix: str = "") -> Iterator[list[str]]:
    """Those of the packs upstream follow, each under its name."""
    facts = {name: made[name] for name in ("digest", "source", "transform", "commit") if prefix}
    facts |= {**made["options"], "tokenizer's fingerprint": made["tokenizer"]}
    yield from (
        [prefix + name, value if isinstance(value, str) else json.dumps(value)]
        for name, value in facts.items()
        if value not in (None, "")
    )
    for upstream in made["upstream"]:
        yield from _provenance_rows(upstream, f"{made['source']}: ")


def sections(report: dict[str, Any]) -> list[Section]:
    facts = {"file": report["path"], "size": size_text(report["bytes"])}
    if "datasets" in report:
        rows = [
            [d["name"], d["error"], "", "", ""]
            if "error" in d
            else [
                d["name"],
                d["dtype"],
                str(d["shape"]),
                size_text(d["bytes"]),
                " ".join([str(d["chunks"] or ""), *d["filters"]]),
            ]
            for d in report["datasets"]
        ]
        return [
            Section("", [], list(map(list, facts.items()))),
            Section("Datasets", ["name", "dtype", "shape", "stored", "chunks"], rows),
        ]
    facts |= {name: _number(report[name]) for name in ("shards", "rows") if name in report}
    facts |= {
        name: report[name]
        for name in ("digest", "created", "source", "transform", "commit", "compression")
        if report[name]
    }
    header = ["name", "type", "size", "values", "lengths (min / p50 / p90 / p99 / max)"]
    found = [
        Section("", [], list(map(list, facts.items()))),
        Section("Columns", header, _limited(list(map(_column_row, report["columns"])))),
    ]
    for column in report["columns"]:
        if counts := [[name, _number(count)] for name, count in column.get("counts", {}).items()]:
            found.append(Section(f"Rows by {column['name']}", [column["name"], "rows"], _limited(counts)))
            found[-1].rows.extend(
                [["with content in several", _number(column["shared"])]] if column.get("shared") else []
            )
    if made := list(_provenance_rows(report["provenance"])):
        found.append(Section("Made with", [], made))
    if skipped := [[row["where"], row["cause"]] for row in report["skipped"]]:
        found.append(Section(f"Skipped rows ({len(skipped):,})", ["input", "cause"], _limited(skipped)))
    return found


def printable(text: str) -> str:
    """One line, with no control characters for a terminal or a CI runner to act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def as_text(found: list[Section]) -> str:
    blocks = []
    for section in found:
        rows = [list(map(printable, row)) for row in ([section.header] if section.header else []) + section.rows]
        widths = [min(60, max(map(len, column))) for column in zip(*rows)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
        blocks.append(
            "\n".join([printable(section.title), *(f"  {line}" for line in lines)] if section.title else lines)
        )
    return "\n\n".join(blocks)


def markdown_text(text: str) -> str:
    """Character references show as text in every Markdown dialect, and start no markup or automatic link."""
    return re.sub(
        r"""[\\`*_{}\[\]()<>#+!|~&"':@$=]|(?<=www)\.|^-""", lambda found: f"&#{ord(found[0])};", printable(text)
    )


def as_markdown(found: list[Section]) -> str:
    blocks = []
    for section in found:
        header = section.header or [" "] * 2
        rows = [map(markdown_text, header), ["---"] * len(header), *(map(markdown_text, row) for row in section.rows)]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        blocks.append(f"### {markdown_text(section.title)}\n\n{table}" if section.title else table)
    return "\n\n".join(blocks)


def age_text(seconds: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= pair[0]), (1, "s"))
    return f"{int(seconds // size)} {unit}"


def state_text(state: str, stale_rows: int) -> str:
    return f"{state}, {counted(stale_rows, 'row')}" if stale_rows else state


def outcome_text(summary: dict[str, Any]) -> str:
    if summary["dry_run"]:
        return "would be written" if summary["changed"] else "unchanged"
    if not summary["written"]:
        return "unchanged"
    return "written again, with the same rows" if summary["digest"] == summary["previous_digest"] else "written"


def _size_change(summary: dict[str, Any]) -> str:
    now, before = size_text(summary["bytes"]), summary["previous_bytes"]
    return f"{now} (it was {size_text(before)})" if before and size_text(before) != now else now


def summary_section(summary: dict[str, Any]) -> Section:
    """What a run did, from its summary as JSON."""
    verb = "would be " if summary["dry_run"] else ""
    causes = {"filtered": "by the transform", "repeats": "by `unique`", "excluded": "by `exclude`"}
    dropped = ", ".join(f"{summary[name]:,} {cause}" for name, cause in causes.items() if summary[name])
    rows = [
        ["source", summary["source"]] if summary["source"] else [],
        [
            "rows",
            "{rows:,} ({evaluated:,} {0}evaluated, {reused:,} reused, {skipped:,} skipped)".format(verb, **summary),
        ],
        ["dropped", dropped] if dropped else [],
        *([["size", _size_change(summary)], ["digest", summary["digest"]]] if summary["digest"] else []),
        [
            "time",
            ", ".join(
                f"{stage} {seconds:.2f} s"
                for stage, seconds in summary["seconds"].items()
                if seconds or stage == "plan"
            ),
        ],
        *(["note", note] for note in summary["notes"]),
        *_limited([["skipped", f"{row['where']}: {row['cause']}"] for row in summary["skipped_rows"]] or [[]]),
    ]
    return Section(f"{os.path.basename(summary['path'])}: {outcome_text(summary)}", [], [row for row in rows if row])


def summary_line(summary: dict[str, Any]) -> str:
    section = summary_section({**summary, "notes": [], "skipped_rows": []})
    return printable("; ".join([section.title, *map(" ".join, section.rows)]))
