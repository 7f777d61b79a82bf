"""How a version was made, in a form that others may see."""

import os
import re
from collections.abc import Mapping
from typing import Any

from h5press.packing.job import Job
from h5press.packing.plan.rule import CODE
from h5press.recipe import MASK, SECRET_NAME, Recipe

_OF_THE_RUN = """file source output exists resume dry_run num_workers cluster schedule verify_schedule timezone notify
    expect_commit user_attrs""".split()  # noqa: SIM905
_MOST_ITEMS, _MOST_CHARACTERS, _MOST_DEPTH = 100, 300, 6
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=[?&;])([\w.-]+=)[^&;\s]*")


def as_recorded(job: Job, value: Any, depth: int = 0) -> Any:
    """Short, without secrets or absolute paths, and with only the type of what JSON cannot hold."""
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        text = os.path.relpath(text, job.base_folder) if os.path.isabs(text) else text
        text = _SECRET_IN_URL.sub(lambda found: f"{found[1] or ''}{MASK}", text) if "://" in text else text
        return text[:_MOST_CHARACTERS] + "..." * (len(text) > _MOST_CHARACTERS)
    if isinstance(value, Mapping) and depth < _MOST_DEPTH:
        items = list(value.items())[:_MOST_ITEMS]
        return {
            str(name): MASK if SECRET_NAME.search(str(name)) else as_recorded(job, item, depth + 1)
            for name, item in items
        }
    if isinstance(value, list | tuple) and depth < _MOST_DEPTH:
        return [as_recorded(job, item, depth + 1) for item in value[:_MOST_ITEMS]] + ["..."] * (
            len(value) > _MOST_ITEMS
        )
    return value if type(value) in (int, float, bool, type(None)) else f"<{type(value).__name__}>"


def provenance_of(job: Job, rule: Mapping[str, str]) -> dict[str, Any]:
    given = (pair for pair in job.recipe.given().items() if pair[0] not in _OF_THE_RUN)
    options = {name: as_recorded(job, value) for name, value in given if value != Recipe.model_fields[name].default}
    return {"options": options, "code": rule[CODE], "upstream": job.source.upstream}
