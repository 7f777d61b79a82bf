"""What a run leaves in the Prefect UI: its report, its summary, its event, and a link to Dask's dashboard."""

import logging
import re

from prefect.artifacts import Artifact, create_link_artifact, create_markdown_artifact
from prefect.events import emit_event

from h5press.api.diff import compare
from h5press.api.report import Section, as_markdown, describe, markdown_text, sections, summary_section
from h5press.api.samples import samples
from h5press.format.opening import open_pack
from h5press.packing.job import Job, Summary

SUMMARY_DESCRIPTION = "Summary, as h5press pack --json prints it"
_MOST_COMPARED_BYTES, _MOST_SKIPPED = 256 << 20, 1000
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
    if job.previous and summary.changed:
        has_keys = job.previous.has_keys and table.has_keys
        is_small = summary.bytes < _MOST_COMPARED_BYTES
        lines = [f"{job.previous.schema.length:,} rows became {summary.rows:,}. h5press diff names them."]
        if has_keys or is_small:
            lines = compare(job.previous, table, by_fingerprint=not is_small).lines()
        found.append(Section("Since the last version", ["change"], [[line] for line in lines]))
    blocks = [as_markdown([*found, *sections(describe(summary.path))])]
    for name, shown in samples(table, 6):
        if pictures := [sample for sample in shown if sample.picture]:  # text stays out: it is the files' content
            images = " | ".join(f"![sample]({sample.picture})" for sample in pictures)
            captions = " | ".join(markdown_text(sample.caption) for sample in pictures)
            blocks.append(
                f"### Samples of {markdown_text(name)}\n\n| {captions} |\n{'|---' * len(pictures)}|\n| {images} |"
            )
    return "\n\n".join(blocks)


def publish_report(job: Job, summary: Summary) -> None:
    key = re.sub("[^a-z0-9]+", "-", job.output.stem.lower()).strip("-") or "pack"
    try:
        create_markdown_artifact(_report(job, summary), f"{key}-report", "Report")
    except Exception as error:  # the file is published by now, so the run has not failed
        log.warning("The report could not be made: %s", error)
    data = {**summary.to_json(), "skipped_rows": summary.skipped_rows[:_MOST_SKIPPED]}
    Artifact(type="result", data=data, description=SUMMARY_DESCRIPTION).create()
