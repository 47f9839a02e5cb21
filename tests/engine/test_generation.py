"""Generation on `hf-shared` gives the texts of `hf` at batch size 1, and computes less."""

import random
from array import array
from collections import Counter
from contextlib import contextmanager
from itertools import combinations

import datasets
import lm_eval
import pytest
import tokenizers
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from lm_eval_icl_select.engine import decoding, decoding_attention, decoding_sizing
from lm_eval_icl_select.engine.backend import SharedPrefixLM
from lm_eval_icl_select.engine.decoding_plan import bucket_by_length, group_by_prefix
from lm_eval_icl_select.engine.plan import common_prefix_length
from tests.support.models import in_memory, tiny_model, tiny_tokenizer
from tests.support.toy import toy_rows

TEXTS = [row["text"] for row in toy_rows("train", 40)]
FIRST, SECOND = "\n".join(TEXTS[:3]), "\n".join(TEXTS[3:5])
ONE_PREFIX = [f"{FIRST}\n{text[: 4 + 3 * index]}" for index, text in enumerate(TEXTS[10:16])]
MIXED = [*ONE_PREFIX[:4], *(f"{SECOND}\n{text}" for text in TEXTS[20:23]), FIRST, "Z", TEXTS[30]]


def generate(lm, prompts, **settings):
    settings = {"until": ["e", "t"], "max_gen_toks": 8, **settings}
    requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in prompts]
    return lm.generate_until(requests, disable_tqdm=True)


@contextmanager
def counting_tokens(model):
    """Yield a list that gets the number of tokens in each forward pass."""
    sizes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel())):
        yield sizes


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def shared(model):
    lm = in_memory(model, SharedPrefixLM)
    assert lm.generation_method() == "batch"
    generate(lm, ["Warm up"])
    return lm


@pytest.fixture(scope="module")
def stock(model):
    return in_memory(model)


@pytest.fixture
def few_slots(monkeypatch):
    """Make rows wait, join running ones, and move between slots."""
    monkeypatch.setattr(decoding_sizing, "_CPU_MAX_ROWS", 3)


@pytest.fixture
def warnings(caplog):
    return lambda: [r for r in caplog.records if "speed of hf" in r.getMessage()]


@pytest.mark.parametrize(
    ("model_type", "settings", "method"),
    [
        ("gpt2", {}, "batch"),
        ("mistral", {"sliding_window": 9}, "batch"),
        ("gemma2", {"sliding_window": 9, "head_dim": 8, "attn_logit_softcapping": 1.0}, "batch"),
        ("gpt_oss", {"sliding_window": 9, "head_dim": 8, "num_local_experts": 4}, "batch"),
        ("bloom", {}, "copy"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "copy"),
    ],
)
def test_architectures_give_the_stock_text(model_type, settings, method, few_slots):
    model = tiny_model(model_type, tie_word_embeddings=False, **settings)
    lm = in_memory(model, SharedPrefixLM)
    assert lm.generation_method() == method
    with counting_tokens(model) as ours:
        texts = generate(lm, MIXED)
    with counting_tokens(model) as theirs:
        assert texts == generate(in_memory(model), MIXED)
    assert len(set(texts)) > len(MIXED) // 2
    assert sum(ours) < 0.7 * sum(theirs)


def test_the_unfused_attention_of_accelerators_gives_the_same(shared, stock, monkeypatch):
    monkeypatch.setattr(decoding_attention, "_CPU_KERNEL", None)
    assert generate(shared, MIXED) == generate(stock, MIXED)


def test_mixed_precision_keeps_the_fast_path(model):
    ours, theirs = (
        in_memory(model, lm, mixed_precision_dtype="float16") for lm in (SharedPrefixLM, HFLM)
    )
    pairs = zip(generate(ours, MIXED), generate(theirs, MIXED), strict=True)
    assert sum(a == b for a, b in pairs) >= len(MIXED) - 2  # Rounding may flip a near tie.
    assert ours.generation_method() == "batch"


def test_a_step_never_reads_from_the_device():
    model = tiny_model("mistral", sliding_window=9).to("meta")
    rows = [decoding.Row(array("i", [5] * 12 + [n] * n), n) for n in (1, 2, 3, 4)]
    groups = group_by_prefix([row.prompt for row in rows])
    limits = decoding.Limits(3, 64, 1024)
    steps = decoding.decode(model, rows, groups, limits, lambda r, _: [7] * len(r), lambda _: False)
    assert sorted(len(row.answer) for row in steps) == [1, 2, 3, 4]


