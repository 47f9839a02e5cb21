"""The entry for `hf-shared` in lm-eval's model registry."""

from __future__ import annotations


def register_shared_backend() -> None:
    """Make `--model hf-shared` available, without importing torch until it is used."""
    from lm_eval.api.registry import model_registry

    if "hf-shared" not in model_registry:
        target = "lm_eval_icl_select.engine.backend:SharedPrefixLM"
        model_registry.register("hf-shared", target=target)
