"""The client interface shared by `Engine` and `connect()`.

Mutations are sent to the engine; queries read the ledger directly.
"""

import asyncio
import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, TypeVar, Unpack

from watchbill.catalog.generation import Generation
from watchbill.core.model.ticket import UNCERTAIN
from watchbill.errors import RequestError, UnavailableError
from watchbill.execution.environment_store import capture_shell_environment
from watchbill.home import Home
from watchbill.ledger.database import Ledger
from watchbill.ledger.errors import DatabaseUnreachableError
from watchbill.queries import (
    generation_queries,
    run_queries,
    schedule_queries,
    session_queries,
    token_queries,
)
from watchbill.queries.disk_inbox import list_disk_items
from watchbill.queries.limits import GetLimits, LimitsView
from watchbill.queries.report import Report
from watchbill.queries.team_views import GroupView, SessionView
from watchbill.queries.usage import GetUsage, UsageReport
from watchbill.queries.views import (
    Explanation,
    GenerationView,
    InboxItem,
    RunSummary,
    RunView,
    ScheduleView,
)
from watchbill.runtime import requests
from watchbill.runtime.delivery_requests import Push
from watchbill.runtime.limit_requests import SetLimit, UnsetLimit
from watchbill.runtime.registry import LocalRequest, ResponseT, execute_local_request
from watchbill.runtime.rework_requests import UNREPEATED_NOTE_PREFIX, Drop, Redo, Reject, TaskRevision
from watchbill.runtime.token_requests import RevokeToken
from watchbill.schedules import recurrence
from watchbill.schedules.schedule import ScheduleTarget

if TYPE_CHECKING:
    from watchbill.catalog.project import Project
    from watchbill.commands.discard import DiscardView
    from watchbill.commands.merge import MergeResult
    from watchbill.commands.submission import GraphSource, LeadRunSource
    from watchbill.queries.amendment_views import AmendmentView
    from watchbill.queries.run_diff import RunDiff

OptionalPath = str | os.PathLike[str] | None
ResultT = TypeVar("ResultT")
_OUTAGE_POLL_SECONDS = 0.25
_MAX_AMENDMENT_ATTEMPTS = 5


class RunOptions(TypedDict, total=False):
    inputs: Mapping[str, str] | None
    key: str | None
    project: OptionalPath
    workspace: OptionalPath
    base: str | None


