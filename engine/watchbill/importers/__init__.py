"""Importers for other tools' files.

Each format is converted to a `ProjectDraft`, which is written as project files.
"""
