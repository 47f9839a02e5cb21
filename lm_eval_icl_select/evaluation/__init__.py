"""Evaluating prompts on the test set, for `icl-select compare` and `icl-select study`."""
