"""The task that `lm_eval` evaluates: a template, with the examples that its selector picks."""

from __future__ import annotations

from collections import Counter
from typing import Any

from lm_eval.api.model import CachingLM
from lm_eval.defaults import DEFAULT_OTHER_SEED

from lm_eval_icl_select.credentials import public_arguments
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.choice import choose
from lm_eval_icl_select.harness.evaluated import evaluated_model, shorten_tracebacks
from lm_eval_icl_select.harness.fingerprint import dtype_of, identify
from lm_eval_icl_select.harness.lookup import Lookup
from lm_eval_icl_select.harness.models import checked, remembering_tokens, unwrapped
from lm_eval_icl_select.harness.names import explain_unknown_selector
from lm_eval_icl_select.harness.options import Options
from lm_eval_icl_select.harness.prompts import Prompter, prompt_format
from lm_eval_icl_select.harness.registration import register
from lm_eval_icl_select.harness.rows import Row
from lm_eval_icl_select.harness.template import TemplateTask
from lm_eval_icl_select.identity import ModelIdentity
from lm_eval_icl_select.log import logger
from lm_eval_icl_select.selectors import SELECTORS


class SelectionTask(TemplateTask):
    def __init__(self, config: dict[str, Any]) -> None:
        register()
        shorten_tracebacks()
        self._options = Options.from_metadata(config.get("metadata") or {})
        super().__init__(config)
        if self.template.selector not in SELECTORS:
            raise UsageError(explain_unknown_selector(self.template.selector))
        self._explicit_k: int | None = self.config.num_fewshot
        if self._explicit_k is None:
            # lm-eval would replace None with 0, as if the user had asked for that.
            self.config.num_fewshot = self.template.num_fewshot
        self._seed: int = DEFAULT_OTHER_SEED
        self._contexts: dict[str, str] = {}
        self._record: dict[str, Any] = {"selector": self.template.selector}

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        super().set_config(key, value, update)
        if key == "num_fewshot":
            self._explicit_k = value

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        # With no seed, each process of one evaluation would get a prompt of its own.
        self._seed = DEFAULT_OTHER_SEED if seed is None else seed

    def build_all_requests(self, **settings: Any) -> None:
        if self._explicit_k is not None and self._explicit_k < 0:
            raise UsageError(f"--num_fewshot must be 0 or more, not {self._explicit_k}.")
        outer = evaluated_model(self.task_name)
        lm = unwrapped(outer)
        model = identify(lm, self.config.metadata or {})
        format = prompt_format(
            lm,
            settings.get("apply_chat_template", False),
            settings.get("fewshot_as_multiturn", False),
            settings.get("system_instruction"),
        )
        prompter = Prompter(self, lm, format)
        choice = choose(Lookup(prompter, model, self._options, self._explicit_k), self._seed)
        if isinstance(outer, CachingLM):
            _claim_cache(outer, model)

        # Every process goes through all rows, because only the first one writes the counts.
        docs = self.doc_iterator(limit=settings.get("limit"), samples=settings.get("samples"))
        self._contexts, shots_shown = {}, Counter[int]()
        with remembering_tokens(lm):
            for _, doc in docs:
                query = Row(doc, self.to_example)
                prompt = prompter.build(choice.shots, query)
                self._contexts[query.example.id] = prompt.requests[0].args[0]
                shots_shown[prompt.shots] += 1
        self._note_shots(len(choice.shots), shots_shown)
        self._record |= {"fewshot_seed": self._seed, **choice.record()}

        # The request cache's key leaves out the examples, so it would serve old scores' prompts.
        super().build_all_requests(**{**settings, "cache_requests": False})

    def fewshot_context(self, doc: dict[str, Any], *args: Any, **kwargs: Any) -> str:
        evaluated_model(self.task_name)
        return self._contexts[self.to_example(doc).id]

    def process_results(self, doc: dict[str, Any], results: list[tuple[float, bool]]) -> Any:
        checked([float(loglikelihood) for loglikelihood, _ in results])
        return super().process_results(doc, results)

    def dump_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().dump_config()
        metadata = config.get("metadata", {})
        own = {key: metadata[key] for key in ("version", *vars(self._options)) if key in metadata}
        # The metadata also holds `model_args`, and so any API key.
        config["metadata"] = {**public_arguments(metadata), **own}
        return {**config, "icl_select": dict(self._record)}

    def _note_shots(self, picked: int, shown: Counter[int]) -> None:
        shortened = shown.total() - shown[picked]
        if shortened:
            logger.warning(
                "%s: %d of %d prompts lost whole examples to fit the model's window.",
                self.task_name,
                shortened,
                shown.total(),
            )
        # The results' n-shot is what most prompts held, even if more examples were picked.
        self.config.num_fewshot = max(shown, key=lambda shots: (shown[shots], shots))
        self._record |= {
            "num_fewshot": picked,
            "prompts_by_shots": {str(shots): shown[shots] for shots in sorted(shown, reverse=True)},
            "shortened_prompts": shortened,
        }


def _claim_cache(cache: CachingLM, model: ModelIdentity) -> None:
    """The keys of `--use_cache` leave out the model, so one would get another's numbers."""
    ours = (model.model_dump_json(), dtype_of(cache.lm))
    identity, dtype = cache.dbdict.setdefault("lm_eval_icl_select.model", ours)
    owner = ModelIdentity.model_validate_json(identity)
    if not owner.same_as(model) or dtype != ours[1]:
        raise UsageError(
            f"The cache {cache.cache_db} holds the answers of another model or dtype ({owner}, "
            f"{dtype}). Give --use_cache a path of its own for each, or leave it out."
        )
