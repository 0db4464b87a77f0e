"""The DeepSeek Harness backend, which runs `dsh` once per turn with its headless profile."""
