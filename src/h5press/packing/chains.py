"""A recipe whose source is another recipe reads that one's output."""

import os
from pathlib import Path

from h5press.errors import RecipeError
from h5press.recipe import Recipe, is_recipe_file
from h5press.sources.base import shown_path


def _source_file(resolved: Recipe) -> str | None:
    """Its source, if that is a recipe."""
    source = resolved.source
    return source if source and is_recipe_file(source) and os.path.isfile(source) else None


def chain_of(recipe: Recipe) -> list[Recipe]:
    """The recipes that it builds on, from the first, and then itself. All are resolved."""
    chain = [recipe.resolved()]
    while source := _source_file(chain[0]):
        files = [os.path.realpath(later.file) for later in reversed(chain) if later.file]
        if (real := os.path.realpath(source)) in files:
            cycle = " -> ".join(map(shown_path, [*files[files.index(real) :], real]))
            raise RecipeError(f"The recipes name each other as their source: {cycle}. Give one of them data.")
        chain.insert(0, Recipe(file=source).resolved())
    return chain


def upstream_of(recipe: Recipe) -> Recipe | None:
    """What to run first. A dry run stays one."""
    *before, own = chain_of(recipe)
    if not before:
        return None
    return Recipe(file=before[-1].file, dry_run=True) if own.dry_run else Recipe(file=before[-1].file)


def ready_to_run(recipe: Recipe) -> Recipe:
    """Resolved, with the output upstream as its source. Rows that are not shown upstream are not here."""
    *before, own = chain_of(recipe)
    if not before:
        return own
    output = str(before[-1].output)
    if own.output == output:
        raise RecipeError(f"{shown_path(str(own.source))} has the same output, {Path(output).name}. Name another.")
    private = {} if all(earlier.samples for earlier in before) else {"samples": False}
    return own.model_copy(update={"source": output.rstrip("/"), **private})
