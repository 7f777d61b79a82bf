"""The report as one self-contained HTML page."""

import os
from importlib.resources import files

import jinja2

from h5press.api.report import describe, sections
from h5press.api.samples import samples
from h5press.format.opening import open_pack
from h5press.storage.files import StrPath


def _template() -> str:
    return (files("h5press.api") / "page.html").read_text("utf-8")


def is_page(path: StrPath) -> bool:
    """Whether `as_html` wrote this file."""
    head = _template().partition("{")[0].encode()
    with open(path, "rb") as file:
        return file.read(len(head)) == head


def as_html(path: StrPath) -> str:
    report = describe(path)
    histograms = [
        (f"{column['name']}: {what}", column[key])
        for column in report.get("columns", ())[:50]
        for key, what in (("histogram", "values"), ("length_histogram", "lengths"))
        if key in column
    ]
    template = jinja2.Environment(autoescape=True).from_string(_template())
    shown = list(samples(open_pack(path), 8)) if "columns" in report else []
    return template.render(
        title=os.path.basename(os.path.normpath(path)), sections=sections(report), histograms=histograms, samples=shown
    )
