"""Stand-ins for the `vllm` and `sglang` packages, around tiny models.

They follow vLLM 0.32 as it was run, and other versions and SGLang as their source reads.
"""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.metadata import version
from types import ModuleType, SimpleNamespace

import transformers

from tests.support.vllm_cases import logprobs_after

MAX_TOKEN_IDS = 128


class BlockCache:
    """vLLM's prefix cache, which holds whole blocks and never a prompt's last token."""

    def __init__(self, block_size, is_on=True):
        self.block_size, self.is_on = block_size, is_on
        self.prefixes, self.computed = set(), 0

    def run(self, ids, readable=sys.maxsize):
        """Count a prompt, of which `readable` tokens may come from the cache. Return its hits."""
        prefixes = [tuple(ids[:end]) for end in range(0, len(ids) + 1, self.block_size)]
        limit = min(readable, len(ids) - 1) if self.is_on else 0
        hits = max((len(p) for p in prefixes if p in self.prefixes and len(p) <= limit), default=0)
        self.prefixes.update(prefixes)
        self.computed += len(ids) - hits
        return hits


def _release():
    return tuple(map(int, version("vllm").split(".")[:2]))


@dataclass
class SamplingParams:
    temperature: float = 1.0
    max_tokens: int = 16
    detokenize: bool = True
    prompt_logprobs: int | None = None
    prompt_logprob_start: int | None = None
    skip_reading_prefix_cache: bool | None = None
    logprob_token_ids: list[int] | None = None

    def __post_init__(self):
        if self.logprob_token_ids and _release() < (0, 20):
            raise TypeError("Unexpected keyword argument 'logprob_token_ids'")
        if self.prompt_logprob_start is not None and _release() < (0, 34):
            raise ValueError("prompt_logprob_start requires prompt_logprob_token_ids.")
        if len(self.logprob_token_ids or ()) > MAX_TOKEN_IDS:
            raise ValueError("Requested logprob_token_ids is greater than max allowed")


class LLM:
    bias = 0.0
    """An error in the log-probabilities of chosen tokens."""

    def __init__(self, model, max_model_len, block_size=128, enable_prefix_caching=True, **_):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model)
        self.cache, self.requests = BlockCache(block_size, enable_prefix_caching), []
        self.window = max_model_len or self.model.config.max_position_embeddings
        config = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=self.window, dtype=self.model.dtype),
            cache_config=SimpleNamespace(
                block_size=block_size,
                enable_prefix_caching=enable_prefix_caching,
                cache_dtype="auto",
            ),
        )
        self.llm_engine = SimpleNamespace(vllm_config=config, model_config=config.model_config)

    def generate(self, prompts, sampling_params, use_tqdm, lora_request):
        self.requests += sampling_params
        return [
            self._answer(prompt["prompt_token_ids"], params, lora_request)
            for prompt, params in zip(prompts, sampling_params, strict=True)
        ]

    def _answer(self, ids, params, lora_request):
        assert type(ids) is list and len(ids) < self.window and params.temperature == 0
        logs = logprobs_after(self.model, ids)
        if lora_request:
            logs = (2 * logs).log_softmax(-1)
        best = logs.argmax(-1).tolist()

        def entries(position, tokens, bias=0.0):
            values = zip(tokens, logs[position, tokens].tolist(), strict=True)
            return {token: SimpleNamespace(logprob=value + bias) for token, value in values}

        if params.logprob_token_ids:
            chosen = entries(-1, [best[-1], *params.logprob_token_ids], self.bias)
            outputs = [SimpleNamespace(logprobs=[chosen])]
            return SimpleNamespace(outputs=outputs, num_cached_tokens=self.cache.run(ids))
        start = params.prompt_logprob_start or 0
        hits = self.cache.run(ids, start if params.skip_reading_prefix_cache is False else 0)
        scored = [entries(at, [ids[at + 1], best[at]]) for at in range(start, len(ids) - 1)]
        return SimpleNamespace(
            prompt_logprobs=[None] * (start + 1) + scored, num_cached_tokens=hits
        )


class SGLangEngine:
    """As in SGLang 1.0.1, only the model's config has the context window."""

    def __init__(self, model_path, **_):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
        self.cache, self.window = BlockCache(1), self.model.config.max_position_embeddings
        self.tokenizer_manager = SimpleNamespace(
            tokenizer=transformers.AutoTokenizer.from_pretrained(model_path),
            model_config=SimpleNamespace(context_len=self.window),
        )

    def generate(self, input_ids, logprob_start_len, **_):
        starts = logprob_start_len
        starts = starts if isinstance(starts, list) else [starts] * len(input_ids)
        return [self._answer(*pair) for pair in zip(input_ids, starts, strict=True)]

    def _answer(self, ids, start):
        if len(ids) > self.window - 6:
            raise ValueError(f"Input length ({len(ids)} tokens) exceeds the maximum allowed length")
        self.cache.run(ids, start)
        logs = logprobs_after(self.model, ids)[start:-1]
        values = [
            (float(row[id]), id, None) for row, id in zip(logs, ids[start + 1 :], strict=True)
        ]
        tops = [[(float(row.max()), int(row.argmax()), None)] for row in logs]
        scored = [(None, ids[start], None), *values]
        return {"meta_info": {"input_token_logprobs": scored, "input_top_logprobs": [None, *tops]}}


def install_vllm(monkeypatch, folder, release):
    """Make `import vllm` give the stand-in, with this version number."""
    metadata = folder / release / f"vllm-{release}.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {release}\n")
    monkeypatch.syspath_prepend(folder / release)
    modules = {
        "vllm": {"LLM": LLM, "SamplingParams": SamplingParams, "TokensPrompt": dict},
        "vllm.lora.request": {"LoRARequest": lambda *args: SimpleNamespace(lora_path=args[2])},
        "vllm.platforms": {"current_platform": SimpleNamespace(is_cpu=lambda: True)},
        "vllm.renderers.hf": {"resolve_chat_template": lambda **_: None},
        "vllm.tokenizers": {
            "get_tokenizer": lambda name, **_: transformers.AutoTokenizer.from_pretrained(name)
        },
    }
    for name, members in modules.items():
        _install(monkeypatch, name, members)


def install_sglang(monkeypatch):
    from lm_eval.models import sglang_causallms

    module = _install(monkeypatch, "sglang", {"Engine": SGLangEngine})
    monkeypatch.setattr(sglang_causallms, "sgl", module, raising=False)


def _install(monkeypatch, name, members):
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)
    return module