class Client(ABC):
    """The base class of `Engine` and of the client that `connect()` returns.

    An id argument may be a unique prefix, and a ticket id may be RUN/TASK. A `run` parameter rejects a ticket
    id.
    """

    home: Home
    warn: Callable[[str], None] = logging.getLogger("watchbill").warning
    """The callback for warnings that the operator should see before the call returns."""

    @abstractmethod
    def _get_ledger(self) -> Ledger: ...

    @abstractmethod
    async def send_request(self, request: requests.Request) -> requests.Accepted:
        """Send `request` to the engine and return its response once the change is committed."""

    @abstractmethod
    async def _wait_for_change(self, run: str) -> None:
        """Return when `run` may have changed, ensuring that an engine is executing the run."""

    @abstractmethod
    async def _recheck_run(self, run: str) -> None:
        """Finalize the uncertain tickets of `run` for which evidence now exists."""

    async def perform(self, request: requests.Request) -> str:
        """Execute `request` and return the id of the record that it changed or created."""
        return (await self.send_request(request)).id

    def execute(self, request: LocalRequest[ResponseT]) -> ResponseT:
        """Execute the query or local command `request` in this process, and return its response.

        No engine is started.
        """
        return execute_local_request(request, self.home, self._get_ledger)

    async def run(self, graph: "GraphSource", **options: Unpack[RunOptions]) -> RunView:
        """Submit `graph` with `options`, wait until its run is quiescent, and return the run's view."""
        return await self.wait(await self.submit(graph, **options))

    async def submit(self, graph: "GraphSource | LeadRunSource", **options: Unpack[RunOptions]) -> str:
        """Start a run of `graph` with `options`, and return the run id.

        If a run already has the `key` option, return that run's id.
        """
        from watchbill.commands.preparation import PrepareSubmission
        from watchbill.commands.submission import SubmitOptions

        project, workspace = (
            Path(path) if path else None for path in (options.get("project"), options.get("workspace"))
        )
        submit_options = SubmitOptions(
            env=capture_shell_environment(),
            inputs=options.get("inputs"),
            key=options.get("key"),
            base=options.get("base"),
            project=project,
            workspace=workspace,
        )
        if unknown_keys := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {unknown_keys.pop()!r}")
        prepared = self.execute(PrepareSubmission(graph, submit_options))
        for note in prepared.notes:
            self.warn(note)
        return await self.perform(prepared.request)

    async def start_mission(
        self,
        goal: str,
        *,
        lead: str | None = None,
        checks: Sequence[str] = (),
        wake: float | None = None,
        model: str | None = None,
        isolation: Literal["none", "worktree"] | None = None,
        **options: Unpack[RunOptions],
    ) -> str:
        """Start a mission for `goal` with the agent `lead` and the run `options`, and return the run id.

        `checks` are the commands that verify the mission's result, and `isolation` selects whether the
        mission uses worktrees. `wake` is the lead's wake interval in seconds, and `model` applies to the
        lead.
        """
        from watchbill.commands.submission import LeadRunSource

        return await self.submit(
            LeadRunSource("mission", lead, goal, checks, wake, model, isolation), **options
        )

    async def new_session(
        self, agent: str | None = None, *, model: str | None = None, **options: Unpack[RunOptions]
    ) -> str:
        """Start a chat with `agent`, using `model` and the run `options`, and return its session id.

        No first message is sent.
        """
        from watchbill.commands.submission import LeadRunSource

        run_id = await self.submit(LeadRunSource("chat", agent, model=model), **options)
        return self.execute(session_queries.FindSession(run_id)).id

    async def wait(self, run: str) -> RunView:
        """Return the view of `run` once it is quiescent: ended, paused, or waiting for an operator."""
        run = await self.wait_until_quiescent(run)
        return await self._retry_read_during_outage(partial(self._build_run_view, run))

    async def wait_until_quiescent(self, run: str, on_poll: Callable[[str], None] | None = None) -> str:
        """Wait until `run` is quiescent, and return its ID. `on_poll` is called with the ID after every
        poll.
        """

        async def is_quiescent() -> bool:
            result = self.execute(run_queries.IsRunQuiescent(run))
            if on_poll:
                on_poll(run)
            return result

        run = await self._retry_read_during_outage(partial(self._resolve_and_recheck_run, run))
        while not await self._retry_read_during_outage(is_quiescent):
            await self._wait_for_change(run)
        return run

    async def status(self, run: str) -> RunView:
        return await self._build_run_view(await self._resolve_and_recheck_run(run))

    async def runs(self, limit: int = 20) -> list[RunSummary]:
        return self.execute(run_queries.ListRuns(limit))

    async def why(self, name: str) -> Explanation:
        await self._resolve_and_recheck_run(self.execute(run_queries.ResolveId(name)).run)
        return self.execute(run_queries.ExplainState(name))

    async def inbox(self) -> list[InboxItem]:
        disk_items = list_disk_items(self.home)
        try:
            items = self.execute(run_queries.ListInbox())
            uncertain_runs = {item.run for item in items if item.run and item.state == UNCERTAIN}
            for run_id in uncertain_runs:
                await self._recheck_run(run_id)
            return disk_items + (self.execute(run_queries.ListInbox()) if uncertain_runs else items)
        except UnavailableError:
            if not disk_items:
                raise
            return disk_items  # With no engine running, SQLite needs free space even to read.

    async def pause(self, run: str) -> str:
        """Start no more tickets of `run`, let its current turns finish, and return its id."""
        return await self.perform(requests.Pause.from_arguments(id=run))

    async def stop(self, run: str) -> str:
        """Stop `run` and return its id once all of its processes have exited."""
        return await self.wait_until_quiescent(await self.perform(requests.Stop.from_arguments(id=run)))

    async def resume(
        self,
        run: str,
        *,
        max_cost: float | None = None,
        max_tokens: int | None = None,
        refresh_env: bool = False,
    ) -> str:
        env = capture_shell_environment() if refresh_env else None
        return await self._perform_with_warnings(
            requests.Resume.from_arguments(id=run, max_cost=max_cost, max_tokens=max_tokens, env=env)
        )

    async def retry(self, name: str, *, refresh_env: bool = False) -> str:
        """Retry the failed ticket `name`, or all failed tickets if `name` is a run. Return the run id.

        `refresh_env` replaces the run's saved environment with the current shell environment.
        """
        env = capture_shell_environment() if refresh_env else None
        return await self._perform_with_warnings(requests.Retry.from_arguments(id=name, env=env))

    async def resolve(
        self, name: str, action: str, *, output: object = ..., reason: str | None = None
    ) -> str:
        """Apply `action` to the `uncertain` or `needs_human` ticket `name`, and return the run id.

        If `name` is a run, apply `action` to all of its uncertain tickets. With `accept`, `output` is the
        value to store for a task that has an `output` schema. `reason` explains a `fail`.
        """
        try:
            output_json = None if output is ... else json.dumps(output)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError("INVALID_OUTPUT", f"`output` is not JSON data ({error}); correct it") from None
        request = requests.Resolve.from_arguments(
            id=name, action=action, output_json=output_json, reason=reason
        )
        return await self.perform(request)

    async def approve(self, name: str, *, digest: str | None = None) -> str:
        """Approve the ticket `name`, unless `digest` is outdated. Return the run id."""
        return await self.perform(requests.Approve.from_arguments(id=name, digest=digest))

    async def reject(
        self, name: str, text: str, *, digest: str | None = None, repeat: Sequence[str] = ()
    ) -> str:
        """Send back with `text` the work that `name` awaits approval for, and return the run id.

        `digest` is as for `approve`, and `repeat` as for `redo`.
        """
        return await self._revise_run(Reject.from_arguments(id=name, text=text, digest=digest, repeat=repeat))

    async def redo(self, name: str, text: str | None = None, *, repeat: Sequence[str] = ()) -> str:
        """Resume the finished task `name` with `text`, or start it anew, then rerun its dependants.

        `repeat` has the ids of the commands and functions that may run again. Return the run id.
        """
        return await self._revise_run(Redo.from_arguments(id=name, text=text, repeat=repeat))

    async def drop(
        self, name: str, *, dependants: bool = False, rerun: Sequence[str] = (), repeat: Sequence[str] = ()
    ) -> str:
        """Take the task `name` and its commit out of its run, with its dependants if `dependants` is true.

        The tasks in `rerun` run again without it, and `repeat` is as for `redo`. Return the run id.
        """
        return await self._revise_run(
            Drop.from_arguments(id=name, dependants=dependants, rerun=rerun, repeat=repeat)
        )

    async def send_revision(self, request: TaskRevision) -> requests.Accepted:
        """Send `request` with this process's environment, which a run that is done no longer has."""
        return await self.send_request(request.model_copy(update={"env": capture_shell_environment()}))

    async def _revise_run(self, request: TaskRevision) -> str:
        response = await self.send_revision(request)
        for note in response.notes:
            if note.startswith(UNREPEATED_NOTE_PREFIX):
                self.warn(note)
        return response.id

    async def answer(self, name: str, text: str) -> str:
        return await self.perform(requests.Answer.from_arguments(id=name, text=text))

    async def send(self, session: str, text: str, *, now: bool = False) -> str:
        """Send `text` to `session` and return the id of the ticket that will read the message.

        `now` interrupts the session's current turn.
        """
        return await self.perform(requests.Send.from_arguments(id=session, text=text, now=now))

    async def sessions(
        self, run: str | None = None, *, closed: bool = False, limit: int = 200
    ) -> list[SessionView]:
        """Return up to `limit` sessions, newest first, optionally only those of `run`.

        Closed sessions are included only if `closed` is true.
        """
        return self.execute(session_queries.ListSessions(run, closed, limit))

    async def groups(self) -> list[GroupView]:
        return self.execute(session_queries.ListGroups())

    async def limits(self) -> LimitsView:
        """Return the limits that apply to all runs, the turns that count against them, and today's cost."""
        return self.execute(GetLimits())

    async def set_limit(self, key: str, value: float) -> None:
        """Set `key`, which is `maxAgents`, `dailyCost` or `backends.NAME.maxAgents`, to `value`."""
        for note in (await self.send_request(SetLimit.from_arguments(key=key, value=value))).notes:
            self.warn(note)

    async def unset_limit(self, key: str) -> None:
        """Reset the limit `key` to its default."""
        await self.perform(UnsetLimit.from_arguments(key=key))

    async def schedules(self) -> list[ScheduleView]:
        return self.execute(schedule_queries.ListSchedules())

    async def add_schedule(
        self, name: str, job: ScheduleTarget, calendar: recurrence.Recurrence, **policy: object
    ) -> str:
        """Add the schedule `name`, which runs `job` according to `calendar`.

        `policy` accepts `when`, `for_each`, `issues`, `overlap` and `catch_up`. `job` is validated now, as it
        is at each firing.
        """
        from watchbill.commands.trigger_preparation import PrepareSchedule

        return await self.perform(
            self.execute(PrepareSchedule(name, job, calendar, policy, capture_shell_environment()))
        )

    async def create_token(self, name: str, job: ScheduleTarget | None = None) -> str:
        """Create and return the token `name`, which starts the graph of `job` or else reads /metrics."""
        from watchbill.commands.trigger_preparation import PrepareToken

        return await self.perform(self.execute(PrepareToken(name, job, capture_shell_environment())))

    async def list_tokens(self) -> list[token_queries.TokenView]:
        return self.execute(token_queries.ListTokens())

    async def revoke_token(self, name: str) -> str:
        return await self.perform(RevokeToken.from_arguments(name=name))

    async def report(self, run: str) -> Report:
        return self.execute(run_queries.GetReport(await self._resolve_and_recheck_run(run)))

    async def get_usage(self, since: str | None = "7d", by: str | Sequence[str] = "agent") -> UsageReport:
        """Return the usage of all runs from `since` (a duration, an ISO date or `all`), grouped `by` one or
        more of agent, model, backend, project and day.
        """
        return self.execute(GetUsage(since, (by,) if isinstance(by, str) else tuple(by)))

    async def diff(self, name: str, *, stat: bool = False, dependencies: bool = True) -> "RunDiff":
        """Return the changes of the run or task `name`; for a task, with those of its `dependencies`.

        With `stat`, the patch lists only the files.
        """
        from watchbill.queries.run_diff import GetRunDiff

        return await asyncio.to_thread(self.execute, GetRunDiff(name, stat, dependencies))

    async def merge(self, name: str, *, checks: bool = True) -> "MergeResult":
        """Merge the run `name`, or the task `name` with what it depends on, into the checked-out branch.

        With `checks`, files that the run has not checked must pass its checks first.
        """
        from watchbill.commands.merge import MergeRun

        return await asyncio.to_thread(self.execute, MergeRun(name, self.warn, checks))

    async def push(self, run: str, *, per_task: bool = False, draft: bool = False) -> RunSummary:
        """Push `run`, open or update its pull requests, and return its summary.

        `per_task` opens one for each task, and `draft` opens them as drafts.
        """
        request = Push.from_arguments(id=run, per_task=per_task, draft=draft, env=capture_shell_environment())
        return self.execute(run_queries.GetRunSummary(await self.perform(request)))

    async def reset(self, run: str) -> str:
        """Stop the quarantined `run`, repair its corrupt records where possible, and return its id."""
        return await self.perform(requests.Reset.from_arguments(id=run))

    async def amend(
        self,
        run: str,
        graph: "GraphSource | None" = None,
        *,
        dry_run: bool = False,
        inputs: Mapping[str, str] | None = None,
        checks: Sequence[str] | None = None,
        repeat: Sequence[str] = (),
        keep_work: bool = False,
        refresh_env: bool = False,
    ) -> "AmendmentView":
        """Apply `graph`, by default the run's own file, and the current settings and team to `run`. Return
        what happens to each task; with `dry_run`, change nothing.

        `inputs`, `checks`, `repeat`, `keep_work` and `refresh_env` are the options of `watchbill amend`.
        """
        from watchbill.commands.amendment_preparation import PrepareAmendment
        from watchbill.commands.amendment_preview import PreviewAmendment
        from watchbill.commands.replanning import SourceEdits
        from watchbill.queries.amendment_views import parse_amendment_view

        query = PrepareAmendment(
            id=run,
            env=capture_shell_environment(),
            edits=SourceEdits(graph=graph, inputs=inputs, checks=checks),
            repeat=repeat,
            keep_work=keep_work,
            refresh_env=refresh_env,
        )
        for remaining_attempts in reversed(range(_MAX_AMENDMENT_ATTEMPTS)):
            prepared = self.execute(query)
            try:
                if dry_run:
                    view = self.execute(PreviewAmendment(prepared.request))
                else:
                    view = parse_amendment_view(await self.send_request(prepared.request))
                break
            except RequestError as error:
                if error.code != "STALE_AMENDMENT" or not remaining_attempts:
                    raise
        for note in prepared.notes:
            self.warn(note)
        return view

    async def discard(self, run: str, *, dry_run: bool = False) -> "DiscardView":
        """Stop `run`, delete its branches and worktrees, and return what that removed.

        With `dry_run`, only return what it would remove.
        """
        from watchbill.commands.discard import PreviewDiscard
        from watchbill.runtime.amendment_requests import Discard

        view = self.execute(PreviewDiscard(run))
        if not dry_run:
            await self.perform(Discard(id=view.run))
            view.is_discarded = True
        return view

    async def publish(self, project: "Project", *, allow_breaking: bool = False) -> str:
        """Make the generation and live settings of `project` current, and return the generation hash.

        `allow_breaking` permits incompatible changes to a published agent.
        """
        from watchbill.commands.preparation import PreparePublication

        return await self.perform(self.execute(PreparePublication(project, allow_breaking)))

    async def list_generations(self, project: OptionalPath) -> list[GenerationView]:
        """Return the generations of `project`, newest first."""
        return self.execute(generation_queries.ListGenerations(Path(project) if project else None))

    async def get_generation(self, name: str) -> Generation:
        return self.execute(generation_queries.GetGeneration(name))

    async def _perform_with_warnings(self, request: requests.Request) -> str:
        """Execute `request` like `perform`, and pass the notes of its response to `warn`."""
        accepted = await self.send_request(request)
        for note in accepted.notes:
            self.warn(note)
        return accepted.id

    async def _retry_read_during_outage(self, read: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """Return the result of `read`, retrying while the database is unreachable.

        A run survives a database restart, so the queries that wait for a run must also tolerate a restart.
        """
        # Raises if the database was never reached, since its URL may be wrong.
        self._get_ledger()
        has_warned = False
        while True:
            try:
                return await read()
            except DatabaseUnreachableError as error:
                if not has_warned:
                    self.warn(f"Waiting for the database to become reachable. {error}")
                has_warned = True
            await asyncio.sleep(_OUTAGE_POLL_SECONDS)

    async def _build_run_view(self, run_id: str) -> RunView:
        return self.execute(run_queries.GetRun(run_id))

    async def _resolve_and_recheck_run(self, reference: str) -> str:
        viewed_run = self.execute(run_queries.FindViewedRun(reference))
        if viewed_run.has_uncertain_tickets:
            await self._recheck_run(viewed_run.run_id)
        return viewed_run.run_id
