"""`SelectionTask`: the only subclass of lm-eval's task.

Each override passes the work on to `FewShotTask` (data and templates) or `TaskEvaluation`
(examples and prompts). tests/harness/test_lm_eval_contract.py pins every name that it overrides.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import lm_eval.evaluator
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask
from lm_eval.defaults import DEFAULT_OTHER_SEED

from lm_eval_icl_select._util.redaction import public_arguments, redact, without_url_credentials
from lm_eval_icl_select.analysis.calibration import CALIBRATED_ACCURACY
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.data.processing import default_seeds
from lm_eval_icl_select.errors import IclSelectError, UsageError
from lm_eval_icl_select.harness.compatibility import check_supported
from lm_eval_icl_select.harness.current_model import evaluated_model, watch_evaluator
from lm_eval_icl_select.harness.task_evaluation import TaskEvaluation
from lm_eval_icl_select.harness.tracebacks import print_our_errors_briefly
from lm_eval_icl_select.prompting.contexts import FixedSampler
from lm_eval_icl_select.prompting.paper_task import PaperTask
from lm_eval_icl_select.prompting.plus_task import PlusTask
from lm_eval_icl_select.prompting.pooled_task import PooledTask
from lm_eval_icl_select.prompting.rendering import as_answer, render_once
from lm_eval_icl_select.prompting.task import FewShotTask


class SelectionTask(ConfigurableTask):
    """An lm-eval task whose few-shot examples come from a selector.

    Args:
        config: The task's YAML. Without `selector`, its `icl` block names the selector.
        selector: For `TASK+selector`, the part after the plus.
        requested_as: For `TASK+selector`, the name in `--tasks`, which may be a group's.
        members: The tasks of the group `requested_as`, to build their `PooledTask` in place of
            `config`.
    """

    multiple_input = 0  # lm-eval sets it only after it has asked for the test rows.

    def __init__(
        self,
        config: dict[str, Any],
        selector: str = "",
        requested_as: str = "",
        members: Sequence[PlusTask] = (),
    ) -> None:
        # A YAML can name this class in a process where the start-up hook has not run.
        check_supported()
        watch_evaluator(lm_eval.evaluator)
        print_our_errors_briefly()
        self.few_shot: FewShotTask
        if members:
            self.few_shot = PooledTask(self, members, requested_as)
        elif selector:
            self.few_shot = PlusTask(self, config, selector, requested_as)
        else:
            self.few_shot = PaperTask(self, config)
        super().__init__(config=self.few_shot.given_config)
        self.few_shot.finish_loading()
        self.sampler = FixedSampler()
        self.evaluation = TaskEvaluation(self.few_shot, self.config.num_fewshot)
        if self.config.num_fewshot is None:
            # lm-eval would replace None with 0, as if the user had asked for that.
            self.config.num_fewshot = self.few_shot.template.num_fewshot

    @property
    def task_name(self) -> str:
        # lm-eval's version draws from the global random state, which other tasks may use.
        return self.few_shot.name

    def download(self, *args: Any, **kwargs: Any) -> None:
        try:
            if callable(self.config.custom_dataset):
                # lm-eval would add a warning about arguments that users need not give.
                with default_seeds():
                    self.dataset = self.config.custom_dataset(**self.few_shot.dataset_arguments())
            else:
                super().download(*args, **kwargs)
        except IclSelectError:
            raise
        except Exception as error:  # datasets has no common base for its errors.
            cause = redact(str(error), self.config.metadata or {})
            raise UsageError(
                f"Cannot load the data set {self.DATASET_PATH} of {self.task_name}: {cause}\n"
                "Check that the Hugging Face Hub can be reached, or that the data set is cached."
            ) from None

    def fewshot_docs(self) -> None:
        """Return None, so that lm-eval does not read the whole training split into a list."""

    def test_docs(self) -> Any:
        return self.few_shot.test_docs

    eval_docs = property(test_docs)

    def doc_to_text(self, doc: Any, doc_to_text: Any = None) -> Any:
        return render_once(doc, super().doc_to_text, doc_to_text or self.config.doc_to_text)

    def doc_to_choice(self, doc: Any, doc_to_choice: Any = None) -> Any:
        return render_once(doc, super().doc_to_choice, doc_to_choice or self.config.doc_to_choice)

    def doc_to_target(self, doc: Any, doc_to_target: Any = None) -> Any:
        if doc_to_target is None:
            return self.few_shot.target(doc, self.config.doc_to_target)
        # lm-eval passes a template only for a few-shot example.
        return as_answer(self.few_shot.target(doc, doc_to_target), self.fewshot_cfg.doc_to_choice)

    def resolve_field(self, doc: Any, field: str | None = None) -> Any:
        return render_once(doc, super().resolve_field, field)

    def set_config(self, key: str, value: Any, update: bool = False) -> None:
        super().set_config(key, value, update)
        if key == "num_fewshot":
            self.evaluation.explicit_k = value

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        # With no seed, each process of one evaluation would get a different prompt.
        self.evaluation.seed = DEFAULT_OTHER_SEED if seed is None else seed

    def build_all_requests(self, **settings: Any) -> None:
        """Select the examples and build the prompts. lm-eval calls this to start an evaluation."""
        self.evaluation.build_prompts(settings)
        # The request cache's key leaves out the examples, so it would serve outdated prompts.
        super().build_all_requests(**{**settings, "cache_requests": False})
        self.evaluation.watch_server_replies(self.instances)

    def fewshot_context(self, doc: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Return the context that `build_all_requests` has prepared for this test row."""
        evaluated_model(self.task_name)  # Called only to raise outside an evaluation.
        return self.evaluation.context_of(doc)

    def apply_filters(self) -> None:
        self.evaluation.check_responses(self.instances)
        super().apply_filters()

    def process_results(self, doc: dict[str, Any], results: list[Any]) -> Any:
        metrics = super().process_results(doc, results)
        if self.evaluation.calibrators:
            metrics[CALIBRATED_ACCURACY] = self.evaluation.calibrated_accuracy(doc, results)
        return metrics

    def aggregation(self) -> dict[str, Any]:
        return {**super().aggregation(), **self._for_calibrated_accuracy(mean)}

    def higher_is_better(self) -> dict[str, Any]:
        return {**super().higher_is_better(), **self._for_calibrated_accuracy(True)}

    def dump_config(self) -> dict[str, Any]:
        """Return the config for lm-eval's results, with the selection and without secrets."""
        config: dict[str, Any] = super().dump_config()
        metadata = config.get("metadata", {})
        safe = {key: metadata[key] for key in ("version", *Options.model_fields) if key in metadata}
        # The metadata also holds `model_args`, and so any API key.
        if safe.get("icl_encoder"):
            safe["icl_encoder"] = without_url_credentials(str(safe["icl_encoder"]))
        config["metadata"] = {**public_arguments(metadata), **safe}
        return {**config, "icl_select": dict(self.evaluation.record)}

    def _for_calibrated_accuracy(self, value: object) -> dict[str, object]:
        # lm-eval asks as it builds the task too. A score file can turn calibration on later.
        evaluation = getattr(self, "evaluation", None)
        is_on = self.few_shot.options.icl_calibrate or (evaluation and evaluation.calibrators)
        return {CALIBRATED_ACCURACY: value} if is_on else {}
