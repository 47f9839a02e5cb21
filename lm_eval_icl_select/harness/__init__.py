"""The glue to lm-eval. `lm_eval --tasks piqa+search` passes through these files in order.

1. registration.py patches lm-eval's modules as the start-up hook sees them imported.
2. catalog.py recognises the name `piqa+search`, and builds a `SelectionTask` (task.py).
3. current_model.py records which model `lm_eval.evaluate` was called with.
4. task_evaluation.py selects the examples for that model, and builds the prompts.
"""
