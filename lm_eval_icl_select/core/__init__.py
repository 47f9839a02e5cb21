"""The types that all other packages share: examples, model identity and command specs."""
