import copy

import numpy as np
import peft
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance

from lm_eval_icl_select.engine import backend, forward
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.engine.support import TESTED_MODEL_TYPES
from tests.support.models import VOCABULARY, in_memory, tiny_model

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

    def counted(model, requests, *args):
        calls.append(len(requests))
        return run(model, requests, *args)

    monkeypatch.setattr(forward, "loglikelihoods", counted)
    monkeypatch.setattr(backend, "_ROW_LENGTH_ON_CPU", 16)
    return calls


def assert_as_stock(stock, pairs=PAIRS):
    expected = stock.loglikelihood(requests_for(pairs))
    actual = SharedPrefixLM.around(stock).loglikelihood(requests_for(pairs))
    assert [value for value, _ in actual] == pytest.approx([v for v, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    return actual


def reasons(caplog):
    return [line for line in caplog.messages if line.startswith("Not sharing prefixes")]


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("model_type", sorted(TESTED_MODEL_TYPES))
def test_listed_models_match_stock_on_the_fast_path(model_type, attention, fast_calls, caplog):
    model = tiny_model(model_type, attention=attention, **SETTINGS.get(model_type, {}))
    assert_as_stock(in_memory(model))
    assert reasons(caplog) == []
    assert fast_calls[-1] == len(PAIRS)


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), config)


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
UNSUPPORTED = {
    "'bloom' architecture": lambda: tiny_model("bloom"),
    "'mpt' architecture": lambda: tiny_model("mpt"),
    "'gpt_neo' architecture": lambda: tiny_model(
        "gpt_neo", attention_types=[[["global", "local"], 1]], window_size=8
    ),
    "ALiBi": lambda: tiny_model("falcon", alibi=True),
    "sliding attention window of 8": lambda: tiny_model("mistral", sliding_window=8),
    "rotary embedding": lambda: tiny_model(rope_parameters=DYNAMIC_ROPE),
    "adapter": with_lora,
    "encoder-decoder": encoder_decoder,
}


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_other_models_take_the_stock_path_and_say_why_once(reason, fast_calls, caplog):
    stock = in_memory(UNSUPPORTED[reason]())
    shared = SharedPrefixLM.around(stock)
    for _ in range(2):
        assert shared.loglikelihood(requests_for(PAIRS)) == stock.loglikelihood(requests_for(PAIRS))
    (line,) = reasons(caplog)
    assert reason in line
    assert len(PAIRS) not in fast_calls


def test_a_listed_model_that_ignores_positions_is_caught_by_the_trial_run(caplog):
    model = tiny_model()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "position_ids": None}), with_kwargs=True
    )
    assert_as_stock(in_memory(model))
    assert "trial run" in reasons(caplog)[0]


def test_greedy_continuations_are_recognised():
    stock = in_memory(tiny_model())
    context = stock.tok_encode(PREFIX)
    generated = stock.model.generate(torch.tensor([context]), max_new_tokens=3, do_sample=False)
    best = generated[0, len(context) :].tolist()
    other = [*best[:-1], (best[-1] + 1) % VOCABULARY]
    requests = [(("a", "b"), context, best), (("a", "c"), context, other)]
    answers = SharedPrefixLM.around(stock)._loglikelihood_tokens(requests)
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
        for lm in (in_memory(model), rounded, SharedPrefixLM.around(rounded))
    )
    assert fast_calls[-1] == len(PAIRS)
    assert np.abs(shared - exact).max() <= np.abs(stock - exact).max()


def test_generation_and_rolling_loglikelihood_are_those_of_stock(fast_calls):
    stock = in_memory(tiny_model())
    shared = SharedPrefixLM.around(stock)
    rolling = [Instance("loglikelihood_rolling", {}, (PREFIX,), 0)]
    generate = [Instance("generate_until", {}, (PREFIX, {"until": ["\n"], "max_gen_toks": 4}), 0)]
    assert shared.loglikelihood_rolling(rolling) == stock.loglikelihood_rolling(rolling)
    assert shared.generate_until(generate) == stock.generate_until(generate)
    assert fast_calls == []
