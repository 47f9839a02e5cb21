"""A guard that keeps a `--use_cache` file to one model, since lm-eval's keys omit the model."""

from __future__ import annotations

from typing import Any

from lm_eval.api.model import CachingLM

from lm_eval_icl_select.backends.model_settings import model_settings
from lm_eval_icl_select.core.identity import ModelIdentity, ModelSettings, ReferenceAnswers
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.selection.recognition import ModelRecogniser, hides_weights
from lm_eval_icl_select.storage.store import Store

_SAMPLE_TEXT = "Question: Which of 1,234 cafés opens first?\nAnswer:"


def claim_cache(cache: CachingLM, builder: PromptBuilder, model: ModelIdentity) -> None:
    """Mark the cache as this model's. Raises if it holds the answers of another."""
    if cause := _other_owner(cache, builder, model):
        raise UsageError(
            f"The cache {cache.cache_db} holds the answers of {cause}. Give --use_cache a path of "
            "its own for each, or leave it out."
        )


def _other_owner(cache: CachingLM, builder: PromptBuilder, model: ModelIdentity) -> str | None:
    """Describe the other model that the cache belongs to, or return None if there is none."""

    def setdefault(name: str, value: object) -> Any:
        return cache.dbdict.setdefault(f"lm_eval_icl_select.{name}", value)

    lm, backend = builder.lm, builder.backend
    identity, dtype = setdefault("model", (model.model_dump_json(), backend.dtype))
    owner = ModelIdentity.model_validate_json(identity)
    if not owner.same_as(model) or dtype != backend.dtype:
        return f"another model or dtype ({owner}, {dtype})"
    settings = model_settings(lm, builder.model_args, generates=True)
    stored = ModelSettings.model_validate_json(setdefault("settings", settings.model_dump_json()))
    if names := stored.differences(settings):
        return f"a model with another {', '.join(names)} in --model_args"
    tokens = list(backend.encode(_SAMPLE_TEXT)) if backend.has_tokenizer else None
    if tokens != setdefault("tokens", tokens):
        return "a model with another tokenizer or add_bos_token in --model_args"
    if not hides_weights(lm, model):
        return None
    recogniser = ModelRecogniser([builder], model, Store())
    if (reference := cache.dbdict.get("lm_eval_icl_select.reference")) is None:
        template = builder.task.template.name
        setdefault("reference", recogniser.reference(template, model).model_dump_json())
    elif recogniser.agrees_with(ReferenceAnswers.model_validate_json(reference)) is False:
        return f"another model that is also called {model}"
    return None
