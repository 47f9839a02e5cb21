"""The `prompt` format: building the file that `load_prompt` reads, and checking it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select._util.redaction import is_secret_name, public_arguments
from lm_eval_icl_select.application import prompt_file as stored
from lm_eval_icl_select.application.pool_encoder import stored_encoder
from lm_eval_icl_select.application.prompt import LoadedPrompt
from lm_eval_icl_select.core.identity import PromptFormat
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import RowError, UsageError
from lm_eval_icl_select.exporting import measuring
from lm_eval_icl_select.exporting.prompt_template import (
    check_raw_columns,
    continuations,
    labels_of,
    template_of,
)
from lm_eval_icl_select.prompting import contexts
from lm_eval_icl_select.prompting.builder import PromptBuilder
from lm_eval_icl_select.prompting.inputs import shot_examples, without_answer
from lm_eval_icl_select.prompting.task import FewShotTask
from lm_eval_icl_select.selection.lookup import ScoreLookup
from lm_eval_icl_select.selection.result import Selection
from lm_eval_icl_select.selection.retrieval import RetrievedShots
from lm_eval_icl_select.selectors import SELECTORS

ROWS_CHECKED = 50


def check_fits_prompt_file(task: FewShotTask, k: int | None) -> None:
    """Raise for a task, selector or option that the file cannot hold. It needs no model."""
    check_raw_columns(task, template_of(task, PromptFormat()))
    if task.selector.is_per_query and k != 0:
        _retrieval_method(task)
        if task.options.icl_calibrate == "contextual":
            raise UsageError(
                f"Each query of {task.name} has its own examples, and so its own contextual "
                "calibration, which a file cannot hold. Use icl_calibrate=batch or fitted."
            )


def prompt_file(lookup: ScoreLookup, selection: Selection, model: ModelSpec | None) -> bytes:
    """Return the content of the task's prompt file, after checking it against lm-eval's prompts."""
    builder, task = lookup.builder, lookup.builder.task
    template, window = template_of(task, builder.format), _window(builder, selection)
    if selection.calibration == "contextual" and window and window.shortened_test_prompts:
        raise UsageError(
            f"Some prompts of {task.name} lose examples to the context window, and each has its "
            "own contextual calibration. Use a smaller --num_fewshot, or icl_calibrate=batch."
        )
    calibrator = measuring.measure_calibrator(builder, selection)
    calibration = calibrator and {"method": selection.calibration, **asdict(calibrator)}
    settings = _without_secrets(task.config.generation_kwargs if task.generates else {})
    stop = settings.pop("until", None) or []
    file = stored.PromptFile(
        kind="icl-select prompt",
        format=1,
        task=task.name,
        model=_model_name(lookup, selection),
        output_type=task.lm_eval_task.OUTPUT_TYPE,
        labels=labels_of(task),
        generation_kwargs=settings,
        stop=[stop] if isinstance(stop, str) else stop,
        template=template,
        chat=_chat(builder, selection, model),
        window=window,
        calibration=stored.Calibration.model_validate(calibration) if calibration else None,
        examples=[stored.Shot(**fields) for fields in _rendered(task, selection.shots)],
        retrieval=_retrieval(task, selection, template),
    )
    content = file.to_json().encode()
    _check_prompts(stored.PromptFile.model_validate_json(content), builder, selection)
    return content


def _rendered(task: FewShotTask, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return the fields of each row's `Shot`, cut from what lm-eval shows of it."""
    shots, format = [], PromptFormat()
    plain = contexts.PlainContexts(task, format)
    for row in rows:
        messages = contexts.prefix_messages(task, [row], format)
        question, *answer = (turn["content"] for turn in messages if turn["role"] != "system")
        text, whole = task.shot_text(row), plain.examples_in([row], task.splits.test[0])
        shots.append(
            {
                "id": row.example.id,
                "question": question,
                "delimiter": text.removeprefix(question).removesuffix("".join(answer)),
                "answer": answer[0] if answer else None,
                "ending": whole.removeprefix(text),
            }
        )
    return shots


def _retrieval_method(task: FewShotTask) -> stored.RetrievalMethod:
    methods: tuple[stored.RetrievalMethod, ...] = get_args(stored.RetrievalMethod)
    for method in methods:
        if task.selector.retriever is SELECTORS[method].retriever:
            return method
    raise UsageError(
        f"{task.template.selector} chooses each query's examples with its own code, which a "
        f"prompt file cannot hold. Use {', '.join(methods)}, search_knn or a fixed prompt."
    )


def _retrieval(
    task: FewShotTask, selection: Selection, template: stored.Template
) -> stored.Retrieval | None:
    policy, count = selection.policy, selection.k - len(selection.shots)
    if not (isinstance(policy, RetrievedShots) and count):
        return None
    # The index decides the pool's order, and the selection the labels that are shown.
    rows = [selection.pool[id] for id in policy.index.rows]
    examples, pool = shot_examples(selection.task, rows), []
    for example, fields in zip(examples, _rendered(task, rows), strict=True):
        choices = list(without_answer(task, example).choices)
        own_choices = choices if choices and choices != template.doc_to_choice else None
        pool.append(stored.Shot(**fields, input=example.input, choices=own_choices))
    method, encoder = _retrieval_method(selection.task), None
    if SELECTORS[method].uses_encoder:
        encoder = stored_encoder(policy.index.encoder, [example.input for example in examples])
    return stored.Retrieval(method=method, count=count, pool=pool, encoder=encoder)


