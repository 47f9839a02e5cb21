"""`icl-select export`: writing a task that runs in lm-eval without this plugin."""
