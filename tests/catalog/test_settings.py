from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.catalog.projects import (
    build_child_agent_yaml,
    capture_diagnostics,
    create_project,
    get_lines_and_codes,
    get_locations_and_codes,
    write_files,
)
from watchbill.catalog.generation import Model
from watchbill.catalog.live_settings import DeclaredGroup, LeadSettings, LiveSettings
from watchbill.catalog.project import load_project
from watchbill.catalog.settings_editor import apply_changes, get_setting, set_key
from watchbill.errors import RequestError, WatchbillError

COMMENTED_SETTINGS = """\
# Our settings.
sandbox: off  # in a container

defaults:
    max_cost: 1.50  # dollars
    idleTimeoutMs: 240000
    maxTokens: null
    maxRuntime:

# Checks come last.
checks: {tests: 'pytest -q'}
"""


@pytest.fixture
def file(tmp_path):
    return write_files(tmp_path, {"watchbill.yaml": COMMENTED_SETTINGS}) / "watchbill.yaml"


def test_project_lookup_tries_the_explicit_directory_then_the_graph_then_the_working_directory(
    tmp_path, monkeypatch
):
    write_files(
        tmp_path,
        {"a/watchbill.yaml": "", "a/deep/g.yaml": "", "b/watchbill.yml": "", "b/in/x": "", "c/x": ""},
    )
    monkeypatch.chdir(tmp_path / "b/in")
    assert load_project(tmp_path / "c", near=tmp_path / "a/deep/g.yaml").root == tmp_path / "c"
    assert load_project(near=tmp_path / "a/deep/g.yaml").root == tmp_path / "a"
    assert load_project(near=tmp_path / "c/x").root == tmp_path / "b"
    assert capture_diagnostics(load_project, tmp_path / "absent")[0].code == "NO_PROJECT"
    monkeypatch.chdir(tmp_path / "c")
    assert load_project().root is None


def test_live_settings_select_enabled_agents_and_their_models(tmp_path):
    text = "includeDefaults: no\nagents:\n  review: {enabled: true, model: {model: m}}\n  planner:\n"
    project = create_project(tmp_path, {"watchbill.yaml": text, "agents/a.yaml": build_child_agent_yaml("a")})
    agents = project.generation.agents
    assert [name for name, agent in agents.items() if project.live_settings.is_enabled(agent)] == [
        "a",
        "review",
    ]
    assert project.live_settings.get_model(agents["review"]) == Model(model="m")


def test_null_disables_a_limit_but_an_empty_value_does_not(tmp_path):
    defaults = create_project(
        tmp_path, {"watchbill.yaml": "defaults:\n  maxCost:\n  maxRuntime: null"}
    ).settings.defaults
    assert (defaults.max_cost, defaults.max_runtime) == (25, None)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("backend: mine", "UNKNOWN_BACKEND"),
        ("backends: {mine: {command: [x]}}", "MISSING_KEY"),
        ("backends: {mine: {type: command}}", "MISSING_KEY"),
        ("backends: {mine: {type: comand}}", "UNKNOWN_VALUE"),
        ("backends: {claude: {heartbeat: '('}}", "BAD_PATTERN"),
        ("agents: {planer: {enabled: false}}", "UNKNOWN_AGENT"),
        ("agents: {lead: {model: {model: m}}}", "MODEL_ON_MAIN"),
        ("defaults: {assignee: nobody}", "UNKNOWN_ASSIGNEE"),
        ("defaults: {maxConcurrency: 0}", "OUT_OF_RANGE"),
        ("defaults: {maxTokens: 100.000}", "WRONG_TYPE"),
        ("defaults: {maxCost: nan}", "WRONG_TYPE"),
        ("maxCost: 5", "UNKNOWN_KEY"),
        ("backends: {codex: {mcpServers: {a: {tokenVariable: T}}}}", "BAD_SERVER"),
        ("backends: {codex: {mcpServers: {a: {url: 'http://a', command: a}}}}", "BAD_SERVER"),
        ("backends: {codex: {mcpServers: {a: {url: 'http://me:key@a'}}}}", "BAD_URL"),
        ("backends: {codex: {mcpServers: {a: {url: 'http://a', tokenVariable: sk-1}}}}", "BAD_NAME"),
        ("backends: {codex: {mcpServers: {watchbill: {command: a}}}}", "BAD_NAME"),
        ("backends: {b: {type: command, command: b, mcpServers: {a: {command: a}}}}", "UNKNOWN_KEY"),
        ("workerModels:", "EMPTY_VALUE"),
        ("workerModels: [opus]", "BAD_MODEL"),
        ("workerModels: [cluade/opus]", "UNKNOWN_BACKEND"),
        ("workerEfforts: {opus: high}", "BAD_MODEL"),
        ("maxParallelWorkers: -1", "OUT_OF_RANGE"),
        ("lead: {defaultAgent: nobody}", "UNKNOWN_AGENT"),
        ("notify: [me@example.org]", "BAD_URL"),
        ("defaults: {wake: 5}", "BAD_DURATION"),
        ("groups: {g: {members: review}}", "MISSING_KEY"),
        ("groups: {g: {lead: lead}}", "GROUP_SIZE"),
        (f"groups: {{g: {{lead: lead, members: {['review'] * 9}}}}}", "GROUP_SIZE"),
        ("groups: {g: {lead: planner, members: [planner]}}", "LEAD_IS_MEMBER"),
        ("groups: {g: {lead: planner, members: [lead]}}", "NO_CHILD_FORM"),
        ("groups: {g: {lead: lead, members: [reveiw]}}", "UNKNOWN_AGENT"),
        ("backends: {mine: {type: acp}}", "MISSING_KEY"),
        ("backends: {model: {keyVariable: KEY}}", "MISSING_KEY"),
        ("backends: {model: {command: python3}}", "UNKNOWN_KEY"),
        ("backends: {codex: {url: 'http://a'}}", "UNKNOWN_KEY"),
    ],
)
def test_each_settings_error_has_its_code(tmp_path, text, code):
    assert get_lines_and_codes(
        capture_diagnostics(create_project, tmp_path, {"watchbill.yaml": f"# first\n{text}"})
    ) == [(2, code)]


