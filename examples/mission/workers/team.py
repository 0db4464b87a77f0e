"""The mission's lead and its worker. Each turn gets its message on stdin, and calls tools by command."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def call_tool(tool, **arguments):
    return json.loads(subprocess.check_output(["watchbill", "tool", tool, json.dumps(arguments)]))


def run_lead_turn(message):
    state = call_tool("get_goal")
    if "## From the person in charge" in message:
        call_tool("note", text="Told: " + message.partition("in charge\n\n")[2].splitlines()[0])
    if state["goal"] is None:
        call_tool("start_goal", objective=state["request"], milestones=["Count"], grounding=["README.md"])
    if not Path("count.txt").exists():
        # On every turn, since the engine may die right after `start_goal`. A repeat changes nothing.
        with suppress(subprocess.CalledProcessError):
            call_tool("ask_user", question="Do numbers count as words?", assumption="They do.")
        # Asking again while it is open gives the same ticket.
        call_tool(
            "agent_implement",
            prompt="Write the number of words in log.txt to count.txt",
            run_in_background=True,
        )
    elif not state["openTickets"]:
        if call_tool("get_goal")["goal"]["state"] != "complete":
            call_tool("update_goal", action="complete", revision=state["goal"]["revision"])
        return f"log.txt has {Path('count.txt').read_text()} words."
    return "Waiting for the worker."


def count_words(message):
    if "## Hand-over" not in message:
        time.sleep(3600)  # Hangs on purpose, until a fresh session takes over.
    Path("count.txt").write_text(str(len(Path("log.txt").read_text().split())))
    return "Counted."


AGENTS = {"supervisor": run_lead_turn, "implement": count_words}
print(AGENTS[os.environ["WATCHBILL_AGENT"]](sys.stdin.read()))
