"""`LoadedModel`: the model that a command works on, with its identity and prompt format."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lm_eval_icl_select._util.files import replace_file
from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.workers import from_main_process, process_count
from lm_eval_icl_select.backends import loading
from lm_eval_icl_select.backends.api_client import connection_arguments
from lm_eval_icl_select.backends.failures import as_model_error
from lm_eval_icl_select.backends.fingerprint import identify
from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.meter import Meter
from lm_eval_icl_select.core.identity import ModelIdentity, PromptFormat
from lm_eval_icl_select.core.options import Options
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.core.specs import ScoreSpec
from lm_eval_icl_select.core.usage import Usage
from lm_eval_icl_select.errors import IclSelectError, ModelError, UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder, prompt_format
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.scoring.budget import Budget
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.recognition import ModelRecogniser, hides_weights
from lm_eval_icl_select.selection.score_command import model_spec_of
from lm_eval_icl_select.storage.store import Store

if TYPE_CHECKING:
    from lm_eval.api.model import LM


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """A loaded model, with its identity and the way it is prompted."""

    lm: LM
    named: ModelIdentity
    """The identity from the model's name and weight files alone, which needs no request."""
    format: PromptFormat
    spec: ModelSpec
    """The flags that load the model. For an `LM` object, they are inferred from it."""
    model_args: Mapping[str, Any] | None
    """The user's `--model_args`. None if an `LM` object was passed."""
    scoring: ScoreSpec
    tasks: Sequence[FewShotTask]
    is_dry_run: bool

    @classmethod
    def load(
        cls,
        model: loading.Model,
        spec: ScoreSpec,
        tasks: Sequence[FewShotTask],
        dry_run: bool = False,
    ) -> LoadedModel:
        """Load `model` if it is a spec, and check that it supports the budget and chat flags."""
        model_spec = model if isinstance(model, ModelSpec) else None
        if model_spec:
            if process_count() > 1:
                loading.check_replicable(model_spec)
            logger.info("Loading the model...")
            model = loading.with_defaults(model_spec)
        if isinstance(model, ModelSpec) and dry_run:
            lm = _load_without_requests(model)
        else:
            lm = loading.single_process_copy(loading.load_model(model))
        backend = backend_info(lm)
        if backend.is_remote and Budget.starting_now(spec.budget).is_cap and process_count() > 1:
            raise UsageError(
                "Only one process can keep a server's requests within --budget. Start this with no "
                "launcher, and set num_concurrent in --model_args."
            )
        model_args = model_spec.model_args if model_spec else None
        named = identify(lm, model_args or {})
        format = prompt_format(
            lm, spec.apply_chat_template, spec.fewshot_as_multiturn, spec.system_instruction
        )
        flags = model_spec or model_spec_of(lm, named, None)
        loaded = cls(lm, named, format, flags, model_args, spec, tasks, dry_run)
        if process_count() > 1 and tasks:
            # Only the main process reads --dir, and all processes must plan under one identity.
            vars(loaded)["identity"] = from_main_process(lambda: loaded.identity)
        return loaded

    @cached_property
    def identity(self) -> ModelIdentity:
        """The identity that the model's files are stored under.

        It is found on first use, because a server is recognised by sending it requests, and a usage
        error should be raised before any is sent.
        """
        if isinstance(self._recognised, IclSelectError):
            raise self._recognised
        return self._recognised

    def builder(self, task: FewShotTask) -> PromptBuilder:
        """Return a prompt builder for `task` and this model."""
        return PromptBuilder(task, self.lm, self.format, self.model_args)

    def lookup(self, task: FewShotTask, k: int | None = None) -> ScoreLookup:
        """Return the score lookup that `lm_eval` would do for `task` with default options."""
        options = Options.from_metadata({"icl_dir": self.scoring.dir, **self.scoring.task_metadata})
        return ScoreLookup(self.builder(task), self.identity, options, k)

    def store_reference(self, template: str) -> None:
        """Store the answers that identify a model whose weights cannot be read, such as a server.

        Call this before storing anything else for `template`, so that later commands can tell which
        model those files belong to.
        """
        if not hides_weights(self.lm, self.named):
            return
        store = Store(self.scoring.dir)
        stored = store.reference(self.identity, template)
        if stored is None or not self._recogniser.sendable_requests(stored):
            with self.errors():
                reference = self._recogniser.reference(template, self.identity)
            path = store.reference_path(self.identity, template)
            replace_file(path, (reference.model_dump_json(indent=1) + "\n").encode())

    @contextmanager
    def errors(self, what: str = "The model failed") -> Iterator[None]:
        """The context of every call to the model.

        It applies the command's meter, and turns a backend's exception into a `ModelError`, hiding
        secrets.
        """
        resume = "What was measured is kept: the same command resumes."
        arguments = {**connection_arguments(self.lm), **self.spec.model_args}
        with self.meter.active(), as_model_error(what, resume, arguments):
            yield

    @property
    def caps_whole_command(self) -> bool:
        """Whether the budget covers all that the command sends, and not only its scoring runs."""
        budget = Budget.starting_now(self.scoring.budget)
        return budget.requests < math.inf or (budget.is_cap and backend_info(self.lm).is_metered)

    @cached_property
    def meter(self) -> Meter:
        """The count of what this command has sent, which enforces a budget that covers it all."""
        budget = Budget.starting_now(self.scoring.budget)
        is_enforced = self.caps_whole_command and not self.is_dry_run
        return Meter(budget.requests, budget.tokens) if is_enforced else Meter()

    @cached_property
    def recognition_quotes(self) -> dict[str, Usage]:
        """The expected usage of each template's reference requests, if the model needs them."""
        if not (self.tasks and hides_weights(self.lm, self.named)):
            return {}
        with self.errors():
            return self._recogniser.quotes()

    @property
    def recognition_allowance(self) -> Usage:
        """The part of a budget that is kept for recognising the model.

        It does not depend on what is stored, so that a repeated command gives its runs no more.
        """
        return Usage.total(self.recognition_quotes.values()).upper_bound()

    @property
    def recognition_usage(self) -> Usage:
        """What finding the model's identity has sent."""
        return self._recognition_meter.used

    def log_usage(self) -> None:
        """Say what this command has sent, if that may cost money or the budget covers it."""
        used, backend = self.meter.used, backend_info(self.lm)
        if process_count() > 1 or not (backend.is_remote or self.caps_whole_command):
            return
        tokens = ""
        if backend.is_metered:
            about = "about " if used.estimated_requests else ""
            tokens = f" and {about}{used.tokens:,} tokens"
            tokens += f" ({used.input_tokens:,} input, {used.output_tokens:,} output)"
        logger.info("In all, this command used %s requests%s.", f"{used.requests:,}", tokens)

    @cached_property
    def _recognition_meter(self) -> Meter:
        return Meter()

    @cached_property
    def _recogniser(self) -> ModelRecogniser:
        builders = [self.builder(task) for task in self.tasks]
        return ModelRecogniser(builders, self.named, Store(self.scoring.dir))

    @cached_property
    def _recognised(self) -> ModelIdentity | IclSelectError:
        """The identity, or the error in finding it, cached so that a dead server is tried once."""
        if not hides_weights(self.lm, self.named):
            return self.named
        try:
            with self.errors(), self._recognition_meter.active():
                if self.is_dry_run and backend_info(self.lm).is_remote:  # It may cost money.
                    return self._recogniser.assumed_identity()
                return self._recogniser.stored_identity() or self._recogniser.new_identity()
        except IclSelectError as error:
            return error


def _is_local_completions(spec: ModelSpec) -> bool:
    return spec.model.removesuffix("-shared") == "local-completions"


def _load_without_requests(spec: ModelSpec) -> LM:
    """Load a model for a dry run, replacing a server's tokenizer with a local one or with none."""
    default = "auto" if _is_local_completions(spec) else None
    if spec.model_args.get("tokenizer_backend", default) not in ("auto", "remote"):
        return loading.load_model(spec)
    arguments = {**spec.model_args, "tokenizer_backend": "huggingface"}
    try:
        return loading.load_model(replace(spec, model_args=arguments))
    except ModelError:
        logger.warning(
            "A dry run does not use the server's tokenizer, so it cannot tell what is measured "
            "already. For exact counts, add tokenizer=NAME to --model_args."
        )
        return loading.load_model(
            replace(spec, model_args=arguments | {"tokenizer_backend": "none"})
        )
