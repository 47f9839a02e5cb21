"""`TaskEvaluation`: what a task with a selector does while `lm_eval` evaluates it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.defaults import DEFAULT_OTHER_SEED

from lm_eval_icl_select._util.hashing import digest
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.analysis.calibration import Calibrator
from lm_eval_icl_select.analysis.leaderboard import COLLAPSE_THRESHOLD
from lm_eval_icl_select.backends.fingerprint import identify
from lm_eval_icl_select.backends.loading import load_model
from lm_eval_icl_select.backends.requests import check_answered, check_answers
from lm_eval_icl_select.backends.server_checks import check_server_answers
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.harness import current_model
from lm_eval_icl_select.harness.answer_cache import claim_cache
from lm_eval_icl_select.prompting.builder import PromptBuilder, prompt_format
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.calibration import calibrators
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.options import check_options
from lm_eval_icl_select.selection.policy import select_from, zero_shot
from lm_eval_icl_select.selection.pooling import applicable_lookup
from lm_eval_icl_select.selection.recognition import evaluated_identity
from lm_eval_icl_select.selection.result import Selection
from lm_eval_icl_select.storage.store import Store

_MIN_ROWS_FOR_COLLAPSE = 10


class TaskEvaluation:
    """The examples, prompts and calibration of one task in one `lm_eval` run."""

    def __init__(self, task: FewShotTask, explicit_k: int | None) -> None:
        self.task = task
        self.explicit_k = explicit_k
        """`--num_fewshot`, or None if the score file or the template decides."""
        self.seed: int = DEFAULT_OTHER_SEED
        self.record: dict[str, Any] = {"selector": task.template.selector}
        """The `icl_select` block of lm-eval's results."""
        if task.is_plus:
            self.record["set_aside"] = task.set_aside
        self.calibrators: dict[str, Calibrator] = {}
        self._contexts: dict[str, Any] = {}
        self._shots: dict[str, Sequence[Row]] = {}
        self._labels: tuple[str, ...] | None = None

    def build_prompts(self, settings: Mapping[str, Any]) -> None:
        """Select the examples, and build each test row's prompt.

        `settings` holds the arguments of lm-eval's `build_all_requests`.
        """
        task, lookup = self.task, self._score_lookup(settings)
        selection, builder = self._select(lookup), lookup.builder
        self._labels = selection.task.splits.labels if selection.k and task.has_choices else None
        # Build all rows, not only this rank's: rank 0 alone writes the results, with the counts.
        limit, samples = settings.get("limit"), settings.get("samples")
        docs = task.lm_eval_task.doc_iterator(limit=limit, samples=samples)
        queries = [Row(doc, task.to_example) for _, doc in docs]
        keys, shortened = [_key(dict(query)) for query in queries], 0
        self._contexts, self._shots = {}, {}
        with builder.backend.caching_tokens():
            for key, prompt in zip(keys, selection.prompts(builder, queries), strict=True):
                self._contexts[key], self._shots[key] = prompt.context, prompt.shots
                shortened += bool(prompt.dropped)
        prompts = [(self._shots[key], query) for key, query in zip(keys, queries, strict=True)]
        if selection.calibration:
            fitted = calibrators(builder, selection, prompts)
            self.calibrators = dict(zip(keys, fitted, strict=True))
            self.record["calibration"] = {"method": selection.calibration}
            if selection.calibration != "contextual":
                self.record["calibration"] |= asdict(fitted[0])
        if (vote := selection.neighbour_vote(queries)) is not None:
            self.record["neighbour_vote"] = vote
            message = "%s: the retrieved examples' majority vote, with no model, scores %.1f%%."
            logger.info(message, task.name, 100 * vote, extra={"for_lm_eval": True})
        if shortened:
            message = "%s: %d of %d prompts lost whole examples to fit the model's context window."
            logger.warning(message, task.name, shortened, len(prompts))
        counts = Counter(len(shots) for shots, _ in prompts)
        # The results' n-shot is what most prompts held, even if more examples were selected.
        task.config.num_fewshot = max(counts, key=lambda k: (counts[k], k))
        self.record |= {
            "num_fewshot": selection.k,
            "prompts_by_shots": {str(k): counts[k] for k in sorted(counts, reverse=True)},
            "shortened_prompts": shortened,
            "fewshot_seed": self.seed,
            "options": task.options.non_default(),
            **selection.record(),
        }

    def context_of(self, doc: dict[str, Any]) -> Any:
        """Return the context that `build_prompts` made for this test row."""
        return self._contexts[_key(doc)]

    def example_ids(self, doc: dict[str, Any]) -> list[str]:
        """Return the ids of the examples in this test row's prompt, in order."""
        return [row.example.id for row in self._shots[_key(doc)]]

    def watch_server_replies(self, requests: list[Instance]) -> None:
        """Have a server's replies to these requests checked as they arrive."""
        check_server_answers(current_model.evaluated_model(self.task.name), requests)

    def check_responses(self, requests: Sequence[Instance]) -> None:
        """Refuse failed or non-finite responses, before lm-eval computes a metric from them."""
        check_answered([response for request in requests for response in request.resps])
        if not self.task.generates:
            by_doc = [[*group] for _, group in groupby(requests, lambda request: request.doc_id)]
            answers = [[float(request.resps[0][0]) for request in group] for group in by_doc]
            check_answers(answers)
            if self.task.has_choices and self.record["num_fewshot"]:
                self._warn_of_collapse([group[0].doc for group in by_doc], answers)
        self._warn_of_unequal_k()

    def calibrated_accuracy(self, doc: dict[str, Any], results: list[tuple[float, bool]]) -> float:
        """Return 1.0 if the calibrated prediction for this row is correct, and 0.0 otherwise."""
        example = self.task.to_example(doc)
        loglikelihoods = [float(value) for value, _ in results[: len(example.choices)]]
        return float(self.calibrators[_key(doc)].predict(loglikelihoods) == example.label)

    def _score_lookup(self, settings: Mapping[str, Any]) -> ScoreLookup:
        """Return the score lookup for the model being evaluated and its prompt format."""
        task, options = self.task, self.task.options
        if self.explicit_k is not None and self.explicit_k < 0:
            raise UsageError(f"--num_fewshot must be 0 or more, not {self.explicit_k}.")
        k = check_options(task, options, self.explicit_k)
        evaluated = current_model.evaluated_model(task.name)
        lm = load_model(evaluated)
        model = identify(lm, task.config.metadata or {})
        is_chat = settings.get("apply_chat_template", False)
        is_multiturn = settings.get("fewshot_as_multiturn", False)
        format = prompt_format(lm, is_chat, is_multiturn, settings.get("system_instruction"))
        builder = PromptBuilder(task, lm, format, current_model.evaluated_arguments())
        if isinstance(evaluated, CachingLM):
            claim_cache(evaluated, builder, model)
        return ScoreLookup(builder, model, options, k)

    def _select(self, lookup: ScoreLookup) -> Selection:
        """Select the examples. The members of a pooled group share one selection."""
        if lookup.explicit_k == 0:
            return zero_shot(lookup)
        lookup = applicable_lookup(lookup, _identified)
        key = (lookup.builder.task, lookup.options, lookup.explicit_k, self.seed)
        return current_model.once_per_evaluation(
            key, lambda: select_from(lookup, lookup.find(), self.seed)
        )

    def _warn_of_collapse(self, docs: Sequence[dict[str, Any]], answers: list[list[float]]) -> None:
        """Warn if the model gives one label for nearly every row, although the true labels vary."""
        labels = self._labels
        if labels is None or len(docs) < _MIN_ROWS_FOR_COLLAPSE:
            return
        predicted = Counter(int(np.argmax(values[: len(labels)])) for values in answers)
        ((label, count),) = predicted.most_common(1)
        if count < COLLAPSE_THRESHOLD * len(docs):
            return
        true_count = sum(self.task.to_example(doc).label == label for doc in docs)
        if true_count < COLLAPSE_THRESHOLD * len(docs):
            advice = "To correct that bias, add --metadata icl_calibrate=fitted."
            logger.warning(
                f"{self.task.name}: this prompt makes the model answer {labels[label]!r} for "
                f"{count} of {len(docs)} rows, of which {true_count} have that label. "
                + ("acc_calibrated corrects for that bias." if self.calibrators else advice)
            )

    def _warn_of_unequal_k(self) -> None:
        """Warn once if variants of a task, such as `piqa` and `piqa+search`, differ in k."""
        tasks = current_model.evaluated_tasks()
        evaluations = [getattr(task, "evaluation", None) for task in tasks.values()]
        ours = [evaluation for evaluation in evaluations if isinstance(evaluation, TaskEvaluation)]
        if not ours or self is not ours[0]:
            return
        versions: dict[str, dict[str, int]] = {}
        for evaluation in ours:
            plain = evaluation.task.template.title
            ks = versions.setdefault(plain, {})
            if plain in tasks:
                ks[plain] = tasks[plain].get_config("num_fewshot") or 0
            ks[evaluation.task.name] = evaluation.record["num_fewshot"]
        if unequal := [ks for ks in versions.values() if len(set(ks.values())) > 1]:
            logger.warning(
                "These tasks differ in k, so their figures do not show what selection gains: "
                "%s%s. Compare with the `random` selector, and give one --num_fewshot for all.",
                ", ".join(f"{name} is {k}-shot" for name, k in unequal[0].items()),
                f", and so on for {len(unequal) - 1} more" if len(unequal) > 1 else "",
            )


def _identified(lookup: ScoreLookup) -> ScoreLookup:
    """Return the lookup with the identity that the model's files are stored under."""
    builder, options = lookup.builder, lookup.options
    if options.icl_scores:
        return lookup
    model = current_model.once_per_evaluation(
        (builder.task, options.icl_dir),
        lambda: evaluated_identity(builder, lookup.model, Store(options.icl_dir)),
    )
    return replace(lookup, model=model)


def _key(doc: dict[str, Any]) -> str:
    """Return a hash of a row's content, because lm-eval passes a fresh copy each time."""
    return digest(repr(doc))
