"""The commands that look at files, and need no Prefect."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import h5press
from h5press.api.report import Section, age_text, as_text, describe, sections, size_text, state_text
from h5press.cli.outcome import Outcome, stdout_for_results, wrong_usage
from h5press.errors import UsageError, refuse_url
from h5press.format.opening import open_table
from h5press.format.table import Table
from h5press.storage.files import FileRef

_MOST_CHARACTERS = 200


def show(arguments: Namespace) -> Outcome:
    report, table, rows = describe(arguments.path), None, None
    if arguments.rows is not None or arguments.where:
        from h5press.api.viewer.choosing import chosen_rows

        table = open_table(FileRef.to(arguments.path))
        with wrong_usage():
            rows = chosen_rows(table, arguments.rows, arguments.where)
    if arguments.html:
        from h5press.api.viewer.page import as_html, is_page

        refuse_url(arguments.html)
        page = Path(arguments.html)
        if page.is_file() and page.stat().st_size and not is_page(page):
            raise UsageError(f"--html would overwrite {page}, which h5press did not write. Name a new page.")
        page.write_text(as_html(report, table, rows), "utf-8", "backslashreplace")
    return Outcome(report, as_text(sections(report))) if table is None or rows is None else _rows(table, rows)


def _rows(table: Table, rows: list[int]) -> Outcome:
    from h5press.api.viewer.cards import MOST_CHARACTERS, CardMaker

    cards = CardMaker(table, list(table.schema.columns)).cards(rows)
    found = [
        Section(f"row {card.row}", [], [[field.name, field.in_short(_MOST_CHARACTERS)] for field in card.fields])
        for card in cards
    ]
    data = [
        {"row": card.row, "cells": {f.name: f.cut(MOST_CHARACTERS) or f.note for f in card.fields}} for card in cards
    ]
    return Outcome(data, as_text(found) or "No row matches.")


def status(arguments: Namespace) -> Outcome:
    from h5press.api.status import statuses

    with wrong_usage(), stdout_for_results():
        found = statuses(arguments.recipes)
    rows = [
        [
            s.recipe,
            state_text(s.state, s.stale_rows),
            *(["", "", ""] if s.age is None else [age_text(s.age), f"{s.rows:,}", size_text(s.bytes or 0)]),
            " ".join(s.reason.split())[:300],
        ]
        for s in found
    ]
    text = as_text([Section("", ["recipe", "state", "age", "rows", "size", ""], rows)])
    return Outcome(list(map(asdict, found)), text, all(s.state == "current" for s in found))


def verify(arguments: Namespace) -> Outcome:
    result = h5press.verify(arguments.path)
    return Outcome(result.to_json(), str(result), result.ok)


def diff(arguments: Namespace) -> Outcome:
    difference = h5press.diff(arguments.a, arguments.b)
    return Outcome(difference.to_json(), "\n".join(difference.lines()))


def versions(arguments: Namespace) -> Outcome:
    for digest, pinned in ((arguments.pin, True), (arguments.unpin, False)):
        if digest is not None:
            h5press.pin(arguments.path, digest or None, pinned)
    found = h5press.versions(arguments.path)
    rows = [
        [
            (v.digest or "")[:12],
            v.created,
            f"{v.rows:,}",
            size_text(v.bytes),
            " ".join(["current"] * v.current + ["pinned"] * v.pinned),
        ]
        for v in found
    ]
    return Outcome(list(map(asdict, found)), as_text([Section("", ["digest", "created", "rows", "size", ""], rows)]))


def rollback(arguments: Namespace) -> Outcome:
    version = h5press.rollback(arguments.path, arguments.digest)
    return Outcome(
        asdict(version), f"{arguments.path} is now version {(version.digest or '')[:12]}, of {version.created}."
    )
