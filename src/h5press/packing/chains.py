"""A recipe whose source is another recipe reads that one's output."""

import os
from pathlib import Path

from h5press.errors import RecipeError
from h5press.recipe import Recipe, is_recipe_file
from h5press.sources.base import shown_path


def chain_of(recipe: Recipe) -> list[Recipe]:
    """The recipes that it builds on, from the first, and then itself. All are resolved."""
    chain = [recipe.resolved()]
    while (source := chain[0].source) and is_recipe_file(source) and os.path.isfile(source):
        files = [os.path.realpath(later.file) for later in reversed(chain) if later.file]
        if (real := os.path.realpath(source)) in files:
            cycle = " -> ".join(map(shown_path, [*files[files.index(real) :], real]))
            raise RecipeError(f"The recipes name each other as their source: {cycle}. Give one of them data.")
        chain.insert(0, Recipe(file=source).resolved())
    return chain


def upstream_of(recipe: Recipe) -> Recipe | None:
    """What to run first. A dry run stays one."""
    chain = chain_of(recipe)
    return (
        Recipe.of({"file": chain[-2].file, **({"dry_run": True} if chain[-1].dry_run else {})}) if chain[1:] else None
    )


def ready_to_run(recipe: Recipe) -> Recipe:
    *before, own = chain_of(recipe)
    if not before:
        return own
    if own.output == before[-1].output:
        raise RecipeError(
            f"{shown_path(own.source or '')} has the same output, {Path(own.output or '').name}. Name another."
        )
    return own.model_copy(update={"source": str(before[-1].output).rstrip("/")})
