"""The commands that run flows."""

import asyncio
import logging
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from h5press.api.head_start import HeadStart
from h5press.api.report import Section, as_markdown, as_text, summary_line, summary_section
from h5press.cli.arguments import given_options, parse_value
from h5press.cli.outcome import Outcome, say, stdout_for_results, wrong_usage
from h5press.errors import RecipeError
from h5press.flows.passwords import entrance
from h5press.flows.server import Server, configured_url, connected, may_be_configured
from h5press.garbage import loading_for_good
from h5press.packing.chains import chain_of
from h5press.packing.job import Summary
from h5press.recipe import Recipe, anchor_paths, is_recipe_file


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def _quiet_runs() -> None:
    """Prefect's console log repeats each error with a traceback. The run's log in the UI keeps everything."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")


def _patient_runs() -> None:
    """Prefect tries again after a 502 or a 503, but not after a proxy's 504."""
    os.environ.setdefault("PREFECT_CLIENT_RETRY_EXTRA_CODES", "504")


def _recipes_of(arguments: Namespace) -> list[Recipe]:
    """One that another builds on comes before it, so that it is built with the flags."""
    options, paths = given_options(arguments), arguments.paths
    if all(map(is_recipe_file, paths)):
        named = [{"file": path} for path in dict.fromkeys(map(os.path.abspath, paths))]
    elif is_recipe_file(paths[0]) and len(paths) == 2:
        named = [{"file": os.path.abspath(paths[0]), "output": paths[1]}]
    elif len(paths) == (1 if "arrays" in options else 2):
        named = [dict(zip(("output", "source"), reversed(paths)))]
    else:
        hint = " Put a glob in quotes, so that the shell does not expand it." * (len(paths) > 2)
        raise RecipeError(f"pack takes SOURCE and OUTPUT, or RECIPE.yaml, or several recipes.{hint}")
    if named[1:] and "output" in options:
        raise RecipeError("Several recipes cannot have one --output.")
    recipes = [Recipe.of(anchor_paths(Recipe.of(options | own).given(), Path.cwd())) for own in named]
    return sorted(recipes, key=lambda recipe: len(chain_of(recipe)))  # which finds a mistake before a server is started


def _pack_all(recipes: list[Recipe]) -> list[Summary]:
    """A configured server is told of every run. One of our own is started only once there is work."""
    with loading_for_good():
        has_server = may_be_configured() and bool(configured_url())
    with ExitStack() as stack:
        ahead, summaries, servers = stack.enter_context(HeadStart()), list[Summary](), list[Server]()

        def start_server(news: str) -> None:
            say(news)
            if not (servers or has_server):
                servers.append(Server(None))
                stack.callback(servers[0].stop)

        @stack.callback
        def report_upstream() -> None:
            """They are published, even if a later one has failed."""
            for summary in ahead.upstream:
                say(summary_line(summary.to_json()))

        for recipe in () if has_server else recipes:
            if (summary := ahead.settle(recipe, start_server)) is None:
                start_server("Starting a Prefect server, to record the run.")
                break
            summaries.append(summary)
        if left := recipes[len(summaries) :]:
            with loading_for_good():
                from h5press.flows.graphs import pack as pack_flow
                from h5press.flows.runs import carrying_on
                from h5press.flows.triggering import server_errors

            with connected(starting=next(iter(servers), None)), server_errors(), carrying_on(ahead):
                summaries += map(pack_flow, left)
        return summaries


def pack(arguments: Namespace) -> Outcome:
    with wrong_usage():
        recipes = _recipes_of(arguments)
    _quiet_runs()
    _patient_runs()
    logging.getLogger("h5press").addHandler(_Stderr(logging.WARNING))
    with _ci_failure(), stdout_for_results():
        summaries = [summary.to_json() for summary in _pack_all(recipes)]
    outcomes = list(map(_finished, summaries))
    return Outcome(summaries, "\n\n".join(outcome.text for outcome in outcomes)) if outcomes[1:] else outcomes[0]


def serve(arguments: Namespace) -> Outcome:
    _patient_runs()
    from prefect.settings import get_current_settings

    from h5press.flows import serving
    from h5press.flows.overview import Overview
    from h5press.flows.triggering import server_errors

    with wrong_usage():
        deployments = serving.deployments_of(arguments.recipes)
    with suppress(KeyboardInterrupt), connected(arguments.port) as server, server_errors():
        address = entrance(server.address, server.password) if server else get_current_settings().ui_url
        names = serving.deployment_names(arguments.recipes)
        overview = Overview(dict(zip(names, arguments.recipes)))
        overview_address = f"{(address or '').rstrip('/')}{overview.create()}"
        banner = f"Serving {', '.join(names)}. The UI is at {address}\nThe state of each pack is at {overview_address}"
        banner += f"\nStart a run with: h5press trigger {shlex.quote(names[0])}"
        if server and arguments.port != 4200:
            banner = banner.replace("h5press trigger", f"PREFECT_API_URL={server.address}/api h5press trigger")
        if server and server.password_file:
            banner += f"\nThose links log you in for a day. The password is in {server.password_file}"
        for warning in serving.missing_sources(arguments.recipes):
            say(warning)
        serving.ensure_crash_automation()
        _quiet_runs()  # this process has set up its own log by now
        outcome = Outcome({"ui": address, "overview": overview_address, "deployments": names}, banner)
        with overview.kept_current():
            asyncio.run(serving.serve(deployments, lambda: outcome.print(arguments.json)))
    return Outcome({"stopped": True}, "Stopped.")


def trigger(arguments: Namespace) -> Outcome:
    with wrong_usage():
        pairs = [pair.partition("=") for pair in arguments.set]
        if not all(equals for _, equals, _ in pairs):
            raise RecipeError("--set takes KEY=VALUE, as in --set size=224.")
        overrides = {(name := key.replace("-", "_")): parse_value(name, text) for key, _, text in pairs}
        overrides |= {"expect_commit": arguments.expect_commit} if arguments.expect_commit is not None else {}
        overrides = Recipe.of(overrides).given()
    _quiet_runs()
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "2")
    from h5press.flows import triggering

    with _ci_failure():
        result = triggering.trigger(arguments.name, overrides, arguments.timeout, arguments.start_timeout, say)
    return _finished(result) if "rows" in result else Outcome(result, f"Completed: {result['url']}")


def _finished(summary: dict[str, Any]) -> Outcome:
    section = summary_section(summary)
    section.rows.extend([["run", summary["url"]]] if "url" in summary else [])
    _append_for_github("GITHUB_STEP_SUMMARY", as_markdown([section]))
    outputs = {"digest": summary["digest"] or "", "rows": summary["rows"], "changed": str(summary["changed"]).lower()}
    _append_for_github("GITHUB_OUTPUT", "\n".join(f"{name}={value}" for name, value in outputs.items()))
    return Outcome(summary, as_text([section]))


@contextmanager
def _ci_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = [[line] for line in str(error).splitlines()[:40]]
        _append_for_github("GITHUB_STEP_SUMMARY", as_markdown([Section("h5press failed", ["cause"], lines)]))
        raise


def _append_for_github(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{text}\n")
