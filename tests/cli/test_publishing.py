"""Tests of generations and live settings, through the CLI and a real engine."""

from tests.support.cli_runner import build_barrier_command, index_tickets_by_task, wait_until

POET_AGENT = {"id": "poet", "description": "d", "child": {"instructions": "First", "tools": "read"}}


def test_generations_are_published_listed_and_compared_and_a_failed_compile_changes_nothing(cli_runner):
    cli_runner.set_agent_script("true")
    cli_runner.write_file("agents/poet.yaml", POET_AGENT)
    first_hash = cli_runner.run_json("compile")["generation"]
    cli_runner.write_file("agents/poet.yaml", {**POET_AGENT, "allowedChildren": ["nobody"]})
    cli_runner.run_command("compile", status=2)
    cli_runner.write_file("agents/poet.yaml", {**POET_AGENT, "description": "e"})
    second_hash = cli_runner.run_json("run", "--task", "x")["generation"]
    assert [
        (entry["generation"], entry["current"]) for entry in cli_runner.run_json("generations", "list")
    ] == [
        (second_hash, True),
        (first_hash, False),
    ]
    assert cli_runner.run_command("generations", "diff").stdout.startswith('~ poet.description: "d" -> "e"\n')
    assert (
        cli_runner.run_json("generations", "show", first_hash[:8])["agents"]["poet"]["child"]["persona"]
        == "First\n"
    )


def test_the_abi_is_checked_against_published_generations_and_a_deleted_agent_is_retired(cli_runner):
    cli_runner.set_agent_script("true")
    path = cli_runner.write_file("agents/poet.yaml", POET_AGENT)
    cli_runner.run_command("compile")
    path.unlink()
    cli_runner.run_command("compile")
    assert cli_runner.run_json("team")["retired"] == ["poet"]
    cli_runner.run_command("config", "set", "agents.poet.enabled", "true", status=2)
    assert "poet" not in cli_runner.read_lines("watchbill.yaml")[0]
    for command in ("validate", "run"):
        graph = cli_runner.write_file("graph.json", [{"id": "a", "assignee": "poet"}])
        assert cli_runner.run_json(command, graph, status=2)["errors"][0]["code"] == "AGENT_RETIRED"
    cli_runner.write_file(
        "agents/poet.yaml", {**POET_AGENT, "child": {**POET_AGENT["child"], "continuation": "one-shot"}}
    )
    for command in (["validate"], ["run", "--task", "x"]):
        assert "agents/poet.yaml:1: ABI_CONTINUATION" in cli_runner.run_command(*command, status=2).stderr
    cli_runner.run_command("compile", "--allow-breaking")
    assert cli_runner.run_json("team")["retired"] == []


def test_a_setting_applies_to_an_active_run_after_config_set_and_not_after_a_file_edit(cli_runner):
    settings = "# Mine.\nbackend: a\nbackends:\n" + "".join(
        f"  {name}: {{type: command, command: [echo, {name}]}}\n" for name in "ab"
    )
    cli_runner.write_file("watchbill.yaml", settings)
    run_id = cli_runner.submit_graph(
        [
            {"id": "wait", "run": build_barrier_command()},
            {"id": "first", "dependencies": "wait"},
            {
                "id": "wait more",
                "run": f"touch waiting; {build_barrier_command('on')}",
                "dependencies": "first",
            },
            {"id": "second", "dependencies": "wait more"},
        ]
    )
    stale_revision = cli_runner.run_json("config", "get")["revision"]
    cli_runner.write_file("watchbill.yaml", settings + "agents: {implement: {enabled: false}}\n")
    assert cli_runner.run_json("config", "get", "agents.implement")["published"] == {
        "agents.implement.enabled": None
    }
    assert (
        "still unset for live runs"
        in cli_runner.run_command("config", "get", "agents.implement.enabled").stderr
    )
    assert cli_runner.run_json("config", "get", "defaults")["published"] == {}
    cli_runner.write_file("go", "")
    wait_until((cli_runner.directory / "waiting").exists)
    assert (
        "STALE_REVISION"
        in cli_runner.run_command("config", "unset", "agents", "--revision", stale_revision, status=2).stderr
    )
    cli_runner.write_file("agents/half.yaml", "id: [half")
    cli_runner.run_command("config", "set", "agents.implement", "{model: {provider: b, model: m}}")
    assert cli_runner.run_json("config", "get")["published"] == {}
    cli_runner.write_file("on", "")
    tickets = index_tickets_by_task(cli_runner.run_json("wait", run_id))
    assert (tickets["first"]["output"], tickets["second"]["output"]) == ("a\n", "b\n")
    assert cli_runner.read_lines("watchbill.yaml")[0] == "# Mine."


def test_config_set_publishes_no_uncompiled_agent_and_rejects_an_invalid_effort(cli_runner):
    cli_runner.set_agent_script("true")
    cli_runner.write_file("agents/poet.yaml", POET_AGENT)
    cli_runner.run_command("config", "set", "agents.planner.enabled", "false")
    assert cli_runner.run_json("generations", "list") == []
    model = "{provider: claude, reasoningEffort: hihg}"
    assert "BAD_MODEL" in cli_runner.run_command("config", "set", "agents.poet.model", model, status=2).stderr
    cli_runner.write_file(
        "agents/poet.yaml", {**POET_AGENT, "child": {**POET_AGENT["child"], "continuation": "one-shot"}}
    )
    cli_runner.run_command("compile")


def test_a_role_dropped_by_deleting_an_override_is_reported_in_the_project(cli_runner):
    cli_runner.set_agent_script("true")
    override = cli_runner.write_file(
        "agents/review.yaml", {"id": "review", "main": {"instructions": "Lead."}}
    )
    cli_runner.run_command("compile")
    override.unlink()
    assert cli_runner.run_command("compile", status=2).stderr.startswith("agents: ABI_FORM_DROPPED")
