"""The Codex backend, which runs `codex exec` once per turn."""
