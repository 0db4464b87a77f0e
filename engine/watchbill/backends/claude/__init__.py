"""The Claude Code backend, which runs `claude --print` once per turn."""
