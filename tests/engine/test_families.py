"""Which path each kind of model takes, and that its answers and token counts are right there."""

import copy
import functools
import random
from array import array
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.mistral3 import Mistral3LM
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from lm_eval_icl_select.backends.info import backend_info
from lm_eval_icl_select.backends.loading import load_model, with_defaults
from lm_eval_icl_select.core.shell import ModelSpec
from lm_eval_icl_select.engine import copy_plan, copying, sizing, twin
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.engine.plan import count_distinct_tokens, group_requests
from lm_eval_icl_select.engine.stock import StockLM
from tests.engine.test_backend import MIXED, PAIRS, PREFIX, reasons, requests_for
from tests.support.models import VOCABULARY, in_memory, tiny_model, tiny_tokenizer

WINDOWED = {"sliding_window": 9, "head_dim": 8, **MIXED}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


def long_rope(limit):
    settings = {"rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": limit}
    return tiny_model("phi3", **settings)


def multimodal(model_type, text_type, **settings):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=tiny_model(text_type, **settings).config.to_dict(),
        vision_config={**vision, "num_attention_heads": 2},
    )
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def adapted(config, model_type="llama", **settings):
    return peft.get_peft_model(tiny_model(model_type, **settings), config).eval()


def lora(**settings):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, target_modules=["q_proj"], **settings
    )


def with_maskless_attention():
    """A stand-in for `flash_attention_2`, which needs a GPU and takes no 4-D mask."""

    def attend(module, query, key, value, attention_mask, **settings):
        assert attention_mask is None or attention_mask.dtype == torch.bool
        return sdpa_attention_forward(module, query, key, value, attention_mask, **settings)

    transformers.AttentionInterface.register("maskless", attend)
    AttentionMaskInterface.register("maskless", sdpa_mask)
    return tiny_model(attention="maskless")