def test_get_setting_returns_the_effective_value(file):
    keys = ("sandbox.enabled", "defaults.maxCost", "defaults.idle_timeout", "defaults.maxRuntime", "checks")
    assert [get_setting(file.parent, key).value for key in keys] == [
        False,
        1.5,
        "4m",
        "2h",
        {"tests": "pytest -q"},
    ]
    with pytest.raises(RequestError, match="did you mean 'maxCost'"):
        get_setting(file.parent, "defaults.maxCots")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_set_changes_one_value_and_nothing_else(file, ending):
    file.write_bytes(COMMENTED_SETTINGS.replace("\n", ending).encode())
    file.chmod(0o600)
    set_key(file.parent, "defaults.maxCost", "2.25")
    assert file.read_bytes() == COMMENTED_SETTINGS.replace("1.50", "2.25").replace("\n", ending).encode()
    assert file.stat().st_mode & 0o777 == 0o600


def test_set_replaces_the_other_spelling_of_a_duration(file):
    set_key(file.parent, "defaults.idleTimeout", "5m")
    assert get_setting(file.parent, "defaults.idleTimeout").value == "5m"
    assert "# Checks come last." in file.read_text()


def test_unset_keeps_the_comments_around_the_key(file):
    apply_changes(file.parent, {"defaults": None})
    assert get_setting(file.parent, "defaults.maxCost").value == 25
    assert "# Our settings.\n" in file.read_text()
    assert "# Checks come last.\nchecks" in file.read_text()


@pytest.mark.parametrize("text", ["", "# Nothing yet.\n"])
def test_unset_undoes_set(tmp_path, text):
    file = write_files(tmp_path, {"watchbill.yaml": text}) / "watchbill.yaml"
    set_key(tmp_path, "agents.planner.enabled", "false")
    assert file.read_text() == f"{text}agents:\n  planner:\n    enabled: false\n"
    apply_changes(tmp_path, {"agents.planner.enabled": None})
    assert file.read_text() == text


def test_editing_json_settings_preserves_the_json_format(tmp_path):
    write_files(tmp_path, {"watchbill.json": '{"sandbox": false}'})
    set_key(tmp_path, "defaults.maxCost", "null")
    settings = load_project(tmp_path).settings
    assert (settings.sandbox.enabled, settings.defaults.max_cost) == (False, None)


@pytest.mark.parametrize(
    ("edit", "arguments"),
    [
        (set_key, ("defaults.idleTimeout", "90")),
        (set_key, ("agents.planer.enabled", "false")),
        (set_key, ("sandbox.deep", "x")),
        (set_key, ("checks.tests", "[")),
        (set_key, ("defaults.maxCost", "")),
        (set_key, ("checks.tests", "grep -c issue #12")),
        (apply_changes, ({"sandbx": None},)),
        (apply_changes, ({"agents.reveiw.enabled": None},)),
        (apply_changes, ({"defaults.maxCost": 3, "defaults.idleTimeout": 90},)),
        (apply_changes, ({"defaults.maxCost": 3}, "stale")),
    ],
)
def test_a_rejected_edit_changes_nothing(file, edit, arguments):
    with pytest.raises(WatchbillError) as exception_info:
        edit(file.parent, *arguments)
    assert exception_info.value.exit_status == 2
    assert (file.read_text(), list(file.parent.iterdir())) == (COMMENTED_SETTINGS, [file])


