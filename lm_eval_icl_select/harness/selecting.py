"""The task that `lm_eval` evaluates: a template, with the examples that its selector picks."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import Any

from lm_eval.api.metrics import mean
from lm_eval.api.model import CachingLM
from lm_eval.defaults import DEFAULT_OTHER_SEED

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import public_arguments
from lm_eval_icl_select.backends.fingerprint import identify
from lm_eval_icl_select.backends.info import remembering_tokens
from lm_eval_icl_select.backends.loading import load_model
from lm_eval_icl_select.backends.requests import check_answered, check_answers
from lm_eval_icl_select.backends.server_checks import check_server_answers
from lm_eval_icl_select.core.example import Example
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness.answer_cache import claim_cache
from lm_eval_icl_select.harness.current_model import (
    evaluated_arguments,
    evaluated_model,
    evaluated_tasks,
    shorten_tracebacks,
)
from lm_eval_icl_select.harness.registration import register
from lm_eval_icl_select.prompting.builder import PromptBuilder, prompt_format
from lm_eval_icl_select.prompting.calibration import log_biases
from lm_eval_icl_select.prompting.task import Template, TemplateTask
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.options import Options
from lm_eval_icl_select.selection.policy import check_options, choose
from lm_eval_icl_select.selection.recognition import evaluated_identity
from lm_eval_icl_select.selectors import SELECTORS
from lm_eval_icl_select.selectors.task_names import explain_unknown_selector
from lm_eval_icl_select.storage.store import Store

CALIBRATED = "acc_calibrated"


class SelectingTask(TemplateTask):
    def __init__(self, config: dict[str, Any], template: Template, requested_as: str) -> None:
        register()
        shorten_tracebacks()
        self.options = Options.from_metadata(config.get("metadata") or {})
        if template.selector not in SELECTORS:
            raise UsageError(explain_unknown_selector(template.selector))
        super().__init__(config, template, requested_as)
        self._explicit_k: int | None = self.config.num_fewshot
        if self._explicit_k is None:
            # lm-eval would replace None with 0, as if the user had asked for that.
            self.config.num_fewshot = self.template.num_fewshot
        self._seed: int = DEFAULT_OTHER_SEED
        self._contexts: dict[str, Any] = {}
        self._log_biases: dict[Example, list[float]] = {}
        self._record: dict[str, Any] = {"selector": self.template.selector}

    @property
    def set_aside(self) -> int:
        """How many rows were taken out of the task's own test set."""
        return 0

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
        k = check_options(self, self.options, self._explicit_k)
        outer = evaluated_model(self.task_name)
        lm = load_model(outer)
        model = identify(lm, self.config.metadata or {})
        format = prompt_format(
            lm,
            settings.get("apply_chat_template", False),
            settings.get("fewshot_as_multiturn", False),
            settings.get("system_instruction"),
        )
        builder = PromptBuilder(self, lm, format, evaluated_arguments())
        if isinstance(outer, CachingLM):
            claim_cache(outer, builder, model)
        if k != 0 and not self.options.icl_scores:
            model = evaluated_identity(builder, model, Store(self.options.icl_dir))
        choice = choose(ScoreLookup(builder, model, self.options, k), self._seed)

        # Every process goes through all rows, because only the first one writes the counts.
        docs = self.doc_iterator(limit=settings.get("limit"), samples=settings.get("samples"))
        self._contexts, self._log_biases, queries = {}, {}, []
        with remembering_tokens(lm):
            for _, doc in docs:
                query = Row(doc, self.to_example)
                prompt = builder.build(choice.shots, query)
                self._contexts[digest(repr(doc))] = prompt.context
                queries.append((query, prompt.shots))
        if self.options.icl_calibrate:
            self._log_biases = log_biases(builder, choice.shots, queries)
        self._note_shots(len(choice.shots), Counter(shown for _, shown in queries))
        self._record |= {
            "fewshot_seed": self._seed,
            "options": self.options.non_default(),
            **choice.record(),
        }

        # The request cache's key leaves out the examples, so it would serve old scores' prompts.
        super().build_all_requests(**{**settings, "cache_requests": False})
        check_server_answers(outer, self.instances)

    def fewshot_context(self, doc: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        evaluated_model(self.task_name)
        return self._contexts[digest(repr(doc))]

    def apply_filters(self) -> None:
        check_answered([answer for request in self.instances for answer in request.resps])
        if self.OUTPUT_TYPE != "generate_until":
            by_doc = groupby(self.instances, key=lambda request: request.doc_id)
            check_answers(
                [[float(request.resps[0][0]) for request in group] for _, group in by_doc]
            )
        self._warn_of_unequal_k()
        super().apply_filters()

    def process_results(self, doc: dict[str, Any], results: list[Any]) -> Any:
        metrics = super().process_results(doc, results)
        if self._log_biases and not isinstance(doc, Row):  # A `Row` is being judged for scoring.
            metrics[CALIBRATED] = float(self.prediction(doc, results) == self.to_example(doc).label)
        return metrics

    def prediction(self, doc: dict[str, Any], results: list[tuple[float, bool]]) -> int:
        """The index of the likeliest choice, after calibration if that is on."""
        values = [float(value) for value, _ in results[: len(self.doc_to_choice(doc))]]
        if self.options.icl_calibrate:
            bias = self._log_biases[self.to_example(doc)]
            values = [value - one for value, one in zip(values, bias, strict=True)]
        return values.index(max(values))

    def aggregation(self) -> dict[str, Any]:
        return {**super().aggregation(), **self._if_calibrated(mean)}

    def higher_is_better(self) -> dict[str, Any]:
        return {**super().higher_is_better(), **self._if_calibrated(True)}

    def dump_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().dump_config()
        metadata = config.get("metadata", {})
        own = {key: metadata[key] for key in ("version", *Options.model_fields) if key in metadata}
        # The metadata also holds `model_args`, and so any API key.
        config["metadata"] = {**public_arguments(metadata), **own}
        return {**config, "icl_select": dict(self._record)}

    def _if_calibrated(self, value: object) -> dict[str, object]:
        return {CALIBRATED: value} if self.options.icl_calibrate else {}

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

    def _warn_of_unequal_k(self) -> None:
        """Warn, once in a run, if versions of one task were given different numbers of examples."""
        tasks = evaluated_tasks()
        ours = [task for task in tasks.values() if isinstance(task, SelectingTask)]
        if not ours or self is not ours[0]:
            return
        versions: dict[str, dict[str, int]] = {}
        for task in ours:
            plain = task.template.name.removesuffix("+")
            shots = versions.setdefault(plain, {})
            if plain in tasks:
                shots[plain] = tasks[plain].get_config("num_fewshot") or 0
            shots[task.task_name] = task._record["num_fewshot"]
        unequal = [shots for shots in versions.values() if len(set(shots.values())) > 1]
        if unequal:
            logger.warning(
                "These tasks differ in k, so their figures do not show what selection gains: "
                "%s%s. Compare with the `random` selector, and give one --num_fewshot for all.",
                ", ".join(f"{name} is {k}-shot" for name, k in unequal[0].items()),
                f", and so on for {len(unequal) - 1} more" if len(unequal) > 1 else "",
            )
