"""`generate_until` for `hf-shared`, which gives the texts of `hf` at batch size 1.

A call goes through these modules:

- `generation_trial`: which method is exact for this model.
- `generation_rules`: logits processors, sampling and stopping.
- `decoding_plan`: which prompts share which prefix.
- `decoding`: many rows at a time against one copy of each prefix, with `decoding_attention` and
  `decoding_sizing`.
- `generation_copying`: one row at a time from a copy of the prefix's state, for the other models.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from lm_eval.api.instance import Instance
from lm_eval.models.utils import Collator, has_bos_prefix, postprocess_generated_text
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.engine import (
    decoding,
    generation_copying,
    generation_trial,
    sizing,
    subclasses,
    support,
)
from lm_eval_icl_select.engine.decoding import Limits, Row
from lm_eval_icl_select.engine.decoding_plan import PrefixGroup, group_by_prefix
from lm_eval_icl_select.engine.decoding_sizing import DecodingSizer, prefix_overhead
from lm_eval_icl_select.engine.encoding import CachedEncoding
from lm_eval_icl_select.engine.generation_rules import GenerationRules, UnsupportedError
from lm_eval_icl_select.engine.plan import TokenIds
from lm_eval_icl_select.engine.stock import StockLM


class SharedGeneration(CachedEncoding, StockLM):
    """The part of `SharedPrefixLM` that generates."""

    _generation_reasons: frozenset[str] = frozenset()

    if TYPE_CHECKING:  # `SharedPrefixLM` defines these.

        def sharing_method(self) -> Literal["tree", "copy"] | None: ...
        def _computing(self) -> AbstractContextManager[None]: ...

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        if not requests or self.generation_method() is None:
            return super().generate_until(requests, disable_tqdm=disable_tqdm)
        texts: dict[Row, str] = {}
        row_of: dict[int, Row] = {}
        for indices in _by_settings(requests):
            alike = [requests[index] for index in indices]
            try:
                rules, rows = self._to_rows(alike)
            except UnsupportedError as reason:
                self._report_once(str(reason))
                continue
            row_of.update(zip(indices, rows, strict=True))
            texts |= self._generate(alike, rows, rules, disable_tqdm)
        results = {index: texts[row] for index, row in row_of.items() if row in texts}
        if rest := [index for index in range(len(requests)) if index not in results]:
            stock = super().generate_until([requests[i] for i in rest], disable_tqdm=disable_tqdm)
            results.update(zip(rest, stock, strict=True))
        return [results[index] for index in range(len(requests))]

    def generation_method(self) -> generation_trial.Method | None:
        """Return how generation shares prefixes, or None. The reason for None is logged once."""
        return self._generation_method if self.sharing_method() else None

    def shared_prompt_tokens(self, prompts: Sequence[TokenIds]) -> int:
        """Count the prompt tokens of one `generate_until` call, with each shared prefix once.

        So that it is the same on every device, this ignores whether a prefix is worth sharing.
        """
        groups = group_by_prefix(prompts) if self.generation_method() else []
        return sum(map(len, prompts)) - sum(size * (len(rows) - 1) for size, rows in groups)

    @cached_property
    def _generation_method(self) -> generation_trial.Method | None:
        methods: list[generation_trial.Method] = ["batch", "copy"]
        if self.sharing_method() != "tree":  # A step packs its rows into one sequence, as a tree.
            methods.remove("batch")
        chosen = generation_trial.choose_method(
            self.model, methods, self._computing, self.compute_dtype
        )
        if chosen is None:
            self._report_once("in a trial, the model did not continue exactly from a shared prefix")
        return chosen

    def _to_rows(self, requests: list[Instance]) -> tuple[GenerationRules, list[Row]]:
        """Return the rules of requests with the same settings, and each request's row.

        Without sampling, requests with the same prompt have the same row.
        """
        rules = GenerationRules(self, requests[0].args[1])
        with self.caching_tokens():
            prompts = [self._prompt_ids(request.args[0]) for request in requests]
        if not all(prompts):
            raise UnsupportedError("a prompt has no tokens")
        limit = rules.max_prompt_tokens
        keys = range(len(prompts)) if rules.samples else [ids.tobytes() for ids in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        rows = {key: rules.new_row(prompt[-limit:]) for key, prompt in distinct.items()}
        longest = max(len(row.prompt) + row.max_new_tokens for row in rows.values())
        if longest > (rope_limit := support.length_limit(self.model)):
            raise UnsupportedError(f"its rotary embedding changes past {rope_limit} tokens")
        if count := sum(len(prompt) > limit for prompt in prompts):
            message = "%d prompts exceed %d tokens and are left-truncated, as in hf."
            logger.warning(message, count, limit)
        return rules, [rows[key] for key in keys]

    def _prompt_ids(self, text: str) -> TokenIds:
        """Return the ids of `tok_batch_encode`, from the token cache where that gives the same."""
        starts = self._start_texts
        if starts and has_bos_prefix(text, starts[0]) == has_bos_prefix(text, starts[1]):
            return self.token_ids(text)
        ids, _ = self.tok_batch_encode([text], truncation=self.truncation)
        return array("i", ids[0].tolist())

    @cached_property
    def _start_texts(self) -> tuple[str | None, str] | None:
        """The starts of a text after which `tok_batch_encode` and `tok_encode` add no BOS token.

        None if the two may differ in other ways too.
        """
        encoders = ("tok_encode", "tok_batch_encode")
        if self.truncation or any(subclasses.overrides(self, name) for name in encoders):
            return None
        return self.tokenizer.bos_token, self.tokenizer.decode(self.prefix_token_id)

    def _generate(
        self, requests: list[Instance], rows: list[Row], rules: GenerationRules, disable_tqdm: bool
    ) -> dict[Row, str]:
        """Return the text of each row, except those that the stock path computes faster."""
        texts: dict[Row, str] = {}
        served = defaultdict(list)
        for request, row in zip(requests, rows, strict=True):
            served[row].append(request)
        is_quiet = disable_tqdm or self.rank != 0
        with tqdm(total=len(rows), desc="Running generate_until requests", disable=is_quiet) as bar:

            def finish(row: Row) -> None:
                texts[row] = text = self._to_text(row.answer, rules.until)
                for request in served[row]:
                    self.cache_hook.add_partial("generate_until", request.args, text)
                bar.update(len(served[row]))

            run = self._run_batches if self._generation_method == "batch" else self._run_copies
            with self._computing():
                run(list(served), rules, finish)
        return texts

    def _run_batches(
        self, rows: list[Row], rules: GenerationRules, finish: Callable[[Row], None]
    ) -> None:
        steps, unfinished = max(row.max_new_tokens for row in rows), dict.fromkeys(rows)

        def run(limits: Limits) -> None:
            left = list(unfinished)
            for row in left:
                row.answer.clear()
            groups = _groups(left, prefix_overhead(self.model, steps))
            choose, has_stopped = rules.choose, rules.has_stopped
            for row in decoding.decode(self.model, left, groups, limits, choose, has_stopped):
                del unfinished[row]
                finish(row)

        batch_size = self.batch_size if isinstance(self.batch_size, int) else 1
        self._decoding_sizer.run_with_backoff(run, steps, batch_size)

    def _run_copies(
        self, rows: list[Row], rules: GenerationRules, finish: Callable[[Row], None]
    ) -> None:
        overhead = sizing.min_saving(self.model)
        # Unless hf runs one row at a time too, the prefix must pay for each unbatched step.
        steps = 0 if self.batch_size == 1 else max(row.max_new_tokens for row in rows)
        for prefix_len, indices in _groups(rows, overhead):
            if prefix_len > steps * overhead:
                prefix = rows[indices[0]].prompt[:prefix_len]
                resume = generation_copying.run_prefix(self.model, prefix)
                for row in map(rows.__getitem__, indices):
                    row.answer = rules.generate(row.prompt, **resume())[
                        0, len(row.prompt) :
                    ].tolist()
                    finish(row)
            elif prefix_len:
                self._report_once("for this model, batching saves more than sharing this prefix")

    @cached_property
    def _decoding_sizer(self) -> DecodingSizer:
        return DecodingSizer(self.model)

    def _to_text(self, answer: list[int], until: list[str]) -> str:
        """Decode an answer, and cut off its reasoning and its stop sequence."""
        think_end = self.think_end_token
        if not isinstance(think_end, int):
            return str(postprocess_generated_text(self.tok_decode(answer), until, think_end))
        if think_end in answer:
            answer = answer[len(answer) - answer[::-1].index(think_end) :]
        return str(postprocess_generated_text(self.tok_decode(answer).lstrip(), until, None))

    def _report_once(self, reason: str) -> None:
        if reason not in self._generation_reasons:
            self._generation_reasons |= {reason}
            logger.warning("Generating at the speed of hf: %s.", reason)


def _by_settings(requests: Sequence[Instance]) -> Iterator[list[int]]:
    """Yield the indices of the requests that have the same generation arguments."""
    yield from Collator.group(range(len(requests)), lambda index: requests[index].args[1]).values()


def _groups(rows: Sequence[Row], overhead: int) -> list[PrefixGroup]:
    return group_by_prefix([row.prompt for row in rows], overhead)
