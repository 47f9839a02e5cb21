"""Static analysis of the Python code that a task's YAML refers to: its imports and its hash."""
