"""YAML and JSON parsing, with diagnostics that give the file, the line and a remediation."""
