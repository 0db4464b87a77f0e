"""Tests of loading a user's agent program settings that have a byte order mark or are unreadable."""

import pytest

from watchbill.backends.claude.user_settings import read_user_settings
from watchbill.backends.codex_user_config import read_user_config
from watchbill.backends.credentials import list_login_paths
from watchbill.backends.openclaude import OPENCLAUDE
from watchbill.errors import RequestError


def read_claude_model(directory):
    return read_user_settings(directory).model


def read_codex_model(directory):
    return read_user_config({"CODEX_HOME": str(directory)}).inherited_settings.get("model")


each_program = pytest.mark.parametrize(
    ("name", "text", "read_model"),
    [
        ("settings.json", '{"model": "mine"}', read_claude_model),
        ("config.toml", 'model = "mine"', read_codex_model),
    ],
)


@each_program
def test_settings_with_a_byte_order_mark_are_parsed(tmp_path, name, text, read_model):
    assert read_model(tmp_path) is None
    (tmp_path / name).write_text(f"{text}\r\n", encoding="utf-8-sig")
    assert read_model(tmp_path) == "mine"


@each_program
def test_unreadable_settings_are_rejected_with_a_remediation(tmp_path, name, text, read_model):
    (tmp_path / name).mkdir()
    with pytest.raises(RequestError, match=f"{name}: .*make the path a readable file"):
        read_model(tmp_path)


def test_a_relocated_openclaude_directory_is_among_the_hidden_login_paths(tmp_path):
    env = {"HOME": str(tmp_path), "OPENCLAUDE_CONFIG_DIR": str(tmp_path / "moved")}
    assert OPENCLAUDE.get_config_directory(env) == tmp_path / "moved"
    assert tmp_path / "moved" in list_login_paths(env)
