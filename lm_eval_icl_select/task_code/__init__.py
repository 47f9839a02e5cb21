"""Hashes of the Python code that a task's YAML refers to, so that an edit is noticed."""
