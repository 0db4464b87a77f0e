"""Checks, before a run starts, that its agents' backends and workers can execute the run.

The sandbox and git modules are slow to import, so they are imported only for a run that needs them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from watchbill.backends.registry import BACKENDS
from watchbill.catalog.generation import Agent, Model, RoleConfig
from watchbill.catalog.live_settings import choose_backend
from watchbill.catalog.project import Project
from watchbill.core.model.run import RunRepository
from watchbill.core.model.run_context import DEFAULT_MAX_DEPTH
from watchbill.errors import RequestError
from watchbill.graphs.fallback_rules import find_added_access
from watchbill.graphs.plan import Plan, iterate_tasks
from watchbill.home import Home


def add_worker_requirements(
    project: Project, plan: Plan, checkout: RunRepository | None
) -> tuple[Plan, RunRepository | None]:
    remote_agents = [
        (agent, role_config, label)
        for agent, role_config, _, _, label in _iter_reachable_agents(project, plan)
        if label
    ]
    labels = {label for *_, label in remote_agents} | {
        task.runs_on for task in iterate_tasks(plan.tasks) if task.runs_on
    }
    if not labels:
        return plan, checkout
    if checkout:
        from watchbill.git.remote_transfer import find_remote_url
        from watchbill.git.repository import Repository

        url = find_remote_url(Repository(checkout.git_dir, checkout.root, checkout.prefix), checkout.base)
        checkout = replace(checkout, remote=url)
    elif writers := [agent.id for agent, role_config, _ in remote_agents if role_config.can_write]:
        raise RequestError(
            "NO_WAY_BACK",
            f"{writers[0]} writes on a worker, which returns changes only through git; "
            f"use a graph or a mission "
            "with `isolation: worktree` in a repository that has a remote, or remove runsOn",
        )
    return replace(plan, labels=tuple(sorted(labels)), agents_on_workers=bool(remote_agents)), checkout


def has_sandboxed_agents(project: Project, plan: Plan) -> bool:
    names = (
        explicit_backend or choose_backend(agent, model, plan.backends, plan.default_backend)
        for agent, _, explicit_backend, model, label in _iter_candidates(project, plan)
        if not label
    )
    return plan.sandbox and any(name and BACKENDS[plan.backends[name].type].is_sandboxed for name in names)


def require_hook_sandbox(project: Project, plan: Plan, env: Mapping[str, str]) -> None:
    """Raise SANDBOX_MISSING if hooks will run with `env` on files that a model of `plan` in `project` wrote,
    and cannot be sandboxed. Hooks run on this machine even for an agent on a worker.
    """
    names = (
        explicit_backend or choose_backend(agent, model, plan.backends, plan.default_backend)
        for agent, _, explicit_backend, model, _ in _iter_reachable_agents(project, plan)
    )
    if plan.sandbox and any(name and plan.backends[name].type != "command" for name in names):
        from watchbill.backends.sandbox import require_builtin_sandbox

        require_builtin_sandbox(env)


def check_backends(home: Home, project: Project, plan: Plan, env: Mapping[str, str]) -> list[str]:
    """Validate every backend that the agents of `plan` or their children in `project` may use, given the
    environment `env` and the location of `home`.

    Return a note if `maxCost` is set and some model has no price.
    """
    unpriced_models, checked_backends = dict[str, None](), set[str]()
    for agent, role_config, explicit_backend, model, label in _iter_candidates(project, plan):
        name = explicit_backend or choose_backend(agent, model, plan.backends, plan.default_backend)
        if name is None:
            # Planning rejects a task with no backend, and a delegation to this agent will be rejected.
            continue
        spec = plan.backends[name]
        backend = BACKENDS[spec.type]
        if name not in checked_backends and not label:  # A worker checks its own programs.
            checked_backends.add(name)
            backend.check_prerequisites(name, spec, {**env, **spec.env}, sandbox=plan.sandbox)
            runs_code = plan.checks or plan.setup or any(task.checks for task in iterate_tasks(plan.tasks))
            if backend.is_sandboxed and plan.sandbox and runs_code:
                from watchbill.backends.sandbox import require_builtin_sandbox

                require_builtin_sandbox(env)
        backend.validate_role_config(agent.id, role_config, model, sandbox=plan.sandbox)
        if backend.is_sandboxed and not label:
            _reject_homes_in_workspace(home, plan, env)
        if not backend.is_priced(replace(model, model=model.model or spec.model)):
            unpriced_models[f"{name} ({model.model})" if model.model else name] = None
    if unpriced_models and (plan.max_cost or any(task.max_cost for task in iterate_tasks(plan.tasks))):
        remediation = "choose a priced model, or set `maxCost: null`"
        return [
            f"maxCost cannot limit this run: there is no price for {', '.join(unpriced_models)}; "
            f"{remediation}"
        ]
    return []


def _reject_homes_in_workspace(home: Home, plan: Plan, env: Mapping[str, str]) -> None:
    """Raise HOME_IN_WORKSPACE if the workspace of `plan` contains `home`, or if `plan` is sandboxed and its
    workspace contains the user's home directory according to `env`.
    """
    from watchbill.backends.sandbox_policy import contains_home

    if home.path.is_relative_to(plan.workspace):
        raise RequestError(
            "HOME_IN_WORKSPACE",
            f"agents could rewrite the ledger, since {home.path} is inside {plan.workspace}; "
            "choose a narrower --workspace, or set WATCHBILL_HOME to a directory outside the workspace",
        )
    if plan.sandbox and contains_home(Path(plan.workspace), env):
        raise RequestError(
            "HOME_IN_WORKSPACE",
            f"agents could read every credential, since your home directory is inside {plan.workspace}; "
            "choose a narrower --workspace",
        )


def _iter_candidates(
    project: Project, plan: Plan
) -> Iterator[tuple[Agent, RoleConfig, str | None, Model, str | None]]:
    """Yield the items of `_iter_reachable_agents` for `project` and `plan`, each followed by an item for each
    `fallback` entry that its agent may use.
    """
    declared_entries: dict[str, dict[Model, None]] = {}
    for task in iterate_tasks(plan.tasks):
        if task.fallback:
            declared_entries.setdefault(task.target, {}).update(dict.fromkeys(task.fallback))
    for agent, role_config, backend, model, label in _iter_reachable_agents(project, plan):
        yield agent, role_config, backend, model, label
        first_backend = backend or choose_backend(agent, model, plan.backends, plan.default_backend)
        for entry in (*declared_entries.get(agent.id, ()), *plan.fallbacks.get(agent.id, ())):
            spec = plan.backends[entry.provider or ""]
            if first_backend and not find_added_access(plan.backends[first_backend], spec):
                yield agent, role_config, entry.provider, entry, label


def _iter_reachable_agents(
    project: Project, plan: Plan
) -> Iterator[tuple[Agent, RoleConfig, str | None, Model, str | None]]:
    """Yield each agent of `project` that `plan` can reach, with its role config, explicit backend, model and
    worker label.
    """
    agents = project.generation.agents
    lead = agents[plan.lead] if plan.lead else None
    level = dict.fromkeys(
        (task.target, task.backend, task.model, task.runs_on)
        for task in iterate_tasks(plan.tasks)
        if task.kind == "agent"
    )
    level |= dict.fromkeys(
        (task.reviewer, None, None, None) for task in iterate_tasks(plan.tasks) if task.reviewer
    )
    # A default reviewer runs where the task's agent does. It may never run, so its children are not
    # validated.
    for name, label in dict.fromkeys(
        (task.default_reviewer, task.runs_on or agents[task.target].runs_on)
        for task in iterate_tasks(plan.tasks)
        if task.default_reviewer
    ):
        if reviewer_config := agents[name].child:
            yield (
                agents[name],
                reviewer_config,
                None,
                project.live_settings.get_model(agents[name]),
                label or agents[name].runs_on,
            )
    depth, visited = 1, set[tuple[str, str | None, Model | None, str | None]]()
    if lead and plan.kind != "graph":
        lead_backend = plan.lead_model.provider if plan.lead_model else None
        level, depth = {(lead.id, lead_backend, plan.lead_model, None): None}, 0
    while level and depth <= (lead.main.max_depth if lead and lead.main else DEFAULT_MAX_DEPTH):
        for name, backend, model, label in level:
            if role_config := (agents[name].main if depth == 0 else None) or agents[name].child:
                agent = agents[name]
                yield (
                    agent,
                    role_config,
                    backend,
                    model or project.live_settings.get_model(agent),
                    label or agent.runs_on,
                )
        visited |= level.keys()
        children = (child for name, *_ in level for child in agents[name].allowed_children)
        level = {
            (child, None, None, None): None
            for child in children
            if (child, None, None, None) not in visited and project.live_settings.is_enabled(agents[child])
        }
        depth += 1
