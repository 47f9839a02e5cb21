"""All that touches lm-eval: registration, tasks, splits, prompts and models."""