def test_a_fault_past_the_window_is_caught(monkeypatch):
    monkeypatch.setattr(decoding_attention._MaskRule, "is_causal_up_to", lambda *_: True)
    model = tiny_model("mistral", sliding_window=40)
    lm = in_memory(model, SharedPrefixLM)
    assert lm.generation_method() == "copy"
    assert generate(lm, ONE_PREFIX) == generate(in_memory(model), ONE_PREFIX)


def test_the_prefix_is_computed_once_and_finished_rows_leave(model, shared, stock):
    with counting_tokens(model) as theirs:
        expected = generate(stock, ONE_PREFIX, max_gen_toks=12)
    with counting_tokens(model) as ours:
        assert generate(shared, ONE_PREFIX, max_gen_toks=12) == expected
    prompts = [array("i", stock.tok_encode(prompt)) for prompt in ONE_PREFIX]
    prefix = common_prefix_length(min(prompts), max(prompts))
    assert ours[0] == prefix
    assert sum(ours) == sum(theirs) - prefix * (len(prompts) - 1)
    assert ours[2] > ours[-1]
    assert shared.shared_prompt_tokens(prompts) == ours[0] + ours[1]


def test_a_text_does_not_depend_on_the_other_rows(shared, few_slots):
    assert generate(shared, MIXED) == [generate(shared, [prompt])[0] for prompt in MIXED]


@pytest.mark.parametrize(
    "settings",
    [
        {"until": []},
        {"until": "e"},
        {"until": [""]},
        {"until": ["no such stop", "a"], "max_gen_toks": 1},
        {"eos_token_id": list(range(100, 200))},
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 3, "eos_token_id": list(range(200))},
        {"forced_eos_token_id": 50},
        {"do_sample": True, "temperature": 0.7, "top_k": 1},
    ],
    ids=str,
)
def test_generation_arguments_keep_their_meaning(settings, shared, stock, warnings):
    expected = generate(stock, MIXED[2:], **settings)
    assert (
        generate(shared, MIXED[2:], **settings)
        == expected
        != generate(shared, MIXED[2:], until=["e"], max_gen_toks=3)
    )
    assert not warnings()


def test_max_length_counts_each_rows_own_prompt(shared, stock):
    limit = max(len(stock.tok_encode(prompt)) for prompt in ONE_PREFIX) + 2
    settings = {"until": [], "max_length": limit}
    assert generate(shared, ONE_PREFIX, **settings) == generate(stock, ONE_PREFIX, **settings)


def test_the_checkpoints_generation_config_applies(model, shared, stock, monkeypatch):
    plain = generate(shared, ONE_PREFIX)
    monkeypatch.setattr(model.generation_config, "repetition_penalty", 3.0)
    monkeypatch.setattr(model.generation_config, "max_new_tokens", 5)
    assert generate(shared, ONE_PREFIX) == generate(stock, ONE_PREFIX) != plain


@pytest.mark.parametrize("as_id", [False, True])
def test_reasoning_is_cut_off(as_id, model, shared, stock, monkeypatch):
    plain = generate(shared, ONE_PREFIX, until=[])
    ids = torch.tensor([stock.tok_encode(ONE_PREFIX[0])])
    answer = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    marker = next(token for token in answer if stock.tok_decode([token]).isalpha())
    for lm in (shared, stock):
        monkeypatch.setattr(lm, "think_end_token", marker if as_id else lm.tok_decode([marker]))
    assert generate(shared, ONE_PREFIX, until=[]) == generate(stock, ONE_PREFIX, until=[]) != plain


@pytest.mark.parametrize(
    "arguments",
    [{}, {"add_bos_token": False}, {"prefix_token_id": 58}, {"max_length": 30}],
    ids=str,
)
def test_bos_tokens_and_truncation(arguments, model):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "</s>"
    template = tokenizers.processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 0)])
    tokenizer.backend_tokenizer.post_processor = template
    prompts = [*ONE_PREFIX[:2], f"</s>{FIRST}", f"{tokenizer.decode(58)} so"]
    ours, theirs = (
        backend(model, tokenizer=tokenizer, **arguments) for backend in (SharedPrefixLM, HFLM)
    )
    assert generate(ours, prompts) == generate(theirs, prompts)


def test_one_call_may_mix_settings_and_beam_search_goes_to_stock(shared, stock, warnings):
    settings = [
        {"max_gen_toks": 3},
        {"max_gen_toks": 5, "num_beams": 2},
        {"until": ["e"], "max_gen_toks": 6},
    ]
    requests = [
        Instance("generate_until", {}, (prompt, settings[index % 3]), 0)
        for index, prompt in enumerate(ONE_PREFIX)
    ]
    expected = stock.generate_until(requests)
    assert shared.generate_until(requests) == shared.generate_until(requests) == expected
    (warning,) = warnings()
    assert "beam search" in warning.getMessage()
    assert shared.generate_until([]) == []


