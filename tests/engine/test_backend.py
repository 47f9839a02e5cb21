import copy
import functools
from array import array

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.api.instance import Instance

from lm_eval_icl_select.engine import attention, forward, sizing
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.engine.plan import RequestGroup, group_requests, plan_batches
from tests.support.models import VOCABULARY, in_memory, tiny_model

TREE_TYPES = (
    *("falcon", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj", "llama", "mistral"),
    *("olmo2", "opt", "phi", "phi3", "qwen2", "qwen3"),
)
SETTINGS = {
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    **{name: {"head_dim": 8} for name in ("gemma", "gemma2", "gemma3_text", "qwen3")},
}
PREFIX = "Note: sea wind fog\nKind: calm\n###\nNote: rain tide\nKind: rough\n###\n"
PAIRS = [
    *(
        (f"{PREFIX}Note: {query}\nKind:", choice)
        for query in ("sun", "sun boat", "cliff cliff tide", "sun")
        for choice in (" calm", " rough", " rough and wet")
    ),
    ("", "sea"),
    ("Unrelated, with a trailing space ", "x"),
]


def requests_for(pairs):
    return [Instance("loglikelihood", {}, pair, 0) for pair in pairs]


@pytest.fixture
def fast_calls(monkeypatch):
    """The number of requests in each call that the engine served."""
    calls, run = [], forward.loglikelihoods

    def counted(model, requests, *args, **settings):
        calls.append(sum(len(group.continuations) for group in requests))
        return run(model, requests, *args, **settings)

    monkeypatch.setattr(forward, "loglikelihoods", counted)
    monkeypatch.setattr(sizing, "MAX_BATCH_TOKENS", 16)
    monkeypatch.setattr(attention, "_BLOCK_SIZE", 5)
    return calls


def assert_as_stock(stock, pairs=PAIRS):
    expected = stock.loglikelihood(requests_for(pairs))
    actual = SharedPrefixLM.from_hflm(stock).loglikelihood(requests_for(pairs))
    assert [value for value, _ in actual] == pytest.approx([v for v, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    return actual


def reasons(caplog):
    return [line for line in caplog.messages if line.startswith("Not sharing prefixes")]


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("model_type", TREE_TYPES)
def test_common_models_match_stock_on_the_fast_path(model_type, attention, fast_calls, caplog):
    model = tiny_model(model_type, attention=attention, **SETTINGS.get(model_type, {}))
    assert_as_stock(in_memory(model))
    assert reasons(caplog) == []
    assert fast_calls[-1] == len(PAIRS)


MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
WINDOWED = {
    "mistral": {},
    "phi3": {},
    **{name: {"use_sliding_window": True, **MIXED} for name in ("qwen2", "qwen3")},
    **dict.fromkeys(("gemma2", "gemma3_text"), MIXED),
}


@pytest.mark.parametrize("window", [3, 20])
@pytest.mark.parametrize("model_type", WINDOWED)
def test_prompts_past_a_sliding_window_match_stock_on_the_fast_path(
    model_type, window, fast_calls, caplog
):
    settings = {**SETTINGS.get(model_type, {}), **WINDOWED[model_type]}
    windowed, whole = (
        tiny_model(model_type, sliding_window=size, **settings) for size in (window, 500)
    )
    answers = assert_as_stock(in_memory(windowed))
    assert reasons(caplog) == []
    assert abs(answers[0][0] - assert_as_stock(in_memory(whole))[0][0]) > 0.01


def test_a_sliding_window_that_the_architecture_ignores_is_ignored(fast_calls):
    assert_as_stock(in_memory(tiny_model(sliding_window=5)))
    assert fast_calls[-1] == len(PAIRS)


@functools.cache
def stock_of(name):
    settings = {"llama": {}, "gpt2": {}, "mistral": {"sliding_window": 4}}[name]
    return in_memory(tiny_model(name, **settings), max_length=12)


ids = st.lists(st.integers(1, 3), min_size=1, max_size=7)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=8), st.integers(1, 40))
def test_any_tree_of_tokens_matches_stock_at_any_batch_size(name, pairs, max_batch_tokens):
    """With duplicates, and with prompts on both sides of the model's 12 tokens."""
    stock, requests = stock_of(name), [(None, *pair) for pair in pairs + pairs[:1]]
    lengths = [len(context) + len(targets) for _, context, targets in requests]
    groups, positions = group_requests(
        SharedPrefixLM.from_hflm(stock)._truncated(requests, lengths)
    )
    grouped = forward.loglikelihoods(stock.model, groups, max_batch_tokens)
    actual = [grouped[position] for position in positions]
    expected = [
        stock._loglikelihood_tokens([request], disable_tqdm=True)[0] for request in requests
    ]
    assert [value for value, _ in actual] == pytest.approx([v for v, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]


def test_a_fault_that_only_long_prompts_show_is_caught_on_the_runs_own(caplog):
    def wrap_positions(_, args, kwargs):
        positions = kwargs.get("position_ids")
        return args, {**kwargs, "position_ids": None if positions is None else positions % 20}

    stock = in_memory(tiny_model())
    stock.model.register_forward_pre_hook(wrap_positions, with_kwargs=True)
    shared = SharedPrefixLM.from_hflm(stock)
    shared.loglikelihood(requests_for(PAIRS[-2:-1]))
    assert shared.sharing_method() == "tree"
    assert shared.loglikelihood(requests_for(PAIRS)) == stock.loglikelihood(requests_for(PAIRS))
    (line,) = reasons(caplog)
    assert "on a prompt of" in line


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")]
)
def test_on_running_out_of_memory_it_goes_on_with_smaller_batches(error, caplog):
    def small_device(_, args, kwargs):
        # Stock needs no mask for one prompt, so this fails the engine alone.
        if kwargs["attention_mask"] is not None and args[0].shape[1] > 30:
            raise error

    stock = in_memory(tiny_model())
    stock.model.model.layers[1].register_forward_pre_hook(small_device, with_kwargs=True)
    assert_as_stock(stock)
    assert "Retrying with 16 tokens" in caplog.text
    assert reasons(caplog) == []
    assert stock.model.config._attn_implementation == "sdpa"


def test_the_host_never_waits_for_a_batch():
    """A tensor on the meta device has no values, so any such wait would raise."""
    requests = [RequestGroup(array("i", [1, 2, 3, token]), ((4, 5),)) for token in range(4)]
    for model in (tiny_model(), tiny_model("mistral", sliding_window=2)):
        runner = forward._ModelRunner(
            model.to("meta"), getattr(model.config, "sliding_window", None)
        )
        assert sum(runner.run(batch).shape[1] for batch in plan_batches(requests, 4)) == 8


def test_batches_are_smaller_where_memory_is_short():
    config = transformers.LlamaConfig()
    assert (
        sizing.max_tokens_for_memory(2**26, config)
        < 64
        < 1024
        < sizing.max_tokens_for_memory(2**32, config)
    )


def test_greedy_continuations_are_recognised():
    stock = in_memory(tiny_model())
    context = stock.tok_encode(PREFIX)
    generated = stock.model.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)
    best = generated[0, len(context) :].tolist()
    other = [*best[:-1], (best[-1] + 1) % VOCABULARY]
    requests = [(("a", "b"), context, best), (("a", "c"), context, other)]
    answers = SharedPrefixLM.from_hflm(stock)._loglikelihood_tokens(requests)
    assert [greedy for _, greedy in answers] == [True, False]