def test_exactly_one_concurrent_writer_of_a_revision_succeeds(file):
    revision = get_setting(file.parent).revision

    def try_set_key(number):
        try:
            return set_key(file.parent, f"checks.c{number}", "make", revision).revision
        except RequestError as error:
            return error.code

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(try_set_key, range(8)))
    assert sorted(outcomes) == sorted([get_setting(file.parent).revision, *["STALE_REVISION"] * 7])


def test_writers_without_a_revision_lose_no_edit(file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: set_key(file.parent, f"checks.c{number}", "make"), range(8)))
    assert len(get_setting(file.parent, "checks").value) == 9


def test_settings_for_delegation_and_missions_are_live(tmp_path):
    text = """
        workerModels: [claude/opus, current]
        workerEfforts: {claude/opus: high, claude/haiku: low}
        maxParallelWorkers: 0
        lead: {notificationBatchMs: 50, defaultAgent: explorer}
        groups: {pair: {lead: lead, members: [implement, implement]}}
        defaults: {wake: 1m, questionWait: 5s}
    """
    project = create_project(tmp_path, {"watchbill.yaml": text})
    assert project.live_settings == LiveSettings(
        backends=project.settings.backend_names,
        worker_models=("claude/opus", "current"),
        worker_efforts={"claude/opus": "high", "claude/haiku": "low"},
        max_parallel_workers=0,
        lead=LeadSettings(notification_batch=0.05, default_agent="explorer"),
        groups={"pair": DeclaredGroup(lead="lead", members=("implement", "implement"))},
        wake=60,
        question_wait=5,
    )
    assert get_lines_and_codes(project.warnings) == [(2, "EFFORT_UNUSED")]
    assert create_project(tmp_path, {"watchbill.yaml": ""}).live_settings == LiveSettings(
        backends=project.live_settings.backends
    )


@pytest.mark.parametrize("name", ["watchbill.yaml", "watchbill.json"])
def test_apply_changes_sets_interdependent_keys_and_preserves_strings(tmp_path, name):
    write_files(tmp_path, {name: '{"maxParallelWorkers": 2}'})
    changes = {
        "backend": "mine",
        "backends.mine": {"type": "command", "command": ["sh", "a, b"]},
        "checks.odd": "grep 'issue #12': é\nnull",
        "checks.word": "null",
        "agents.review.enabled": False,
        "maxParallelWorkers": None,
    }
    result = apply_changes(tmp_path, changes, get_setting(tmp_path).revision)
    project = load_project(tmp_path)
    assert (result.revision, result.live_settings) == (get_setting(tmp_path).revision, project.live_settings)
    assert project.settings.checks == {"odd": changes["checks.odd"], "word": "null"}
    assert project.settings.backends["mine"].command == ("sh", "a, b")
    assert (result.live_settings.agents["review"].enabled, result.live_settings.max_parallel_workers) == (
        False,
        None,
    )


def test_get_and_unset_accept_an_agent_without_a_settings_entry(tmp_path):
    assert get_setting(tmp_path, "agents.review.enabled").value is True
    apply_changes(tmp_path, {"agents.review.enabled": None, "includeDefaults": False})
    assert get_setting(tmp_path, "agents.review.enabled").value is False
    assert get_setting(tmp_path, "agents.review.model.default").value is True


def test_an_invalid_agent_file_neither_blocks_edits_nor_hides_typos(tmp_path):
    write_files(tmp_path, {"watchbill.yaml": "defaults: {assignee: poet}\n", "agents/poet.yaml": "id: [poet"})
    assert (
        apply_changes(tmp_path, {"agents.implement.enabled": False}).live_settings.agents["implement"].enabled
        is False
    )
    assert (
        capture_diagnostics(apply_changes, tmp_path, {"agents.implment.enabled": False})[0].code
        == "UNKNOWN_AGENT"
    )


@pytest.mark.parametrize("text", ["id: implement\nchild: {tools: [read", '{"id": "a",\n  "main": {}}'])
def test_agent_files_without_a_settings_file_are_an_error(tmp_path, monkeypatch, text):
    write_files(tmp_path, {"agents/crew.yaml": "writer:\n  role: Writes\n", "deep/g.yaml": ""})
    monkeypatch.chdir(tmp_path / "deep")
    assert load_project().root is None
    write_files(tmp_path, {"agents/t.yaml": text})
    assert get_locations_and_codes(capture_diagnostics(load_project)) == [("agents", None, "NO_PROJECT")]