def test_rotary_embeddings_that_depend_on_length_go_to_stock(warnings):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=20)
    ours, theirs = (in_memory(model, backend, max_length=512) for backend in (SharedPrefixLM, HFLM))
    assert generate(ours, MIXED) == generate(theirs, MIXED)
    assert "rotary" in warnings()[0].getMessage()


def test_sampling_is_reproducible_whatever_the_batch_size(shared, monkeypatch):
    def sample(seed):
        torch.manual_seed(seed)
        return generate(shared, [FIRST] * 6, until=[], temperature=1.5)

    texts = sample(0)
    assert len(set(texts)) == 6
    assert sample(1) != texts
    monkeypatch.setattr(decoding_sizing, "_CPU_MAX_ROWS", 2)
    assert sample(0) == texts


def test_samples_follow_the_models_distribution(model, shared):
    logits = model(torch.tensor([shared.tok_encode("Note:")])).logits[0, -1].detach()
    top, expected = (logits / 2).topk(4), Counter()
    for token, probability in zip(
        top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
    ):
        expected[shared.tok_decode([token])] += probability
    torch.manual_seed(0)
    settings = {"until": [], "max_gen_toks": 1, "temperature": 2.0, "top_k": 4}
    counts = Counter(generate(shared, ["Note:"] * 1000, **settings))
    assert {text: n / 1000 for text, n in counts.items()} == pytest.approx(expected, abs=0.05)


def test_running_out_of_memory_halves_the_batch(model, stock):
    lm = in_memory(model, SharedPrefixLM)
    generate(lm, ["Warm up"])

    def allocate(_, inputs):
        if inputs[0].shape[1] > 4:
            raise torch.OutOfMemoryError

    with model.lm_head.register_forward_pre_hook(allocate):
        assert generate(lm, MIXED) == generate(stock, MIXED)


def test_answers_reach_lm_evals_cache(model, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "cache_hook", shared.cache_hook)  # Restored afterwards.
    caching = CachingLM(shared, str(tmp_path / "cache.db"))
    texts = generate(shared, ONE_PREFIX)
    settings = {"until": ["e", "t"], "max_gen_toks": 8}
    requests = [Instance("generate_until", {}, (prompt, settings), 0) for prompt in ONE_PREFIX]
    with counting_tokens(model) as sizes:
        assert caching.generate_until(requests) == texts
    assert not sizes


def test_a_chat_task_with_repeats_through_the_harness(shared, stock):
    rows = datasets.Dataset.from_list([{"text": text} for text in TEXTS[:4]])
    task = {
        "task": "echo",
        "custom_dataset": lambda **_: datasets.DatasetDict(train=rows, test=rows),
        "training_split": "train",
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "text",
        "repeats": 2,
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean"}],
    }

    def responses(lm):
        run = lm_eval.simple_evaluate(
            lm,
            tasks=[dict(task)],
            task_manager=TaskManager(include_defaults=False),
            num_fewshot=1,
            apply_chat_template=True,
        )
        return [sample["resps"] for sample in run["samples"]["echo"]]

    assert responses(shared) == responses(stock)


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_valid_and_beat_any_single_group(seed):
    rng = random.Random(seed)
    prompts = [array("i", rng.choices((1, 2), (4, 1), k=rng.randint(1, 9))) for _ in range(7)]
    overhead = rng.randrange(4)
    groups = group_by_prefix(prompts, overhead)
    assert sorted(row for group in groups for row in group.rows) == list(range(7))
    for prefix_len, rows in groups:
        assert len({prompts[row][:prefix_len].tobytes() for row in rows}) == 1
        assert all(len(prompts[row]) > prefix_len for row in rows)

    saved = sum((len(rows) - 1) * size - overhead for size, rows in groups if size)
    heads = [prompt[:-1] for prompt in prompts]
    for count in range(2, 8):
        for some in combinations(heads, count):
            assert saved >= (count - 1) * common_prefix_length(min(some), max(some)) - overhead

    lengths = [len(prompt) + 2 for prompt in prompts]
    for slot_size, bucket in bucket_by_length(groups, lengths):
        needed = [max(lengths[row] for row in rows) - size for size, rows in bucket]
        assert slot_size == max(needed) <= 2 * min(needed)