def _chat(
    builder: PromptBuilder, selection: Selection, model: ModelSpec | None
) -> stored.Chat | None:
    format = builder.format
    if format.chat_template is None:
        return None
    if builder.lm is not None:
        options = dict(getattr(builder.lm, "chat_template_args", None) or {})
    else:
        arguments = public_arguments(model.model_args if model else {})
        options = dict(arguments.get("chat_template_args") or {})
        if arguments.get("enable_thinking") is not None:
            options["enable_thinking"] = arguments["enable_thinking"]
    has_system = bool(format.system_instruction or builder.task.config.description)
    is_shown = not has_system or measuring.was_shown_system_message(builder, selection, model)
    if not is_shown:
        logger.warning(measuring.NO_SYSTEM_MESSAGE)
    return stored.Chat(
        is_multiturn=format.fewshot_as_multiturn,
        has_system_role=is_shown,
        template_hash=format.chat_template,
        template_args=_without_secrets(options),
    )


def _window(builder: PromptBuilder, selection: Selection) -> stored.Window | None:
    task, backend = builder.task, builder.backend
    shortened = measuring.count_shortened(builder, selection)
    if builder.lm is None and shortened:
        raise UsageError(
            f"Some prompts of {task.name} lose examples to the context window, so the file must "
            "hold its size. Name the model with --model_args, or use a smaller --num_fewshot."
        )
    if builder.lm is None and selection.k:
        logger.warning(
            f"With no --model_args, the prompt file of {task.name} does not know the context "
            "window. A row that is too long will keep all its examples, as it would not in lm_eval."
        )
    if backend.token_limit is None:
        return None
    sample = builder.render([], task.splits.test[0])[0].args[0]
    if not isinstance(sample, str):  # Messages for a server, whose length `lm_eval` does not check.
        return None
    limit = backend.token_limit
    if task.generates:
        limit = backend.generation_limit(task.config.generation_kwargs)
    special_tokens = len(backend.encode(sample)) - backend.answer_length(sample)
    if shortened:
        logger.warning(
            f"{shortened} test prompts of {task.name} lose examples to fit the context window. "
            "To do the same, load_prompt will need the model's tokenizer."
        )
    prompts = selection.prompts(_without_window(builder), task.splits.test)
    return stored.Window(
        max_tokens=limit - special_tokens,
        shortened_test_prompts=shortened,
        longest_test_prompt=max(len(prompt.context.encode()) for prompt in prompts),
    )


def _without_window(builder: PromptBuilder) -> PromptBuilder:
    """Return a builder of plain text that drops no example."""
    format = PromptFormat(system_instruction=builder.format.system_instruction)
    return PromptBuilder(builder.task, None, format)


def _model_name(lookup: ScoreLookup, selection: Selection) -> str | None:
    if lookup.builder.lm is None and selection.source is None:
        return None
    name = lookup.model.name
    return Path(name).name if name.startswith((".", "~")) or Path(name).is_absolute() else name


def _without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if not is_secret_name(str(name))
    }


def _check_prompts(file: stored.PromptFile, builder: PromptBuilder, selection: Selection) -> None:
    """Raise unless the file gives a spread of test rows the prompts that lm-eval builds."""
    task, test, policy = builder.task, builder.task.splits.test, selection.policy
    rows = test[:: -(-len(test) // ROWS_CHECKED)]
    # A second encoder could run on another device, and round differently.
    encoder = policy.index.encoder if isinstance(policy, RetrievedShots) else None
    loaded = LoadedPrompt(file.model_copy(update={"window": None}), encoder=encoder)
    for row, prompt in zip(rows, selection.prompts(_without_window(builder), rows), strict=True):
        expected = prompt.context
        if file.chat:
            turns = contexts.context_of(task, prompt.shots, row, builder.format, lambda m, **_: m)
            expected = [t for t in turns if t["role"] != "system" or file.chat.has_system_role]
        new_row = {column: row[variable] for variable, column in file.template.columns.items()}
        try:
            is_same = expected == (loaded.messages if file.chat else loaded.text)(new_row)
            if task.has_choices:
                is_same &= loaded.continuations(new_row) == continuations(task, row, builder.format)
            cause = None if is_same else f"its prompt would differ for {row.example.text[:80]!r}"
        except RowError as error:
            cause = str(error).removesuffix(".")
        if cause:
            raise UsageError(
                f"{task.name} cannot be written as a prompt file ({cause}). A template must "
                "give the same text each time, and run in Jinja's sandbox. Simplify it, or use "
                "--format yaml or jsonl."
            )