def ignoring_positions():
    model = tiny_model()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "position_ids": None}), with_kwargs=True
    )
    return model


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def gpt_neo(window):
    return tiny_model("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=window)


def hybrid():
    return tiny_model("lfm2", layer_types=["conv", "full_attention"])


SHARING = {
    "tree": {
        "experts": lambda: tiny_model("mixtral", **EXPERTS),
        "window by layer": lambda: tiny_model("olmo3", **WINDOWED),
        "sinks": lambda: tiny_model("gpt_oss", **WINDOWED, **EXPERTS),
        "latent attention": lambda: tiny_model(
            "deepseek_v3", num_key_value_heads=4, q_lora_rank=8, kv_lora_rank=8
        ),
        "multimodal": lambda: multimodal("gemma3", "gemma3_text", **WINDOWED),
        "LoRA": lambda: adapted(lora()),
        "LongRoPE": lambda: long_rope(200),
        "maskless attention": with_maskless_attention,
    },
    "copy": {
        "ALiBi": lambda: tiny_model("bloom"),
        "window by index": lambda: gpt_neo(8),
        "hybrid": hybrid,
        "hybrid with LoRA": lambda: adapted(lora(), "lfm2", layer_types=["conv", "full_attention"]),
        "recurrent": lambda: tiny_model("mamba", state_size=4),
        "state in a list": lambda: tiny_model("rwkv"),
        "chunks": lambda: tiny_model(
            "llama4_text", attention_chunk_size=9, intermediate_size_mlp=16, num_local_experts=2
        ),
        "hook": ignoring_positions,
    },
}


def values(lm, pairs=PAIRS):
    return [value for value, _ in lm.loglikelihood(requests_for(pairs))]


def batch_shapes(model):
    """The shape of the input ids in each forward pass from now on."""
    shapes = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    return shapes


@pytest.mark.parametrize(
    ("method", "name"), [(method, name) for method in SHARING for name in SHARING[method]]
)
def test_each_family_shares_its_prefix_and_matches_stock(method, name, caplog):
    stock = in_memory(SHARING[method][name](), max_length=200)
    expected, config = values(stock), copy.deepcopy(stock.model.config)
    shared = load_model(stock)
    assert values(shared) == pytest.approx(expected, abs=1e-3)
    assert shared.sharing_method() == method
    assert reasons(caplog) == []
    assert stock.model.config == config
    assert stock.model.config._attn_implementation == config._attn_implementation
    assert values(stock) == expected


NOT_SHARING = {
    "encoder-decoder": encoder_decoder,
    "virtual tokens": lambda: adapted(
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
    "switched on by tokens": lambda: adapted(lora(alora_invocation_tokens=[5, 6])),
    "copying its state": lambda: tiny_model("openai-gpt"),
    "more than 20 tokens": lambda: long_rope(20),
}


@pytest.mark.parametrize("reason", NOT_SHARING)
def test_other_models_take_the_stock_path_and_say_why_once(reason, caplog):
    stock = in_memory(NOT_SHARING[reason]())
    shared, requests = load_model(stock), requests_for(PAIRS)
    for _ in range(2):
        assert shared.loglikelihood(requests) == stock.loglikelihood(requests)
    assert backend_info(shared).count_tokens(requests) == backend_info(stock).count_tokens(requests)
    (line,) = reasons(caplog)
    assert reason in line


def test_a_fault_past_a_long_window_is_found_in_16_bits_before_any_prompt():
    assert load_model(in_memory(gpt_neo(400).bfloat16())).sharing_method() == "copy"


def test_without_a_twin_only_float32_is_trusted(monkeypatch, caplog):
    monkeypatch.setattr(twin, "_MAX_VALUES", 0)
    assert load_model(in_memory(tiny_model())).sharing_method() == "tree"
    assert load_model(in_memory(gpt_neo(20))).sharing_method() == "copy"
    assert load_model(in_memory(tiny_model().bfloat16())).sharing_method() is None
    assert "float32" in reasons(caplog)[0]


def test_the_trial_leaves_the_random_state_alone():
    shared = load_model(in_memory(hybrid()))
    before = torch.get_rng_state(), random.getstate()
    assert shared.shares_prefixes()
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@functools.cache
def copied(name):
    stock = in_memory(SHARING["copy"][name](), max_length=12)
    return stock, load_model(stock)


ids = st.lists(st.integers(1, 3), min_size=1, max_size=7)


@pytest.mark.parametrize("name", ["hybrid", "recurrent"])
@hypothesis_settings(max_examples=25)
@given(
    st.lists(st.tuples(ids, ids), min_size=1, max_size=6), st.integers(1, 200), st.integers(0, 4)
)
def test_copying_matches_stock_on_any_tree_and_counts_its_tokens(name, pairs, max_tokens, saving):
    (stock, shared), requests = copied(name), [(None, *pair) for pair in pairs + pairs[:1]]
    groups, positions = group_requests(
        shared._truncated(requests, [len(a + b) for _, a, b in requests])
    )
    options, counts = shared._choice.method, []
    grouped = copying.loglikelihoods(
        stock.model, groups, max_tokens, counts.append, min_saving=saving, options=options
    )
    actual = [grouped[position] for position in positions]
    expected = [stock._loglikelihood_tokens([one], disable_tqdm=True)[0] for one in requests]
    assert [value for value, _ in actual] == pytest.approx([v for v, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    inputs = [request.inputs for group in groups for request in group.requests()]
    segments = copy_plan.build_segments(inputs, saving, options.is_stepwise)
    assert sum(counts) == copy_plan.count_tokens(segments)
    assert saving or sum(counts) == count_distinct_tokens(inputs)


def test_choices_share_their_question_only_where_that_pays():
    def tokens(question):
        rows = [[9] * 100 + [q] * question + [choice] for q in (1, 2) for choice in range(3)]
        return copy_plan.count_tokens(copy_plan.build_segments([array("i", r) for r in rows], 32))

    assert tokens(question=5) == 100 + 6 * (5 + 1)
    assert tokens(question=20) == 100 + 2 * 20 + 6


@pytest.mark.parametrize("build", [tiny_model, hybrid])
def test_the_token_count_is_what_the_model_is_given(build, monkeypatch):
    monkeypatch.setattr(copying, "_TOKENS_PER_ROW", 10**6)  # One row a batch, so no padding.
    shared, pairs = load_model(in_memory(build())), PAIRS[:-2]
    values(shared, pairs)
    shapes = batch_shapes(shared.model)
    values(shared, pairs)
    count = backend_info(shared).count_tokens(requests_for(pairs))
    assert count == sum(rows * tokens for rows, tokens in shapes)


@pytest.mark.parametrize("build", [tiny_model, hybrid])
def test_softmax_dtype_has_its_effect(build):
    def answers(**settings):
        return values(load_model(in_memory(build(), **settings)), [("sea", "x"), ("sea", "y")])

    rounded = torch.tensor(answers(softmax_dtype="bfloat16"))
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert rounded.tolist() != answers()
    assert rounded.tolist() == pytest.approx(answers(), abs=0.1)


def test_cudnn_attention_is_off_only_while_the_backend_runs():
    shared, seen = load_model(in_memory(tiny_model())), set()
    shared.shares_prefixes()
    shared.model.register_forward_pre_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    values(shared)
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


class Shouting(HFLM):
    def tok_encode(self, string, **settings):
        return super().tok_encode(f"{len(string) % 3} {string.upper()}", **settings)

    def loglikelihood(self, requests, **settings):
        return [
            (2 * value, greedy) for value, greedy in super().loglikelihood(requests, **settings)
        ]


class Cooled(HFLM):
    def _model_call(self, inps, **settings):
        return super()._model_call(inps, **settings) * (1 + (inps.shape[1] > 20))


def test_a_subclass_keeps_its_overrides_and_its_identity_on_the_fast_path():
    stock = in_memory(tiny_model(), Shouting)
    shared, pairs = load_model(stock), [(context, " calm sea") for context, _ in PAIRS[:-2]]
    assert values(shared, pairs) == pytest.approx(values(stock, pairs), abs=1e-3)
    assert shared.sharing_method() == "tree"
    assert backend_info(shared).numeric_settings() == backend_info(stock).numeric_settings()
    assert backend_info(shared).numeric_settings()["backend"] == "Shouting"
    assert not backend_info(shared).runs_named_weights


@pytest.mark.parametrize("convert", [load_model, SharedPrefixLM.from_hflm])
def test_a_subclass_that_calls_the_model_its_own_way_takes_the_stock_path(convert, caplog):
    stock = in_memory(tiny_model(), Cooled)
    assert values(convert(stock)) == values(stock)
    (line,) = reasons(caplog)
    assert "Cooled overrides _model_call" in line


def test_lm_evals_mistral3_backend_shares_its_prefix():
    model = multimodal("mistral3", "mistral", head_dim=8)
    stock = Mistral3LM(pretrained=model, tokenizer=tiny_tokenizer())
    shared = load_model(stock)
    assert values(shared) == pytest.approx(values(stock), abs=1e-3)
    assert shared.sharing_method() == "tree"


def test_the_stock_path_fills_a_budget_of_tokens_and_halves_it_if_memory_ends(capsys):
    model = tiny_model("openai-gpt")
    expected, shared = values(in_memory(model)), load_model(in_memory(model, batch_size="auto"))
    values(shared)
    shapes = batch_shapes(model)
    assert values(shared) == pytest.approx(expected, abs=1e-3)
    assert len(shapes) == 1

    def small_device(_, args):
        if args[0].numel() > 200:
            raise torch.OutOfMemoryError("CUDA")

    model.register_forward_pre_hook(small_device)
    assert values(shared) == pytest.approx(expected, abs=1e-3)
    assert max(rows for rows, _ in shapes[1:]) > 1
    assert shared.batch_size == "auto"
    assert capsys.readouterr().out == ""


def test_the_stock_path_does_not_pad_where_that_changes_the_answers():
    bidirectional = tiny_model("bert")
    shared = load_model(in_memory(bidirectional, batch_size="auto"))
    assert values(shared) == values(in_memory(bidirectional))


@pytest.mark.parametrize(("model_type", "rows"), [("llama", 2), ("rwkv", 1)])
def test_stock_generation_is_batched_only_if_the_model_ignores_padding(model_type, rows):
    model, settings = tiny_model(model_type), {"until": ["\n"], "max_gen_toks": 3}
    requests = [Instance("generate_until", {}, (text, settings), 0) for text in (PREFIX, "sea")]
    expected = in_memory(model).generate_until(requests)
    shapes = batch_shapes(model)
    assert in_memory(model, StockLM, batch_size="auto").generate_until(requests) == expected
    assert shapes[-1][0] == rows


def test_a_gpu_gets_larger_batches_as_far_as_its_free_memory_allows(monkeypatch):
    config = transformers.Gemma3Config()
    model = SimpleNamespace(device=torch.device("cuda:0"), config=config)
    sizes = []
    for free in (2**30, 2**36):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        sizes.append(sizing.BatchSizer(model).tokens)
    assert sizes[0] < sizing.MAX_BATCH_TOKENS < sizes[1]


@pytest.mark.parametrize(
    ("device", "dtype"), [("xpu:0", None), ("npu:1", None), ("cpu", "float32")]
)
def test_only_a_cpu_defaults_to_float32(device, dtype):
    spec = with_defaults(ModelSpec("hf", {"pretrained": "any"}, device))
    assert spec.model_args.get("dtype") == dtype
