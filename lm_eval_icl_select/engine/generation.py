"""`generate_until` for `hf-shared`: lm-eval's requests in, the texts of stock `hf` out."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import Collator, has_bos_prefix, postprocess_generated_text
from tqdm import tqdm

from lm_eval_icl_select._util.log import logger
from lm_eval_icl_select.engine import decoding
from lm_eval_icl_select.engine.decoding import Limits, Row
from lm_eval_icl_select.engine.decoding_plan import group_by_prefix
from lm_eval_icl_select.engine.generation_rules import GenerationRules, UnsupportedError
from lm_eval_icl_select.engine.plan import TokenIds


class SharedGeneration(HFLM):
    """The generation half of `SharedPrefixLM`."""

    caching_tokens: Callable[[], Any]
    token_ids: Callable[[str], TokenIds]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts: dict[int, str] = {}
        by_settings = Collator.group(range(len(requests)), lambda index: requests[index].args[1])
        is_quiet = disable_tqdm or self.rank != 0
        title = "Running generate_until requests"
        for indices in by_settings.values():
            alike = [requests[index] for index in indices]
            try:
                rules, rows = self._to_rows(alike)
            except UnsupportedError as reason:
                logger.warning("Generating at the speed of hf: %s.", reason)
                texts.update(zip(indices, super().generate_until(alike, disable_tqdm), strict=True))
                continue
            with tqdm(total=len(alike), desc=title, disable=is_quiet) as bar:

                def finish(row: Row) -> None:
                    text = self._to_text(row.answer, rules.until)
                    for index in rows[row]:
                        texts[indices[index]] = text
                        self.cache_hook.add_partial("generate_until", alike[index].args, text)
                    bar.update(len(rows[row]))

                self._decode(list(rows), rules, finish)
        return [texts[index] for index in range(len(requests))]

    def _to_rows(self, requests: list[Instance]) -> tuple[GenerationRules, dict[Row, list[int]]]:
        if not self.shares_prefixes():
            raise UnsupportedError("the model is unsupported")
        rules = GenerationRules(self, requests[0].args[1])
        with self.caching_tokens():
            prompts = [self._prompt_ids(request.args[0]) for request in requests]
        if not all(prompts):
            raise UnsupportedError("a prompt is empty")
        limit = rules.max_prompt_tokens
        if count := sum(len(prompt) > limit for prompt in prompts):
            message = "%d prompts exceed %d tokens and are left-truncated, as in hf."
            logger.warning(message, count, limit)
        served = defaultdict(list)
        for index, prompt in enumerate(prompts):
            served[index if rules.samples else prompt.tobytes()].append(index)
        return rules, {rules.new_row(prompts[same[0]][-limit:]): same for same in served.values()}

    def _prompt_ids(self, text: str) -> TokenIds:
        """Return the ids of `tok_batch_encode`, from the token cache where that gives the same."""
        starts = (self.tokenizer.bos_token, self._prefix_token_text)
        if self.truncation or len({has_bos_prefix(text, start) for start in starts}) > 1:
            ids, _ = self.tok_batch_encode([text], truncation=self.truncation)
            return array("i", ids[0].tolist())
        return self.token_ids(text)

    @cached_property
    def _prefix_token_text(self) -> str:
        return str(self.tokenizer.decode(self.prefix_token_id))

    def _to_text(self, answer: list[int], until: list[str]) -> str:
        think_end = self.think_end_token
        if not isinstance(think_end, int):
            return str(postprocess_generated_text(self.tok_decode(answer), until, think_end))
        if think_end in answer:
            answer = answer[len(answer) - answer[::-1].index(think_end) :]
        return str(postprocess_generated_text(self.tok_decode(answer).lstrip(), until, None))

    def _decode(
        self, rows: list[Row], rules: GenerationRules, finish: Callable[[Row], None]
    ) -> None:
        new = max(row.max_new_tokens for row in rows)
        weights = sum(p.nbytes for p in self.model.parameters())
        limits = Limits(
            min(64, max(16, 4 * new)),
            512,
            max(weights, 2**28) // decoding.cache_bytes_per_token(self.model),
        )
        groups = group_by_prefix([row.prompt for row in rows], 2 * new)
        mixed = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=mixed, enabled=mixed is not None):
            for row in decoding.decode(
                self.model, rows, groups, limits, rules.choose, rules.has_stopped
            ):
                finish(row)
