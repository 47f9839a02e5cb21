"""The types that every other package shares: examples, model identity and command specs."""
