"""Queries about a project's published generations."""

from pathlib import Path

from watchbill.catalog.generation import Generation
from watchbill.errors import RequestError
from watchbill.queries import team_views
from watchbill.queries.id_resolution import find_generation
from watchbill.queries.views import GenerationView
from watchbill.runtime.registry import LocalContext, Query, register_handler


class ListGenerations(Query[list[GenerationView]], frozen=True):
    """A query for the generations of the project at `project_root`, or of the built-in team, newest first."""

    project_root: Path | None


@register_handler(ListGenerations)
def list_generations(context: LocalContext, request: ListGenerations) -> list[GenerationView]:
    root = request.project_root
    return team_views.list_generations(context.records, str(root.resolve()) if root else "")


class GetGeneration(Query[Generation], frozen=True):
    hash_prefix: str


@register_handler(GetGeneration)
def get_generation(context: LocalContext, request: GetGeneration) -> Generation:
    return find_generation(context.records, request.hash_prefix)


class GetRecentGeneration(Query[Generation], frozen=True):
    """A query for a project's generation by `index`: 0 is the current one, 1 the previous one, and so on."""

    project_root: Path | None
    index: int


@register_handler(GetRecentGeneration)
def get_recent_generation(context: LocalContext, request: GetRecentGeneration) -> Generation:
    # A run with a slow checkout records its generation after a newer one may have become current.
    generations = sorted(
        list_generations(context, ListGenerations(request.project_root)), key=lambda view: not view.current
    )
    if len(generations) <= request.index:
        raise RequestError(
            "NOT_FOUND",
            f"the project has too few generations ({len(generations)}); `watchbill compile` publishes one",
        )
    return find_generation(context.records, generations[request.index].generation)
