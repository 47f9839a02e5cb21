"""Reference requests: the short prompts by whose answers recognition.py identifies a model."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

from lm_eval.api.instance import Instance

from lm_eval_icl_select.core.example import DEFAULT_SCORE_SEED
from lm_eval_icl_select.core.identity import ReferenceRequest
from lm_eval_icl_select.data.rows import Row
from lm_eval_icl_select.errors import UsageError
from lm_eval_icl_select.prompting.builder import PromptBuilder, template_hash
from lm_eval_icl_select.prompting.objective import samples_answers
from lm_eval_icl_select.storage.run_log import RunLog

REFERENCE_DOC_ID = -1
"""The `doc_id` of these requests, which belong to no evaluation."""
_REQUESTS, _SHOTS, _CHOICES_PER_ROW = 8, 2, 2
# Two checkpoints often write the same texts, so more are asked for where they cost no money.
_LOCAL_TEXT_REQUESTS = 48


def requests_for(builder: PromptBuilder) -> list[ReferenceRequest]:
    """Return short requests that depend on the task alone, and not on a command's sizes."""
    splits, count = builder.task.splits, _REQUESTS
    if builder.task.generates and not builder.backend.is_remote:
        count = _LOCAL_TEXT_REQUESTS
    rows = splits.draw(_REQUESTS, count, DEFAULT_SCORE_SEED, not splits.allows_unlabelled)
    shots = [row for row in rows.pool[-_SHOTS:] if row.example.label is not None]
    queries = (rows.dev or (rows.pool if splits.pool_can_be_queries else splits.test))[:count]
    fitting = [query for query in queries if builder.query_fits(query)]
    requests = [
        _as_reference(builder, query, request, answer=0.0)
        for query in fitting or queries
        for request in builder.build(shots, query).choices[:_CHOICES_PER_ROW]
    ]
    if not requests:
        raise UsageError(f"{builder.task.name} has no labelled rows. Check its data.")
    return requests[:count]


def requests_in(log: RunLog, builder: PromptBuilder) -> list[ReferenceRequest]:
    """Return a logged run's first requests and answers. Raises KeyError if its rows are gone."""
    header, task = log.header, builder.task
    settings = header.settings
    if (
        header.kind not in ("subsets", "search", "zero_shot")
        or settings["prompt_format"] != builder.format.model_dump()
        or settings.get("generation") != task.config.generation_kwargs
        or samples_answers(task)
    ):
        return []
    seed = settings.get("score_seed", DEFAULT_SCORE_SEED)
    size = len(header.pool or header.queries)
    drawn = task.splits.draw(size, len(header.queries), seed, stratified=bool(header.pool))
    by_id = {row.example.id: row for row in (*drawn.pool, *drawn.dev)}
    pool = [by_id[example.id] for example in header.pool]
    queries = [by_id[example.id] for example in header.queries]
    hashed = pool if pool and task.is_plus else [*pool, *queries]
    if settings["template"] != template_hash(task, hashed):
        return []
    measurement, requests = log.measurement(0), []
    shots = [pool[index] for index in measurement.shots]
    for position, query in enumerate(measurement.queries[:_REQUESTS]):
        prompt = builder.build(shots[: measurement.shown[position]], queries[query])
        answers: list[float | str] = list(measurement.values[position])
        if not answers and measurement.responses:  # A generated text has no log-likelihood.
            answers = [first_answer(measurement.responses[position][0])]
        for request, answer in zip(prompt.choices[:_CHOICES_PER_ROW], answers, strict=False):
            requests.append(_as_reference(builder, queries[query], request, answer))
    return requests[:_REQUESTS]


def _as_reference(
    builder: PromptBuilder, query: Row, request: Instance, answer: float | str
) -> ReferenceRequest:
    context, argument = request.args[:2]
    if samples_answers(builder.task):
        argument = {**argument, "do_sample": False, "temperature": 0.0}
    is_json_chat = isinstance(context, tuple)
    return ReferenceRequest(
        row=query.key,
        label=query.example.label,
        context=context[0] if is_json_chat else context,
        is_json_chat=is_json_chat,
        argument=argument,
        answer=answer,
    )


def rows_of(builder: PromptBuilder, requests: Sequence[ReferenceRequest]) -> list[Row | None]:
    """Return each request's row, or None if the task no longer has it with the same label."""
    splits, keys = builder.task.splits, [request.row for request in requests]
    matches = [*splits.find_in_dev_split(keys).values(), *splits.find_in_pool_split(keys).values()]
    # The last entry wins, so a dev row is preferred to a pool row, and either to a test row.
    rows = [*splits.test[:_LOCAL_TEXT_REQUESTS], *reversed(list(chain.from_iterable(matches)))]
    known = {(row.key, row.example.label): row for row in rows}
    return [known.get((request.row, request.label)) for request in requests]


def as_prompts(builder: PromptBuilder, stored: Sequence[ReferenceRequest]) -> list[list[Instance]]:
    """Convert stored requests to lm-eval's, with one prompt for each request."""
    prompts = []
    for request, row in zip(stored, rows_of(builder, stored), strict=True):
        context: Any = request.context
        if request.is_json_chat:
            from lm_eval.models.api_models import JsonChatStr

            context = JsonChatStr(context)
        request_type = "loglikelihood" if isinstance(request.argument, str) else "generate_until"
        arguments = (context, deepcopy(request.argument))
        metadata = (builder.task.name, REFERENCE_DOC_ID, 1)
        prompts.append([Instance(request_type, row or {}, arguments, 0, metadata)])
    return prompts


def first_answer(repeats: Sequence[Any]) -> float | str:
    """Return the text or the log-likelihood of a request's first repeat."""
    return repeats[0] if isinstance(repeats[0], str) else float(repeats[0][0])
