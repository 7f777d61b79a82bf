"""What a run leaves in the Prefect UI: its report, its summary, its event, and a link to Dask's dashboard."""

import logging
from typing import Any

from prefect.artifacts import Artifact, create_link_artifact, create_markdown_artifact
from prefect.events import emit_event

from h5press.api.diff import compare
from h5press.api.report import (
    Section,
    as_markdown,
    describe,
    markdown_text,
    outcome_text,
    sections,
    size_text,
    summary_section,
)
from h5press.api.viewer.cards import Card, CardMaker
from h5press.api.viewer.choosing import typical_rows
from h5press.format.opening import open_pack
from h5press.format.table import Table
from h5press.packing.job import Job, Summary
from h5press.tasks.names import artifact_key, pack_name
from h5press.words import counted

_MOST_COMPARED_BYTES, _MOST_SKIPPED = 256 << 20, 1000
_SAMPLES, _SAMPLE_COLUMNS, _SAMPLE_SIDE, _SAMPLE_CHARACTERS = 6, 8, 96, 200
log = logging.getLogger("h5press")


def link_dashboard(job: Job) -> None:
    if job.cluster and job.cluster.dashboard:
        create_link_artifact(job.cluster.dashboard, "Dask dashboard", description="The cluster that runs this pack")


def announce_version(job: Job, summary: Summary) -> None:
    resource = {"prefect.resource.id": f"h5press.pack.{summary.path}", "prefect.resource.name": job.output.stem}
    payload = {name: getattr(summary, name) for name in ("path", "digest", "previous_digest", "rows", "bytes")}
    emit_event("h5press.pack.published", resource, payload=payload)


def _report(job: Job, summary: Summary) -> str:
    found = [summary_section({**summary.to_json(), "skipped_rows": []})]
    if summary.dry_run or job.recipe.exists == "skip":
        return as_markdown(found)
    table = open_pack(summary.path)
    if job.previous and summary.written:
        has_keys = job.previous.has_keys and table.has_keys
        is_small = summary.bytes < _MOST_COMPARED_BYTES
        lines = [f"{counted(job.previous.schema.length, 'row')} became {summary.rows:,}. h5press diff names them."]
        if has_keys or is_small:
            lines = compare(job.previous, table, by_fingerprint=not is_small).lines()
        found.append(Section("Since the last version", ["change"], [[line] for line in lines]))
    blocks = [as_markdown([*found, *sections(describe(summary.path))])]
    if job.recipe.samples and not _forbids_samples(table.provenance["upstream"]):
        blocks.append(_samples(table))
    return "\n\n".join(blocks)


def _forbids_samples(upstream: list[dict[str, Any]]) -> bool:
    return any(made["options"].get("samples") is False or _forbids_samples(made["upstream"]) for made in upstream)


def _samples(table: Table) -> str:
    def cells(card: Card) -> list[str]:
        shown = (
            " ".join(f"![sample]({picture.address})" for picture in field.pictures)
            or markdown_text(" ".join(field.in_short(_SAMPLE_CHARACTERS).split()))
            for field in card.fields
        )
        return [f"{card.row:,}", *shown]

    names = list(table.schema.columns)[:_SAMPLE_COLUMNS]
    rows = typical_rows(table, _SAMPLES)[:_SAMPLES]
    cards = CardMaker(table, names, _SAMPLE_SIDE).cards(sorted(rows))
    lines = [["row", *map(markdown_text, names)], ["---"] * (len(names) + 1), *map(cells, cards)]
    return "### Samples\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish_report(job: Job, summary: Summary) -> None:
    """The summaries of the runs that published share a key, and so are the pack's history."""
    data = {**summary.to_json(), "skipped_rows": summary.skipped_rows[:_MOST_SKIPPED]}
    name, outcome = pack_name(summary.path), outcome_text(data)
    facts = f"{name}: {outcome}, {counted(summary.rows, 'row')}" + f", {size_text(summary.bytes)}" * (
        not summary.dry_run
    )
    description = markdown_text(f"Dry run of {facts}" if summary.dry_run else facts)
    try:
        key = artifact_key(summary.path, "dry-run" if summary.dry_run else "report")
        create_markdown_artifact(_report(job, summary), key, description)
    except Exception as error:  # the file is published by now, so the run has not failed
        log.warning("The report could not be made: %s", error)
    history = artifact_key(summary.path, "summary") if summary.written else None
    Artifact(type="result", key=history, data=data, description=f"{description}. As JSON.").create()