@pytest.mark.parametrize("spare", [-5, -1, 0, 1])
def test_prompts_at_the_edge_of_the_window_match_stock(spare):
    model = tiny_model("gpt2")
    length = len(in_memory(model).tok_encode("".join(PAIRS[0])))
    assert_as_stock(in_memory(model, max_length=length - 1 + spare))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_within_the_rounding_noise_of_stock(dtype, fast_calls):
    model = tiny_model(initializer_range=0.1)
    rounded = in_memory(copy.deepcopy(model).to(dtype))
    exact, stock, shared = (
        np.array([value for value, _ in lm.loglikelihood(requests_for(PAIRS))])
        for lm in (in_memory(model), rounded, SharedPrefixLM.from_hflm(rounded))
    )
    assert fast_calls[-1] == len(PAIRS)
    assert np.abs(shared - exact).max() <= np.abs(stock - exact).max()


def test_rolling_loglikelihood_is_that_of_stock(fast_calls):
    stock = in_memory(tiny_model())
    shared = SharedPrefixLM.from_hflm(stock)
    rolling = [Instance("loglikelihood_rolling", {}, (PREFIX,), 0)]
    assert shared.loglikelihood_rolling(rolling) == stock.loglikelihood_rolling(rolling)
    assert fast_calls == []
