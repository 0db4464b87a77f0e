"""Commands that run a server or manage the background engine."""

from typing import Annotated

import typer

from watchbill.cli.connection import run_with_client
from watchbill.cli.options import JsonOption
from watchbill.cli.output import print_json, print_result, print_stderr, print_stdout
from watchbill.home import Home

app = typer.Typer(help="Start, stop and inspect the background engine.", no_args_is_help=True)


def serve_engine(
    on_demand: Annotated[bool, typer.Option("--on-demand", help="Exit when idle.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run the engine in the foreground."""
    import asyncio

    from watchbill.server import daemon

    home = _require_operator_home()
    asyncio.run(
        daemon.run_daemon(home, "on-demand" if on_demand else "standing", lambda: show_engine_status(as_json))
    )


def serve_mcp(as_json: JsonOption = False) -> None:
    """Serve MCP on stdio. Your own agent program can then start runs and read results."""
    from watchbill.mcp.operator_server import serve_operator_tools

    run_with_client(serve_operator_tools)


@app.command("start")
def start_daemon(as_json: JsonOption = False) -> None:
    """Start the engine in the background. It runs until it is stopped."""
    from watchbill.client.daemon_control import ensure_engine

    home = _require_operator_home()
    if ensure_engine(home, "standing").mode == "on-demand":
        restart_daemon(as_json)
    else:
        show_engine_status(as_json)


@app.command("stop")
def stop_daemon(as_json: JsonOption = False) -> None:
    """Stop the engine. Turns keep running, and the next engine adopts them."""
    from watchbill.client.daemon_control import stop_engine

    stop_engine(_require_operator_home(), print_stderr)
    show_engine_status(as_json)


@app.command("restart")
def restart_daemon(as_json: JsonOption = False) -> None:
    """Stop the engine and start it again, as after an upgrade."""
    from watchbill.client.daemon_control import ensure_engine, stop_engine

    home = _require_operator_home()
    stop_engine(home, print_stderr)
    ensure_engine(home, "standing")
    show_engine_status(as_json)


@app.command("status")
def show_engine_status(as_json: JsonOption = False) -> None:
    """Show whether an engine is running."""
    from watchbill.runtime.engine_lock import find_engine

    home = Home.from_path()
    address = find_engine(home)
    leader = None
    if home.database_url:
        from watchbill.client.leader_discovery import describe_leader

        leader = describe_leader(home.database_url)
    if as_json:
        details = {name: getattr(address, name, None) for name in ("pid", "url", "version", "mode")}
        if address and not address.port:
            details["url"] = None
        leader_fields = {"leader": leader} if home.database_url else {}
        print_json({"running": address is not None, **details, "home": str(home.path), **leader_fields})
        return
    if address and not address.port:
        print_stdout(f"The engine for {home.path} is on standby: pid {address.pid}, {address.mode}")
    elif address:
        print_stdout(f"The engine for {home.path} is up: pid {address.pid}, {address.url}, {address.mode}")
    else:
        print_stdout(f"The engine for {home.path} is down")
    if home.database_url:
        print_stdout(
            f"The leader is pid {leader['pid']} on {leader['machine']}"
            if leader
            else "No leader can be found"
        )


@app.command("logs")
def show_engine_logs(as_json: JsonOption = False) -> None:
    """Print the background engine's own log."""
    path = Home.from_path().log_path
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    print_result(lines, "\n".join(lines), as_json)


@app.command("install")
def install_service(as_json: JsonOption = False) -> None:
    """Install a system service that starts the engine. Schedules then survive a reboot."""
    from dataclasses import asdict

    from watchbill.server import system_service

    service = system_service.install_service(_require_operator_home())
    lines = [f"Wrote {service.path}", *(f"{step.why}\n  $ {step.command}" for step in service.steps)]
    print_result(asdict(service) | {"path": str(service.path)}, "\n".join(lines), as_json)


def _require_operator_home() -> Home:
    home = Home.from_path()
    home.require_outside_turn()
    return home
