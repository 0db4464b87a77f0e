"""Test support: scripted model servers and agents, and real programs isolated from the host."""
