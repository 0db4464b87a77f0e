"""Validation of each model's reasoning effort against its backend, which the catalog cannot import."""

import os
from collections.abc import Iterator

from watchbill.catalog.generation import Model, RoleConfig
from watchbill.catalog.live_settings import choose_backend
from watchbill.catalog.project import Project
from watchbill.catalog.settings import DEFAULT_EXECUTABLES
from watchbill.errors import RequestError
from watchbill.graphs.backend_specs import build_backend_specs, find_installed_backend
from watchbill.graphs.plan import iterate_tasks
from watchbill.graphs.planner import PlanResult
from watchbill.parsing.diagnostics import Diagnostic
from watchbill.parsing.document import Document, KeyPath

_EMPTY_ROLE_CONFIG = RoleConfig(persona="", tools=())


def validate_efforts(project: Project, plan_result: PlanResult | None = None) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each unsupported reasoning effort in `project`, and in the tasks of
    `plan_result`, which may also override an agent's backend.
    """
    specs = build_backend_specs(project)
    for document, key_path, name, model, backend in _iter_effort_settings(project, plan_result):
        backend = (
            backend or project.settings.backend or (find_installed_backend(specs, os.environ) or [None])[0]
        )
        # If no backend is installed, the effort is invalid only if every candidate backend rejects it.
        backend_types = [
            specs[backend_name].type
            for backend_name in ([backend] if backend else DEFAULT_EXECUTABLES)
            if backend_name in specs
        ]
        errors = [
            error
            for backend_type in backend_types
            if (error := _find_effort_error(backend_type, name, model))
        ]
        if errors and len(errors) == len(backend_types):
            yield document.build_diagnostic(key_path, errors[0].code, errors[0].message)


def _iter_effort_settings(
    project: Project, plan_result: PlanResult | None
) -> Iterator[tuple[Document, KeyPath, str, Model, str | None]]:
    """Yield the document, key path, agent or route name, model and backend (None for the default) of each
    effort setting in `project` and `plan_result`.
    """
    tasks = iterate_tasks(plan_result.plan.tasks if plan_result else ())
    for (name, model), setting in plan_result.effort_settings.items() if plan_result else ():
        yield setting.document, (*setting.key_path, "reasoning_effort"), name, model, model.provider
    live_settings, agents = project.live_settings, project.generation.agents
    backend_overrides = dict.fromkeys(
        (task.target, task.backend) for task in tasks if task.backend and not task.model
    )
    for name, backend in (*((name, None) for name in agents), *backend_overrides):
        model = live_settings.get_model(agents[name])
        key_path: KeyPath
        if model.reasoning_effort and live_settings.is_enabled(agents[name]):
            if name in live_settings.agents and live_settings.agents[name].model:
                document, key_path = project.document, ("agents", name, "model")
            else:
                document, key_path = project.sources[name].document, ("child", "model")
            selected_backend = backend or choose_backend(agents[name], model, live_settings.backends, None)
            yield document, (*key_path, "reasoning_effort"), name, model, selected_backend
    for route, effort in live_settings.worker_efforts.items():
        if route != "current":
            provider, _, model_name = route.partition("/")
            model = Model(provider=provider, model=model_name, reasoning_effort=effort)
            yield project.document, ("worker_efforts", route), route, model, provider


def _find_effort_error(backend_type: str, name: str, model: Model) -> RequestError | None:
    # Slow to import, and most projects set no effort.
    from watchbill.backends.registry import BACKENDS

    try:
        # A sandbox can enforce every role config, so only the model is validated.
        BACKENDS[backend_type].validate_role_config(name, _EMPTY_ROLE_CONFIG, model, sandbox=True)
    except RequestError as error:
        return error
    return None
